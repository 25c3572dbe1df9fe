"""Images with their labels from a table: Kaggle's CSV files, lists of paths, and ImageNet's validation labels."""

import io
import logging
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.base.errors import UserError, first_few, importing
from common.base.files import read_lines
from common.data.image_data import Validation
from common.data.sources.folders import ImageFolder
from common.data.sources.index import EXTENSIONS
from common.data.sources.names import (
    SPLIT_OF,
    WORDS,
    as_number,
    choose_splits,
    class_in,
    classes_of,
    fault_of,
    plain,
    positions_in,
    split_word,
)
from common.data.sources.tables import EXISTS, HAS_ENDING, IS_WHOLE, LABEL_HEADER, Row, Table, read_table

log = logging.getLogger(__name__)

LABEL_FILES = ("LOC_val_solution.csv", "val_labels.csv", "val_labels.txt", "val_annotations.txt")
_KAGGLE_DEPTH = 4  # its file lies above ILSVRC/Data/CLS-LOC/val
_FLAG = r"(?P<flag>(?P<verb>i[sn][ _]?)?(train(ing)?|val(id|idation)?|test|hold_?out)([ _](image|set))?)"  # is_valid
SPLIT_HEADER = re.compile(rf"(data[ _]?)?(split|partition|set)|subset|usage|phase|{_FLAG}")
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
DEVKIT, GROUND_TRUTH = "ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_validation_ground_truth.txt"
_META = "meta.mat"
_KAGGLE = "Or give --val-labels Kaggle's LOC_val_solution.csv."


class Labelled(NamedTuple):
    samples: np.ndarray
    classes: list[str]
    labels: np.ndarray


def find_labels_file(beside: Path) -> Path | None:
    folders = [beside, *beside.absolute().parents][: _KAGGLE_DEPTH + 1]
    files = [folder / name for folder in folders for name in LABEL_FILES] + [folder / DEVKIT for folder in folders[:2]]
    return next(filter(os.path.isfile, files), None)


def flat_labels(images: ImageFolder, file: Path, beside: Path, classes: list[str] | None, how: Validation) -> Labelled:
    """Each of `images` must have a class: in a row with its name, or in the order of their sorted names."""
    listed = None if is_devkit(file) else LabelTable(file, images, how)
    if listed and listed.names_files:
        labelled = listed.labels("val", classes)
        if unlabelled := [images.path(one).name for one in np.setdiff1d(range(len(images.labels)), labelled.samples)]:
            raise UserError(f"{file} has no row for {first_few(unlabelled)}. Add rows, or move those images out.")
        return labelled
    lines = read_lines(file) if listed else devkit_classes(file, beside)
    lines = lines[1:] if lines and LABEL_HEADER.fullmatch(lines[0][1].strip('"').lower()) else lines
    names = [line.strip('",;') for _, line in lines]
    if len(lines) != len(images.labels):
        raise UserError(
            f"{file} has {len(lines):,} lines, which name none of the {len(images.labels):,} images in {images.root}. "
            "Give rows of a file and its class, or a class for each image, in the order of their sorted names."
        )
    if all(name.isdecimal() and float(name) for name in names) and not {*names} <= {*(classes or ())}:
        raise UserError(
            f"{file} has no class 0, so its numbers may be the IDs of ImageNet's devkit, which are not "
            f"positions. Give --val-labels the whole {DEVKIT}, or rows of a file and its class."
        )
    stems = [images.path(sample).stem for sample in range(len(names))]
    if stems != sorted(stems, key=lambda stem: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), stem)):
        raise UserError(
            f"{file} has no file names, and those in {images.root} sort otherwise as text than as numbers. "
            "Give rows of a file and its class."
        )
    classes, labels, meaning = as_labels(names, classes, file, lambda place: lines[place][0])
    log.info(f"Validation labels: {file}, in the order of the images' names. Its classes are read as {meaning}.")
    return Labelled(np.arange(len(labels)), classes, labels)


class LabelTable:
    """Rows of a file and its class. A file may lack its ending and its folders, or have more folders in front."""

    def __init__(self, file: Path, images: ImageFolder, how: Validation) -> None:
        self._root, self._how = images.root, how
        self._paths = [plain(os.fsdecode(images.index.name(sample))) for sample in range(len(images.labels))]
        self._depth = 1 + max(path.count("/") for path in self._paths)
        self._by_end = cache(self._index_by_end)
        self._table = table = read_table(file, self._match)
        self.names_files = len(table.header) > 1 or any(self._match(row.cells[0]) % 2 for row in table.rows[:1])
        self._split_column, self._splits = splits_in(table)

    @property
    def has_validation(self) -> bool:
        return "val" in choose_splits(self._splits, self._table.path)

    def labels(
        self, split: str, classes: list[str] | None, trained: Callable[[], np.ndarray] | None = None
    ) -> Labelled:
        """Of the images that have a row of that split, in their own order. `classes` are by default the rows'.

        `trained` gives the samples that the training table lists.
        """
        table = self._table
        if not table.rows:
            raise UserError(
                f"{table.path} has no rows that name an image in {self._root}. It needs one for each, such as "
                "`0001.jpg,cat`."
            )
        rows, word = self._rows_of(split)
        files = table.file_column(self._match, self._how.file_key)
        if files and len({row.cells[0].startswith("#") for row in rows}) > 1:
            raise UserError(f"Some rows of {table.path} begin with #, and may be comments. Remove them, or the #.")
        if split == "val" and trained and self._are_in_the_training_folder(rows, files, trained):
            word = "train"
        samples = np.array([self._sample_of(row, row.cells[files], word) for row in rows])
        if split == "train" and not self._splits:
            self._require_one_split(rows, files, samples)
        column = self._label_column(files, classes)
        names = self._folders(rows, files) if column is None else [row.cells[column] for row in rows]
        classes, labels, meaning = as_labels(names, classes, table.path, lambda place: table.where(rows[place]))
        chosen, first, inverse = np.unique(samples, return_index=True, return_inverse=True)
        for place in np.flatnonzero(labels[first][inverse] != labels)[:1]:
            raise UserError(
                f"{table.where(rows[place])}: an earlier row gives {rows[place].cells[files]} another class. "
                "Keep one of them."
            )
        unused = {
            "of other splits": len(table.rows) - len(rows),
            "that repeat another": len(rows) - len(chosen),
            "of titles or comments": table.skipped,
        }
        log.info(
            f"{'Training' if split == 'train' else 'Validation'} labels: {table.path} lists {len(chosen):,} of the "
            f"{len(self._paths):,} images in {self._root}, in the column {table.name(files)}. The classes are "
            f"{'their folders' if column is None else f'the column {table.name(column)}'}, read as {meaning}."
            + "".join(f" Not used: {count:,} row(s) {kind}." for kind, count in unused.items() if count)
        )
        return Labelled(chosen, classes, labels[first])

    def _rows_of(self, split: str) -> tuple[list[Row], str]:
        """And their word for it."""
        table = self._table
        if self._split_column is None:
            return table.rows, split
        if not (word := choose_splits(self._splits, table.path).get(split)):
            raise UserError(
                f"The column {table.name(self._split_column)} of {table.path} marks no row as {split}, only as "
                f"{first_few({*self._splits})}. Give another table, or remove the column."
            )
        return [row for row, its in zip(table.rows, self._splits, strict=True) if its == word], word

    def _label_column(self, files: int, classes: list[str] | None) -> int | None:
        """None if there is only the file."""
        table = self._table
        if self._how.label_key:
            return table.column(self._how.label_key, "--label-key")
        others = [column for column in range(len(table.header)) if column not in (files, self._split_column)]

        def may_hold_classes(column: int) -> bool:
            cells = [row.cells[column] for row in table.rows]
            is_index = column < files and all(map(str.isdecimal, cells)) and len({*cells}) == len(cells)
            is_index &= len(cells) > 20 or table.header[column] in ("", "id", "index")  # a few classes may all differ
            is_other = self._match(cells[0]) & HAS_ENDING or re.fullmatch("k?fold", table.header[column])
            is_measure = 2 * len({*cells}) > len(cells) and any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", c) for c in cells)
            return any(cells) and not (is_index or is_other or is_measure)

        found = [column for column in others if re.fullmatch(r"label[ _]?\d*", table.header[column])]
        found = found or [column for column in others if LABEL_HEADER.fullmatch(table.header[column])]
        found = found or [*filter(may_hold_classes, others)]
        if len(found) > 1 and classes and not all(map(str.isdecimal, classes)):
            known = {*map(plain, classes)}
            found = [column for column in found if {*map(class_in, table.sample(column))} <= known] or found
        if len(found) > 2 and all({*map(as_number, table.sample(column))} <= {"0", "1"} for column in found):
            raise UserError(
                f"{table.path} has a column of 0 and 1 for each class. Add one with each image's one class, headed "
                "`label`. To learn only one of them against the rest, name it in --label-key."
            )
        if len(found) > 1:
            raise table.undecided("several columns that may hold an image's one class", "--label-key")
        return found[0] if found else None

    def _folders(self, rows: list[Row], files: int) -> list[str]:
        paths = [_parts(row.cells[files]) for row in rows]
        for row, path in zip(rows, paths, strict=True):
            if len(path) < 2:
                raise UserError(f"{self._table.where(row)}: {path[0]!r} has no class. Add it, as in `0001.jpg,cat`.")
            if path[:-2] != paths[0][:-2]:
                raise UserError(
                    f"{self._table.where(row)}: any of the folders of {'/'.join(path)!r} may be its class, since "
                    f"another row has {'/'.join(paths[0])!r}. Add a column of classes."
                )
        return [path[-2] for path in paths]

    def _require_one_split(self, rows: list[Row], files: int, samples: np.ndarray) -> None:
        """Where two tables spell out their folders, it is they that make the splits."""
        word_of = cache(_split_word_in)
        spelled = [word_of("/".join(_parts(row.cells[files])[:-1])) for row in rows]
        words = [
            word or word_of(self._paths[one].rpartition("/")[0]) for word, one in zip(spelled, samples, strict=True)
        ]
        if not all(words) or len({*map(SPLIT_OF.get, words)}) < 2 or (all(spelled) and self._how.labels_file):
            return
        row, word = next((row, word) for row, word in zip(rows, words, strict=True) if SPLIT_OF[word] == "val")
        raise UserError(
            f"{self._table.where(row)}: {row.cells[files]!r} is only among the {word} images, unlike other rows. "
            "Remove such rows, or add a column `split` that says train, val or test."
        )

    def _are_in_the_training_folder(self, rows: list[Row], files: int, trained: Callable[[], np.ndarray]) -> bool:
        """Validation rows that name images in both train/ and test/, which may be Kaggle's and have no labels."""
        word_of = cache(_split_word_in)
        words = [
            SPLIT_OF.get(word) if (word := word_of(path.rpartition("/")[0])) != "test" else word for path in self._paths
        ]
        named = ({words[one]: one for one in self._find(row.cells[files])[:10]} for row in rows)
        both = [each["train"] for each in named if each.keys() == {"train", "test"}]
        if not both or (are_taken := np.isin(both, taken := trained())).all():
            return False
        if are_taken.any() or len(taken) + len(rows) < words.count("train"):
            raise UserError(
                f"The validation rows of {self._table.path} may mean {self._paths[both[0]]} and so on, or the test "
                "images of those names. Give the rows their folders, or point --data at the images' own folder."
            )
        return True

    def _sample_of(self, row: Row, cell: str, word: str) -> int:
        if not (found := self._find(cell)):
            raise UserError(
                f"{self._table.where(row)}: there is no image {cell!r} in {self._root}. Bring it back, or remove "
                "the row."
            )
        if len(found) > 1:  # Kaggle's sets often have a 1.jpg in both train_images/ and test_images/
            words = [_split_word_in(self._paths[sample].rpartition("/")[0]) for sample in found]
            best = next((each for each in (word, *WORDS[SPLIT_OF[word]]) if each in words), None)
            found = [sample for sample, its in zip(found, words, strict=True) if its == best] or found
        if len(found) > 1:
            raise UserError(
                f"{self._table.where(row)}: {cell!r} could be {first_few((self._paths[one] for one in found), 3)}. "
                "Give the rows their folders and endings, or point --data at the images' own folder."
            )
        return found[0]

    def _match(self, cell: str) -> int:
        found = self._find(cell)
        is_whole = bool(found) and len(_parts(cell)) <= 1 + self._paths[found[0]].count("/")
        return EXISTS * bool(found) + IS_WHOLE * is_whole + HAS_ENDING * cell.lower().endswith(EXTENSIONS)

    def _find(self, cell: str) -> list[int]:
        """The image of that path, or those whose paths end so, or the one whose path is the end of that."""
        if not (parts := _parts(cell)):
            return []
        for depth in range(min(len(parts), self._depth), 0, -1):
            whole, longer = self._by_end(depth)
            number = as_number(parts[-1])
            for name in (parts[-1], f"\0{number}") if number else parts[-1:]:
                end = "/".join([*parts[-depth:-1], name])
                if found := whole.get(end) or (depth == len(parts) and longer.get(end)):
                    return found
        return []

    def _index_by_end(self, depth: int) -> tuple[dict[str, list[int]], ...]:
        """By their last `depth` parts: the images that have no more, and the others. NUL marks a number's value."""
        tables: tuple[dict[str, list[int]], ...] = {}, {}
        for sample, path in enumerate(self._paths):
            if len(parts := path.split("/")) >= depth:
                stem = parts[-1].rpartition(".")[0]
                for name in {parts[-1], stem, stem.isdecimal() and f"\0{as_number(stem)}"} - {"", False}:
                    tables[len(parts) > depth].setdefault("/".join([*parts[-depth:-1], str(name)]), []).append(sample)
        return tables


def splits_in(table: Table) -> tuple[int | None, list[str]]:
    """The column of splits, and each row's word. A table without one has no words."""
    found = {column: words for column in range(len(table.header)) if (words := _split_words(table, column))}
    if len(found) > 1:
        raise UserError(f"{table.path} has several columns of splits: {first_few(map(table.name, found))}. Keep one.")
    for column, words in found.items():
        if unknown := [row for row, word in zip(table.rows, words, strict=True) if word not in SPLIT_OF]:
            raise UserError(
                f"{table.where(unknown[0])}: {unknown[0].cells[column]!r} in the column {table.name(column)} names no "
                "split. Write train, val or test in each row. If that column holds no splits, remove it."
            )
        return column, words
    return None, []


def _split_words(table: Table, column: int) -> list[str]:
    """Empty if it is no column of splits."""
    header = table.header[column]
    if not ((named := SPLIT_HEADER.fullmatch(header)) or any(map(split_word, {*table.sample(column)}))):
        return []
    cells = [row.cells[column].lower() for row in table.rows]
    truth = {cell: _TRUTH.get(as_number(cell) or cell) for cell in {*cells}}
    if named and named["flag"] and None not in truth.values():
        marked, other = ("train", "test") if "train" in header else ("val", "train")
        if "valid" in header and 2 * sum(bool(truth[cell]) for cell in cells) > len(cells):
            raise UserError(
                f"Most rows of {table.path} are {table.name(column)}, which may mean sound, or for validation. Write "
                "train or val in that column, or remove it."
            )
        return [marked if truth[cell] else other for cell in cells]
    word_of = {cell: re.sub("[ _-]?(set|data|split)$", "", re.sub("^(dev|eval)", "val", cell)) for cell in truth}
    words = [word_of[cell] for cell in cells]
    known = [word for word in words if word in SPLIT_OF]
    is_by_cells = 2 * len(known) > len(words) and len({*known}) > 1 and not LABEL_HEADER.fullmatch(header)
    is_sure = header in ("split", "partition", "subset") or (named and named["verb"])
    return words if is_by_cells or is_sure or (known and named) else []


def as_labels(
    cells: list[str], classes: list[str] | None, file: Path, where: Callable[[int], str]
) -> tuple[list[str], np.ndarray, str]:
    """The classes, a label for each cell, and how they were read. `where` gives the line of a cell."""
    name_of = {cell: class_in(cell) for cell in dict.fromkeys(cells)}
    names, known = {*name_of.values()}, {*map(plain, classes or ())}
    for cell, name in name_of.items():
        if name not in known and (fault := fault_of(name, names)):
            raise UserError(f"{where(cells.index(cell))}: {cell[:60]!r} is {fault}.")
    words = [cell for cell in cells if not name_of[cell].lstrip("-").isdecimal()]
    if len(words) == 1 and len(cells) > 10 and not classes:
        raise UserError(
            f"{where(cells.index(words[0]))}: {words[0][:60]!r} is no number, unlike all others. Correct it."
        )
    classes = classes or classes_of(names, file)
    found, are_numbers = sorted(names), all(name.isdecimal() for name in names)
    label_of = dict(zip(found, positions_in(classes, found, are_numbers=are_numbers).tolist(), strict=True))
    for cell, name in name_of.items():
        if label_of[name] < 0:
            raise UserError(
                f"{where(cells.index(cell))}: {cell[:60]!r} is not a class. Give the name of a training class "
                f"({first_few(classes, 3)}), or in every row its position, from 0 to {len(classes) - 1}."
            )
    are_positions = are_numbers and not (names <= {*classes} or all(map(str.isdecimal, classes)))
    labels = np.array([label_of[name_of[cell]] for cell in cells], np.int32)
    return classes, labels, "positions, from 0" if are_positions else "names"


def _parts(path: str) -> list[str]:
    return [part for part in plain(path).replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _split_word_in(folders: str) -> str:
    return next(filter(None, map(split_word, folders.split("/"))), "")


def is_devkit(file: Path) -> bool:
    """The archive, or its text file of IDs."""
    return file.name == GROUND_TRUTH or file.name.endswith((".tar", ".tar.gz"))


def devkit_classes(file: Path, beside: Path) -> list[tuple[str, str]]:
    """Where it stands and a WNID for each image, in the order of their names."""
    try:
        files = _read_files(file, beside)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"Cannot read the devkit {file}: {error}. Download it again. {_KAGGLE}") from error
    if missing := {GROUND_TRUTH, _META} - files.keys():
        raise UserError(
            f"{file} does not give the classes without the devkit's data/{min(missing)}: the IDs are not positions "
            f"among the sorted classes. Put the whole {DEVKIT} in {beside}. {_KAGGLE}"
        )
    wnids, rows = _read_wnids(files[_META], file), []
    for line, number in enumerate(files[GROUND_TRUTH].decode(errors="replace").split(), 1):
        where = f"{file}, ID number {line}"
        if number not in wnids:
            raise UserError(f"{where}: {number[:40]!r} is no class of {_META}. Download the devkit again.")
        rows.append((where, wnids[number]))
    return rows


def _read_files(file: Path, beside: Path) -> dict[str, bytes]:
    if file.name != GROUND_TRUTH:
        return _read_members(file, (GROUND_TRUTH, _META))
    files = {GROUND_TRUTH: file.read_bytes()}
    if os.path.isfile(meta := file.with_name(_META)):
        return files | {_META: meta.read_bytes()}
    return files | (_read_members(beside / DEVKIT, [_META]) if os.path.isfile(beside / DEVKIT) else {})


def _read_members(archive: Path, names: Iterable[str]) -> dict[str, bytes]:
    with tarfile.open(archive) as tar:
        members = [(Path(member.name).name, member) for member in tar if member.isreg()]
        return {name: file.read() for name, member in members if name in names and (file := tar.extractfile(member))}


def _read_wnids(meta: bytes, file: Path) -> dict[str, str]:
    with importing("scipy", file):
        from scipy.io import loadmat
    try:
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        return {str(int(row[0])): str(row[1]) for row in synsets if not row[4]}  # those without children
    except Exception as error:  # scipy raises many kinds
        raise UserError(f"The {_META} of {file} is damaged ({error}). Download it again. {_KAGGLE}") from error
