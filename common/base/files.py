"""Files: text as people save it, writes that are whole or absent after a crash, and checksums."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import BinaryIO

from common.base.errors import UserError, writing

TEMPORARY_SUFFIX = ".tmp"
_PIECE = 2**20  # bytes
MAX_TEXT_BYTES = 2**31
_BLOCK = 2**18  # characters
_SAVE_AS = 'Save it as UTF-8: in Excel as "CSV UTF-8", or with `iconv -f ITS_ENCODING -t utf-8 IN > OUT`.'


def sync(path: Path) -> None:
    """Force a file's bytes, or a folder's names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def durable_file(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that takes the place of `path` once it is complete and on the disk."""
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)
    with writing(path):
        try:
            with open(temporary, "wb", opener=private_opener if private else None) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        except BaseException as error:
            with suppress(OSError):
                temporary.unlink()
            # torch.save hides a full disk behind an error of its own.
            if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        sync(path.parent)


def private_opener(path: str, flags: int) -> int:
    """For `open`, so that only its owner can read a new file."""
    return os.open(path, flags, 0o600)


def is_public(path: Path) -> bool:
    """Whether every user can read the file, for which they must get through the folders above it."""
    path = path.resolve()
    if path.stat().st_mode & 0o044 != 0o044:
        return False
    return all(folder.stat().st_mode & 0o011 == 0o011 for folder in path.parents)


def pieces_of(path: Path, length: int | None = None) -> Iterator[bytes]:
    """The file's first `length` bytes, or all."""
    length = path.stat().st_size if length is None else length
    with path.open("rb") as file:
        yield from (file.read(min(_PIECE, length - start)) for start in range(0, length, _PIECE))


def crc32_of(path: Path, length: int | None = None) -> int:
    return reduce(lambda checksum, piece: zlib.crc32(piece, checksum), pieces_of(path, length), 0)


def content_digest(path: Path) -> str:
    """Of a file of up to 1 GiB as a whole, and of a larger one by its size and 1,024 pieces spread over it."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_PIECE, -(-size // 1024))):
            file.seek(start)
            digest.update(file.read(_PIECE))
    return digest.hexdigest()[:16]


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
