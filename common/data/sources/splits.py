"""From the paths of --data to the training and the validation images, with their labels."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.folders import Folder, ImageFolder, NoLabels, hold_out, in_class_folders
from common.data.sources.index import EXTENSIONS, ImageSource, find_hdf5
from common.data.sources.layout import LAYOUT, Layout, find_splits, narrowed
from common.data.sources.names import SPLIT_OF, in_order, require_distinct, split_word
from common.data.trained_images import overlap

if TYPE_CHECKING:
    from common.data.sources.labels import LabelTable

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    classes: list[str]
    train: ImageSource | None
    val: ImageSource | None


def open_splits(
    paths: Sequence[Path],
    how: Validation,
    world: World,
    *,
    train: bool | None = True,
    val: bool | None = True,
    classes: list[str] | None = None,
    layout: Layout | None = None,
) -> Splits:
    """A split that is False does not have to exist, and one that is None is opened if it does.

    With `classes`, a trained model's, the labels follow those.
    """
    if len(paths) == 1 and (file := find_hdf5(paths[0])):
        from common.data.sources.hdf5 import open_hdf5

        classes, *both = open_hdf5(file, how, classes)
        return Splits(classes, None if train is False else both[0], None if val is False else both[1])
    reader = _Reader(paths, layout or find_splits(paths, how, world), how, world)
    classes, train_images, val_images = reader.read(train, val, classes)
    if train_images:
        counts = np.bincount(train_images.labels, minlength=len(classes))
        if empty := [classes[label] for label in np.flatnonzero(counts == 0)]:
            log.warning(f"These classes have no training images, but keep their labels: {first_few(empty)}.")
    if train_images and val_images and not how.split:
        world.from_main(partial(require_apart, train_images, val_images))
    if val_images and how.unseen:
        kept = world.from_main(partial(how.unseen, val_images))
        val_images = val_images.subset(kept) if len(kept) < len(val_images.labels) else val_images
    return Splits(classes, train_images, val_images)


def require_apart(train: ImageFolder, val: ImageFolder) -> None:
    if len(both := overlap(train, val)[0]):
        raise UserError(
            f"{len(both):,} of the {len(val.labels):,} validation images are training images too, "
            f"so their score would be too high: {first_few(map(val.path, both[:3]))}. Give other validation images, "
            "or in their place hold some out with --val-split 0.1."
        )


class _Reader:
    """All ranks call its methods together. A split is listed only when it is needed."""

    def __init__(self, paths: Sequence[Path], layout: Layout, how: Validation, world: World) -> None:
        self._paths, self._layout, self._how, self._world = paths, layout, how, world
        self._images, self._table = cache(self._images_in), cache(self._table_of)

    def read(
        self, wants_train: bool | None, wants_val: bool | None, known: list[str] | None
    ) -> tuple[list[str], ImageFolder | None, ImageFolder | None]:
        how, layout = self._how, self._layout
        if wants_train is None:
            wants_train = bool(layout.train)
        may_lack_val = wants_val is None and wants_train and not (how.is_chosen or len(self._paths) == 2)
        wants_val = bool(layout.val or self._marks_validation()) if may_lack_val else wants_val is not False
        is_all_scored = not (wants_train or layout.is_named or how.split or how.train_labels)
        if wants_train and wants_val and not (layout.val or how.split or how.train_labels):  # before a long listing
            place = self._require(layout.train, "training")
            if not (layout.is_named or place.is_archived or "train" in place.folders):
                raise UserError(f"Found no training folder: looked for {place.path.absolute() / 'train'}.\n{LAYOUT}")
            if not place.has_images:
                self._images(place)  # which says so
            self._require(None, "validation")
        train = self._training(known) if wants_train or how.split else None
        classes = known or (train.index.classes if train else None if is_all_scored else self._training_classes())
        val = None
        if train and how.split:
            if layout.val:
                log.info(f"--val-split holds out training images, so {layout.val} is not used.")
            train, val = hold_out(train, how.split, how.split_seed, by_position=how.by_position)
        elif wants_val:
            try:
                val = self._validation(layout.train if is_all_scored else layout.val, classes)
            except NoLabels:
                if not may_lack_val:
                    raise
                log.info(f"{layout.val} has no labels, and is not used.")
        if val and not classes:
            self._require_classes(val, is_named=True)
        if val and (not classes or (not known and val.are_numbers and classes == [*map(str, range(len(classes)))])):
            classes = max(classes or [], val.index.classes, key=len)  # up to either split's largest label
        assert classes
        classes = in_order(classes, how.class_order) if how.class_order and not known else classes
        train, val = (images and images.labelled_as(classes) for images in (train if wants_train else None, val))
        return classes, train, val if wants_val else None

    def _training(self, classes: list[str] | None) -> ImageFolder:
        how, place = self._how, self._require(self._layout.train, "training")
        if how.train_labels:
            images = self._listed(place, how.train_labels, "train", classes)
        else:
            images = place.samples or self._in_class_folders(narrowed(place, "train", classes, how))
        if not classes:
            self._require_classes(images, is_named=self._layout.is_named or bool(how.train_labels))
        return images

    def _training_classes(self) -> list[str] | None:
        """Validation may lack some. But to evaluate, the training images need not be there."""
        place = self._layout.train
        if not (place and place.exists):
            return None
        if self._how.train_labels or place.samples:
            return self._training(None).index.classes
        return narrowed(place, "train", None, self._how).folders or None

    def _marks_validation(self) -> bool:
        """Whether the training table has a column of splits with such rows."""
        place, file = self._layout.train, self._how.train_labels
        if not (file and place and place.exists):
            return False
        self._images(place)  # all ranks list them, before rank 0 alone reads the table
        return self._world.from_main(lambda: self._table(place, file).has_validation)

    def _validation(self, place: Folder | None, classes: list[str] | None) -> ImageFolder:
        how = self._how
        if how.train_labels and (how.labels_file or self._marks_validation()):
            place = self._require(place.top if place else self._layout.train, "validation")
            return self._listed(place, how.labels_file or how.train_labels, "val", classes)
        place = self._require(place, "validation")
        if samples := place.samples:
            if how.labels_file:
                raise UserError(f"The samples in {place} have labels of their own. Leave out --val-labels.")
            return samples
        place = narrowed(place, "val", classes, how)
        images = self._images(place)
        loose = np.flatnonzero(images.labels < 0)
        if not how.labels_file and 2 * len(loose) <= len(images.labels):
            return self._in_class_folders(place)
        if not len(loose):
            raise UserError(
                f"--val-labels is for images that lie directly in {place}, and there are none. If its folders are "
                "classes, leave the flag out. Otherwise name the images' own folder: --data TRAIN VAL."
            )
        from common.data.sources.labels import find_labels_file, flat_labels

        if not (file := how.labels_file or self._world.from_main(partial(find_labels_file, place.beside))):
            raise NoLabels(
                f"The images in {place} are not in class folders, so they need a file of labels. Give --val-labels "
                "FILE: Kaggle's LOC_val_solution.csv, ImageNet's devkit, or rows of a file and its class, such as "
                "`0001.jpg,cat`. Or hold out training images with --val-split 0.1."
            )
        if nested := len(images.labels) - len(loose):
            log.warning(f"{nested:,} image(s) in the folders within {place} are not used.")
        flat = images.subset(loose)
        _, classes, labels = self._world.from_main(partial(flat_labels, flat, file, place.beside, classes, how))
        return replace(flat.with_labels(classes, labels), left_out=nested)

    def _in_class_folders(self, place: Folder) -> ImageFolder:
        how, images = self._how, self._images(place)
        if 2 * np.count_nonzero(images.labels < 0) > len(images.labels) and not (how.as_released and place.folders):
            raise UserError(
                f"The images in {place} are not in class folders, and have no labels. Give --train-labels FILE, with "
                f"rows of a file and its class, or --label-key FIELD for a field of a shard's .json files.\n{LAYOUT}"
            )
        if (how.label_key or how.file_key) and not (how.train_labels or how.labels_file or place.is_archived):
            raise UserError("--label-key and --file-key are for tables and shards, not class folders. Leave them out.")
        root = place.path.resolve()
        if how.run_folder and any(how.run_folder.is_relative_to(root / name) for name in place.folders):
            raise UserError(
                f"The run folder {how.run_folder} lies among the class folders, and would count as a class. "
                f"Remove it, and give an --output-dir outside {place.path.absolute()}."
            )
        if not how.as_released:
            if place.may_be_parts:
                raise UserError(
                    f"The numbered folders in {place} may be classes, or parts of a set whose labels are in its other "
                    "files. Give --label-key the field of its .json files. If the folders are classes, extract it."
                )
            require_distinct(images.index.classes, place)
        return in_class_folders(images, is_strict=not how.as_released)

    def _listed(self, place: Folder, file: Path, split: str, classes: list[str] | None) -> ImageFolder:
        """Their names leave out a folder that all share, so that --data may be that folder or one above."""
        images = self._images(place)

        def trained() -> np.ndarray:
            return self._table(place, self._how.train_labels).labels("train", classes).samples

        samples, found, labels = self._world.from_main(lambda: self._table(place, file).labels(split, classes, trained))
        folder = os.path.commonpath([os.path.dirname(images.index.name(sample)) for sample in samples.tolist()])
        return images.subset(samples, f"{os.fsdecode(folder)}/" if folder else "").with_labels(found, labels)

    def _table_of(self, place: Folder, file: Path) -> "LabelTable":
        """A path that leads nowhere is tried from the data's folder, so that the two can move together."""
        from common.data.sources.labels import LabelTable

        found = next(filter(os.path.exists, (file, place.beside / file, place.beside.parent / file)), file)
        return LabelTable(found, self._images(place), self._how)

    def _images_in(self, place: Folder) -> ImageFolder:
        images = place.images()
        if self._how.as_released:
            names = (images.index.name(sample).lower() for sample in range(len(images.labels)))
            endings = tuple(map(str.encode, EXTENSIONS))
            if not (is_usual := np.fromiter((name.endswith(endings) for name in names), bool)).all():
                images = images.subset(np.flatnonzero(is_usual))
        if not len(images.labels):
            raise NoLabels(f"Found no images that Pillow reads in {place.path.absolute()}.\n{LAYOUT}")
        return images

    def _require(self, place: Folder | None, purpose: str) -> Folder:
        if place and (place.is_archived or place.exists):
            return place
        if missing := [path for path in self._paths if place and path == place.path]:
            problem = "is a file" if os.path.isfile(missing[0]) else "does not exist"
            raise UserError(f"Found no {purpose} folder: {missing[0].absolute()} {problem}. Check the path.")
        fix = "Give --data TRAIN VAL, hold out some with --val-split 0.1, or list some with --val-labels FILE.\n"
        where = first_few((path.absolute() for path in self._paths), 3)
        raise UserError(f"Found no {purpose} images in {where}. {fix * (purpose == 'validation')}{LAYOUT}")

    def _require_classes(self, images: ImageFolder, *, is_named: bool) -> None:
        """Refuse what gives a score, but cannot be meant. Unless it `is_named` as a split, its folders may be some."""
        classes, root = images.classes_with_images, images.root
        by_folder = not (self._how.train_labels or images.are_numbers or self._how.as_released)
        inner = _subfolders(images) if by_folder else {}
        if len(classes) == 1:
            deeper = sorted(inner.get(classes[0], ()))
            fix = f"If the classes are in {root / classes[0]} ({first_few(deeper)}), point --data there."
            raise UserError(
                f"{root} has images of one class only, {first_few(classes)}, so any model would score 100%. "
                + (fix if len(deeper) > 1 else "Give each class a folder or a label of its own.")
            )
        fix = "Give the folders that hold the class folders: --data TRAIN VAL."
        if len(splits := [name for name in classes if name.lower() in SPLIT_OF]) > 1:  # `train` alone may be a class
            raise UserError(f"{root} holds splits, not classes: {first_few(splits)}. {fix}")
        for name, folders in inner.items():
            if len({SPLIT_OF[word] for word in map(str.lower, folders) if word in SPLIT_OF}) > 1:
                raise UserError(
                    f"{root / name} holds splits ({first_few(sorted(folders))}), which would be trained on together. "
                    "Give --data that folder, or if it is a class, lay the data out as DIR/train/CLASS."
                )
        nested = {name: frozenset(folders) for name, folders in inner.items() if len(folders) > 1}
        are_alike = len(nested) == len(classes) and frozenset.intersection(*nested.values()) in nested.values()
        if not (is_named or root.absolute().name.lower() in SPLIT_OF) and (are_alike or any(map(split_word, nested))):
            raise UserError(
                f"The folders in {root} may be classes or splits, since they hold folders too: {first_few(nested)}. "
                f"If they are classes, move them all into a folder named train. Otherwise: {fix}"
            )


def _subfolders(images: ImageFolder) -> dict[str, set[str]]:
    """Of each class folder, from a sample of its images."""
    found: dict[str, set[str]] = {}
    for sample in range(0, len(images.labels), 1 + len(images.labels) // 20_000):
        parts = os.fsdecode(images.index.name(sample)).split("/")
        if len(parts) > 2 and parts[0] == images.index.classes[images.labels[sample]]:
            found.setdefault(parts[0], set()).add(parts[1])
    return found
