"""Hugging Face's parquet files as a source for `pack`. Only whole row groups can be read, so no loader takes them."""

import errno
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.archives import holds_tars
from common.data.sources.shard_files import UNNAMED, Shards, find_shards
from common.data.sources.tar_members import MAX_LABEL

log = logging.getLogger(__name__)


def find_parquet(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """The files of each split, or nothing if the data is of another kind."""
    found = find_shards(paths) if holds_tars(paths, Validation()) else {}
    files = {
        "train" if split == UNNAMED else split: each.files for split, each in found.items() if isinstance(each, Shards)
    }
    is_parquet = len(files) == len(found) and all(
        file.suffix == ".parquet" for split in files.values() for file in split
    )
    return files if is_parquet else {}


def open_parquet(files: dict[str, list[Path]], label_key: str | None) -> tuple[list[str], dict[str, "ParquetImages"]]:
    splits = {split: ParquetImages(paths, label_key or "label") for split, paths in files.items()}
    named = {file: names for images in splits.values() for file, names in images.class_names.items()}
    first, classes = next(iter(named.items()))
    if other := next((file for file, names in named.items() if names != classes), None):
        raise UserError(f"{first} and {other} name other classes. Give the files of one data set.")
    values = {value for images in splits.values() for value in images.values}
    if all(isinstance(value, str) for value in values):
        classes = sorted(values)
        label_of = {name: label for label, name in enumerate(classes)}
    elif all(isinstance(value, int) for value in values) and max(values) < (len(classes) or MAX_LABEL + 1):
        classes = classes or [str(label) for label in range(max(values) + 1)]
        label_of = {value: value for value in values}
    else:
        raise UserError(
            f"The labels of {first} and its fellows are neither all names nor all numbers of classes. "
            "Name another column with --label-key."
        )
    for images in splits.values():
        images.labels = np.array([label_of[value] for value in images.values], np.int32)
    # As a test split whose labels are secret.
    if not (splits := {split: images for split, images in splits.items() if len(images.labels)}):
        raise UserError(f"No row of {first} has a label. Name another column with --label-key.")
    return classes, splits


class ParquetImages:
    """The rows that have a label. `open_parquet` sets `labels`, since the classes depend on both splits."""

    def __init__(self, files: list[Path], label_column: str) -> None:
        self.labels = np.zeros(0, np.int32)
        self.values: list[Any] = []
        self.class_names: dict[Path, list[str]] = {}
        self._groups: list[tuple[Path, str, int]] = []  # a file, its column of images, and a row group
        places: list[tuple[int, int]] = []
        left_out = 0
        for file in files:
            with _opened(file) as table:
                image_column, self.class_names[file] = _columns(table.schema_arrow, label_column, file)
                for group in range(table.num_row_groups):
                    values = table.read_row_group(group, [label_column], use_threads=False).column(0).to_pylist()
                    rows = [row for row, value in enumerate(values) if _is_label(value, file)]
                    places += [(len(self._groups), row) for row in rows]
                    self.values += [values[row] for row in rows]
                    self._groups.append((file, image_column, group))
                    left_out += len(values) - len(rows)
        if left_out:
            log.info(f"{left_out:,} row(s) of {first_few(files, 1)} have a negative label or none, and are left out.")
        self.row_groups, self._rows = np.array(places, np.int64).reshape(-1, 2).T
        self._loaded: tuple[int, Any] = (-1, None)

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
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {file} needs a package that is not installed. Run: pip install pyarrow") from error
    try:
        with file.open("rb") as raw:
            yield pyarrow.parquet.ParquetFile(raw, pre_buffer=False)  # which would start threads before a fork
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{file} is missing, cut short or damaged ({error}). Copy or download it again.") from None


def _columns(schema: Any, label_column: str, file: Path) -> tuple[str, list[str]]:
    """The column of images, and the names of the classes if `datasets` has stored them."""
    images = [field.name for field in schema if str(field.type).startswith(("struct<bytes:", "binary", "large_binary"))]
    if not images or (len(images) > 1 and "image" not in images):
        raise UserError(
            f"{file} needs one column of images, or one named `image`, and has {first_few(schema.names, 20)}."
        )
    if label_column not in schema.names:
        raise UserError(
            f"{file} has no column {label_column!r}. Give --label-key one of {first_few(schema.names, 20)}."
        )
    try:
        names = [*map(str, json.loads(schema.metadata[b"huggingface"])["info"]["features"][label_column]["names"])]
    except (KeyError, TypeError, ValueError):
        names = []
    return "image" if "image" in images else images[0], names


def _is_label(value: object, file: Path) -> bool:
    if not (value is None or isinstance(value, int | str)):
        raise UserError(
            f"{file} has the label {str(value)[:40]}, which is no class. Name another column with --label-key."
        )
    return value is not None and (isinstance(value, str) or value >= 0)
