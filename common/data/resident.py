"""MNIST and CIFAR live on the device as one uint8 tensor, and are augmented a batch at a time."""

import copy
import hashlib
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.base.seeding import sample_draws
from common.data.image_data import ImageData, LoaderOptions
from common.data.loader import Batch, Loader
from common.data.pipeline.bad_files import BadFiles
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import Feeder
from common.data.pipeline.native import decode_batch
from common.data.pipeline.stages import stage_at
from common.data.sampler import Sampler
from common.data.sources.classes import describe_classes, labels_by_name
from common.data.sources.folders import ImageFolder
from common.data.sources.small_files import LabelledImages, holds_own_images, read_cifar, read_mnist
from common.data.sources.source import ImageSource
from common.data.sources.splits import open_splits
from common.data.sources.trained_images import content_sample

log = logging.getLogger(__name__)

MNIST_STATISTICS = ((0.1307,), (0.3081,))
CIFAR_STATISTICS = ((0.491, 0.482, 0.447), (0.247, 0.243, 0.262))
CIFAR_SIZE, CIFAR_PADDING = 32, 4
_Locate = Callable[[int], object]  # where the image with an index came from


class ResidentImages:
    """With `padding`, a training image is cropped at random from its padded self, and flipped half of the time."""

    def __init__(
        self,
        images: LabelledImages,
        sampler: Sampler,
        preprocessing: Preprocessing,
        device: torch.device,
        *,
        padding: int = 0,
        channels_last: bool = False,
        views: int = 1,
        indices: bool = False,
    ) -> None:
        self._views, self._indices = views, indices
        self.left_out = 0  # unreadable images, which are not among these
        self.sampler, self.size = sampler, preprocessing.size  # both may change between epochs
        self._padding, self._device, self._interpolation = padding, device, preprocessing.interpolation
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        pixels = torch.from_numpy(images.pixels)
        if not padding:
            pixels = _resized(pixels, self.size, self._interpolation)
        self._pixels = nn.functional.pad(pixels, (padding,) * 4).to(device).contiguous()
        self._labels = torch.from_numpy(images.labels).to(device)
        mean, std = torch.tensor([preprocessing.mean, preprocessing.std]).view(2, -1, 1, 1)
        self._scale, self._shift = (1 / (255 * std)).to(device), (-mean / std).to(device)

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        batches = list(self.sampler.batches_with_copies(epoch, start))
        if not batches:
            return
        # The whole epoch's draws go to the device at once, so that no step copies from the host.
        samples, copies = map(np.concatenate, zip(*batches, strict=True))
        columns, choices = [samples], [2 * self._padding + 1, 2 * self._padding + 1, 2]
        for view in range(self._views):
            draws = sample_draws(self.sampler.seed, epoch, self.sampler.draw_ids(samples, copies, view), 3)
            columns.append((draws * choices).astype(np.int64))
        plan = torch.from_numpy(np.column_stack(columns)).to(self._device)
        for rows in plan.split([len(batch) for batch, _ in batches]):
            chosen, *drawn = rows.T
            views = [self._view(chosen, *drawn[first : first + 3]) for first in range(0, len(drawn), 3)]
            batch = (*views, self._labels.index_select(0, chosen))
            yield (*batch, chosen.clone(memory_format=torch.contiguous_format)) if self._indices else batch

    def close(self) -> None:
        pass

    def _view(self, chosen: torch.Tensor, top: torch.Tensor, left: torch.Tensor, flip: torch.Tensor) -> torch.Tensor:
        pixels = self._cropped(chosen, top, left, flip) if self._padding else self._pixels.index_select(0, chosen)
        images = _resized(pixels.to(torch.float32, memory_format=self._layout), self.size, self._interpolation)
        return images.mul_(self._scale).add_(self._shift)

    def _cropped(self, chosen: torch.Tensor, top: torch.Tensor, left: torch.Tensor, flip: torch.Tensor) -> torch.Tensor:
        """Whole rows first and then their columns, which is several times faster than indexing each pixel."""
        _, channels, padded, _ = self._pixels.shape
        side = padded - 2 * self._padding
        steps, planes = torch.arange(side, device=self._device), torch.arange(channels, device=self._device)
        rows = ((chosen[:, None] * channels + planes) * padded + top[:, None])[:, :, None] + steps
        strips = self._pixels.view(-1, padded).index_select(0, rows.flatten()).view(len(chosen), -1, padded)
        columns = left[:, None] + torch.where(flip[:, None] > 0, side - 1 - steps, steps)
        return strips.gather(2, columns[:, None].expand(-1, channels * side, -1)).view(-1, channels, side, side)


def open_small_images(
    name: str,
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    options: LoaderOptions,
    world: World,
    seed: int,
    *,
    augments: bool = True,
) -> ImageData:
    """`name` is mnist, cifar10 or cifar100. Unless it `augments`, CIFAR's training images come as they are."""
    classes, splits, locate, sources = _read(name, paths, preprocessing, options, world)

    def sampler(split: str, epoch: int) -> Sampler:
        size, batch_size = len(splits[split].labels), stage_at(options.stages, epoch).batch_size or options.batch_size
        max_steps, repeats = (options.max_steps_per_epoch, options.repeats) if split == "train" else (None, 1)
        return Sampler(size, batch_size, world.rank, world.size, seed, split == "train", max_steps, repeats=repeats)

    def begin_epoch(epoch: int) -> None:
        stage = stage_at(options.stages, epoch)
        for split, loader in loaders.items():
            loader.sampler = sampler(split, epoch)
            loader.size = (stage.for_training if split == "train" else stage.for_validation)(preprocessing).size

    loaders = {
        split: ResidentImages(
            images,
            sampler(split, 0),
            preprocessing,
            world.device,
            padding=CIFAR_PADDING if augments and split == "train" and name != "mnist" else 0,
            channels_last=options.channels_last,
            views=options.views if split == "train" else 1,
            indices=options.indices and split == "train",
        )
        for split, images in splits.items()
    }
    begin_epoch(options.last_epoch)
    train = splits.get("train")
    sizes = (f"{len(train.labels):,} training and " if train else "") + f"{len(splits['val'].labels):,} validation"
    log.info(f"Data: {sizes} images in {len(classes)} classes, held on the device.")
    log.info(describe_classes(classes))
    fingerprints = {split: hashlib.sha256(images.labels.data).hexdigest()[:16] for split, images in splits.items()}
    size = loaders["val"].size
    whole = replace(preprocessing, size=size, val_resize=size, crop_area=(1, 1), crop_ratio=(1, 1))
    if val := sources.get("val"):
        loaders["val"].left_out = len(val.labels) - len(splits["val"].labels) + getattr(val, "left_out", 0)
    opened: dict[str, Loader] = {**loaders}
    if options.whole_val:
        opened["whole_val"] = whole_val = copy.copy(loaders["val"])
        whole_val.sampler = replace(whole_val.sampler, rank=0, world_size=1)
    files = tuple(source for source in [sources.get("train")] if isinstance(source, ImageFolder))
    samples = world.from_main(lambda: {split: content_sample(source, split) for split, source in sources.items()})
    known = fingerprints["val"], locate, files, sources.get("val"), samples
    return ImageData(classes, whole, fingerprints.get("train"), opened, begin_epoch, *known)


def _read(
    name: str, paths: Sequence[Path], preprocessing: Preprocessing, options: LoaderOptions, world: World
) -> tuple[list[str], dict[str, LabelledImages], _Locate, dict[str, ImageSource]]:
    """The classes, the splits, where each training image came from, and the image files if they are such."""
    if holds_own_images(name, paths, options.validation):
        classes, train, val = open_splits(
            paths, options.validation, world, train=options.train, classes=options.classes
        )
        whole = replace(preprocessing, size=CIFAR_SIZE, val_resize=CIFAR_SIZE)
        sources = {split: source for split, source in {"train": train, "val": val}.items() if source}
        decoded = {split: _decode(source, whole, options.max_bad_share, world) for split, source in sources.items()}
        locate = decoded["train" if train else "val"][1]
        return classes, {split: images for split, (images, _) in decoded.items()}, locate, sources
    if len(paths) > 1 or options.validation.is_chosen:
        raise UserError(
            f"{name}'s files bring their own validation images. Give --data-dir one folder, without --val-split "
            "or --val-labels."
        )
    found, *parts = read_mnist(paths[0], world) if name == "mnist" else read_cifar(name, paths[0], world)
    classes = options.classes or found
    splits = {
        split: LabelledImages(images.pixels, labels_by_name(found, images.labels, classes, paths[0]))
        for split, images in zip(("train", "val"), parts, strict=True)
    }
    return classes, splits, lambda index: f"{paths[0]}, training image {index}", {}


def _decode(
    source: ImageSource, preprocessing: Preprocessing, max_bad_share: float, world: World
) -> tuple[LabelledImages, _Locate]:
    """Each rank decodes a part. Unreadable images are left out."""
    count = len(source.labels)
    feeder = Feeder(source, Sampler(count, 1, train=False), preprocessing, bad_files=BadFiles(count, max_bad_share))
    parts = []
    for samples in np.array_split(np.array_split(np.arange(count), world.size)[world.rank], 1 + count // 1000):
        pixels, labels, bad = decode_batch(feeder, 0, samples)
        feeder.bad_files.add(bad)
        parts.append((pixels.numpy(), labels.numpy()))
    if unreadable := feeder.bad_files.tally(world):
        log.warning(f"{len(unreadable)} of {count:,} images cannot be read, and are left out.")
    columns = zip(*(part for own in world.gather(parts) for part in own), strict=True)
    kept = np.delete(np.arange(count), list(feeder.bad_files.reasons))
    return LabelledImages(*map(np.concatenate, columns)), lambda index: source.path(int(kept[index]))


def _resized(images: torch.Tensor, size: int, interpolation: str) -> torch.Tensor:
    if images.shape[2:] == (size, size):
        return images
    images = nn.functional.interpolate(images, (size, size), mode=interpolation, antialias=True)
    return images.clamp_(0, 255) if interpolation == "bicubic" else images  # which overshoots at edges
