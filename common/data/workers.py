"""Worker processes that outlive stop signals, end with their rank, and fail with one message."""

import ctypes
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from multiprocessing import connection, util
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from common.base.errors import UserError
from common.base.signals import STOP_SIGNALS
from common.data.loader import map_batch

_say_once = cache(logging.getLogger(__name__).info)

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_END = 3  # for a worker that is asked to
_FULL_SHARED_MEMORY = ("No space left on device", "</torch_")  # the second starts the names of torch's files there


class Workers:
    """They are forked at the first job and stay. With a `count` of 0, this process does the work."""

    def __init__(self, work: Callable[[Any], Any], count: int, *, pin: bool) -> None:
        self._jobs: list[Any] = []
        self._at_exit: Any = None
        self._loader = _DataLoader(
            _Work(work),
            batch_size=None,
            sampler=self._jobs,
            num_workers=count,
            collate_fn=lambda result: result,
            pin_memory=pin,
            persistent_workers=count > 0,
            multiprocessing_context="fork" if count else None,
            worker_init_fn=die_with_parent,
            generator=torch.Generator(),  # or it would draw from the model's generator
        )

    def map(self, jobs: Iterable[Any]) -> Iterator[Any]:
        """The results, in order."""
        self._jobs[:] = jobs
        if self._loader._iterator is None:
            # Before Python's own way to end workers at exit, which is a SIGTERM that these block.
            self._at_exit = util.Finalize(None, self.close, exitpriority=100)
        try:
            with _forking_workers() if self._loader.num_workers else nullcontext():
                results = iter(self._loader)
            for result in results:
                if isinstance(result, UserError):
                    raise result
                yield result
        except (RuntimeError, OSError, EOFError) as error:
            self._explain(error)
            raise

    def close(self) -> None:
        if self._at_exit:
            self._at_exit.cancel()
        workers: Any = self._loader._iterator
        if workers is not None:
            killer = threading.Timer(_SECONDS_TO_END, lambda: [worker.kill() for worker in workers._workers])
            killer.start()  # Python would wait for a stuck worker for ever
            workers._shutdown_workers()
            killer.cancel()
            self._loader._iterator = None

    def _explain(self, error: Exception) -> None:
        workers = getattr(self._loader._iterator, "_workers", [])
        ended = connection.wait([worker.sentinel for worker in workers], timeout=1)  # its sockets close first
        codes = [worker.join() or worker.exitcode for worker in workers if worker.sentinel in ended]
        if -signal.SIGBUS in codes or any(words in str(error) for words in _FULL_SHARED_MEMORY):
            raise UserError(
                "/dev/shm is too small for the batches of the loader's workers. Enlarge it (in Docker, with "
                "--shm-size=8g), lower --workers, or use --workers 0 or --dali, which do without it."
            ) from error
        if codes:
            how = signal.strsignal(-codes[0]) if codes[0] < 0 else f"exit status {codes[0]}"
            raise UserError(
                f"A worker of the loader has died ({how}), most likely for lack of memory. Lower --workers or ask "
                "for more memory, and run the command again to continue from the last checkpoint."
            ) from error


class _DataLoader(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """torch's own check prints a paragraph, twice on each rank."""
        if self.num_workers > (cores := len(os.sched_getaffinity(0))):
            _say_once(f"The loader has {self.num_workers} workers on {cores} cores. Fewer --workers may be faster.")


class _Work(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._work = work

    def __getitem__(self, job: Any) -> Any:
        try:
            result = self._work(job)
        except UserError as error:
            return error  # raised here, DataLoader would wrap it in a traceback
        # The queue would share the memory on a thread, where a failure loses the batch and hangs the run.
        return map_batch(torch.Tensor.share_memory_, result) if get_worker_info() else result


@contextmanager
def _forking_workers() -> Iterator[None]:
    # Workers inherit the mask. Launchers signal the whole process group, and the rank must outlive that.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    on_child_exit = signal.getsignal(signal.SIGCHLD)
    gc.freeze()  # a worker that collects its parent's garbage can hang, on a DALI pipeline for one
    try:
        yield
    finally:
        gc.unfreeze()
        # torch's handler reports a dead worker from any line, even amid a save. Without it, asking for a batch does.
        if signal.getsignal(signal.SIGCHLD) is not on_child_exit:
            signal.signal(signal.SIGCHLD, on_child_exit or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def die_with_parent(_worker: int) -> None:
    """A worker that outlived its rank would hold the rank's sockets open, and hide its death from its peers."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
