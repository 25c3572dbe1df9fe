"""From the paths of --data to the training and the validation images."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.sources.folders import (
    find_splits,
    has_bare_classes,
    hold_out,
    open_train_folder,
    open_val_folder,
    read_classes,
)
from common.data.sources.hdf5 import Hdf5Images, find_hdf5
from common.data.sources.index import class_names
from common.data.sources.source import ImageSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    """Where validation images come from, if not from class folders of their own."""

    labels_file: Path | None = None
    split: float | None = None  # the share of the training images to hold out
    split_seed: int = 0


class Splits(NamedTuple):
    classes: list[str]
    train: ImageSource | None
    val: ImageSource | None


def open_splits(
    paths: Sequence[Path], validation: Validation, world: World, *, train: bool = True, val: bool = True
) -> Splits:
    """A split that is not asked for does not have to exist."""
    if len(paths) == 1 and (file := find_hdf5(paths[0])):
        if validation != Validation():
            raise UserError(f"{file} has its own validation images. Leave out --val-split and --val-labels.")
        images = Hdf5Images(file, "train"), Hdf5Images(file, "val")
        classes = [str(label) for label in range(1 + max(split.labels.max() for split in images))]
        return Splits(classes, images[0] if train else None, images[1] if val else None)

    train_root, val_root = find_splits(paths)
    if validation.split:
        if has_bare_classes(paths):
            train_root = paths[0]
        elif os.path.isdir(val_root):
            log.warning(f"--val-split holds out training images, so {val_root} is not used.")
        elif len(paths) == 1 and (others := [name for name in class_names(paths[0]) if name != train_root.name]):
            log.warning(f"The classes are those in {train_root}, so these folders are not used: {first_few(others)}.")
        train_folder, val_folder = hold_out(
            open_train_folder(train_root, world), validation.split, validation.split_seed
        )
        splits = Splits(train_folder.index.classes, train_folder if train else None, val_folder if val else None)
    else:
        folder = open_train_folder(train_root, world) if train else None
        classes = folder.index.classes if folder else read_classes(train_root, world)
        splits = Splits(
            classes, folder, open_val_folder(val_root, classes, world, validation.labels_file) if val else None
        )
    if splits.train:
        counts = np.bincount(splits.train.labels, minlength=len(splits.classes))
        if empty := [splits.classes[label] for label in np.flatnonzero(counts == 0)]:
            log.warning(f"These classes have no training images, but keep their labels: {first_few(empty)}.")
    return splits
