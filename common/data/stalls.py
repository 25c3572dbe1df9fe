"""Name a loader that gives no batch, and carry out a stop that it would block."""

import logging
import os
import threading
from collections.abc import Callable, Generator

import torch
import torch.distributed as dist

from common.base.console import EVERY_RANK
from common.base.distributed import World, collective_timeout
from common.base.errors import RERUN, UserError
from common.base.signals import BEAT_SECONDS, Stop, StopRequests, requeue_slurm_job
from common.data.loader import Batch, Loader

log = logging.getLogger(__name__)

WARN_SECONDS = 60.0
GRACE_SECONDS = 15.0  # from a request to stop; torchrun and Slurm kill after 30


class StallWatch:
    """Works on a thread, since the loop may be blocked where nothing can interrupt it.

    `save` is called on that thread while the loop is held back, and returns whether the run could be saved.
    """

    def __init__(self, world: World, stops: StopRequests, save: Callable[[Stop], bool]) -> None:
        self._world, self._stops, self._save = world, stops, save

    def batches(self, loader: Loader, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """`loader.epoch`, watched."""
        wait, batches = _Wait(), loader.epoch(epoch, start)
        name = f"The {'training' if loader.sampler.train else 'validation'} loader of rank {self._world.rank}"
        outlook = self._outlook(is_training=loader.sampler.train)
        threading.Thread(target=self._watch, args=(wait, name, outlook), daemon=True).start()
        try:
            while True:
                with wait:
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch
        finally:
            wait.is_closing = True
            with wait:
                batches.close()  # waits for the reads that are under way
            wait.closed.set()

    def _outlook(self, *, is_training: bool) -> str:
        """How long the run waits. In training the other ranks wait in the step, and in validation always over gloo."""
        if self._world.size == 1:
            return "The run waits on."
        backend = dist.get_backend() if is_training else "gloo"
        longest, shortest = (collective_timeout(each, self._world.peer_timeout) for each in (backend, "nccl"))
        limit = f"The other ranks give up after {longest.total_seconds():,.0f} s"
        if longest == shortest:
            return f"{limit}, and the run then ends. A larger --peer-timeout makes them wait longer."
        gossip = f", or under gossip after {shortest.total_seconds():,.0f} s" if is_training else ""
        return f"{limit}{gossip}, and the run then ends."

    def _watch(self, wait: "_Wait", name: str, outlook: str) -> None:
        limit = min(WARN_SECONDS, self._world.peer_timeout)
        while not wait.closed.wait(BEAT_SECONDS):
            if not wait.lock.acquire(blocking=False):
                continue
            # Counted in beats, so that a suspended job is not taken for a stuck one.
            wait.seconds += BEAT_SECONDS
            wait.since_stop += BEAT_SECONDS * bool(self._stops.reason)
            stuck = f"{name} has been stuck for {wait.seconds:.0f} s."
            if wait.since_stop >= GRACE_SECONDS:
                # Other ranks are amid their step, and a loop that closes its loader may have failed amid its own.
                self._give_up(stuck, may_save=self._world.size == 1 and not wait.is_closing)
            if wait.seconds - BEAT_SECONDS < limit <= wait.seconds:
                log.warning(f"{stuck} Check the disk that holds the data. {outlook}", extra=EVERY_RANK)
            wait.lock.release()

    def _give_up(self, stuck: str, *, may_save: bool) -> None:
        reason, status = self._stops.reason, 1
        try:
            if self._world.device.type == "cuda":  # a new thread's own GPU is number 0
                torch.cuda.set_device(self._world.device)
            if may_save and self._save(reason):
                log.warning(f"{stuck} Check the disk that holds the data.")
                status = reason.status
            else:
                log.error(f"{stuck} So {reason.cause} ends the run without a new save. Check the data's disk. {RERUN}")
            if self._stops.reason == Stop.SIGUSR1:
                requeue_slurm_job()
        except Exception as error:
            log.error(error if isinstance(error, UserError) else f"{stuck} Saving has failed: {error!r}")
            status = 1
        os._exit(status)  # an orderly exit would wait for the loader


class _Wait:
    """The loop holds `lock` except while it waits for its loader, so whoever else has it keeps the loop there."""

    def __init__(self) -> None:
        self.lock, self.closed, self.is_closing = threading.Lock(), threading.Event(), False
        self.lock.acquire()

    def __enter__(self) -> None:
        self.seconds = self.since_stop = 0.0
        self.lock.release()

    def __exit__(self, *_: object) -> None:
        self.lock.acquire()
