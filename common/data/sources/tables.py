"""The one reader of tables that list files: CSV and its like, as pandas, R, spreadsheets and people write them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_
from pathlib import Path
from typing import NamedTuple

from common.base.errors import UserError, first_few
from common.base.files import read_text

# A `Match` says of a cell how surely it names a file, as a sum of these.
HAS_ENDING, EXISTS, IS_WHOLE = 1, 2, 4  # the last: without folders in front that the file lacks
Match = Callable[[str], int]

FILE_HEADER = re.compile(r"(file|path|ima?ge?|photo|pic(ture)?)s?[ _-]?(name|path|file|id|no)?|fname")
LABEL_HEADER = re.compile(r"(label|class|target|category)s?[ _]?\d*")
_ID_HEADER = re.compile(r"id|name")
_DELIMITERS = ",;\t| "
_SAMPLED_ROWS = 500


class Row(NamedTuple):
    line: int
    cells: list[str]
    written: int  # between spaces, an empty cell at its end is one in quotes


@dataclass
class Table:
    path: Path
    header: list[str]  # in lower case, and empty where a column has no name
    rows: list[Row]  # each as wide as the header
    skipped: int  # lines of titles and comments

    def where(self, row: Row) -> str:
        return f"{self.path}, line {row.line}"

    def sample(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows[:: 1 + len(self.rows) // _SAMPLED_ROWS]]

    def name(self, column: int) -> str:
        return repr(self.header[column]) if self.header[column] else str(column + 1)

    def column(self, key: str, flag: str) -> int:
        """By its header, or by its number from 1."""
        named = [column for column, name in enumerate(self.header) if name == key.strip().lower()]
        if len(named) == 1:
            return named[0]
        if not named and key.isdecimal() and 0 < int(key) <= len(self.header):
            return int(key) - 1
        raise self.undecided(f"{'several columns' if named else 'no column'} {key!r}", flag)

    def undecided(self, problem: str, flag: str) -> UserError:
        columns = (f"{self.name(column)} ({cell[:30]})" for column, cell in enumerate(self.rows[0].cells))
        return UserError(
            f"{self.path} has {problem}. Give {flag} the header or the number of one of these: "
            f"{first_few(columns, 20)}."
        )

    def file_column(self, match: Match, key: str | None = None) -> int:
        """A column of small numbers may happen to name files too, so each test narrows down those that are left."""
        if key:
            return self.column(key, "--file-key")
        found = {column: [*map(match, self.sample(column))] for column in range(len(self.header))}

        def mostly(column: int, quality: int) -> bool:
            return 2 * sum(bool(each & quality) for each in found[column]) > len(found[column])

        def is_named(column: int) -> bool:
            return bool(FILE_HEADER.fullmatch(self.header[column]))

        def fits(column: int) -> bool:
            is_varied = 2 * len({*self.sample(column)}) > len(found[column])
            is_varied = (is_varied or self.header[column] == "id") and not LABEL_HEADER.fullmatch(self.header[column])
            return mostly(column, HAS_ENDING) or (any(found[column]) and (is_varied or is_named(column)))

        fitting = [*filter(fits, found)] or [0] * (self.header == ["", ""])
        tests: Sequence[Callable[[int], object]] = (
            lambda column: mostly(column, HAS_ENDING | EXISTS),
            lambda column: not re.fullmatch(r"|unnamed: \d+", self.header[column]),  # pandas' and R's row numbers
            lambda column: mostly(column, EXISTS),
            lambda column: mostly(column, HAS_ENDING),
            is_named,
            lambda column: _ID_HEADER.fullmatch(self.header[column]),
            lambda column: column == 0 and self.header == ["", ""],
        )
        for test in tests:
            fitting = [*filter(test, fitting)] or fitting
        names = {tuple(cell.replace("\\", "/").rpartition("/")[2] for cell in self.sample(one)) for one in fitting}
        if len(names) != 1:
            raise self.undecided(
                f"{'several columns that name' if names else 'no column that names'} its files", "--file-key"
            )
        return max(fitting, key=lambda column: len(self.rows[0].cells[column]))  # of a name and a path, the path


def read_table(path: Path, match: Match) -> Table:
    """It has no rows if no line names a file."""
    text = read_text(path)

    def fit(delimiter: str) -> tuple[int, int, int]:
        rows = [row.cells for row in islice(_rows(path, text[: 2**20], delimiter, match), _SAMPLED_ROWS)]
        found = [reduce(or_, map(match, cells)) for cells in rows]
        split = sum(len(cells) > 1 for cells in rows) * (delimiter != " ")  # a name may have spaces
        return sum(each & EXISTS for each in found), sum(each & HAS_ENDING for each in found), split

    delimiter = max(_DELIMITERS, key=fit)
    rows = [*_rows(path, text, delimiter, match)]
    if rows and rows[-1].line + sum(cell.count("\n") for cell in rows[-1].cells) > text.count("\n") + 1:
        raise UserError(f"{path}, line {rows[-1].line}: a quotation mark is never closed. Close it, or remove it.")
    first = _first_of_the_data(rows, match)
    above, body = rows[:first], [row for row in rows[first:] if not _is_comment(row.cells, match)]
    if not body:
        return Table(path, [], [], len(rows))
    names = _header(above, len(body[0].cells))
    body = [row for row in body if row.cells != names]  # as where two files were joined
    header = [name.lower() for name in names]
    is_bare = delimiter == " " and '"' not in text
    if _has_row_names(header, body, match, is_bare=is_bare):
        header = ["", *header]
    elif delimiter == " " and (len(header) == 2 or not (header or all(map(str.isdecimal, body[0].cells[1:])))):
        body = [_with_spaces_in_its_class(row, match) for row in body]
    width = len(header) or max(len(row.cells) for row in body)
    for row in body:
        if len(row.cells) > width or (row.written < width > 2 and delimiter == " "):
            raise UserError(
                f"{path}, line {row.line} has {len(row.cells)} cells, and the header {width}. Give each column a "
                "name, put quotes around an empty cell or one with a separator in it, and give a file one class."
            )
        row.cells.extend([""] * (width - len(row.cells)))
    return Table(path, header or [""] * width, body, len(rows) - len(body) - bool(names))


def _rows(path: Path, text: str, delimiter: str, match: Match) -> Iterator[Row]:
    """Without empty rows, and without the empty cells at a row's end."""
    is_bare = delimiter == " " and '"' not in text
    reader, line = csv.reader(io.StringIO(text + "\n"), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for raw in reader:
            cells = [cell if "\n" in cell else cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                cells = _with_spaces_in_its_file(cells, match) if is_bare else cells
                yield Row(line, cells, len(raw) if delimiter == " " and not is_bare else len(cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Close any quotation mark, or remove that column.") from None


def _with_spaces_in_its_file(cells: list[str], match: Match) -> list[str]:
    """Lists of a path and a class put no quotes around either."""
    for last in range(min(len(cells), 12) - 1, 0, -1):
        found = match(joined := " ".join(cells[: last + 1])) if "." in cells[last] else 0
        if found & IS_WHOLE or (found & EXISTS and re.search(r"[/\\]", cells[0])):
            return [joined, *cells[last + 1 :]]
    return cells


def _with_spaces_in_its_class(row: Row, match: Match) -> Row:
    if len(row.cells) > 2 and not any(match(cell) & HAS_ENDING for cell in row.cells[1:]):
        return row._replace(cells=[row.cells[0], " ".join(row.cells[1:])])
    return row


def _has_row_names(header: list[str], body: list[Row], match: Match, *, is_bare: bool) -> bool:
    """R gives their column no header. Between `is_bare` spaces, a class of two words makes a row as long."""
    longer = [row.cells for row in body if header and row.written > len(header)]
    if 2 * len(longer) <= len(body):
        return False
    named = [column for column, name in enumerate(header) if FILE_HEADER.fullmatch(name) or _ID_HEADER.fullmatch(name)]
    if named or is_bare:
        return any(match(cell) for column in named or range(len(header)) for cell in longer[0][column + 1 :][:1])
    return True


def _is_header_word(cell: str) -> bool:
    return any(pattern.fullmatch(cell.lower()) for pattern in (FILE_HEADER, LABEL_HEADER, _ID_HEADER))


def _is_comment(cells: list[str], match: Match) -> bool:
    """A file's name may begin with # too."""
    if not cells[0].startswith("#"):
        return False
    return not cells[0][1:2].strip() or not any(match(cell) & EXISTS for cell in cells)


def _first_of_the_data(rows: list[Row], match: Match) -> int:
    """The rows above it are a title, notes and the header."""

    def is_header(cells: list[str]) -> bool:
        numbers = [*filter(None, cells)]
        if len(numbers) > 1 and numbers == [*map(str, range(len(numbers)))]:  # of pandas' columns without names
            return not (cells[0] and all(cell.isdecimal() for cell in rows[-1].cells))
        return any(map(_is_header_word, cells)) and not any(match(cell) & HAS_ENDING for cell in cells)

    def is_data(cells: list[str]) -> bool:
        return any(map(match, cells)) and not (is_header(cells) or _is_comment(cells, match))

    first = next((place for place, row in enumerate(rows) if is_data(row.cells)), len(rows))
    below = [row.cells for row in rows[first : first + _SAMPLED_ROWS]]
    values = {(column, cell) for cells in below for column, cell in enumerate(cells) if cell}
    # A row whose file is missing must not pass for a header.
    while below and first and len(cells := rows[first - 1].cells) == len(below[0]):
        if is_header(cells) or _is_comment(cells, match) or not (cells[0].isdecimal() or values & {*enumerate(cells)}):
            break
        first -= 1
    return first


def _header(above: list[Row], width: int) -> list[str]:
    """The last row that has a header's words, or else the width of the data. numpy writes a # in front."""
    rows = [row.cells for row in above[::-1]]
    bare = ([*filter(None, [cells[0].lstrip("# ")]), *cells[1:]] if cells[0][:1] == "#" else cells for cells in rows)
    fitting = (cells for cells, row in zip(bare, rows, strict=True) if cells == row or len(cells) <= width)
    named = (cells for cells in fitting if any(map(_is_header_word, cells)) and len(cells) >= width - 1)
    plain = (cells for cells in rows[:1] if len(cells) >= max(2, width - 1) and cells[0][:1] != "#")
    return next(named, None) or next(plain, [])
