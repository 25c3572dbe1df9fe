"""Held out means never trained on, also by the runs whose weights a launch uses."""

import argparse
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.cli.inherited import config_of_weights
from common.cli.own import own_data
from common.data.image_data import ImageData, Validation
from common.data.sources.folders import ImageFolder
from common.data.sources.index import CACHE_ERRORS
from common.data.sources.layout import is_pattern
from common.data.sources.names import split_word
from common.data.sources.splits import open_splits
from common.data.trained_images import TrainedImages, overlap
from common.run.config import folder_near, located
from common.run.folder import RunFolder
from common.run.loop import Run

log = logging.getLogger(__name__)


def trained_images(weights: Path, moved_to: Sequence[Path] = ()) -> TrainedImages | None:
    """Of the run that a folder or a file is from, and of those that it started from. None if that is unknown."""
    file = weights / "weights.pt" if weights.is_dir() else weights
    if not (config := config_of_weights(file)):
        return None
    with suppress(*CACHE_ERRORS):
        return TrainedImages.load(RunFolder(folder_near(file)).trained_on)
    # Without that record, the run's flags may still lead to its images.
    if "classes" not in config or not (data := config["flags"].get("data")) or own_data(data):
        return None
    paths = [located(config, path) for path in data]
    if os.path.exists(paths[0]) or is_pattern(paths[0]):
        return _as_its_flags_say(config, paths, is_moved=False)
    for elsewhere in (moved_to, [path.parent for path in moved_to if split_word(path.name)][:1]):
        if elsewhere and (trained := _as_its_flags_say(config, elsewhere, is_moved=True)):
            return trained
    log.warning(f"{weights} has no record of its training images, and {paths[0]} is gone. Score none of them.")
    return None


def _as_its_flags_say(config: Mapping[str, Any], paths: Sequence[Path], *, is_moved: bool) -> TrainedImages | None:
    """Data that `is_moved` must prove to be the run's, by its validation images."""
    flags = config["flags"]
    how = Validation(
        flags.get("val_labels") and located(config, flags["val_labels"]),
        flags.get("val_split"),
        flags.get("split_seed", 0),
        by_position=not config.get("val_split_by_name", True),
        train_labels=flags.get("train_labels") and located(config, flags["train_labels"]),
        label_key=flags.get("label_key"),
        file_key=flags.get("file_key"),
        as_released="lenient readers" in config.get("former_rules", ()),
    )
    if (dataset := flags.get("dataset", "imagenet")) != "imagenet":
        from common.data.resident import holds_own_images

        if not holds_own_images(dataset, paths, how):
            return None
    train = val = None
    with suppress(UserError):
        classes, train, _ = open_splits(paths, how, World(), val=False)
        val = open_splits(paths, how, World(), train=False, classes=classes).val
    is_its_own = not is_moved or (val and val.fingerprint() == config.get("val_fingerprint"))
    if not (isinstance(train, ImageFolder) and is_its_own):
        return None
    trained = TrainedImages.of(train)
    return trained.without_copies_in(val, _copies(train, val)) if isinstance(val, ImageFolder) else trained


def _copies(train: ImageFolder, val: object) -> np.ndarray:
    return overlap(train, val)[1] if isinstance(val, ImageFolder) else np.zeros(0, int)


class _Ancestor(NamedTuple):
    source: Path
    config: Mapping[str, Any]
    trained: TrainedImages | None

    @property
    def split(self) -> tuple[float | None, int]:
        return self.config["flags"].get("val_split"), self.config["flags"].get("split_seed", 0)


class Ancestry:
    """The runs that this launch continues, starts from or learns from, as from a teacher. Only rank 0 knows them."""

    def __init__(self, args: argparse.Namespace, run: Run) -> None:
        self._args, self._run = args, run
        sources = [run.restored_from] if run.restored_from else run.settings.named_paths.values()
        configs = {source: config_of_weights(source) for source in sources if run.world.is_main}
        self._ancestors = [
            _Ancestor(path, config, trained_images(path, args.data or ())) for path, config in configs.items() if config
        ]

    def unseen(self, val: ImageFolder) -> np.ndarray:
        """The validation images that count."""
        is_unseen = np.ones(len(val.labels), bool)
        for ancestor in self._ancestors:
            is_its_own = ancestor.config.get("val_fingerprint") == val.fingerprint()
            if ancestor.trained and (is_seen := ancestor.trained.among(val, across_packs=not is_its_own)).any():
                self._require_same_split(ancestor, val, is_seen)
                is_unseen &= ~is_seen
        return np.flatnonzero(is_unseen)

    def check_datasets(self, data: ImageData) -> None:
        """A user's own Datasets need not have files, but --split-seed decides their `random_split`."""
        for ancestor in self._ancestors:
            is_same_code = ancestor.config["flags"].get("data") == [*map(str, self._args.data)]
            is_other_split = ancestor.split[1] != self._args.split_seed
            if is_same_code and is_other_split and ancestor.config.get("val_fingerprint") != data.val_fingerprint:
                raise UserError(
                    f"{ancestor.source} has trained on samples that --split-seed {self._args.split_seed} holds out, so "
                    f"their score would be too high. Give its --split-seed {ancestor.split[1]}."
                )

    def check_small_set(self, data: ImageData) -> None:
        """MNIST's and CIFAR's own images have no names, so only the same --val-split is known to be unseen."""
        for ancestor in self._ancestors:
            is_same_set = data.split_of in (ancestor.config.get("split_of"), ancestor.config.get("train_fingerprint"))
            if is_same_set and ancestor.split != (self._args.val_split, self._args.split_seed):
                share, seed = ancestor.split
                fix = f"Give its --val-split {share} --split-seed {seed}, or leave" if share else "Leave"
                raise UserError(
                    f"{ancestor.source} has trained on images that this --val-split holds out, so their score would "
                    f"be too high. {fix} out --val-split, to score the test images."
                )

    def record(self, data: ImageData) -> None:
        """Have the run keep their training images and its own, for the runs that start from it."""
        run, training, val = self._run, data.training_files, data.validation_files
        theirs = [ancestor.trained for ancestor in self._ancestors if ancestor.trained]
        copies = _copies(training[-1], val) if training and run.world.is_main else np.zeros(0, int)
        if len(copies):
            run.record(validation_copies=len(copies))
            run.warn(
                f"{len(copies):,} validation image(s) are copies of training images, so the score is too high, and the "
                f"report says so: {first_few(map(val.path, copies[:3]))}. Remove them from one split."
            )

        def write(file: BinaryIO) -> None:
            trained = reduce(or_, [*map(TrainedImages.of, training), *theirs])
            (trained.without_copies_in(val, copies) if len(copies) else trained).save(file)

        if training or theirs:
            run.add_file(run.folder.trained_on, write)

    def _require_same_split(self, ancestor: _Ancestor, val: ImageFolder, is_seen: np.ndarray) -> None:
        """Only then are there few of them, which new files have moved across."""
        examples = first_few(map(val.path, np.flatnonzero(is_seen)[:3]))
        problem = f"{ancestor.source} has trained on {is_seen.sum():,} of {len(is_seen):,} validation images"
        share, seed = ancestor.split
        is_same_split = share and (share, seed) == (self._args.val_split, self._args.split_seed)
        if not is_same_split or is_seen.all():
            fix = f"Give that run's --val-split {share} --split-seed {seed}, or" if share else "Give"
            raise UserError(
                f"{problem}, such as {examples}, so their score would be too high. {fix} images that it has not seen."
            )
        log.info(f"{problem}, which new files have moved across the split. They are not scored: {examples}.")
