import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.data.sampler import Sampler

sizes, batches, worlds = st.integers(1, 300), st.integers(1, 40), st.integers(1, 9)


def deal(size, batch, world, start=0, epoch=0, **options):
    return [list(Sampler(size, batch, rank, world, **options).batches(epoch, start)) for rank in range(world)]


def flat(ranks, steps=None):
    return [sample for rank in ranks for batch in rank[:steps] for sample in batch.tolist()]


@given(sizes, batches, worlds, st.integers(-5, 2**70))
def test_an_epoch_has_each_sample_once_in_even_shares(size, batch, world, seed):
    assume(size >= 2 * world)
    ranks = deal(size, batch, world, seed=seed)
    seen = flat(ranks)
    assert len(set(seen)) == len(seen) > size - 2 * world
    assert {len(rank) for rank in ranks} == {Sampler(size, batch, 0, world).steps_per_epoch}
    for step in zip(*ranks, strict=True):
        assert max(min(2, batch), max(map(len, step)) - 1) <= min(map(len, step))


@given(sizes, batches, worlds)
def test_validation_has_every_sample_exactly_once(size, batch, world):
    assert sorted(flat(deal(size, batch, world, train=False))) == list(range(size))


@given(sizes, batches, worlds, batches, worlds, st.integers(0, 10))
def test_any_world_continues_with_the_samples_not_yet_seen(size, batch, world, new_batch, new_world, steps):
    assume(size >= 2 * max(world, new_world))
    before = flat(deal(size, batch, world), steps)
    after = flat(deal(size, new_batch, new_world, start=len(before)))
    assert len(set(before + after)) == len(before + after) > size - 2 * new_world


def test_orders_differ_by_epoch_and_seed_and_never_between_versions():
    orders = [Sampler(8, 2, seed=seed).order(epoch).tolist() for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
    assert orders[0] == [0, 1, 5, 3, 2, 7, 6, 4]  # checkpoints count on it


def test_every_sample_is_as_likely_to_come_first():
    firsts = np.bincount([Sampler(10, 2).order(epoch)[0] for epoch in range(3000)])
    assert ((firsts - 300) ** 2 / 300).sum() < 27.9  # chi-squared, 9 degrees of freedom, p = 0.001


def test_too_few_samples():
    with pytest.raises(UserError, match="too few for 3 rank"):
        Sampler(5, 4, 0, 3)
