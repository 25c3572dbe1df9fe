"""The checkpoint file: what `torch.save` writes, with a checksum of every byte as the zip archive's comment."""

import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from common.base.errors import UserError
from common.base.files import crc32_of

FORMAT_VERSION = 1
_TRAILER_TAG = b"crc32="
_TRAILER_SIZE = len(_TRAILER_TAG) + 8
# A zip archive ends with the length of its comment. The checksum covers all that comes before that field.
_COMMENT_LENGTH = _TRAILER_SIZE.to_bytes(2, "little")
_TAIL_SIZE = len(_COMMENT_LENGTH) + _TRAILER_SIZE


class DamagedCheckpoint(UserError):
    """The file is not a whole checkpoint. An earlier one may still serve."""


def write_checkpoint(file: BinaryIO, content: dict[str, Any]) -> None:
    summed = _SummingWriter(file)
    torch.save({"format_version": FORMAT_VERSION, **content}, summed)  # type: ignore[arg-type]
    file.seek(-len(_COMMENT_LENGTH), os.SEEK_END)
    file.write(_tail(summed.checksum))


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        _verify(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise DamagedCheckpoint(f"{path} cannot be read ({error.strerror}).") from error
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {content['format_version']}, and this version reads formats up to "
            f"{FORMAT_VERSION}. Update the scripts."
        )
    return content


def has_trailer(path: Path) -> bool:
    """Whether `path` ends like one of our checkpoints."""
    return _tail_of(path).startswith(_COMMENT_LENGTH + _TRAILER_TAG)


def _verify(path: Path) -> None:
    """`torch.load` alone accepts a flipped bit in a tensor."""
    size = path.stat().st_size
    if not has_trailer(path):
        problem = "is cut short, or is not a checkpoint of these scripts" if size else "is empty"
        raise DamagedCheckpoint(f"{path} {problem}.")
    if _tail_of(path) != _tail(crc32_of(path, size - _TAIL_SIZE)):
        raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match.")


def _tail_of(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_SIZE))
        return file.read()


def _tail(checksum: int) -> bytes:
    return _COMMENT_LENGTH + _TRAILER_TAG + b"%08x" % checksum


class _SummingWriter:
    """Passes bytes on to a file, and sums all but the last two."""

    def __init__(self, file: BinaryIO) -> None:
        self.checksum = 0
        self.flush = file.flush
        self._file = file
        self._held_back = b""

    def write(self, data: bytes | memoryview) -> int:
        fresh = data if len(data) >= 2 else self._held_back + bytes(data)
        if fresh is data:
            self.checksum = zlib.crc32(self._held_back, self.checksum)
        self.checksum = zlib.crc32(fresh[:-2], self.checksum)
        self._held_back = bytes(fresh[-2:])
        return self._file.write(data)
