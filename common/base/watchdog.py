"""End every rank, with one message, when one rank fails, dies or goes silent."""

import logging
import os
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from common.base.errors import RERUN, first_few
from common.base.signals import BEAT_SECONDS

log = logging.getLogger(__name__)


class Watchdog:
    """Each rank leaves a heartbeat in the job's store, and watches that of the next rank.

    It works on threads because a rank whose peer is gone may be blocked inside a collective.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._watched = (rank + 1) % size
        # Counted in beats, not read from a clock, so that a job that is suspended as a whole survives.
        self._beats_since_peer = self._beats_since_store = 0
        self._closed = threading.Event()
        self._failing = threading.Lock()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(timeout=5)

    def fail(self, message: str) -> NoReturn:
        """Print `message` unless another rank has printed one, tell the others, and exit."""
        self._failing.acquire()
        handled = threading.Event()

        def announce() -> None:
            with suppress(RuntimeError):
                if self._store.add("failures", 1) == 1:
                    log.error(message)
                    handled.set()
                    self._store.set("failure reported", "")
                else:
                    self._store.wait(["failure reported"])
                    handled.set()
                self._leave()

        # The store may have gone silent along with the rank that hosts it.
        announcer = threading.Thread(target=announce, daemon=True)
        announcer.start()
        announcer.join(timeout=10)
        if not handled.is_set():
            log.error(message)
        self._exit()

    def fail_on_lost_contact(self, error: BaseException) -> NoReturn:
        """Fail after a broken connection, naming the ranks whose hearts have stopped."""
        keys = [f"beat/{rank}" for rank in range(self._size)]
        try:
            before = [self._store.add(key, 0) for key in keys]
            time.sleep(4 * BEAT_SECONDS)
            dead = [rank for rank, key in enumerate(keys) if self._store.add(key, 0) == before[rank]]
        except RuntimeError:
            dead = [0]
        if dead:
            self.fail(f"Lost contact with rank {first_few(dead)}: it was killed or cannot be reached. {RERUN}")
        self.fail(f"Rank {self._rank} lost contact with its peers: {str(error).splitlines()[0]} {RERUN}")

    def _beat(self) -> None:
        last_seen = 0
        with suppress(RuntimeError):  # a store that is gone shows up in `_watch`
            while not self._closed.wait(BEAT_SECONDS):
                self._store.add(f"beat/{self._rank}", 1)
                if self._store.check(["failure reported"]) and self._failing.acquire(blocking=False):
                    self._leave()
                seen = self._store.add(f"beat/{self._watched}", 0)
                self._beats_since_store = 0
                if seen != last_seen:
                    last_seen, self._beats_since_peer = seen, 0

    def _watch(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            self._beats_since_peer += 1
            self._beats_since_store += 1
            if self._beats_since_peer * BEAT_SECONDS > self._timeout:
                store_is_silent = self._beats_since_store > self._beats_since_peer / 2
                culprit = "rank 0, where the ranks meet," if store_is_silent else f"rank {self._watched}"
                self.fail(f"No sign of life from {culprit} for {self._timeout:g} s (--peer-timeout). {RERUN}")

    def _leave(self) -> NoReturn:
        """Exit once the failure is reported. Rank 0 may host the store, so it lets the others hear first."""
        self._closed.set()
        deadline = time.monotonic() + 4 * BEAT_SECONDS
        with suppress(RuntimeError):
            self._store.add("left", 1)
            while self._rank == 0 and self._store.add("left", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.02)
        self._exit()

    @staticmethod
    def _exit() -> NoReturn:
        # An orderly exit could wait for ever on a peer that is gone.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)


def is_lost_contact(error: BaseException) -> bool:
    """gloo reports a broken connection as a plain RuntimeError."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))
