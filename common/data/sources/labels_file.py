"""A flat folder of validation images with a file of their labels, as ImageNet is shipped."""

import logging
import os
import re
import unicodedata
from pathlib import Path, PurePosixPath

import numpy as np

from common.base.errors import UserError, first_few
from common.base.rows import Row, read_rows
from common.data.sources.index import EXTENSIONS, FolderIndex, image_names

log = logging.getLogger(__name__)

LABEL_FILES = ("LOC_val_solution.csv", "val_labels.csv", "val_labels.txt", "val_annotations.txt")
_BOXES = re.compile(r"( \d+){4}( .*)?$")  # Kaggle's follow the class in its own cell
_KAGGLE_DEPTH = 4  # its file lies above ILSVRC/Data/CLS-LOC/val


def index_flat_folder(root: Path, classes: list[str], labels_file: Path | None) -> FolderIndex:
    """Rows are a file, with or without folder and extension, and a class by its name or its position in `classes`."""
    names = image_names(root)
    labels_file = labels_file or _find_labels_file(root)
    sample_of = {key: sample for sample, name in enumerate(names) for key in (_key(Path(name).stem), _key(name))}

    def is_image(cell: str) -> bool:
        return cell.lower().endswith(EXTENSIONS)

    rows = read_rows(labels_file, lambda cells: _key(cells[0]) in sample_of or any(map(is_image, cells[:2])))
    if rows and all(cells[0].isdecimal() and len(cells) > 2 and is_image(cells[1]) for _, cells in rows):
        rows = [Row(where, cells[1:]) for where, cells in rows]  # without pandas' column of row numbers
    elif all(len(cells) == 2 and is_image(cells[1]) and not is_image(cells[0]) for _, cells in rows):
        rows = [Row(where, cells[::-1]) for where, cells in rows]
    named = [_BOXES.sub("", unicodedata.normalize("NFC", cells[1])) if len(cells) > 1 else "" for _, cells in rows]
    label_of, meaning = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}, "names"
    if all(name.isdecimal() for name in named) and not all(name in label_of for name in named):
        named = [name.lstrip("0") or "0" for name in named]
        if all(name.isdecimal() for name in classes):  # a spreadsheet has dropped the zeros in front
            label_of = {name.lstrip("0") or "0": label for label, name in enumerate(classes)}
        elif all(len(cells) == 2 for _, cells in rows):  # more columns of numbers could be one for each class
            label_of, meaning = {str(label): label for label in range(len(classes))}, "positions, from 0"

    labels = np.full(len(names), -1, np.int32)
    for (where, cells), name in zip(rows, named, strict=True):
        if len(cells) < 2 or (sample := sample_of.get(_key(cells[0]))) is None:
            raise UserError(f"{where}: expected the name of an image in {root} and its class, not {cells[0]!r}.")
        if name not in label_of:
            raise UserError(
                f"{where}: {cells[1]!r} is not a class. Give the name of a training folder ({first_few(classes, 3)}), "
                f"or in every row only the file and the class's position, from 0 to {len(classes) - 1}."
            )
        if labels[sample] not in (-1, label_of[name]):
            raise UserError(f"{where}: an earlier row gives {cells[0]} another class. Keep one of them.")
        labels[sample] = label_of[name]
    if unlabelled := [names[sample] for sample in np.flatnonzero(labels < 0)]:
        raise UserError(f"{labels_file} has no row for {first_few(unlabelled)}. Add rows, or move those images out.")
    log.info(f"Validation labels: {labels_file}, whose classes are read as {meaning}.")
    return FolderIndex.of(classes, labels, [os.fsencode(name) for name in names])


def _find_labels_file(root: Path) -> Path:
    for folder in [root, *root.absolute().parents][: _KAGGLE_DEPTH + 1]:
        for name in LABEL_FILES:
            if os.path.isfile(folder / name):
                return folder / name
    raise UserError(
        f"The images in {root} are not in class folders, so they need a file of labels. Give --val-labels FILE: "
        "Kaggle's LOC_val_solution.csv, or rows of a file and its class, such as `0001.jpg,cat`. "
        "Or hold out training images with --val-split 0.1."
    )


def _key(name: str) -> str:
    """macOS keeps the accents of a file's name apart from their letters, and editors do not."""
    return unicodedata.normalize("NFC", PurePosixPath(name.replace("\\", "/")).name)
