"""MNIST and CIFAR, from their files to one uint8 tensor on the device, which is augmented a batch at a time."""

import copy
import gzip
import hashlib
import logging
import math
import os
import pickle
import socket
import struct
import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torchvision import datasets
from torchvision.datasets.utils import download_and_extract_archive

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.seeding import sample_draws
from common.data.image_data import ImageData, LoaderOptions, Validation
from common.data.loader import Batch, Loader
from common.data.pipeline.crops import Preprocessing, stage_at
from common.data.pipeline.feeder import BadFiles, Feeder
from common.data.pipeline.native import decode_batch
from common.data.sampler import Sampler
from common.data.sources.folders import ImageFolder, split_classes
from common.data.sources.index import PACK_INFO, ImageSource, visible_names
from common.data.sources.layout import is_pattern
from common.data.sources.names import describe_classes, labels_by_name, split_word
from common.data.sources.splits import open_splits
from common.data.trained_images import content_sample

log = logging.getLogger(__name__)

MAX_IDX_BYTES = 2**33
IDX_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "val": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
CIFAR = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
_IDX_FOLDERS = (".", "MNIST/raw", "FashionMNIST/raw", "raw")
_DOWNLOAD_TIMEOUT = 30
DOWNLOADS = Path("data")  # the one folder that a download may create
_OF_DOWNLOADS = {"MNIST", *(name for kind in CIFAR.values() for name in (kind.base_folder, kind.filename))}
MNIST_STATISTICS = ((0.1307,), (0.3081,))
CIFAR_STATISTICS = ((0.491, 0.482, 0.447), (0.247, 0.243, 0.262))
CIFAR_SIZE, CIFAR_PADDING = 32, 4
_Locate = Callable[[int], object]  # where the image with an index came from


class LabelledImages(NamedTuple):
    pixels: np.ndarray  # uint8: sample, channel, row, column
    labels: np.ndarray

    def subset(self, samples: np.ndarray) -> "LabelledImages":
        return LabelledImages(self.pixels[samples], self.labels[samples])

    def read(self, sample: int) -> bytes:
        return self.pixels[sample].tobytes()


class SmallSet(NamedTuple):
    classes: list[str]
    train: LabelledImages
    val: LabelledImages | None = None


def holds_own_images(name: str, paths: Sequence[Path], how: Validation) -> bool:
    """In any form that `open_splits` reads, as opposed to the files of MNIST or CIFAR."""
    if name == "mnist" or _cifar_folder(name, paths[0]):
        return False
    is_named = any(each == PACK_INFO or split_word(each) for each in visible_names(paths[0]) if "batch" not in each)
    is_file = os.path.isfile(paths[0]) or is_pattern(paths[0])
    is_split = how.split and not _OF_DOWNLOADS.issuperset(visible_names(paths[0]))
    return bool(len(paths) > 1 or how.labels_file or how.train_labels or is_split or is_named or is_file)


def home_of(name: str) -> Path:
    """Without --data: the working folder if the set is there, and else the folder for downloads."""
    is_here = _idx_folder(Path()) if name == "mnist" else _cifar_folder(name, Path()) or os.path.isdir("train")
    return Path() if is_here else DOWNLOADS


def read_mnist(root: Path, world: World, *, val: bool = True) -> SmallSet:
    """Or any set in its format, such as Fashion-MNIST."""
    if world.node_leader() == world.rank and not _idx_folder(root):
        wanted = ", ".join(f"{name}.gz" for pair in IDX_FILES.values() for name in pair)
        _download("mnist", root, f"put {wanted} from {datasets.MNIST.mirrors[0]} in {root.absolute()}")
    world.barrier()
    folder, splits = _idx_folder(root) or root, []
    for names in [*IDX_FILES.values()][: 1 + val]:
        images_file, labels_file = (_idx_file(folder, name) or folder / name for name in names)
        pixels, labels = read_idx(images_file, dimensions=3), read_idx(labels_file, dimensions=1)
        if len(pixels) != len(labels):
            raise UserError(
                f"{images_file} has {len(pixels):,} images, and {labels_file} {len(labels):,} labels. "
                "Use files of one data set."
            )
        splits.append(LabelledImages(pixels[:, None], labels.astype(np.int64)))
    classes = 1 + max(split.labels.max() for split in splits)
    return SmallSet([str(label) for label in range(classes)], *splits)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            file: Any = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or not 0 < math.prod(shape) <= MAX_IDX_BYTES:
                raise ValueError(f"expected a header of {dimensions} dimension(s) and at most {MAX_IDX_BYTES:,} bytes")
            content = bytearray()
            while len(content) <= math.prod(shape) and (piece := file.read(2**24)):
                content += piece
            if len(content) != math.prod(shape):
                raise ValueError(f"its header promises {math.prod(shape):,} bytes, and {len(content):,} follow")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"The idx file {path} is missing, cut short or damaged ({reason}). Fetch it again.") from error
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_cifar(name: str, root: Path, world: World, *, val: bool = True) -> SmallSet:
    kind = CIFAR[name]
    if world.node_leader() == world.rank and not _cifar_folder(name, root):
        _download(name, root, f"put {kind.url} in {root.absolute()}, or train/ and val/ folders of images")
    world.barrier()
    folder = _cifar_folder(name, root) or root
    (names,) = _read_pickle(folder / kind.meta["filename"], [kind.meta["key"]])
    classes = [label.decode() if isinstance(label, bytes) else str(label) for label in names]
    splits = []
    for files in (kind.train_list, kind.test_list)[: 1 + val]:
        batches = [_read_cifar_batch(folder / file, name, len(classes)) for file, _ in files]
        splits.append(LabelledImages(*map(np.concatenate, zip(*batches, strict=True))))
    return SmallSet(classes, *splits)


def _idx_file(folder: Path, name: str) -> Path | None:
    paths = (folder / f"{stem}{end}" for stem in (name, name.replace("-idx", ".idx")) for end in ("", ".gz"))
    return next((path for path in paths if os.path.isfile(path)), None)


def _idx_folder(root: Path) -> Path | None:
    """One with any of the files. Fetching the others could mix two data sets."""
    names = [name for pair in IDX_FILES.values() for name in pair]
    return next((root / part for part in _IDX_FOLDERS if any(_idx_file(root / part, name) for name in names)), None)


def _cifar_folder(name: str, root: Path) -> Path | None:
    kind = CIFAR[name]
    names = (kind.meta["filename"], kind.train_list[0][0])
    return next(
        (at for at in (root / kind.base_folder, root) if any(os.path.isfile(at / file) for file in names)), None
    )


def _download(name: str, root: Path, by_hand: str) -> None:
    """Only into a folder that is meant for it. Its score would otherwise stand for data that its user has mistyped."""
    if not os.path.isdir(root) and root.absolute() != DOWNLOADS.absolute():
        raise UserError(
            f"{root.absolute()} is no folder. Check the path. To have {name} downloaded there, create it. Or {by_hand}."
        )
    is_fetched = name in CIFAR and os.path.isfile(root / CIFAR[name].filename)  # and only to be unpacked
    if not is_fetched and (others := [each for each in visible_names(root) if each not in _OF_DOWNLOADS]):
        raise UserError(
            f"{root.absolute()} holds no {name}, but other files: {first_few(others, 4)}. To use a copy of yours, "
            f"{by_hand}. To have it downloaded, give --data an empty folder."
        )
    log.info(f"Found no {name} in {root.absolute()}, so it is downloaded.")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)  # a compute node's firewall may never answer
    try:
        if name in CIFAR:
            download_and_extract_archive(CIFAR[name].url, root, filename=CIFAR[name].filename, md5=CIFAR[name].tgz_md5)
        else:
            datasets.MNIST(root, download=True)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise UserError(
            f"Cannot download {name} ({reason}). On a machine that is online, {by_hand}; "
            "or name its folder with --data. To try the script without data, add --test."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _read_cifar_batch(path: Path, name: str, classes: int) -> LabelledImages:
    data, labels = _read_pickle(path, ["data", "labels" if name == "cifar10" else "fine_labels"])
    try:
        labels = np.array(labels, np.int64)
        if not 0 <= labels.min() <= labels.max() < classes:
            raise ValueError(f"its labels are not from 0 to {classes - 1}")
        pixels, count = data.to_numpy(), len(labels)
        if pixels.shape == (count, 32, 32, 3):
            pixels = pixels.transpose(0, 3, 1, 2)
        if pixels.shape not in ((count, 3072), (count, 3, 1024), (count, 3, 32, 32), (count * 3072,)):
            raise ValueError(f"its pixels have the shape {pixels.shape}, not {(count, 3072)}")
        return LabelledImages(np.ascontiguousarray(pixels).reshape(count, 3, 32, 32), labels)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is no batch of {name} ({error}). Fetch it again.") from error


def _read_pickle(path: Path, keys: Sequence[str]) -> list[Any]:
    try:
        with path.open("rb") as file:
            content = _PlainUnpickler(file, encoding="bytes").load()
        return [content[key] if key in content else content[key.encode()] for key in keys]
    except Exception as error:  # a damaged file can raise nearly anything
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"The CIFAR file {path} is missing, cut short or foreign ({reason}). Fetch it again."
        ) from error


class _Record:
    """Takes the place of a numpy array or dtype in a pickle, and keeps what it would be built from."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_numpy(self) -> np.ndarray:
        if self.state:
            _, shape, dtype, is_column_major, content = self.state
            order, axes = "F" if is_column_major else "C", []
        else:  # protocol 5, which lists the axes of a transposed array
            content, dtype, shape, order, *axes = self.arguments
        if dtype.arguments[0] not in ("u1", b"u1"):
            raise ValueError("its pixels are not uint8")
        array = np.frombuffer(content, np.uint8).reshape(shape, order="F" if order == "F" else "C")
        return array.transpose(*axes) if any(axes) else array


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Record
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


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
    split_of = None
    if "val" not in splits:
        everything, how = splits["train"], options.validation
        split_of, numbers = _fingerprint(everything), np.arange(len(everything.labels))
        kept, held = split_classes(everything.labels, numbers, how.split or 0, how.split_seed, paths[0])
        splits = {"train": everything.subset(kept), "val": everything.subset(held)}
        locate = _among(kept, locate)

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
    fingerprints = {split: _fingerprint(images) for split, images in splits.items()}
    size = loaders["val"].size
    whole = replace(preprocessing, size=size, val_resize=size, crop_area=(1, 1), crop_ratio=(1, 1))
    if val := sources.get("val"):
        loaders["val"].left_out = len(val.labels) - len(splits["val"].labels) + getattr(val, "left_out", 0)
    opened: dict[str, Loader] = {**loaders}
    if options.whole_val:
        opened["whole_val"] = whole_val = copy.copy(loaders["val"])
        whole_val.sampler = replace(whole_val.sampler, rank=0, world_size=1)
    files = tuple(source for source in [sources.get("train")] if isinstance(source, ImageFolder))
    samples = world.from_main(lambda: {split: content_sample(of, split) for split, of in (sources or splits).items()})
    known = fingerprints["val"], locate, files, sources.get("val"), samples
    return ImageData(classes, whole, fingerprints.get("train"), opened, begin_epoch, *known, split_of)


def _fingerprint(images: LabelledImages) -> str:
    return hashlib.sha256(images.labels.data).hexdigest()[:16]


def _among(samples: np.ndarray, locate: _Locate) -> _Locate:
    return lambda index: locate(int(samples[index]))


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
    if len(paths) > 1 or options.validation.labels_file:
        raise UserError(f"{name}'s files bring their own validation images. Give one folder, without --val-labels.")
    read = read_mnist if name == "mnist" else partial(read_cifar, name)
    found, *parts = read(paths[0], world, val=not options.validation.split)  # a split leaves the test images unread
    classes = options.classes or found
    splits = {
        split: LabelledImages(images.pixels, labels_by_name(found, images.labels, classes, paths[0]))
        for split, images in zip(("train", "val"), parts, strict=True)
        if images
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
        (pixels, labels), bad = decode_batch(feeder, 0, samples)
        feeder.bad_files.add(bad)
        parts.append((pixels.numpy(), labels.numpy()))
    if unreadable := feeder.bad_files.tally(world):
        log.warning(f"{len(unreadable)} of {count:,} images cannot be read, and are left out.")
    columns = zip(*(part for own in world.gather(parts) for part in own), strict=True)
    kept = np.delete(np.arange(count), list(feeder.bad_files.reasons))
    return LabelledImages(*map(np.concatenate, columns)), _among(kept, source.path)


def _resized(images: torch.Tensor, size: int, interpolation: str) -> torch.Tensor:
    if images.shape[2:] == (size, size):
        return images
    images = nn.functional.interpolate(images, (size, size), mode=interpolation, antialias=True)
    return images.clamp_(0, 255) if interpolation == "bicubic" else images  # which overshoots at edges
