"""Files that are either whole or absent after a crash, who may read a file, and its digest."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from common.base.errors import writing

TEMPORARY_SUFFIX = ".tmp"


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


def content_digest(path: Path) -> str:
    """Of a file of up to 1 GiB as a whole, and of a larger one by its size and 1,024 pieces spread over it."""
    size, piece = path.stat().st_size, 2**20
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(piece, -(-size // 1024))):
            file.seek(start)
            digest.update(file.read(piece))
    return digest.hexdigest()[:16]
