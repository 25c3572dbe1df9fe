"""What the loop expects of a loader, the threads and processes that work ahead of it, and a watch for its stalls."""

import copy
import ctypes
import gc
import logging
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from multiprocessing import connection, util
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, get_worker_info

from common.base.console import EVERY_RANK
from common.base.distributed import World, collective_timeout
from common.base.errors import RERUN, UserError
from common.base.signals import BEAT_SECONDS, STOP_SIGNALS, Stop, StopRequests, requeue_slurm_job
from common.data.sampler import Sampler

log = logging.getLogger(__name__)

In = TypeVar("In")
Out = TypeVar("Out")
Batch = tuple[torch.Tensor, ...]  # the inputs first, with a row for each sample
_say_once = cache(logging.getLogger(__name__).info)

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_END = 3  # for a worker that is asked to
_FULL_SHARED_MEMORY = ("No space left on device", "</torch_")  # the second starts the names of torch's files there
WARN_SECONDS = 60.0
GRACE_SECONDS = 15.0  # from a request to stop; torchrun and Slurm kill after 30


class Loader(Protocol):
    """One that passes over unreadable files also has `bad_files`, which the run reports."""

    @property
    def sampler(self) -> Sampler: ...

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """This rank's batches on the device, after the epoch's first `start` samples."""

    def close(self) -> None: ...


def threads_on(device: torch.device, count: int, name: str) -> ThreadPoolExecutor:
    """A new thread's own GPU is number 0, where every rank would then take memory."""
    return ThreadPoolExecutor(count, name, partial(torch.cuda.set_device, device) if device.type == "cuda" else None)


def map_ahead(
    pool: ThreadPoolExecutor, function: Callable[[In], Out], items: Iterable[In], ahead: int
) -> Generator[Out, None, None]:
    """`pool.map`, but never more than `ahead` items in front of the consumer."""
    pending: deque[Future[Out]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def map_batch(function: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """Apply `function` to each tensor, however deep in tuples, lists and dicts."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        mapped.update({key: map_batch(function, value) for key, value in batch.items()})
        return mapped
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(map_batch(function, item) for item in batch)
    return batch


def is_empty(batch: Any) -> bool:
    """As one is whose files were all unreadable."""
    return isinstance(batch, tuple) and isinstance(batch[0], torch.Tensor) and batch[0].shape[:1] == (0,)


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
