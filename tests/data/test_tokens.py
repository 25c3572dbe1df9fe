"""Token files, and the windows that are read from them."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.base.distributed import World
from common.base.errors import UserError
from common.data.tokens import (
    IGNORED,
    EvaluationWindows,
    TokenFile,
    TrainingWindows,
    Windows,
    find_token_files,
    fingerprint,
    shuffled,
)
from common.run.progress import Progress, plan_steps

TOKENS = np.random.RandomState(0).randint(0, 50_000, 500)
SIZES = st.lists(st.integers(0, 40), max_size=3).map(lambda sizes: [*sizes, 9])
LAUNCHES = st.tuples(st.integers(1, 4), st.integers(1, 3))  # ranks and batch size


def with_header(tokens, mark=20240520, version=1, dtype="<u2"):
    return np.array([mark, version, len(tokens), *[0] * 253], "<i4").tobytes() + np.asarray(tokens, dtype).tobytes()


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def counting_files(sizes):
    """A token says where it is from."""
    return [TokenFile(Path(), "", size, held=100 * place + np.arange(size)) for place, size in enumerate(sizes)]


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_an_order_is_a_permutation(count, key):
    assert sorted(shuffled(np.arange(count), count, np.full(count, key, np.uint64))) == [*range(count)]


def test_each_window_is_as_likely_at_each_place_and_neighbours_are_unrelated():
    keys = np.random.RandomState(0).randint(0, 2**64, 20_000, np.uint64)
    first, second = (shuffled(np.full(len(keys), place), 20, keys) for place in (0, 1))
    pairs = np.bincount(20 * first + second, minlength=400).reshape(20, 20)[~np.eye(20, dtype=bool)]
    assert ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < 480  # chi-squared of 379 degrees, at 0.9997


@given(
    SIZES, st.integers(1, 8), st.integers(1, 30), st.sampled_from([None, 0, 1]), LAUNCHES, LAUNCHES, st.integers(0, 9)
)
def test_each_window_comes_once_a_pass_whatever_the_epochs_ranks_and_batch(sizes, length, size, seed, one, other, stop):
    windows, seen = Windows(counting_files(sizes), length, 1000), []
    progress, expected = Progress(), [100 * n + at for n, s in enumerate(sizes) for at in range(0, s - length, length)]

    def launch(ranks, batch, steps):
        loaders = [TrainingWindows(windows, size * length, batch, World(rank, ranks), seed) for rank in range(ranks)]
        each = [
            [*zip(plan_steps(a.sampler, progress, 1, 1), a.epoch(progress.epoch, progress.position), strict=True)]
            for a in loaders
        ]
        for parts in [*zip(*each, strict=True)][:steps]:
            for step, (inputs, targets) in parts:
                assert torch.equal(inputs + 1, targets) and inputs.shape[1] == length
                assert step.weight in (0, inputs.numel() * ranks / step.samples)
            rows = [inputs[:, 0].tolist() for step, (inputs, _) in parts if step.weight]
            seen.extend(own[place] for place in range(batch) for own in rows if place < len(own))
            progress.position += step.samples

    while len(seen) < 2 * len(expected):
        launch(*one, stop)
        launch(*other, None)
        assert progress.position == size * length and len(seen) == size * (progress.epoch + 1)
        progress.epoch, progress.position = progress.epoch + 1, 0
    passes = seen[: len(expected)], seen[len(expected) : 2 * len(expected)]
    assert [each if seed is None else sorted(each) for each in passes] == [expected, expected]
    assert seed is None or len(expected) < 12 or passes[0] != passes[1] != expected


@given(SIZES, st.integers(1, 8), st.integers(1, 150), LAUNCHES)
def test_validation_takes_each_of_the_first_targets_once(sizes, length, limit, launch):
    (ranks, batch), files, found = launch, counting_files(sizes), []
    for rank in range(ranks):
        for inputs, targets in EvaluationWindows(Windows(files, length, 1000, limit), batch, World(rank, ranks)).epoch(
            0
        ):
            assert inputs.min() >= 0 and torch.equal((inputs + 1)[targets != IGNORED], targets[targets != IGNORED])
            found += targets[targets != IGNORED].tolist()
    assert sorted(found) == [token for file in files for token in file.held[1:]][:limit]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("{}.bin", TOKENS.astype("<u2").tobytes()),
        ("{}.bin", with_header(TOKENS)),
        ("tiny_{}.bin", with_header(TOKENS)),
        ("web_{}_000001.bin", with_header(TOKENS, 20240801, 7, "<u4")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_format_gives_its_tokens(tmp_path, name, content):
    for split in ("train", "val"):
        (tmp_path / name.format(split)).write_bytes(content)
    (tmp_path / f"._{name.format('train')}").write_bytes(b"as macOS leaves it")
    (file,) = find_token_files(tmp_path)[1]["train"]
    assert file.tokens().tolist() == TOKENS.tolist()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a_train_0.bin", with_header(TOKENS)[:-2], "cut or damaged"),
        ("a_train_0.bin", with_header(TOKENS) * 2, "cut or damaged"),
        ("a_train_0.bin", with_header(TOKENS)[:500], "cut or damaged"),
        ("a_train_0.bin", b"", "llm.c's mark"),
        ("a_train_0.bin", TOKENS.astype("<u2").tobytes(), "llm.c's mark"),
        ("train.bin", with_header(TOKENS, version=7), "llm.c's mark"),
        ("train.bin", TOKENS.astype("<u2").tobytes()[:-1], "cut within a token"),
        ("train.bin", (2 * TOKENS).astype("<u4").tobytes(), "32 or 64 bits"),
        ("train.bin", TOKENS.astype("<i8").tobytes(), "32 or 64 bits"),
        ("train.bin", saved(lambda file: np.save(file, TOKENS.astype("<u2"))), ".npy"),
        ("train.bin", saved(lambda file: torch.save(torch.tensor(TOKENS), file)), "torch.save"),
        ("train.bin", b"To be, or not to be\n" * 9, "text, and not tokens"),
        ("train.bin", TOKENS.astype(">u2").tobytes(), "--vocab-size"),
        ("train.bin", b"", "has 0 tokens"),
        ("train.txt", b"12345678", "one window takes 9"),
        ("train.txt", "To be, or not to be".encode("utf-16"), "UTF-16"),
        ("train.txt", gzip.compress(b"To be, or not to be"), "gzipped"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cut_or_foreign_file_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    (tmp_path / name.replace("train", "val")).write_bytes(with_header(TOKENS))
    with pytest.raises(UserError) as caught:
        windows = Windows(find_token_files(tmp_path)[1]["train"], 8, 50_304)
        windows.read(np.arange(windows.count))
    assert name in str(caught.value) and words in str(caught.value)


def test_two_layouts_in_one_folder_are_refused(tmp_path):
    for name in ("train.txt", "valid.txt", "train.bin", "val.bin"):
        (tmp_path / name).write_bytes(with_header(TOKENS))
    with pytest.raises(UserError, match="either could be meant"):
        find_token_files(tmp_path)


def test_many_files_are_not_all_open_and_each_is_in_the_fingerprint(tmp_path):
    for name in ("a_val_0.bin", *(f"a_train_{number:03}.bin" for number in range(100))):
        (tmp_path / name).write_bytes(with_header(TOKENS))
    descriptors = len([*Path("/proc/self/fd").iterdir()])
    before = fingerprint(find_token_files(tmp_path)[1]["train"])
    assert len([*Path("/proc/self/fd").iterdir()]) < descriptors + 20
    (tmp_path / "a_train_050.bin").write_bytes(with_header(TOKENS[::-1]))
    assert fingerprint(find_token_files(tmp_path)[1]["train"]) != before
