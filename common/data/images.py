"""From folders of images to a pair of loaders."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.data.cache import open_cache
from common.data.crops import Preprocessing
from common.data.dali import DaliLoader
from common.data.feeder import Feeder
from common.data.folders import find_splits, open_train_folder, open_val_folder, read_classes
from common.data.loader import Loader
from common.data.native import NativeLoader
from common.data.sampler import Sampler
from common.distributed import World
from common.errors import first_few

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int  # for each rank
    workers: int = 4
    dali: bool = False
    dali_cpu: bool = False
    channels_last: bool = False
    pin_memory: bool = True
    cached_files: int = 0
    max_steps_per_epoch: int | None = None
    train: bool = True  # a split that is not needed does not have to exist
    val: bool = True
    whole_val: bool = False  # one more loader, which gives every rank all validation images


@dataclass(frozen=True)
class ImageData:
    classes: list[str]
    preprocessing: Preprocessing
    fingerprint: str | None  # of the training files
    loaders: dict[str, Loader]

    @property
    def train(self) -> Loader:
        return self.loaders["train"]

    @property
    def val(self) -> Loader:
        return self.loaders["val"]

    def example(self, device: torch.device) -> torch.Tensor:
        """An input of the right shape."""
        return torch.zeros(1, 3, self.preprocessing.size, self.preprocessing.size, device=device)

    def describe(self) -> dict[str, Any]:
        """What someone needs to know to use the trained model."""
        return {"classes": self.classes, "preprocessing": asdict(self.preprocessing)}


def image_loader(feeder: Feeder, world: World, options: LoaderOptions) -> Loader:
    device, workers, channels_last = world.device, options.workers, options.channels_last
    if options.dali or options.dali_cpu:
        return DaliLoader(feeder, device, workers, channels_last=channels_last, decode_on_cpu=options.dali_cpu)
    return NativeLoader(feeder, device, workers, channels_last=channels_last, pin=options.pin_memory)


@contextmanager
def open_image_data(
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    options: LoaderOptions,
    world: World,
    seed: int,
) -> Iterator[ImageData]:
    """`paths` is a folder that holds `train/` and `val/`, or those two."""
    train_root, val_root = find_splits(paths)
    train_folder = open_train_folder(train_root, world) if options.train else None
    classes = train_folder.index.classes if train_folder else read_classes(train_root, world)
    val_folder = open_val_folder(val_root, classes, world) if options.val else None
    dealing = (options.batch_size, world.rank, world.size, seed)
    loaders = {}
    with ExitStack() as stack:
        if train_folder:
            counts = np.bincount(train_folder.index.labels, minlength=len(classes))
            if empty := [classes[label] for label in np.flatnonzero(counts == 0)]:
                log.warning(f"These classes have no training images, but keep their labels: {first_few(empty)}.")
            cache = None
            if options.cached_files:
                cache = stack.enter_context(closing(open_cache(train_folder, options.cached_files, world)))
            sampler = Sampler(len(train_folder.index), *dealing, max_steps=options.max_steps_per_epoch)
            feeder = Feeder(train_folder, sampler, preprocessing, cache)
            loaders["train"] = stack.enter_context(closing(image_loader(feeder, world, options)))
        if val_folder:
            feeder = Feeder(val_folder, Sampler(len(val_folder.index), *dealing, train=False), preprocessing)
            loaders["val"] = stack.enter_context(closing(image_loader(feeder, world, options)))
        if val_folder and options.whole_val:
            feeder = Feeder(val_folder, Sampler(len(val_folder.index), options.batch_size, train=False), preprocessing)
            loaders["whole_val"] = stack.enter_context(closing(image_loader(feeder, world, options)))
        splits = {"training": train_folder, "validation": val_folder}
        sizes = " and ".join(f"{len(folder.index):,} {name}" for name, folder in splits.items() if folder)
        log.info(f"Data: {sizes} images in {len(classes)} classes, {_loader_name(options, world)}.")
        fingerprint = train_folder.index.fingerprint() if train_folder else None
        yield ImageData(classes, preprocessing, fingerprint, loaders)


def _loader_name(options: LoaderOptions, world: World) -> str:
    if not (options.dali or options.dali_cpu):
        return "through the native loader"
    on_gpu = world.device.type == "cuda" and not options.dali_cpu
    return f"through DALI, decoding on the {'GPU' if on_gpu else 'CPU'}"
