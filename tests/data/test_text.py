import re
import subprocess
import sys
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.base import files
from common.base.distributed import World
from common.base.errors import UserError
from common.tasks.text import IGNORED, EvaluationStreams, TrainingStreams, read_corpus
from tests.helpers import SAVED_FORMS
from tests.testbed.jobs import ROOT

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


@given(st.integers(30, 200), st.integers(1, 5), st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), max_size=5))
def test_new_streams_are_cut_from_what_is_left_of_the_old_ones(size, window, plan):
    left, state, old_streams = list(range(1, size + 1)), {"cuts": []}, 0
    for streams, steps in plan:
        if (length := len(left) // streams) and streams != old_streams:
            loader = TrainingStreams(torch.arange(size + 1), streams, window, World())
            loader.load_state_dict(state)
            found = torch.cat([targets for _, targets in loader.epoch(0, size - len(left))], dim=1).tolist()
            assert found == [left[row * length : (row + 1) * length] for row in range(streams)]
            left = [token for row in found for token in row[steps * window :]] + left[streams * length :]
            state, old_streams = loader.state_dict(), streams if steps else 0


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


@given(st.text(["a", "é", "<", " ", "\t", "\n", "\r", "\xa0", "\x1a"], max_size=40), st.integers(1, 9), st.booleans())
def test_tokens_equal_those_of_the_whole_text_wherever_blocks_end(tmp_path_factory, text, block, is_ptb):
    folder, text = tmp_path_factory.mktemp("text"), "a <eos>" + text
    for split in ("train", "valid"):
        (folder / f"{'ptb.' * is_ptb}{split}.txt").write_bytes(text.encode())
    lines = re.sub("\r+\n|\r", "\n", text).removesuffix("\x1a").removesuffix("\n").split("\n")
    words = ["<eos>", *(word for line in lines if line.strip() or not is_ptb for word in [*line.split(), "<eos>"])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_BLOCK", block)
        vocabulary, tokens = read_corpus(folder)
    assert vocabulary == sorted({*words, "<unk>"})
    assert [vocabulary[token] for token in tokens["train"]] == words
    assert tokens["train"].dtype == torch.int64  # a run's fingerprint is a hash of these bytes


@pytest.mark.parametrize(
    ("name", "count"), [("wiki.{}.tokens", 9), ("wiki.{}.raw", 9), ("{}.txt", 9), ("ptb.{}.txt", 7)]
)
def test_blank_lines_count_as_in_wikitext_or_are_warned_of(tmp_path, caplog, name, count):
    for split in ("train", "valid"):
        (tmp_path / name.format(split)).write_text(" \n = Title = \n \n some words \n")
    assert len(read_corpus(tmp_path)[1]["valid"]) - 1 == count
    assert ("2 blank line(s)" in caplog.text) == (count == 7)


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ("café\n".encode() * 70_000 + b"le caf\xc3", r"at '\\xc3'"),
        ("a\r\nle café\r\n".encode("cp1252"), r"le caf\\xe9"),
        ("a\nb".encode("utf-16"), r"at '\\xff\\xfe"),
        ("a\nb".encode("utf-16-le"), "NUL"),
    ],
    ids=["cut short", "code page", "utf-16", "utf-16 without a mark"],
)
def test_bytes_that_do_not_decode_are_reported_with_their_place(tmp_path, content, place):
    (tmp_path / "train.txt").write_bytes(content)
    with pytest.raises(UserError, match=rf"train\.txt .*{place}.*Save it as UTF-8.*iconv"):
        read_corpus(tmp_path)


PEAK_MEMORY = """
import pathlib, sys
from common.base.distributed import World
from common.tasks.text import TrainingStreams, read_corpus
for folder in sys.argv[1:]:
    next(TrainingStreams(read_corpus(pathlib.Path(folder))[1]["train"], 4, 35, World()).epoch(0))
    print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_text_needs_about_twice_its_size_even_as_one_line(tmp_path):
    megabyte = "".join(f"w{word % 10_000:04} " for word in range(10**6 // 6))
    for size in (1, 21):
        (tmp_path / str(size)).mkdir()
        (tmp_path / f"{size}/train.txt").write_text(megabyte * size)
        (tmp_path / f"{size}/valid.txt").write_text("w0001")
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, tmp_path / "1", tmp_path / "21"], cwd=ROOT)
    small, large = map(int, output.split())
    assert (large - small) * 1024 < 2.5 * 20e6
