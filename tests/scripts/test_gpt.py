"""trainer_multi.py --dataset text as a whole."""

import math
import os
import resource
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

import trainer_multi
from common.models.lowrank import merge_factors
from common.models.transformer import GPT
from common.tools import report
from common.tools.experiments import find_experiments, warnings_between
from common.tools.runs import read_runs
from tests.data.test_tokens import with_header
from tests.helpers import events, only_error, parse_args, weights
from tests.scripts.test_combinations import assert_resumes_bit_equal
from tests.testbed.jobs import ROOT, Job

OWN = ROOT / "tests/scripts/own_gpt.py"
TEXT = ["--dataset", "text", "--device", "cpu", "--num-steps", 8]
SMALL = [*TEXT, "--hidden-size", 16, "--hidden-layers", 1, "--head-size", 8]
TRAIN, VALID = (b"the quick brown fox jumps over a lazy dog\n" * 20)[:801], b"a lazy fox jumps over the brown dog\n" * 3


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    (root / "train.txt").write_bytes(TRAIN)
    (root / "valid.txt").write_bytes(VALID)
    return root


@pytest.fixture
def train(launch, text, tmp_path):
    def run(name, *flags, fails=False):
        return launch(
            *SMALL, "--data", text, "--output-dir", tmp_path / name, *flags, script=trainer_multi, fails=fails
        )

    return run


@pytest.mark.smoke
def test_the_preset_learns(tmp_path):
    flags = ["--test", "--dataset", "text", "--device", "cpu", "--output-dir", tmp_path]
    assert "The test passed" in Job("trainer_multi.py", flags, 2).succeed()
    assert len(events(tmp_path, "test")) == 1


def test_the_self_test_fails_without_attention(launch, tmp_path):
    flags = ["--test", "--dataset", "text", "--device", "cpu", "--freeze", "blocks.0.o", "--output-dir", tmp_path]
    assert "The test failed" in launch(*flags, script=trainer_multi, fails=True)


def test_each_format_validates_like_a_direct_computation_on_any_ranks(train, tmp_path):
    assert "takes 1,600 tokens in 26 steps: 2 passes" in train("run", "--epochs", 2)
    model, tokens = GPT(256, 16, 1, 8), torch.tensor([*VALID])
    model.load_state_dict(weights(tmp_path / "run"))
    pairs = zip(tokens[:-1].split(8), tokens[1:].split(8), strict=True)
    loss = (
        torch.cat([nn.functional.cross_entropy(model(x[None])[0], y, reduction="none") for x, y in pairs]).mean().item()
    )
    line = events(tmp_path / "run", "val")[-1]
    figures = [line[name] for name in ("samples", "loss", "perplexity", "bits_per_byte")]
    assert figures == pytest.approx([len(VALID) - 1, loss, math.exp(loss), loss / math.log(2)], rel=1e-5)

    for name, encode, ranks in (("{}.bin", lambda x: np.array(x, "<u2").tobytes(), 1), ("a_{}_0.bin", with_header, 3)):
        (folder := tmp_path / str(ranks)).mkdir()
        for split, content in (("train", TRAIN), ("val", VALID)):
            (folder / name.format(split)).write_bytes(encode([*content]))
        flags = ["-e", "--init-from", tmp_path / "run", "--data", folder, "--vocab-size", 256, "-b", ranks + 1]
        Job("trainer_multi.py", [*flags, "--device", "cpu", "--output-dir", folder / "run"], ranks).succeed()
        (line,) = events(folder / "run", "val")
        assert line["loss"] == pytest.approx(loss, rel=1e-5) and "bits_per_byte" not in line


def test_random_bytes_cannot_be_predicted(train, tmp_path):
    for seed, name in enumerate(("train.txt", "valid.txt")):
        (tmp_path / name).write_bytes(np.random.RandomState(seed).bytes(8000))
    train("run", "--data", tmp_path, "-b", 50, "--epochs", 3, "--lr", 0.02)
    assert min(line["loss"] for line in events(tmp_path / "run", "val")) > math.log(256) - 0.01


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer muon --sync diloco --local-steps 2 --precision bf16",
        "--optimizer soap --soap-every 2 --factorize blocks.* --accum-steps 2 --sync powersgd",
        "--optimizer kfac --kfac-cov-update-freq 1 --kfac-update-freq 2 --skip-layers head --tokens words",
        f"--optimizer {ROOT}/examples/lion.py:Lion --lr 0.01 --sync gossip --overlap --precision fp16 --ema-decay 0.5",
        pytest.param("--optimizer muon --device cuda", marks=pytest.mark.cuda),
    ],
    ids=["muon", "soap", "kfac", "lion", "cuda"],
)
def test_a_stop_ends_bit_equal(flags, text, tmp_path):
    """An epoch's last batch has one window, so two ranks get none."""
    ranks = min(2, torch.cuda.device_count()) if "cuda" in flags else 3
    flags = [*SMALL, "--data", text, *f"-b 2 --epoch-tokens 200 --epochs 3 --deterministic {flags}".split()]
    assert_resumes_bit_equal("trainer_multi.py", flags, ranks, tmp_path, [7], in_two_launches=True)
    first, *_, last = events(tmp_path / "run", "train")
    assert last["loss"] < first["loss"]


def test_a_resume_on_other_ranks_takes_exactly_the_unseen_windows(tmp_path, monkeypatch):
    np.arange(161, dtype="<u2").tofile(tmp_path / "train.bin")
    np.arange(20, dtype="<u2").tofile(tmp_path / "val.bin")
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    flags = [*TEXT, "-a", f"{OWN}:Recording", "--vocab-size", 161, "--epoch-tokens", 80, "--epochs", 4]
    for ranks, more in ((2, ["-b", 3, "--max-steps", 3]), (3, ["-b", 1])):
        Job("trainer_multi.py", [*flags, *more, "--data", tmp_path, "--output-dir", tmp_path / "run"], ranks).succeed()
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == sorted([*range(0, 160, 8)] * 2)


def start_with_little_memory(*flags):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        trainer_multi.main([*map(str, flags)])
    finally:
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 300_000  # KiB


def test_20_gb_of_tokens_are_neither_read_nor_listed(tmp_path):
    for name, size in (("train.bin", 20 * 10**9), ("val.bin", 2000)):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, size)
    flags = [*SMALL, "--vocab-size", 256, "--data", tmp_path, "--max-steps", 3, "--output-dir", tmp_path / "run"]
    assert "9,999,999,992 training" in Job(start_with_little_memory, flags).succeed()


def test_low_rank_from_scratch_and_after_full_rank(train, tmp_path):
    train("scratch", "--factorize", "blocks.*", "--epoch-tokens", 5 * 64)
    factors = {
        name: w for name, w in weights(tmp_path / "scratch").items() if name.endswith((".u.weight", ".v.weight"))
    }
    assert all(w.any(0).all() for w in factors.values()) and sum(map(torch.numel, factors.values())) == 12 * 256 * 3 / 8

    train("full")
    train("low", "--factorize", "blocks.*", "--init-from", tmp_path / "full", "--lr", 0)
    u, values, vt = torch.linalg.svd(weights(tmp_path / "full")["blocks.0.up.weight"])
    torch.testing.assert_close(
        merge_factors(weights(tmp_path / "low"))["blocks.0.up.weight"], u[:, :4] * values[:4] @ vt[:4]
    )
    train("again", "-e", "--init-from", tmp_path / "low")
    assert events(tmp_path / "again", "val")[0]["loss"] == events(tmp_path / "low", "val")[0]["loss"]
    assert "give their --factorize" in train("other", "--init-from", tmp_path / "low", fails=True)
    message = train("other", "--init-from", tmp_path / "full", "--head-size", 16, fails=True)
    assert "--hidden-size 16 --hidden-layers 1 --head-size 8" in message


def test_weights_are_not_taken_for_as_many_other_words(train, tmp_path):
    for name, content in (("train.txt", TRAIN), ("valid.txt", VALID)):
        (tmp_path / name).write_bytes(content.replace(b"fox", b"wolf"))
    train("run", "--tokens", "words")
    for flags in ([], ["-e"]):
        flags += ["--tokens", "words", "--data", tmp_path, "--init-from", tmp_path / "run"]
        message = train("other", *flags, fails=True)
        assert "other vocabulary" in message and "--init-from" not in message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"-a {OWN}:Peeking", "would read its targets"),
        (f"-a {OWN}:WithLoss", "returns a tuple"),
        (f"-a {OWN}:Short", "cannot take tokens of shape [1, 8]"),
        (f"-a {OWN}:Recording --hidden-size 8", "no effect on your own model"),
        ("-a timm/resnet18", "gpt, or FILE.py:NAME"),
        ("--head-size 12", "a multiple of 8 that divides"),
        ("--epoch-tokens 100", "such as 96"),
        ("--vocab-size 300", "is for .bin files"),
        ("--warmup-epochs 1", "--wsd W D"),
        ("--lr-schedule cosine --wsd 0 1", "add --lr-schedule wsd"),
        ("--rank-factor 2", "add --factorize"),
        ("--dataset ptb --head-size 8", "no effect on ptb"),
        ("--dataset ptb --factorize *", "train_lowrank.py"),
    ],
)
def test_one_message_names_the_mistake(flags, words, launch, text, tmp_path):
    message = launch(*TEXT, "--data", text, "--output-dir", tmp_path, *flags.split(), script=trainer_multi, fails=True)
    assert words in message and message.count("error: ") == 1


@pytest.mark.parametrize(
    ("train", "val", "flags", "words"),
    [
        ([*range(90), 700, *range(90)], range(20), "--vocab-size 300", "train.bin holds the token 700"),
        (range(99), [*range(20), 300], "--vocab-size 300", "val.bin holds the token 300"),
        (range(99), range(99), "", "a copy of the training text"),
        (range(99), range(20), "--optimizer kfac", "--skip-layers head"),
    ],
)
def test_bad_tokens_get_one_message_from_two_ranks(train, val, flags, words, tmp_path):
    for name, tokens in (("train.bin", train), ("val.bin", val)):
        np.array(tokens, "<u2").tofile(tmp_path / name)
    flags = [*SMALL, *flags.split(), "--data", tmp_path, "--output-dir", tmp_path / "run"]
    assert words in only_error(Job("trainer_multi.py", flags, 2))


def test_the_defaults_follow_the_optimizer():
    def resolved(*flags):
        args = parse_args(["--dataset", "text", *flags], "trainer_multi")[0]
        return args.optimizer, args.lr, args.weight_decay, args.betas[1]

    assert resolved() == resolved("--optimizer", "adamw") == ("adamw", 0.003, 0.1, 0.95)
    assert resolved("--optimizer", "muon") == ("muon", 0.003, 0.1, 0.95)
    assert resolved("--optimizer", "sgd")[:3] == ("sgd", 0.1, 0)
    args = parse_args([f"@{ROOT}/recipes/fineweb.args"], "trainer_multi")[0]
    assert args.epochs * args.epoch_tokens / (8 * args.batch_size * args.accum_steps * args.num_steps) == 3250


@pytest.mark.parametrize(
    ("script", "flags", "peak"),
    [
        ("train_imagenet", "--wsd 0.25 0.5", 0.1 * 8 / 256),
        ("train_lowrank", "--wsd 0.25 0.5", 0.1),
        ("train_gossip", "--wsd 0.25 0.5 --sync allreduce", 0.1 * 8 / 256),
        ("trainer_multi", "--wsd 0.25 0.5", 0.1),
        ("trainer_multi", "--wsd 0 0", 0.1),
    ],
)
def test_warmup_stable_decay_serves_images_in_each_script(script, flags, peak, launch, few_images, tmp_path):
    shares = [1] * 8 if "0 0" in flags else [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    flags += " -a tiny --image-size 16 -j 0 -b 8 --iters 4 --epochs 2 -p 1 --lr-schedule wsd --device cpu"
    launch(*flags.split(), "--data", few_images, "--output-dir", tmp_path, script=import_module(script))
    assert [line["lr"] / peak for line in events(tmp_path, "train")] == pytest.approx(shares)


def test_the_report_has_curves_against_tokens_even_for_one_epoch(train, tmp_path):
    pytest.importorskip("matplotlib")
    from common.tools.curves import build_figure

    for name, flags in {
        "a": [],
        "b": ["--seed", 1],
        "c": ["--optimizer", "muon"],
        "d": ["--factorize", "*.up"],
    }.items():
        train(f"runs/{name}", "-p", 4, *flags)
    runs = read_runs([tmp_path / "runs"])
    assert [one.name for one in find_experiments(runs, {}, ())[0]] == ["AdamW", "Muon", "low rank, AdamW"]
    first, validation, _, _, training, _ = build_figure(find_experiments(runs[:2], {}, ())[0], [], None).axes
    assert (training.get_xlabel(), first.get_ylabel()) == ("tokens", "validation loss")
    assert [*validation.lines[0].get_xdata()] == [800]
    losses = np.mean([[line["loss"] for line in run.events("train")] for run in runs[:2]], 0)
    losses = [*losses[:2], (4 * losses[2] + losses[3]) / 5]  # the last step joins the four before it
    assert training.lines[0].get_xydata() == pytest.approx(np.c_[[256, 512, 800], losses])
    report.main([str(tmp_path / "runs"), "--out", str(tmp_path / "report"), "--target", "5"])
    assert "last loss" in (table := (tmp_path / "report.md").read_text()) and "do not compare" not in table
    train("runs/e", "--val-tokens", 16)
    assert "do not compare" in warnings_between(read_runs([tmp_path / "runs"]))[0]


@pytest.mark.skipif("TEST_SHAKESPEARE" not in os.environ, reason="see docs/development.md for TEST_SHAKESPEARE")
@pytest.mark.parametrize("flags", ["--epochs 4", "--optimizer muon --lr 0.006"])
def test_it_beats_nanogpts_loss_on_its_budget(flags, launch, tmp_path):
    flags += " --dataset text --hidden-size 128 --hidden-layers 4 --head-size 32 --num-steps 64 -b 12"
    data = ["--epoch-tokens", 384_000, "--data", os.environ["TEST_SHAKESPEARE"]]
    launch(*flags.split(), *data, "--output-dir", tmp_path, script=trainer_multi)
    assert events(tmp_path, "val")[-1]["loss"] < 1.88
