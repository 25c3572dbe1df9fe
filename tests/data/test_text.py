from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.base.distributed import World
from common.base.errors import UserError
from common.data.text import IGNORED, EvaluationStreams, TrainingStreams, read_corpus
from tests.helpers import SAVED_FORMS

launches = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(0, 4))  # ranks, batch size and steps


@given(st.integers(30, 300), st.integers(1, 6), st.lists(launches, min_size=1, max_size=4))
def test_an_epoch_predicts_each_token_once_whatever_the_launches(size, window, plan):
    seen, state, position = [], {"cuts": []}, 0
    for number, (ranks, batch_size, steps) in enumerate(plan, 1):
        loaders = [
            TrainingStreams(torch.arange(size + 1), batch_size, window, World(rank, ranks)) for rank in range(ranks)
        ]
        spans = list(islice(loaders[0].sampler.spans(position), steps if number < len(plan) else None))
        for loader in loaders:
            loader.load_state_dict(state)
            batches = list(islice(loader.epoch(0, position), len(spans)))
            assert [ranks * targets.numel() for _, targets in batches] == [len(span) for span in spans]
            assert all(torch.equal(inputs + 1, targets) for inputs, targets in batches)
            seen += [token for _, targets in batches for token in targets.flatten().tolist()]
        state, position = loaders[0].state_dict(), position + sum(map(len, spans))
    assert len(set(seen)) == len(seen) > size - ranks * batch_size


def test_a_row_goes_on_where_it_stopped():
    loader = TrainingStreams(torch.arange(44), 2, 4, World(1, 2))
    assert torch.cat([inputs for inputs, _ in loader.epoch(0)], dim=1).tolist() == [[*range(20, 30)], [*range(30, 40)]]
    assert loader.sampler.steps_per_epoch == 3


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 20))
def test_evaluation_has_each_token_once(size, window, ranks):
    loaders = [EvaluationStreams(torch.arange(size + 1), window, World(rank, ranks)) for rank in range(ranks)]
    targets = torch.cat([targets.flatten() for loader in loaders for _, targets in loader.epoch(0)])
    assert sorted(targets[targets != IGNORED].tolist()) == list(range(1, size + 1))


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_text_as_people_save_it(tmp_path, form):
    (tmp_path / "ptb.train.txt").write_bytes(SAVED_FORMS[form](" the café \n is\topen \n"))
    (tmp_path / "ptb.valid.txt").write_bytes(SAVED_FORMS[form]("the bar\n"))
    vocabulary, tokens = read_corpus(tmp_path)
    assert vocabulary == ["<eos>", "<unk>", "café", "is", "open", "the"]
    assert {split: numbers.tolist() for split, numbers in tokens.items()} == {
        "train": [0, 5, 2, 0, 3, 4, 0],
        "valid": [0, 5, 1, 0],
    }


def test_missing_or_empty_text(tmp_path):
    with pytest.raises(UserError, match=r"no .*ptb\.train\.txt.*--test"):
        read_corpus(tmp_path)
    (tmp_path / "ptb.train.txt").write_text("\n")
    with pytest.raises(UserError, match="has no words"):
        read_corpus(tmp_path)
