"""MNIST and CIFAR live on the device as one uint8 tensor, and are augmented a batch at a time."""

import hashlib
import logging
import os
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.base.seeding import sample_draws
from common.data.images import ImageData, LoaderOptions
from common.data.loader import Batch
from common.data.pipeline.bad_files import BadFiles
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import Feeder
from common.data.pipeline.native import decode_batch
from common.data.pipeline.stages import stage_at
from common.data.sampler import Sampler
from common.data.sources.folders import find_splits
from common.data.sources.small_files import LabelledImages, SmallSet, has_cifar_batches, read_cifar, read_mnist
from common.data.sources.source import ImageSource
from common.data.sources.splits import Validation, open_splits

log = logging.getLogger(__name__)

MNIST_STATISTICS = ((0.1307,), (0.3081,))
CIFAR_STATISTICS = ((0.491, 0.482, 0.447), (0.247, 0.243, 0.262))
CIFAR_SIZE, CIFAR_PADDING = 32, 4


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
    ) -> None:
        self.sampler, self.size = sampler, preprocessing.size  # both may change between epochs
        self._padding, self._device = padding, device
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        pixels = torch.from_numpy(images.pixels)
        if not padding:
            pixels = _resized(pixels, self.size)
        self._pixels = nn.functional.pad(pixels, (padding,) * 4).to(device).contiguous()
        self._labels = torch.from_numpy(images.labels).to(device)
        mean, std = torch.tensor([preprocessing.mean, preprocessing.std]).view(2, -1, 1, 1)
        self._scale, self._shift = (1 / (255 * std)).to(device), (-mean / std).to(device)

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        batches = list(self.sampler.batches(epoch, start))
        if not batches:
            return
        # The whole epoch's draws go to the device at once, so that no step copies from the host.
        samples = np.concatenate(batches)
        choices = sample_draws(self.sampler.seed, epoch, samples, 3) * [2 * self._padding + 1, 2 * self._padding + 1, 2]
        plan = torch.from_numpy(np.column_stack([samples, choices.astype(np.int64)])).to(self._device)
        for rows in plan.split([len(batch) for batch in batches]):
            chosen, top, left, flip = rows.T
            pixels = self._cropped(chosen, top, left, flip) if self._padding else self._pixels.index_select(0, chosen)
            images = _resized(pixels.to(torch.float32, memory_format=self._layout), self.size)
            yield images.mul_(self._scale).add_(self._shift), self._labels.index_select(0, chosen)

    def close(self) -> None:
        pass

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
    name: str, paths: Sequence[Path], preprocessing: Preprocessing, options: LoaderOptions, world: World, seed: int
) -> ImageData:
    """`name` is mnist, cifar10 or cifar100."""
    classes, train, val = _read(name, paths, preprocessing, options, world)
    final = stage_at(options.stages, options.last_epoch)

    def samplers(epoch: int) -> tuple[Sampler, Sampler]:
        dealing = (stage_at(options.stages, epoch).batch_size or options.batch_size, world.rank, world.size, seed)
        training = Sampler(len(train.labels), *dealing, max_steps=options.max_steps_per_epoch)
        return training, Sampler(len(val.labels), *dealing, train=False)

    def begin_epoch(epoch: int) -> None:
        stage = stage_at(options.stages, epoch)
        training.sampler, validation.sampler = samplers(epoch)
        training.size, validation.size = (
            stage.for_training(preprocessing).size,
            stage.for_validation(preprocessing).size,
        )

    training, validation = (
        ResidentImages(
            images, sampler, preprocessing, world.device, padding=padding, channels_last=options.channels_last
        )
        for images, sampler, padding in zip(
            (train, val), samplers(0), (CIFAR_PADDING * (name != "mnist"), 0), strict=True
        )
    )
    begin_epoch(options.last_epoch)
    log.info(
        f"Data: {len(train.labels):,} training and {len(val.labels):,} validation images in {len(classes)} classes, "
        "held on the device."
    )
    fingerprint = hashlib.sha256(train.labels.data).hexdigest()[:16]
    size = final.for_validation(preprocessing).size
    whole = Preprocessing(size, size, (1, 1), (1, 1), preprocessing.mean, preprocessing.std, preprocessing.exif_rotate)
    return ImageData(classes, whole, fingerprint, {"train": training, "val": validation}, begin_epoch)


def _read(
    name: str, paths: Sequence[Path], preprocessing: Preprocessing, options: LoaderOptions, world: World
) -> SmallSet:
    has_folders = len(paths) > 1 or os.path.isdir(find_splits(paths)[0]) or options.validation != Validation()
    if name != "mnist" and has_folders and not has_cifar_batches(name, paths[0]):
        classes, *sources = open_splits(paths, options.validation, world)
        whole = Preprocessing(CIFAR_SIZE, CIFAR_SIZE, exif_rotate=preprocessing.exif_rotate)
        return SmallSet(
            classes, *(_decode(source, whole, options.max_bad_share, world) for source in sources if source)
        )
    if len(paths) > 1 or options.validation != Validation():
        raise UserError(
            f"{name}'s files bring their own validation images. Give --data-dir one folder, without --val-split "
            "or --val-labels."
        )
    return read_mnist(paths[0], world) if name == "mnist" else read_cifar(name, paths[0], world)


def _decode(source: ImageSource, preprocessing: Preprocessing, max_bad_share: float, world: World) -> LabelledImages:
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
    return LabelledImages(
        *map(np.concatenate, zip(*(part for own in world.gather(parts) for part in own), strict=True))
    )


def _resized(images: torch.Tensor, size: int) -> torch.Tensor:
    if images.shape[2:] == (size, size):
        return images
    return nn.functional.interpolate(images, (size, size), mode="bilinear", antialias=True)
