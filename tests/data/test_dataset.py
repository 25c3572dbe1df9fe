"""The loader for a user's own Dataset."""

import random
from collections import namedtuple
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from common.base.distributed import World
from common.base.errors import UserError
from common.data.dataset import DatasetLoader

Pair = namedtuple("Pair", "draws name")


class Draws:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        draws = torch.tensor([torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)
        return {"index": index, "inner": Pair(draws, f"sample {index}")}


def draws_by_index(size, batch_size, ranks=1, epoch=0, start=0, **options):
    seen = {}
    for rank in range(ranks):
        with closing(DatasetLoader(Draws(size), batch_size, World(rank, ranks), **options)) as loader:
            for batch in loader.epoch(epoch, start):
                assert list(batch["inner"].name) == [f"sample {index}" for index in batch["index"].tolist()]
                assert not seen.keys() & batch["index"].tolist()
                seen |= dict(zip(batch["index"].tolist(), batch["inner"].draws.tolist(), strict=True))
    return seen


@given(st.integers(8, 30), st.integers(1, 9), st.integers(1, 4), st.integers(0, 7), st.integers(0, 3))
def test_a_samples_draws_depend_on_seed_epoch_and_index_alone(size, batch_size, ranks, start, epoch):
    whole = draws_by_index(size, 1, epoch=epoch)
    part = draws_by_index(size, batch_size, ranks, epoch, start)
    assert part.items() <= whole.items() and len(part) > size - start - 2 * ranks
    assert not part.keys() & list(whole)[:start]
    assert draws_by_index(size, batch_size, ranks, train=False).keys() == set(range(size))


def test_every_generator_differs_by_sample_epoch_and_seed_but_not_by_worker():
    runs = [draws_by_index(12, 4), draws_by_index(12, 4, epoch=1), draws_by_index(12, 4, seed=1)]
    assert len({draw for run in runs for draws in run.values() for draw in draws}) == 3 * 12 * 3
    assert draws_by_index(12, 4, workers=2) == runs[0]


def test_loading_leaves_the_steps_generators_alone():
    def draw_after(work):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        work()
        return torch.rand(()).item(), np.random.rand(), random.random()

    assert draw_after(lambda: draws_by_index(8, 4)) == draw_after(lambda: None)


def test_indices_and_a_collate_fn():
    words = ["a", "bb", "ccc", "dddd", "eeeee"]
    for batch, indices in DatasetLoader(words, 3, World(), collate_fn=" ".join, indices=True).epoch(0):
        assert batch == " ".join(words[index] for index in indices)


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (Stream(), "map-style"),
        (iter([1]), "map-style"),
        (DataLoader([1, 2]), "Pass its .dataset"),
        ("data/", "is a str"),
        ([torch.zeros(1), torch.zeros(2)], "collate_fn"),
    ],
)
def test_what_is_no_dataset_is_told_what_to_pass(dataset, words):
    with pytest.raises(UserError, match=words):
        next(DatasetLoader(dataset, 2, World()).epoch(0))
