"""Training images that a table lists: a Kaggle-style CSV for a flat folder, or a list of paths."""

import csv
import logging
import os
import unicodedata
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.rows import Row, read_lines
from common.data.image_data import Validation
from common.data.sources.folders import (
    TRAIN_NAMES,
    VAL_NAMES,
    ImageFolder,
    find_splits,
    hold_out,
    open_val_folder,
)
from common.data.sources.index import FolderIndex, image_names, load_index
from common.data.sources.labels_file import file_key, read_classes_of, read_label_rows
from common.data.sources.shard_files import split_name

log = logging.getLogger(__name__)

_HEADER_ROWS = 5


def open_table_splits(
    paths: Sequence[Path], validation: Validation, world: World, train: bool, val: bool, classes: list[str] | None
) -> tuple[list[str], ImageFolder | None, ImageFolder | None]:
    assert validation.train_labels
    val_root = find_splits(paths)[1]
    train_images = val_images = None
    if train or validation.split or not classes:
        table = find_table(validation.train_labels, paths[0])
        train_images = open_table(paths[0], "train", table, classes, validation.label_key, world)
        if not classes:
            require_two_classes(train_images)
        classes = train_images.index.classes
    if train_images and validation.split:
        train_images, val_images = hold_out(train_images, validation.split, validation.split_seed)
    elif val and validation.labels_file:
        table = find_table(validation.labels_file, paths[-1])
        val_images = open_table(paths[-1], "val", table, classes, validation.label_key, world)
    elif val and not os.path.isdir(val_root):
        raise UserError(
            f"Found no validation folder: looked for {val_root.absolute()}. Hold out training images with "
            "--val-split 0.1, or list the validation images in a second table with --val-labels FILE."
        )
    elif val:
        val_images = open_val_folder(val_root, classes, world)
    return classes, train_images if train else None, val_images if val else None


def find_table(table: Path, folder: Path) -> Path:
    """A path that leads nowhere is tried from the data's folder, so that the two can move together."""
    return next((path for path in (table, folder / table, folder.parent / table) if os.path.exists(path)), table)


def open_table(
    root: Path, split: str, table: Path, classes: list[str] | None, column: str | None, world: World
) -> ImageFolder:
    """The images at any depth under `root` that have a row."""

    def chosen() -> ImageFolder:
        nested = load_index(root)
        names = [*map(os.fsencode, image_names(root)), *map(nested.name, range(len(nested)))]
        names.sort(key=lambda name: os.fsdecode(name).split("/"))
        everything = ImageFolder(root, FolderIndex.of([], np.zeros(len(names), np.int32), names))
        samples, found, labels = table_labels(everything, split, table, classes, column)
        return everything.subset(samples, common_folder(everything, samples)).with_labels(found, labels)

    return world.from_main(chosen)


def table_labels(
    images: ImageFolder, split: str, table: Path, classes: list[str] | None, column: str | None
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """The samples that have a row, the classes, and those samples' labels. The order of the rows does not matter."""
    paths = [_parts(os.fsdecode(images.index.name(sample))) for sample in range(len(images.index))]
    by_name: dict[str, list[int]] = {}
    for sample, path in enumerate(paths):
        for key in (path[-1], path[-1].rpartition(".")[0]):
            by_name.setdefault(key, []).append(sample)

    rows = _named_column(table, column, by_name) or read_label_rows(table, by_name.__contains__)
    if not rows:
        raise UserError(f"{table} has no rows. It needs one for each image, such as `0001.jpg,cat`.")
    if all(len(cells) == 1 and len(_parts(cells[0])) > 1 for _, cells in rows):  # the class is the folder
        rows = [Row(where, [cells[0], _parts(cells[0])[-2]]) for where, cells in rows]
    elif wide := next((row for row in rows if len(row.cells) > 2), None):
        if split == "train":
            raise UserError(
                f"{wide.where} has {len(wide.cells)} columns. Name the one that holds the class with --label-key, "
                "as the header spells it."
            )
        log.info(f"{wide.where} has {len(wide.cells)} columns, and the second is taken for the class.")
    samples = [_sample_of(row, paths, by_name, split, images.root) for row in rows]
    _require_one_split(rows, [paths[sample] for sample in samples])
    classes, labels, meaning = read_classes_of(rows, classes)
    _warn_of_near_twins(classes, table)
    label_of: dict[int, int] = {}
    for (where, cells), sample, label in zip(rows, samples, labels, strict=True):
        if label_of.setdefault(sample, label) != label:
            raise UserError(f"{where}: an earlier row gives {cells[0]} another class. Keep one of them.")
    log.info(
        f"{'Training' if split == 'train' else 'Validation'} labels: {table}, whose classes are read as {meaning}. "
        f"It lists {len(label_of):,} of the {len(paths):,} images in {images.root}."
    )
    chosen = sorted(label_of)
    return np.array(chosen), classes, np.array([label_of[sample] for sample in chosen], np.int32)


def common_folder(images: ImageFolder, samples: np.ndarray) -> str:
    """Names leave it out, so that the fingerprint is the same whether --data is that folder or one above."""
    folder = os.path.commonpath([os.path.dirname(images.index.name(sample)) for sample in samples.tolist()])
    return f"{os.fsdecode(folder)}/" if folder else ""


def require_two_classes(images: ImageFolder) -> None:
    if len(names := images.classes_with_images) < 2:
        raise UserError(
            f"{images.root} has images of one class only, {first_few(names)}, so any model would score 100%. "
            "Check where the labels come from."
        )


def _named_column(table: Path, column: str | None, by_name: dict[str, list[int]]) -> list[Row]:
    """Rows of file and class, if a header has the column, which by default is `label`."""
    lines = read_lines(table)
    for number, (_, line) in enumerate(lines[:_HEADER_ROWS]):
        for delimiter in ",;|\t":
            header = [cell.lower() for cell in _cells(line, delimiter)]
            if (name := (column or "label").lower()) in header and len(header) > 1:
                rows = [Row(where, _cells(text, delimiter)) for where, text in lines[number + 1 :] if text[0] != "#"]
                return _two_columns([row for row in rows if any(row.cells)], header.index(name), by_name)
    if column:
        raise UserError(f"{table} has no column {column!r}. Give --label-key a name from its header.")
    return []


def _two_columns(rows: list[Row], label: int, by_name: dict[str, list[int]]) -> list[Row]:
    def matches(place: int) -> tuple[int, int]:
        """Row numbers may happen to be names of images too, so of equal columns the later one is taken."""
        return sum(file_key("".join(cells[place : place + 1])) in by_name for _, cells in rows[:1000]), place

    columns = max((len(cells) for _, cells in rows[:1]), default=0)
    file = max((place for place in range(max(columns, 2)) if place != label), key=matches)
    return [
        Row(where, [cell for cell in cells[file : file + 1] + cells[label : label + 1] if cell] or [""])
        for where, cells in rows
    ]


def _cells(line: str, delimiter: str) -> list[str]:
    """With the empty ones, which keep the columns in their places."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [line[:200]]


def _sample_of(row: Row, paths: list[list[str]], by_name: dict[str, list[int]], split: str, root: Path) -> int:
    """A row may have fewer folders than the image's path under `root`, or more in front, but no other ones."""
    where, cells = row
    *folders, name = _parts(cells[0])
    shared = {sample: min(len(folders), len(paths[sample]) - 1) for sample in by_name.get(name, ())}
    fitting = [sample for sample, n in shared.items() if not n or paths[sample][-1 - n : -1] == folders[-n:]]
    if not fitting and len(cells) > 1:
        raise UserError(f"{where}: there is no image {cells[0]!r} in {root}. Bring it back, or remove the row.")
    if len(cells) < 2:
        raise UserError(f"{where}: expected the name of an image in {root} and its class, not {cells[0]!r}.")
    if len(fitting) == 1:
        return fitting[0]
    words = TRAIN_NAMES if split == "train" else VAL_NAMES

    def fit(sample: int) -> tuple[int, bool, list[bool]]:
        """Kaggle's sets often have a `1.jpg` in both `train_images/` and `test_images/`."""
        path = paths[sample]
        return shared[sample], path[:-1] == folders, [word in "/".join(path[:-1]).lower() for word in words]

    best = max(map(fit, fitting))
    if len(fitting := [sample for sample in fitting if fit(sample) == best]) > 1:
        raise UserError(
            f"{where}: {cells[0]!r} could be {first_few(('/'.join(paths[sample]) for sample in fitting), 3)}. "
            "Give the rows their folders and extensions, or point --data at the images' own folder."
        )
    return fitting[0]


def _require_one_split(rows: list[Row], found: list[list[str]]) -> None:
    """If `train/1.jpg` is missing, the row `1.jpg` must not give its class to `test/1.jpg`."""
    folders = [
        path[0] if len(path) > 1 and len(_parts(row.cells[0])) == 1 else ""
        for row, path in zip(rows, found, strict=True)
    ]
    named = {folder: split_name(folder) for folder in set(folders)}
    is_test = (named[folder] == "test" for folder in folders)
    if any(word in TRAIN_NAMES for word in named.values()) and (row := next(compress(rows, is_test), None)):
        raise UserError(
            f"{row.where}: {row.cells[0]!r} is only among the test images, unlike the other rows. Bring the training "
            "image back, or remove the row. If it means the test image, give the row its folder."
        )


def _parts(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..")] or [""]


def _warn_of_near_twins(classes: list[str], table: Path) -> None:
    """Typed labels vary, unlike the names of folders."""
    spelled: dict[str, str] = {}
    for name in classes:
        if (first := spelled.setdefault(name.casefold().strip(" ."), name)) != name:
            log.warning(f"{first!r} and {name!r} in {table} count as two classes. If they are one, spell them alike.")
