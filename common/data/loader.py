"""What the loop expects of a loader, and working ahead of the loop."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Protocol, TypeVar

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
