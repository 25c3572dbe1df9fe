"""Images that are read out of tar files by byte offset."""

import errno
import hashlib
import json
import os
import resource
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from common.data.sources.folders import MAX_FILE_BYTES, ImageFolder

_SPARE_DESCRIPTORS = 512  # for sockets, and for the batches in shared memory
_held: set[int] = set()  # the descriptors of all sources, since the limit is the process's


class TarFiles:
    """`pread` has no position of its own, so threads and forked workers share the descriptors."""

    def __init__(self, paths: list[Path], sizes: list[int]) -> None:
        self.paths, self._sizes = paths, sizes
        self._descriptors: dict[int, int] = {}
        self._most_held = _raise_file_limit(len(_held) + len(paths))
        weakref.finalize(self, _close, self._descriptors)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is spawned, not forked, opens its own."""
        return TarFiles, (self.paths, self._sizes)

    def read(self, tar: int, offset: int, length: int) -> bytes:
        """Any failure is EIO, which stops the run. Others would count as one bad image after another."""
        try:
            if (descriptor := self._descriptors.get(tar)) is not None:
                content = os.pread(descriptor, length, offset)
            else:
                content = self._open_and_read(tar, offset, length)
        except OSError as error:
            raise OSError(errno.EIO, error.strerror) from error
        if len(content) < length:
            raise OSError(errno.EIO, "its tar file has become shorter since it was listed")
        return content

    def _open_and_read(self, tar: int, offset: int, length: int) -> bytes:
        descriptor, is_kept = os.open(self.paths[tar], os.O_RDONLY), False
        try:
            if (size := os.fstat(descriptor).st_size) != self._sizes[tar]:
                raise OSError(errno.EIO, f"its tar file has {size:,} bytes, and had {self._sizes[tar]:,} when listed")
            # Another thread may have opened it meanwhile.
            is_kept = len(_held) < self._most_held and self._descriptors.setdefault(tar, descriptor) == descriptor
            return os.pread(descriptor, length, offset)
        finally:
            (_held.add if is_kept else os.close)(descriptor)


@dataclass(frozen=True, eq=False)
class TarImages(ImageFolder):
    """`root` only names the tar files in messages."""

    files: TarFiles
    places: np.ndarray
    folder: str = ""  # within the tar files, in front of the index's names
    pack: dict[str, Any] | None = None  # the settings of `common.tools.pack`

    def path(self, sample: int) -> Path:
        return self.files.paths[self.places[sample]["tar"]] / self.folder / os.fsdecode(self.index.name(sample))

    def roots(self) -> tuple[list[Path], np.ndarray]:
        return [path / self.folder for path in self.files.paths], self.places["tar"]

    def read(self, sample: int) -> bytes:
        tar, offset, length = self.places.item(sample)
        if length > MAX_FILE_BYTES:
            raise ValueError(f"it has over {MAX_FILE_BYTES:,} bytes, which is the limit")
        return self.files.read(tar, offset, length)

    def fingerprint(self) -> str:
        if not self.pack:
            return self.index.fingerprint()
        return hashlib.sha256(json.dumps([self.index.fingerprint(), self.pack], sort_keys=True).encode()).hexdigest()[
            :16
        ]

    def subset(self, samples: np.ndarray, folder: str = "") -> "TarImages":
        if not folder and np.array_equal(samples, np.arange(len(self.places))):
            return self
        index = self.index.subset(samples, len(os.fsencode(folder)))
        return replace(self, index=index, places=self.places[samples], folder=self.folder + folder)


def _raise_file_limit(wanted: int) -> int:
    """Returns how many tar files may stay open. The others are opened for each read."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return 2**31
    if soft < wanted + 2 * _SPARE_DESCRIPTORS:  # with room for the other split
        with suppress(OSError, ValueError):
            raised = 2 * (wanted + _SPARE_DESCRIPTORS) if hard == resource.RLIM_INFINITY else hard
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    return max(soft - _SPARE_DESCRIPTORS, soft // 4)


def _close(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        _held.discard(descriptor)
        os.close(descriptor)
