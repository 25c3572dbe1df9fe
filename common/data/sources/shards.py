"""Training and validation images from tar files. docs/shards.md describes the layouts."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.folders import ImageFolder, hold_out, open_train_folder, open_val_folder
from common.data.sources.shard_files import UNNAMED, Shards, all_files, find_shards
from common.data.sources.tables import find_table, open_table, require_two_classes
from common.data.sources.tar_layouts import Tars
from common.data.sources.tar_members import SIDE_IMAGE

log = logging.getLogger(__name__)

_NAMING = (
    "A word in a tar file's name (train-0001.tar, imagenet_val.tar), its folder, or a folder within it gives its "
    "split. Or give the two as --data TRAIN VAL, with patterns in quotes."
)


def open_tar_images(paths: Sequence[Path], world: World, classes: list[str]) -> tuple[ImageFolder, np.ndarray]:
    """All images in tar files, of any split. Each has its position in `classes`, or -1 if nothing gives it one."""
    if not (shards := world.from_main(lambda: all_files(paths))).files:
        raise UserError(f"Found no tar files in {first_few(paths)}. Check the path.")
    tars = Tars.open(shards, None, world)
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    if not tars.listing.is_labelled:
        images = tars.images

        def by_folder(sample: int) -> int:
            names = [*Path(os.fsdecode(images.index.name(sample))).parts[:-1]]
            names.append(shards.files[images.places["tar"][sample]].stem)
            return next((label_of[n] for name in names if (n := unicodedata.normalize("NFC", name)) in label_of), -1)

        return images, np.array([*map(by_folder, range(len(images.labels)))])
    images = tars.images.subset(np.flatnonzero(tars.images.labels != SIDE_IMAGE))
    if names := shards.agreed("classes"):
        known = {number: label_of.get(unicodedata.normalize("NFC", name), -1) for number, name in enumerate(names)}
    else:  # as in `TarSplits._matched`
        are_names = all(name.isdecimal() for name in classes)
        known = {int(name) if are_names else label: label for label, name in enumerate(classes)}
    return images, np.array([known.get(number, -1) for number in images.labels.tolist()])


class TarSplits:
    """All ranks call its methods together. A split's files are listed only when it is needed."""

    def __init__(self, paths: Sequence[Path], validation: Validation, world: World) -> None:
        self._paths, self._validation, self._world = paths, validation, world
        self._found = found = world.from_main(lambda: find_shards(paths))
        label_key = None if validation.train_labels else validation.label_key  # it then names a table's column

        @cache
        def tars(split: str) -> Tars:
            shards = found[split]
            assert isinstance(shards, Shards)
            return Tars.open(shards, label_key, world)

        self._tars = tars

    def has(self, split: str) -> bool:
        return self._place(split) is not None

    def open(
        self, train: bool, val: bool, classes: list[str] | None
    ) -> tuple[list[str], ImageFolder | None, ImageFolder | None]:
        validation, known = self._validation, classes
        train_images = val_images = None
        if train or validation.split:
            train_images = self._labelled("train", known, self._require("train"))
        elif not classes and self._training_tells_classes():
            train_images = self._labelled("train", None, self._require("train"))
        if train_images and not classes:
            require_two_classes(train_images)
        classes = classes or (train_images.index.classes if train_images else None)
        if train_images and validation.split:
            if "val" in self._found:
                log.warning("--val-split holds out training images, so the validation files are not used.")
            train_images, val_images = hold_out(
                train_images, validation.split, validation.split_seed, by_position=validation.by_position
            )
        elif val:
            place = self._require("val", may_be_unnamed=not train)
            val_images = self._labelled("val", classes, place)
            if not classes:
                require_two_classes(val_images)
            if not known and (not classes or (self._has_numbers(place) and self._has_numbers(self._place("train")))):
                classes = max(classes or [], val_images.index.classes, key=len)  # up to either split's largest label
        assert classes
        val_place = self._place("train") if validation.split else self._place("val", may_be_unnamed=True)
        return (
            classes,
            self._matched(train_images, self._place("train"), classes) if train_images and train else None,
            self._matched(val_images, val_place, classes) if val_images and val else None,
        )

    def _place(self, split: str, may_be_unnamed: bool = False) -> str | None:
        """The key in `_found` of the files that hold the split."""
        if split in self._found:
            return split
        if split == "val" and self._validation.train_labels and self._validation.labels_file:
            return self._place("train")  # two tables share the images
        other = next((key for key in (UNNAMED, "train") if key in self._found), None)
        if other is None or isinstance(self._found[other], Path):
            return None
        inner = self._tars(other).inner_splits()
        return (
            other
            if split in inner or (other == UNNAMED and not inner and (split == "train" or may_be_unnamed))
            else None
        )

    def _require(self, split: str, may_be_unnamed: bool = False) -> str:
        if (place := self._place(split, may_be_unnamed)) is None:
            kind, fix = ("training", "") if split == "train" else ("validation", " With none, add --val-split 0.1.")
            raise UserError(f"Found no {kind} images in {first_few(self._paths, 3)}. {_NAMING}{fix}")
        return place

    def _training_tells_classes(self) -> bool:
        """Validation may lack some classes. But to evaluate, the training files need not be there."""
        train, val = self._found.get("train"), self._found.get("val")
        if isinstance(val, Shards) and val.agreed("classes"):
            return False
        if isinstance(train, Shards):
            return self._world.from_main(lambda: all(file.exists() for file in train.files))
        return train is not None or (val is None and self.has("val") and self.has("train"))

    def _labelled(self, split: str, classes: list[str] | None, place: str) -> ImageFolder:
        validation, world, found = self._validation, self._world, self._found[place]
        labels_file = validation.train_labels if split == "train" else validation.labels_file
        if labels_file and validation.train_labels:
            table = find_table(labels_file, found if isinstance(found, Path) else found.files[0].parent)
            if isinstance(found, Path):
                return open_table(found, split, table, classes, validation.label_key, world)
            return self._tars(place).from_table(split, classes, table, validation.label_key, world)
        if not isinstance(found, Path):
            return self._tars(place).labelled(split, classes, labels_file, world)
        if split == "val" and classes:
            return open_val_folder(found, classes, world, labels_file)
        return open_train_folder(found, world)

    def _has_numbers(self, place: str | None) -> bool:
        return place is not None and isinstance(self._found[place], Shards) and self._tars(place).has_numbers

    def _matched(self, images: ImageFolder, place: str | None, classes: list[str]) -> ImageFolder:
        """Bare numbers are read as in a file of labels: as names if the classes are numbers, and else as positions."""
        if images.index.classes == classes or not self._has_numbers(place):
            return images.labelled_as(classes)
        if all(name.isdecimal() for name in classes):
            spelled = {name.lstrip("0") or "0": name for name in classes}
            names = [spelled.get(number, number) for number in images.index.classes]
            return images.with_labels(names, images.labels).labelled_as(classes)
        if np.max(images.labels) >= len(classes):
            raise UserError(
                f"{images.root} has labels up to {np.max(images.labels)}, but there are {len(classes):,} classes, "
                f"counted from 0: {first_few(classes)}. Give --data shards of those classes."
            )
        log.warning(
            f"The labels in {images.root} are bare numbers, and are read as positions among the classes, from 0: "
            f"{first_few(classes)}. If the shards count in another order, the score is wrong."
        )
        return images.with_labels(classes, images.labels)
