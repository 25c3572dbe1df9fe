"""From folders of images to a pair of loaders."""

import io
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from common.base.distributed import World
from common.base.errors import UserError
from common.data.image_data import ImageData, LoaderOptions, Validation
from common.data.pipeline.cache import open_cache
from common.data.pipeline.crops import Preprocessing, Stage, from_first_epoch, stage_at
from common.data.pipeline.encoded import orientation
from common.data.pipeline.feeder import BadFiles, Feeder
from common.data.pipeline.native import NativeLoader
from common.data.sampler import Sampler
from common.data.sources.folders import ImageFolder
from common.data.sources.index import ImageSource
from common.data.sources.layout import find_splits
from common.data.sources.names import describe_classes
from common.data.sources.splits import Splits, open_splits
from common.data.trained_images import content_sample

if TYPE_CHECKING:  # a run imports only the loader that it uses
    from common.data.pipeline.dali import DaliLoader

log = logging.getLogger(__name__)

_PROBED_FOR_ROTATION = 50


def image_loader(feeder: Feeder, world: World, options: LoaderOptions) -> "DaliLoader | NativeLoader":
    device, workers, channels_last = world.device, options.workers, options.channels_last
    if options.dali or options.dali_cpu:
        from common.data.pipeline.dali import DaliLoader

        return DaliLoader(
            feeder,
            device,
            workers,
            channels_last=channels_last,
            decode_on_cpu=options.dali_cpu,
            largest_batch=options.largest_batch,
            dtype=options.dtype,
        )
    return NativeLoader(feeder, device, workers, channels_last=channels_last, pin=options.pin_memory)


@contextmanager
def open_image_data(
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    options: LoaderOptions,
    world: World,
    seed: int,
) -> Iterator[ImageData]:
    """`paths` is a folder that holds `train/` and `val/`, or those two, or tar files, or an HDF5 file."""
    current = final = stage_at(options.stages, options.last_epoch)

    @cache
    def splits_of(train_suffix: str, val_suffix: str) -> Splits:
        roots = _with_suffixes(paths, train_suffix, val_suffix, world)
        return open_splits(
            roots, options.validation, world, train=options.train, val=options.val, classes=options.classes
        )

    @cache
    def bad_files_of(source: ImageSource) -> BadFiles:
        return BadFiles(len(source.labels), options.max_bad_share)

    def feeders_of(stage: Stage) -> dict[str, Feeder]:
        stage_classes, train, val = splits_of(stage.train_suffix, stage.val_suffix)
        if stage_classes != splits.classes:
            raise UserError(
                f"The folders for epoch {stage.epoch} have other classes than the last ones. Even them out."
            )
        dealing, feeders = (stage.batch_size or options.batch_size, world.rank, world.size, seed), {}
        if train:
            sampler = Sampler(
                len(train.labels), *dealing, max_steps=options.max_steps_per_epoch, repeats=options.repeats
            )
            files = file_cache if train is splits.train else None
            training = stage.for_training(preprocessing)
            feeder = Feeder(train, sampler, training, files, options.augmentation, bad_files_of(train))
            feeders["train"] = replace(feeder, views=options.views, indices=options.indices, draft=options.draft)
        if val:
            sampler = Sampler(len(val.labels), *dealing, train=False)
            feeders["val"] = Feeder(val, sampler, stage.for_validation(preprocessing), bad_files=bad_files_of(val))
            if options.whole_val:
                feeders["whole_val"] = replace(feeders["val"], sampler=replace(sampler, rank=0, world_size=1))
        return feeders

    def begin_epoch(epoch: int) -> None:
        nonlocal current
        current = stage_at(options.stages, epoch)
        for name, feeder in feeders[current].items():
            loaders[name].use(feeder)

    def locate(index: int) -> object:
        return feeders[current]["train"].folder.path(index)

    splits = splits_of(final.train_suffix, final.val_suffix)
    if options.detects_rotation and world.from_main(lambda: _has_rotated_photos(splits.train or splits.val)):
        preprocessing = replace(preprocessing, exif_rotate=True)
    with ExitStack() as stack:
        file_cache = None
        if options.cached_files and splits.train:
            file_cache = stack.enter_context(closing(open_cache(splits.train, options.cached_files, world)))
        feeders = {stage: feeders_of(stage) for stage in from_first_epoch(options.stages)}  # checks every stage now
        loaders = {
            name: stack.enter_context(closing(image_loader(feeder, world, options)))
            for name, feeder in feeders[final].items()
        }
        for name in loaders.keys() - {"train"}:
            loaders[name].left_out = getattr(splits.val, "left_out", 0)
        named = {"training": splits.train, "validation": splits.val}
        sizes = " and ".join(f"{len(source.labels):,} {name}" for name, source in named.items() if source)
        log.info(f"Data: {sizes} images in {len(splits.classes)} classes, {_loader_name(options, world)}.")
        log.info(describe_classes(splits.classes))
        _mention_small_pack([stage["train"] for stage in feeders.values() if "train" in stage])
        sources = dict.fromkeys(stage["train"].folder for stage in feeders.values() if "train" in stage)
        fingerprint = "".join(source.fingerprint() for source in sources) or None
        how, val_fingerprint = final.for_validation(preprocessing), splits.val.fingerprint() if splits.val else None
        files = tuple(source for source in sources if isinstance(source, ImageFolder))
        samples = world.from_main(
            lambda: {split: content_sample(getattr(splits, split), split) for split in ("train", "val")}
        )
        known = val_fingerprint, locate, files, splits.val, samples
        yield ImageData(splits.classes, how, fingerprint, {**loaders}, begin_epoch, *known)


def _with_suffixes(paths: Sequence[Path], train_suffix: str, val_suffix: str, world: World) -> Sequence[Path]:
    def extended(path: Path, suffix: str) -> Path:
        """`-sz/160` lengthens the folder's name, and `160` is a folder inside it."""
        return Path(f"{path}{suffix}") if os.path.isdir(f"{path}{suffix}") else path / suffix.lstrip("/")

    if not (train_suffix or val_suffix):
        return paths
    train_paths, val_paths = ([extended(path, suffix) for path in paths] for suffix in (train_suffix, val_suffix))
    train, val = find_splits(train_paths, Validation(), world).train, find_splits(val_paths, Validation(), world).val
    return [train.path if train else train_paths[0] / "train", val.path if val else val_paths[-1] / "val"]


def _has_rotated_photos(source: ImageSource | None) -> bool:
    if not isinstance(source, ImageFolder):
        return False
    probes, rotated = range(0, len(source.labels), max(1, len(source.labels) // _PROBED_FOR_ROTATION)), 0
    for sample in probes:
        with suppress(Exception), Image.open(io.BytesIO(source.read(sample))) as image:  # loaders report bad files
            rotated += orientation(image) > 1
    if rotated > 1:
        log.info(
            f"{rotated} of {len(probes)} images looked at are stored on their side, as phones do, so this run turns "
            "photos upright. --no-exif-rotate leaves them as they are."
        )
    return rotated > 1


def _mention_small_pack(feeders: list[Feeder]) -> None:
    for feeder in sorted(feeders, key=lambda feeder: -feeder.preprocessing.size):
        side, size = (getattr(feeder.folder, "pack", None) or {}).get("short_side"), feeder.preprocessing.size
        if side and side < size:
            log.warning(
                f"This pack was shrunk to a shorter side of {side}, so crops of {size} pixels are all enlarged. "
                f"Pack the original data with --short-side {size} or more."
            )
            return


def _loader_name(options: LoaderOptions, world: World) -> str:
    if not (options.dali or options.dali_cpu):
        return "through the native loader"
    on_gpu = world.device.type == "cuda" and not options.dali_cpu
    return f"through DALI, decoding on the {'GPU' if on_gpu else 'CPU'}"
