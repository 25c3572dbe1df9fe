"""Hugging Face's parquet files as a source for `pack`. Only whole row groups can be read, so no loader takes them."""

import errno
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from common.base.errors import UserError, first_few, importing
from common.data.sources.labels import SPLIT_HEADER, as_labels, splits_in
from common.data.sources.layout import Layout
from common.data.sources.names import MAX_LABEL, choose_splits
from common.data.sources.tables import Row, Table
from common.data.sources.tars import TarFolder

log = logging.getLogger(__name__)


def find_parquet(layout: Layout) -> dict[str, list[Path]]:
    """The files of each split, or nothing if the data is of another kind."""
    found = {split: place for split, place in {"train": layout.train, "val": layout.val}.items() if place}
    files = {split: place.tars.shards.files for split, place in found.items() if isinstance(place, TarFolder)}
    kinds = {file.suffix for split in files.values() for file in split}
    return files if len(files) == len(found) and kinds == {".parquet"} else {}


def open_parquet(
    files: dict[str, list[Path]], label_key: str | None, file_key: str | None
) -> tuple[list[str], dict[str, "ParquetImages"]]:
    """The classes, and the rows of each split that have a label."""
    splits = {split: ParquetImages(paths, label_key or "label", file_key) for split, paths in files.items()}
    named = {file: names for images in splits.values() for file, names in images.class_names.items()}
    first, classes = next(iter(named.items()))
    if other := next((file for file, names in named.items() if names != classes), None):
        raise UserError(f"{first} and {other} name other classes. Give the files of one data set.")
    for split, images in [*splits.items()]:
        splits |= _by_column_of_splits(images, split, is_alone=len(files) == 1)
    for split, images in [*splits.items()]:
        splits[split] = images.subset(np.array([_is_label(value, first) for value in images.values], bool))
        if left_out := len(images.values) - len(splits[split].values):
            log.info(f"{left_out:,} {split} row(s) have a negative label or none, and are left out.")
    # As a test split whose labels are secret.
    if not (splits := {split: images for split, images in splits.items() if images.values}):
        raise UserError(f"No row of {first} has a label. Name another column with --label-key.")
    values = [value for images in splits.values() for value in images.values]
    if all(isinstance(value, str) for value in values):
        classes, labels, _ = as_labels(values, None, first, lambda _: f"{first} or its fellows")
    elif all(isinstance(value, int) for value in values) and max(values) < (len(classes) or MAX_LABEL + 1):
        classes, labels = classes or [*map(str, range(max(values) + 1))], np.array(values, np.int32)
    else:
        raise UserError(
            f"The labels of {first} and its fellows are neither all names nor all numbers of classes. "
            "Name another column with --label-key."
        )
    for images in splits.values():
        images.labels, labels = np.split(labels, [len(images.values)])
    return classes, splits


def _by_column_of_splits(images: "ParquetImages", split: str, *, is_alone: bool) -> dict[str, "ParquetImages"]:
    """Their rows of that `split`. Training files that come alone may hold validation rows too."""
    table, (column, words) = images.table, splits_in(images.table)
    if column is None:
        return {}
    chosen = choose_splits(words, table.path)
    if split not in chosen:
        raise UserError(
            f"The column {table.name(column)} of {table.path} marks no row as {split}. Correct or remove it."
        )
    chosen = chosen if is_alone and split == "train" else {split: chosen[split]}
    unused = sum(word not in chosen.values() for word in words)
    log.info(f"{table.path}: the column {table.name(column)} gives the splits. Not used: {unused:,} row(s) of others.")
    return {name: images.subset(np.array(words) == word) for name, word in chosen.items()}


class ParquetImages:
    """`open_parquet` sets `labels`, since the classes depend on both splits."""

    def __init__(self, files: list[Path], label_column: str, file_key: str | None) -> None:
        self.labels = np.zeros(0, np.int32)
        self.values: list[Any] = []
        self.class_names: dict[Path, list[str]] = {}
        self.table = Table(files[0], [], [], 0)  # of the columns that may hold splits
        self._groups: list[tuple[Path, str, int]] = []  # a file, its column of images, and a row group
        places: list[tuple[int, int]] = []
        for file in files:
            with _opened(file) as table:
                image_column, self.class_names[file] = _columns(table.schema_arrow, label_column, file_key, file)
                marks = [name for name in table.schema_arrow.names if SPLIT_HEADER.fullmatch(name.lower())]
                for group in range(table.num_row_groups):
                    columns = table.read_row_group(group, [label_column, *marks], use_threads=False).to_pydict()
                    places += [(len(self._groups), row) for row in range(len(columns[label_column]))]
                    self.values += columns[label_column]
                    self._groups.append((file, image_column, group))
                    for cells in zip(*map(columns.get, marks), strict=True):
                        self.table.rows.append(Row(len(self.table.rows) + 1, [*map(str, cells)], len(cells)))
            if file != files[0] and self.table.header != [*map(str.lower, marks)]:
                raise UserError(f"{files[0]} and {file} have other columns. Give the files of one data set.")
            self.table.header = [*map(str.lower, marks)]
        self.row_groups, self._rows = np.array(places, np.int64).reshape(-1, 2).T
        self._loaded: tuple[int, Any] = (-1, None)

    def subset(self, is_kept: np.ndarray) -> "ParquetImages":
        kept = copy(self)
        kept.values, kept.row_groups = [*compress(self.values, is_kept)], self.row_groups[is_kept]
        kept._rows = self._rows[is_kept]
        return kept

    def read(self, sample: int) -> bytes:
        if self._loaded[0] != (number := int(self.row_groups[sample])):
            file, column, group = self._groups[number]
            with _opened(file) as table:
                self._loaded = number, table.read_row_group(group, [column], use_threads=False).column(0)
        image = self._loaded[1][int(self._rows[sample])].as_py()
        if (content := image["bytes"] if isinstance(image, dict) else image) is None:
            raise OSError(
                errno.ENODATA, "the row has no bytes; write the file with the images embedded, not their paths"
            )
        return content

    def path(self, sample: int) -> str:
        file, _, group = self._groups[self.row_groups[sample]]
        return f"{file}, row {self._rows[sample]} of row group {group}"

    def fingerprint(self) -> str:
        sizes = [file.stat().st_size for file in self.class_names]
        return hashlib.sha256(self.labels.tobytes() + json.dumps(sizes).encode()).hexdigest()[:16]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    with importing("pyarrow", file):
        import pyarrow
        import pyarrow.parquet
    try:
        with file.open("rb") as raw:
            yield pyarrow.parquet.ParquetFile(raw, pre_buffer=False)  # which would start threads before a fork
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{file} is missing, cut short or damaged ({error}). Copy or download it again.") from None


def _columns(schema: Any, label_column: str, file_key: str | None, file: Path) -> tuple[str, list[str]]:
    """The column of images, and the names of the classes if `datasets` has stored them."""
    images = [field.name for field in schema if re.match(r"struct<(.*, )?bytes:|(large_)?binary", str(field.type))]
    if (file_key := file_key or (images[0] if len(images) == 1 else "image")) not in images:
        raise UserError(
            f"{file} has no column {file_key!r} with the bytes of images. Give --file-key such a one, of "
            f"{first_few(schema.names, 20)}."
        )
    if label_column not in schema.names:
        raise UserError(
            f"{file} has no column {label_column!r}. Give --label-key one of {first_few(schema.names, 20)}."
        )
    try:
        names = [*map(str, json.loads(schema.metadata[b"huggingface"])["info"]["features"][label_column]["names"])]
    except (KeyError, TypeError, ValueError):
        names = []
    return file_key, names


def _is_label(value: object, file: Path) -> bool:
    if not (value is None or isinstance(value, int | str)):
        raise UserError(
            f"{file} has the label {str(value)[:40]}, which is no class. Name another column with --label-key."
        )
    return value is not None and (isinstance(value, str) or value >= 0)
