"""MinIO's cache (Mohan et al., VLDB 2021), CheckFreq's --mint: keep the first files read, and never evict.

An epoch reads each file once in a new order, so evicting can only trade one hit for another,
and the page cache's policy drops files before their next use.
"""

import fcntl
import mmap
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError
from common.data.sources.index import ImageSource


class FileCache:
    """A file in memory that all ranks and workers of a node share, and that vanishes with the last of them.

    It starts with a table: (files held, bytes used), then an (offset, length) for each sample.
    """

    def __init__(self, samples: int, capacity: int, world: World) -> None:
        self._capacity = capacity
        self._table_bytes = 16 * (1 + samples)
        self._thread_lock = threading.Lock()  # lockf keeps out only other processes
        leader = world.node_leader()
        self._descriptor = -1
        if world.rank == leader:
            self._descriptor = os.memfd_create("file-cache")
            os.ftruncate(self._descriptor, self._table_bytes)
        address = world.gather(f"/proc/{os.getpid()}/fd/{self._descriptor}")[leader]
        if world.rank != leader:
            try:
                self._descriptor = os.open(address, os.O_RDWR)
            except OSError as error:
                raise UserError(
                    f"--mint cannot share memory between this node's ranks ({error.strerror}). "
                    "Run them in one container, or leave out --mint."
                ) from error
        table = np.frombuffer(mmap.mmap(self._descriptor, self._table_bytes), np.int64).reshape(-1, 2)
        self._totals, self._entries = table[0], table[1:]
        world.barrier()

    @property
    def files(self) -> int:
        return int(self._totals[0])

    def get(self, sample: int) -> bytes | None:
        length = int(self._entries[sample, 1])
        return os.pread(self._descriptor, length, int(self._entries[sample, 0])) if length else None

    def put(self, sample: int, content: bytes) -> None:
        if self.files >= self._capacity:
            return
        with self._thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                offset = self._table_bytes + int(self._totals[1])
                if self.files < self._capacity and not self._entries[sample, 1]:
                    if os.pwrite(self._descriptor, content, offset) < len(content):
                        return
                    self._totals += (1, len(content))
                    self._entries[sample, 0] = offset
                    self._entries[sample, 1] = len(content)  # last, because readers take no lock
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._descriptor)


def open_cache(folder: ImageSource, capacity: int, world: World) -> FileCache:
    """A cache for `capacity` files of `folder`, if they look like they fit in this node's memory."""
    if sys.platform != "linux":
        raise UserError("--mint works only on Linux. Leave it out.")
    samples, sizes = len(folder.labels), []
    for sample in range(0, samples, max(1, samples // 100)):
        with suppress(OSError, ValueError):  # the loader reports bad files
            sizes.append(len(folder.read(sample)))
    file_bytes = sum(sizes) / max(1, len(sizes))
    available = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    if (needed := min(capacity, samples) * file_bytes) > available:
        raise UserError(
            f"--cache-size {capacity} takes about {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB are free. "
            f"Lower it to {int(0.8 * available / file_bytes)} or less."
        )
    return FileCache(samples, capacity, world)
