"""A loader for any map-style Dataset, whose random transforms resume exactly."""

import random
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from common.base.distributed import World
from common.base.errors import UserError
from common.base.seeding import Stream, derive, seed_generators
from common.data.loader import Workers, map_batch
from common.data.sampler import Sampler

_HOST = torch.device("cpu")


class DatasetLoader:
    """For `run.steps`, or with `train=False` for `run.stoppable`. A batch is whatever `collate_fn` makes of it.

    torch's, numpy's and `random`'s global generators are seeded for each sample, from the seed, the epoch and its
    index. With `indices`, a batch is the pair of that and the samples' indices. `batch_size` is for each rank.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        world: World,
        *,
        train: bool = True,
        seed: int = 0,
        workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        indices: bool = False,
    ) -> None:
        require_map_style(dataset, "The data set")
        self.sampler = Sampler(len(dataset), batch_size, world.rank, world.size, seed, train)
        self.fingerprint = f"{len(dataset)} samples"  # for `run.begin`
        self._dataset, self._collate, self._has_indices, self._device = dataset, collate_fn, indices, world.device
        self._workers = Workers(self._load, workers, pin=world.device.type == "cuda")

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        batches = self.sampler.batches_with_copies(epoch, start)
        jobs = ((epoch, samples, self.sampler.draw_ids(samples, copies)) for samples, copies in batches)
        for batch in self._workers.map(jobs):
            yield map_batch(lambda tensor: tensor.to(self._device, non_blocking=True), batch)

    def close(self) -> None:
        self._workers.close()

    def _load(self, job: tuple[int, np.ndarray, np.ndarray]) -> Any:
        epoch, samples, draw_ids = job
        items = []
        with _generators_kept():  # without workers, they are the step's too
            for sample, draw_id in zip(samples.tolist(), draw_ids.tolist(), strict=True):
                seed_generators(derive(self.sampler.seed, Stream.DATASET, epoch, draw_id), _HOST)
                items.append(self._dataset[sample])
            try:
                batch = self._collate(items)
            except (TypeError, RuntimeError) as error:
                if self._collate is not default_collate:
                    raise
                raise UserError(
                    f"The samples do not stack into a batch ({error}). Make the Dataset return tensors of one "
                    "shape, as ToTensor after a crop does, or give DatasetLoader a collate_fn."
                ) from error
        return (batch, torch.from_numpy(samples)) if self._has_indices else batch


def require_map_style(dataset: Any, what: str) -> None:
    if isinstance(dataset, DataLoader):
        raise UserError(f"{what} is a DataLoader. Pass its .dataset: batching, shuffling and workers are done here.")
    if isinstance(dataset, IterableDataset | Iterator):
        raise UserError(
            f"{what} is an IterableDataset or an iterator, which cannot resume in the middle of an epoch. "
            "Pass a map-style Dataset, with __len__ and __getitem__."
        )
    if isinstance(dataset, str | dict) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f"{what} is a {type(dataset).__name__}. Pass a Dataset with __len__ and __getitem__.")


@contextmanager
def _generators_kept() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
