"""Text files, which are UTF-8 with or without a byte-order mark, and with any line ends."""

import re
from collections.abc import Iterator
from pathlib import Path

from common.base.errors import UserError

MAX_TEXT_BYTES = 2**31
_BLOCK = 2**18  # characters
_SAVE_AS = 'Save it as UTF-8: in Excel as "CSV UTF-8", or with `iconv -f ITS_ENCODING -t utf-8 IN > OUT`.'


def read_text(path: Path) -> str:
    return "".join(read_blocks(path))


def read_lines(path: Path) -> list[tuple[str, str]]:
    """Where each line that is not blank stands, and its text without the space around it."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(f"{path}, line {number}", line.strip()) for number, line in lines if line.strip()]


def read_blocks(path: Path) -> Iterator[str]:
    """The text in pieces, none of which ends within a word."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB, the limit for a text file. Split it.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            while block := file.read(_BLOCK):
                if "\0" in block:
                    raise UserError(f"{path} has NUL bytes, so it is damaged or not plain text in UTF-8. {_SAVE_AS}")
                while block[-1] not in " \t\n" and (more := file.read(1)):
                    block += more
                yield re.sub("\r+\n|\r", "\n", block).removesuffix("\x1a")  # with which DOS ends a file
    except UnicodeDecodeError as error:
        around = error.object[max(0, error.start - 30) : error.end + 10]
        raise UserError(f"{path} is not plain text in UTF-8, at {str(around)[1:]}. {_SAVE_AS}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
