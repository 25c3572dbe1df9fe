"""Text files and tables as editors and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from common.base.errors import UserError

MAX_TEXT_BYTES = 2**31
_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_ROWS = 5  # a title, a few notes and the names of the columns
_BLOCK = 2**18  # characters

# An error of the decoder knows only its place in a buffer. NUL is in no text, and marks the place in a line.
codecs.register_error("mark_with_nul", lambda error: ("\0", error.end))


class Row(NamedTuple):
    where: str  # the file and line, for messages
    cells: list[str]


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 if a byte-order mark says so, with any line ends turned into \\n."""
    return "".join(read_blocks(path))


def read_blocks(path: Path) -> Iterator[str]:
    """The same text in pieces, none of which ends within a word."""
    line = 1
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB, the limit for a text file. Split it.")
        with path.open("rb") as raw:
            encoding = "utf-16" if raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            with io.TextIOWrapper(raw, encoding, errors="mark_with_nul", newline="") as file:
                while block := file.read(_BLOCK):
                    while block[-1] not in " \t\n\0" and (more := file.read(1)):
                        block += more
                    block, bad, _ = re.sub("\r+\n|\r", "\n", block).partition("\0")
                    line += block.count("\n")
                    if bad:
                        raise _not_text(f"{path}, line {line}", before=block.rpartition("\n")[2][-30:])
                    yield block.removesuffix("\x1a")  # with which DOS ends a file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _not_text(where: str, before: str) -> UserError:
    return UserError(
        f"{where}: {f'what follows {before!r}' if before else 'this'} is not plain text in UTF-8. Remove the stray "
        "bytes, or save the file as UTF-8, as with: iconv -f ITS_ENCODING -t utf-8 IN > OUT"
    )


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
