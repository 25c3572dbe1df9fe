"""Hugging Face's parquet files as a source for `pack`. Only whole row groups can be read, so no loader takes them."""

import errno
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few, importing
from common.data.image_data import Validation
from common.data.sources.classes import MAX_LABEL, classes_of, fault_of
from common.data.sources.layout import find_splits
from common.data.sources.split_names import SPLIT_OF, choose_splits
from common.data.sources.tars import TarFolder

log = logging.getLogger(__name__)


def find_parquet(paths: Sequence[Path], how: Validation) -> dict[str, list[Path]]:
    """The files of each split, or nothing if the data is of another kind."""
    train, val, *_ = find_splits(paths, how, World())
    found = {split: place for split, place in {"train": train, "val": val}.items() if place}
    files = {split: place.tars.shards.files for split, place in found.items() if isinstance(place, TarFolder)}
    kinds = {file.suffix for split in files.values() for file in split}
    return files if len(files) == len(found) and kinds == {".parquet"} else {}


def open_parquet(
    files: dict[str, list[Path]], label_key: str | None, file_key: str | None
) -> tuple[list[str], dict[str, "ParquetImages"]]:
    """Files of one split that have a column `split` hold both."""
    marked = choose_splits(_marked_splits(files["train"]), files["train"][0]) if [*files] == ["train"] else {}
    places: dict[str, tuple[list[Path], str | None]] = {split: (files["train"], word) for split, word in marked.items()}
    places = places or {split: (paths, None) for split, paths in files.items()}
    splits = {split: ParquetImages(*place, label_key or "label", file_key) for split, place in places.items()}
    named = {file: names for images in splits.values() for file, names in images.class_names.items()}
    first, classes = next(iter(named.items()))
    if other := next((file for file, names in named.items() if names != classes), None):
        raise UserError(f"{first} and {other} name other classes. Give the files of one data set.")
    values = {value for images in splits.values() for value in images.values}
    if all(isinstance(value, str) for value in values):
        for name in sorted(values):
            if fault := fault_of(name, values):
                raise UserError(f"The label {name[:60]!r} in {first} or its fellows is {fault}.")
        classes = classes_of(values, first)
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

    def __init__(self, files: list[Path], split: str | None, label_column: str, file_key: str | None) -> None:
        self.labels = np.zeros(0, np.int32)
        self.values: list[Any] = []
        self.class_names: dict[Path, list[str]] = {}
        self._groups: list[tuple[Path, str, int]] = []  # a file, its column of images, and a row group
        places: list[tuple[int, int]] = []
        left_out = 0
        for file in files:
            with _opened(file) as table:
                image_column, self.class_names[file] = _columns(table.schema_arrow, label_column, file_key, file)
                for group in range(table.num_row_groups):
                    values = table.read_row_group(group, [label_column], use_threads=False).column(0).to_pylist()
                    words = _split_words(table, group) if split else [None] * len(values)
                    own = [row for row, word in enumerate(words) if word == split]
                    rows = [row for row in own if _is_label(values[row], file)]
                    places += [(len(self._groups), row) for row in rows]
                    self.values += [values[row] for row in rows]
                    self._groups.append((file, image_column, group))
                    left_out += len(own) - len(rows)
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
    with importing("pyarrow", file):
        import pyarrow
        import pyarrow.parquet
    try:
        with file.open("rb") as raw:
            yield pyarrow.parquet.ParquetFile(raw, pre_buffer=False)  # which would start threads before a fork
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{file} is missing, cut short or damaged ({error}). Copy or download it again.") from None


def _marked_splits(files: list[Path]) -> set[str]:
    words: set[str] = set()
    for file in files:
        with _opened(file) as table:
            words.update(_split_words(table, None) if "split" in table.schema_arrow.names else ())
        if unknown := sorted(words - SPLIT_OF.keys()):
            raise UserError(
                f"The column `split` of {file} says {unknown[0]!r}. Write train, val or test, or remove it."
            )
    return words


def _split_words(table: Any, group: int | None) -> list[Any]:
    groups = range(table.num_row_groups) if group is None else [group]
    return [str(word).lower() for word in table.read_row_groups(groups, ["split"], use_threads=False)[0].to_pylist()]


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
