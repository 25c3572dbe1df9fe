"""Held out means never trained on, also by the run whose weights a launch starts from or scores."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.cli.evaluated import config_of_weights
from common.cli.own import own_data
from common.data.image_data import ImageData, Validation
from common.data.sources.folders import ImageFolder
from common.data.sources.index import CACHE_ERRORS
from common.data.sources.splits import open_splits
from common.data.sources.trained_images import TrainedImages
from common.run.config import folder_near, located
from common.run.loop import Run
from common.run.runfolder import RunFolder

log = logging.getLogger(__name__)


def trained_images(weights: Path) -> TrainedImages | None:
    """Of the run that a folder or a file is from, and of those that it started from. None if that is unknown."""
    file = weights / "weights.pt" if weights.is_dir() else weights
    if not (config := config_of_weights(file)):
        return None
    folder, flags = RunFolder(folder_near(file)), config["flags"]
    with suppress(*CACHE_ERRORS):
        return TrainedImages.load(folder.trained_on)
    # Without that record, the run's flags may still lead to its images.
    if "classes" not in config or not flags.get("data") or own_data(flags["data"]):
        return None
    paths = [located(config, path) for path in flags["data"]]
    if flags.get("dataset", "imagenet") != "imagenet" and not _holds_image_files(paths, flags):
        return None
    table = flags.get("train_labels") and located(config, flags["train_labels"])
    how = {"by_position": not config.get("val_split_by_name", True), "label_key": flags.get("label_key")}
    validation = Validation(None, flags.get("val_split"), flags.get("split_seed", 0), train_labels=table, **how)
    with suppress(UserError):
        if isinstance(train := open_splits(paths, validation, World(), val=False).train, ImageFolder):
            return TrainedImages.of(train)
    return None


def _holds_image_files(paths: list[Path], flags: Mapping[str, Any]) -> bool:
    """As opposed to the files of MNIST or CIFAR, which bring their own split."""
    return bool(len(paths) > 1 or flags.get("val_split") or flags.get("train_labels") or (paths[0] / "train").is_dir())


class Ancestry:
    """What this launch's first weights have trained on. Only rank 0 knows the images."""

    def __init__(self, args: argparse.Namespace, run: Run) -> None:
        self._args, self._run, self._source = args, run, run.restored_from or args.init_from
        self._trained: TrainedImages | None = None
        self._config: Mapping[str, Any] = {}
        if self._source and run.world.is_main:
            self._config = run.earlier or config_of_weights(self._source)
            self._trained = trained_images(self._source)

    def unseen(self, val: ImageFolder) -> np.ndarray:
        """The validation images that count."""
        is_seen = self._trained.among(val) if self._trained else np.zeros(len(val.labels), bool)
        if not is_seen.any():
            return np.flatnonzero(~is_seen)
        examples = first_few(map(val.path, np.flatnonzero(is_seen)[:3]))
        problem = f"{self._source} has trained on {is_seen.sum():,} of {len(is_seen):,} validation images"
        if self._args.val_split and self._split == (self._args.val_split, self._args.split_seed) and not is_seen.all():
            log.info(f"{problem}, which new files have moved across the split. They are not scored: {examples}.")
            return np.flatnonzero(~is_seen)
        raise UserError(f"{problem}, such as {examples}, so their score would be too high. {self._fix}")

    def check_datasets(self, data: ImageData) -> None:
        """A user's own Datasets need not have files, but --split-seed decides their `random_split`."""
        is_same_code = self._config.get("flags", {}).get("data") == [*map(str, self._args.data)]
        is_other_split = self._split[1] != self._args.split_seed
        if is_same_code and is_other_split and self._config.get("val_fingerprint") != data.val_fingerprint:
            raise UserError(
                f"{self._source} has trained on samples that --split-seed {self._args.split_seed} holds out, so their "
                f"score would be too high. Give its --split-seed {self._split[1]}."
            )

    def record(self, training: Sequence[ImageFolder]) -> None:
        """Have the run keep these and its own training images, for the runs that start from it."""
        if training or self._trained:
            self._run.add_file(self._run.folder.trained_on, partial(self._write, training))

    def _write(self, training: Sequence[ImageFolder], file: BinaryIO) -> None:
        reduce(or_, [*map(TrainedImages.of, training), *filter(None, [self._trained])]).save(file)

    @property
    def _split(self) -> tuple[float | None, int]:
        flags = self._config.get("flags", {})
        return flags.get("val_split"), flags.get("split_seed", 0)

    @property
    def _fix(self) -> str:
        if self._split[0]:
            return "Give that run's --val-split {} --split-seed {}, or other validation images.".format(*self._split)
        return "Validate on images that it has not seen, such as that run's own validation images."
