"""A flat folder of validation images with a file of their labels, as ImageNet is shipped."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np

from common.base.errors import UserError, first_few
from common.base.rows import Row, read_rows
from common.data.sources.index import EXTENSIONS, FolderIndex, image_names

log = logging.getLogger(__name__)

LABEL_FILES = ("LOC_val_solution.csv", "val_labels.csv", "val_labels.txt", "val_annotations.txt")
DEVKIT, GROUND_TRUTH = "ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_validation_ground_truth.txt"
_BOXES = re.compile(r"( \d+){4}( .*)?$")  # Kaggle's follow the class in its own cell
_KAGGLE_DEPTH = 4  # its file lies above ILSVRC/Data/CLS-LOC/val


def index_flat_folder(root: Path, classes: list[str], labels_file: Path | None) -> FolderIndex:
    """Rows are a file, with or without folder and extension, and a class by its name or its position in `classes`."""
    names = image_names(root)
    return FolderIndex.of(*flat_labels(names, root, classes, labels_file, root), [os.fsencode(name) for name in names])


def flat_labels(
    names: list[str], root: Path, classes: list[str] | None, labels_file: Path | None, beside: Path
) -> tuple[list[str], np.ndarray]:
    """The classes, and a label for each of the sorted `names`. A file that is not given is looked for from `beside`."""
    labels_file = labels_file or _find_labels_file(root, beside)
    sample_of = {key: sample for sample, name in enumerate(names) for key in map(file_key, (Path(name).stem, name))}
    if labels_file.name == GROUND_TRUTH or labels_file.name.endswith((".tar", ".tar.gz")):
        from common.data.sources.devkit import devkit_rows

        rows = _with_names(devkit_rows(labels_file, beside), names, labels_file, root)
    else:
        rows = read_label_rows(labels_file, sample_of.__contains__)
        if rows and all(len(cells) == 1 and not _is_image(cells[0]) for _, cells in rows):
            rows = _with_names(rows, names, labels_file, root)
            numbers = {cells[1] for _, cells in rows}
            if all(map(str.isdecimal, numbers)) and all(map(float, numbers)) and not numbers <= {*(classes or ())}:
                raise UserError(
                    f"{labels_file} has no class 0, so its numbers may be the IDs of ImageNet's devkit, which are not "
                    f"positions. Give --val-labels the whole {DEVKIT}, or rows of a file and its class."
                )
    for where, cells in rows:
        if len(cells) < 2 or file_key(cells[0]) not in sample_of:
            raise UserError(f"{where}: expected the name of an image in {root} and its class, not {cells[0]!r}.")
    classes, found, meaning = read_classes_of(rows, classes)
    labels = np.full(len(names), -1, np.int32)
    for (where, cells), label in zip(rows, found, strict=True):
        if labels[sample := sample_of[file_key(cells[0])]] not in (-1, label):
            raise UserError(f"{where}: an earlier row gives {cells[0]} another class. Keep one of them.")
        labels[sample] = label
    if unlabelled := [names[sample] for sample in np.flatnonzero(labels < 0)]:
        raise UserError(f"{labels_file} has no row for {first_few(unlabelled)}. Add rows, or move those images out.")
    log.info(f"Validation labels: {labels_file}, whose classes are read as {meaning}.")
    return classes, labels


def read_label_rows(labels_file: Path, is_known: Callable[[str], bool]) -> list[Row]:
    """With the file first and the class second. `is_known` takes the `file_key` of a cell."""
    rows = read_rows(labels_file, lambda cells: is_known(file_key(cells[0])) or any(map(_is_image, cells[:2])))
    if rows and all(cells[0].isdecimal() and len(cells) > 2 and _is_image(cells[1]) for _, cells in rows):
        return [Row(where, cells[1:]) for where, cells in rows]  # without pandas' column of row numbers
    if all(len(cells) == 2 and _is_image(cells[1]) and not _is_image(cells[0]) for _, cells in rows):
        return [Row(where, cells[::-1]) for where, cells in rows]
    return rows


def read_classes_of(rows: list[Row], classes: list[str] | None) -> tuple[list[str], list[int], str]:
    """The classes, which by default are those of the rows; each row's label; and how its class was read."""
    named = [_BOXES.sub("", unicodedata.normalize("NFC", cells[1])) for _, cells in rows]
    are_numbers = all(name.isdecimal() for name in named)
    classes = classes or sorted(set(named), key=lambda name: (float(name) if are_numbers else 0, name))
    label_of, meaning = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}, "names"
    if are_numbers and not all(name in label_of for name in named):
        named = [name.lstrip("0") or "0" for name in named]
        if all(name.isdecimal() for name in classes):  # a spreadsheet has dropped the zeros in front
            label_of = {name.lstrip("0") or "0": label for label, name in enumerate(classes)}
        elif all(len(cells) == 2 for _, cells in rows):  # more columns of numbers could be one for each class
            label_of, meaning = {str(label): label for label in range(len(classes))}, "positions, from 0"
    for (where, cells), name in zip(rows, named, strict=True):
        if name not in label_of:
            raise UserError(
                f"{where}: {cells[1]!r} is not a class. Give the name of a training folder ({first_few(classes, 3)}), "
                f"or in every row only the file and the class's position, from 0 to {len(classes) - 1}."
            )
    return classes, [label_of[name] for name in named], meaning


def _with_names(rows: list[Row], names: list[str], labels_file: Path, root: Path) -> list[Row]:
    if len(rows) != len(names):
        raise UserError(
            f"{labels_file} has {len(rows):,} classes without file names, and {root} has {len(names):,} images. "
            "Give a class for each image, in the order of their sorted names, or rows of a file and its class."
        )
    return [Row(where, [name, *cells]) for name, (where, cells) in zip(names, rows, strict=True)]


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(EXTENSIONS)


def _find_labels_file(root: Path, beside: Path) -> Path:
    folders = [beside, *beside.absolute().parents][: _KAGGLE_DEPTH + 1]
    files = [folder / name for folder in folders for name in LABEL_FILES] + [folder / DEVKIT for folder in folders[:2]]
    if found := next(filter(os.path.isfile, files), None):
        return found
    raise UserError(
        f"The images in {root} are not in class folders, so they need a file of labels. Give --val-labels FILE: "
        f"Kaggle's LOC_val_solution.csv, {DEVKIT}, or rows of a file and its class, such as `0001.jpg,cat`. "
        "Or hold out training images with --val-split 0.1."
    )


def file_key(name: str) -> str:
    """macOS keeps the accents of a file's name apart from their letters, and editors do not."""
    return unicodedata.normalize("NFC", PurePosixPath(name.replace("\\", "/")).name)
