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


def rows_by_position(size, batch, world, start, repeats):
    """Each position's sample, copy and rank."""
    rows = {}
    for rank in range(world):
        sampler = Sampler(size, batch, rank, world, repeats=repeats)
        for span, (samples, copies) in zip(sampler.spans(start), sampler.batches_with_copies(3, start), strict=True):
            rows |= {p: (s, c, rank) for p, s, c in zip(sampler.share(span), samples, copies, strict=True)}
    return rows


@given(sizes, batches, worlds, st.integers(1, 6))
def test_repeats_keep_the_epochs_length_and_part_neighbouring_copies(size, batch, world, repeats):
    assume(size >= max(2 * world, repeats))
    rows, shuffled = rows_by_position(size, batch, world, 0, repeats), Sampler(size, 1).order(3)
    assert sorted(rows) == sorted(rows_by_position(size, batch, world, 0, 1))
    assert all(row[:2] == (shuffled[position // repeats], position % repeats) for position, row in rows.items())
    if world >= repeats:
        assert len({(sample, rank) for sample, _, rank in rows.values()}) == len(rows)


@given(sizes, batches, worlds, st.integers(1, 6), st.integers(0, 300))
def test_any_world_continues_with_the_same_copies(size, batch, world, repeats, start):
    assume(size >= max(2 * world, repeats))
    whole, rest = rows_by_position(size, 1, 1, 0, repeats), rows_by_position(size, batch, world, start, repeats)
    assert sorted(rest) == list(range(start, start + len(rest))) and start + len(rest) > size - 2 * world
    assert all(row[:2] == whole[position][:2] for position, row in rest.items())


@given(st.integers(6, 300), st.integers(1, 6), st.integers(1, 4))
def test_every_copy_and_view_has_its_own_draws_and_the_first_has_the_samples(size, repeats, views):
    sampler = Sampler(size, size, repeats=repeats)
    ((samples, copies),) = sampler.batches_with_copies(0)
    ids = [sampler.draw_ids(samples, copies, view) for view in range(views)]
    assert len(np.unique(ids)) == size * views and ids[0][::repeats].tolist() == samples[::repeats].tolist()


@pytest.mark.parametrize("repeats", [0, 9, 10**30])
def test_impossible_repeats(repeats):
    with pytest.raises(UserError, match="Give 1 to 8"):
        Sampler(8, 2, repeats=repeats)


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
