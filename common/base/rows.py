"""Text files and tables as editors and spreadsheets save them."""

import codecs
import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from common.base.errors import UserError

MAX_TEXT_BYTES = 2**31
_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_ROWS = 5  # a title, a few notes and the names of the columns


class Row(NamedTuple):
    where: str  # the file and line, for messages
    cells: list[str]


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or Windows' code page, with any line ends turned into \\n."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB, the limit for a text file. Split it.")
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return re.sub("\r+\n|\r", "\n", text).removesuffix("\x1a")
    raise UserError(f"{path} is not plain text. Save it as text in UTF-8.")


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Where each line that is not blank stands, and its text without the space around it."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(f"{path}, line {number}", line.strip()) for number, line in lines if line.strip()]


def read_rows(path: Path, is_data: Callable[[list[str]], bool]) -> list[Row]:
    """The rows of a table with two or more columns, without its header, comments and empty rows.

    `is_data` tells a row of data from a header, and so decides the delimiter too. If it accepts no row at all,
    they are all returned, for the caller to explain the first.
    """
    lines = [(where, line) for where, line in read_lines(path) if line.strip(',;|\t" ') and line[0] != "#"]
    readings = [
        (number, delimiter, len(cells))
        for number, (_, line) in enumerate(lines[: _HEADER_ROWS + 1])
        for delimiter in _DELIMITERS
        if (cells := _cells(line, delimiter)) and is_data(cells)
    ]
    first = readings[0][0] if readings else 0
    delimiter = next((delimiter for _, delimiter, columns in readings if columns > 1), ",")
    return [Row(where, _cells(line, delimiter) or [line]) for where, line in lines[first:]]


def _cells(line: str, delimiter: str) -> list[str]:
    """Spaces part only the first cell from the second, which may have spaces of its own."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line[:200]]
    cells = [cells[0], " ".join(cells[1:])] if delimiter == " " else cells
    return [cell.strip() for cell in cells if cell.strip()]
