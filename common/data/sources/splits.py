"""From the paths of --data to the training and the validation images."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.archives import holds_tars
from common.data.sources.classes import check_classes, labels_by_name
from common.data.sources.folders import (
    ImageFolder,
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
from common.data.sources.trained_images import overlap

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    classes: list[str]
    train: ImageSource | None
    val: ImageSource | None


def open_splits(
    paths: Sequence[Path],
    validation: Validation,
    world: World,
    *,
    train: bool = True,
    val: bool = True,
    classes: list[str] | None = None,
) -> Splits:
    """A split that is not asked for does not have to exist. With `classes`, a trained model's, labels follow those."""
    if world.from_main(lambda: holds_tars(paths, validation)):
        from common.data.sources.shards import TarSplits

        splits = Splits(*TarSplits(paths, validation, world).open(train, val, classes))
    elif len(paths) == 1 and (file := find_hdf5(paths[0])):
        return _open_hdf5(file, validation, train, val, classes)
    elif validation.train_labels:
        from common.data.sources.tables import open_table_splits

        splits = Splits(*open_table_splits(paths, validation, world, train, val, classes))
    else:
        splits = _open_folders(paths, validation, world, train, val, classes)
    if splits.train:
        counts = np.bincount(splits.train.labels, minlength=len(splits.classes))
        if empty := [splits.classes[label] for label in np.flatnonzero(counts == 0)]:
            log.warning(f"These classes have no training images, but keep their labels: {first_few(empty)}.")
    return _held_out(splits, validation, world)


def _held_out(splits: Splits, validation: Validation, world: World) -> Splits:
    """With only validation images that nothing has trained on."""
    train, val = splits.train, splits.val
    if not isinstance(val, ImageFolder):
        return splits
    if isinstance(train, ImageFolder) and not validation.split:
        world.from_main(lambda: require_apart(train, val))
    if validation.unseen and len(kept := world.from_main(partial(validation.unseen, val))) < len(val.labels):
        return splits._replace(val=val.subset(kept))
    return splits


def require_apart(train: ImageFolder, val: ImageFolder) -> None:
    if len(both := overlap(train, val)[0]):
        raise UserError(
            f"{len(both):,} of the {len(val.labels):,} validation images are training images too, "
            f"so their score would be too high: {first_few(map(val.path, both[:3]))}. Give other validation images, "
            "or in their place hold some out with --val-split 0.1."
        )


def _open_hdf5(file: Path, validation: Validation, train: bool, val: bool, classes: list[str] | None) -> Splits:
    if validation.is_chosen:
        raise UserError(f"{file} has its own validation images. Leave out --val-split and --val-labels.")
    if validation.train_labels or validation.label_key:
        raise UserError(f"{file} has its own labels. Leave out --train-labels and --label-key.")
    images = Hdf5Images(file, "train"), Hdf5Images(file, "val")
    numbers = [str(label) for label in range(1 + max(split.labels.max() for split in images))]
    if len(numbers) == 1 and not classes:
        raise UserError(f"Every label in {file} is 0, so any model would score 100%. Convert the data again.")
    for split in images:
        split.labels = labels_by_name(numbers, split.labels, classes or numbers, file)
    return Splits(classes or numbers, images[0] if train else None, images[1] if val else None)


def _open_folders(
    paths: Sequence[Path], validation: Validation, world: World, train: bool, val: bool, classes: list[str] | None
) -> Splits:
    if validation.label_key:
        raise UserError(
            "--label-key is for WebDataset shards and for --train-labels, not for class folders. Leave it out."
        )

    def open_classes(root: Path) -> ImageFolder:
        folder = open_train_folder(root, world)
        if classes:
            return folder.labelled_as(classes)
        world.from_main(lambda: check_classes(root, folder.classes_with_images))
        return folder

    train_root, val_root = find_splits(paths)
    if validation.split:
        if has_bare_classes(paths):
            train_root = paths[0]
        elif os.path.isdir(val_root):
            log.warning(f"--val-split holds out training images, so {val_root} is not used.")
        elif len(paths) == 1 and (others := [name for name in class_names(paths[0]) if name != train_root.name]):
            log.warning(f"The classes are those in {train_root}, so these folders are not used: {first_few(others)}.")
        train_folder, val_folder = hold_out(
            open_classes(train_root), validation.split, validation.split_seed, by_position=validation.by_position
        )
        splits = Splits(train_folder.index.classes, train_folder if train else None, val_folder if val else None)
    else:
        folder = open_classes(train_root) if train else None
        names = folder.index.classes if folder else classes or _classes_to_score(train_root, val_root, world)
        splits = Splits(names, folder, open_val_folder(val_root, names, world, validation.labels_file) if val else None)
    return splits


def _classes_to_score(train_root: Path, val_root: Path, world: World) -> list[str]:
    """The training folder's if there is one, since validation may lack some."""
    root = val_root if os.path.isdir(val_root) and not os.path.isdir(train_root) else train_root
    if not (names := read_classes(root, world)):
        raise UserError(
            f"{root} has no class folders, so the classes and their order are unknown. "
            f"Make a folder for each in {train_root}. They may be empty."
        )
    world.from_main(lambda: check_classes(root, names))
    return names
