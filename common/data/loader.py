"""What the loop expects of a loader, and working ahead of the loop."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Protocol, TypeVar

import torch

from common.data.sampler import Sampler

In = TypeVar("In")
Out = TypeVar("Out")
Batch = tuple[torch.Tensor, ...]  # the inputs first, with a row for each sample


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
