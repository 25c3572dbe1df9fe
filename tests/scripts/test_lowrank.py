"""train_lowrank.py as a whole."""

import math
import weakref
from functools import partial

import pytest
import torch

from common.models.lowrank import merge_factors
from common.models.lowrank_models import load_lowrank_model
from common.models.zoo import tiny_net
from tests.helpers import COMPILED_TEST, TINY, events, needs_dali, only_error, parse_args, require_compiled, weights
from tests.testbed import kills
from tests.testbed.jobs import Job, free_port
from train_lowrank import cross_entropy, papers_rate

SCRIPT = "train_lowrank.py"


def start(images, folder, *flags, ranks=1, **options):
    short = ["--factorize", 3, 6, "-b", 120, "--epochs", 3, "--fr-warmup-epoch", 1, "-p", 1, "--deterministic"]
    return Job(SCRIPT, [images, "--model-save-dir", folder, *TINY, *short, *flags], ranks, **options)


@pytest.fixture(scope="module")
def unbroken(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowrank")
    start(images, folder, "--est-rank", "true", ranks=3).succeed()
    return folder


@pytest.mark.smoke
def test_resumes_around_the_switch_are_bit_equal(images, tmp_path, unbroken):
    # An epoch has 6 steps. The launches stop a step before the switch, at it, and a step after it.
    for flags in (["--max-steps", 5], ["--max-steps", 1], ["--max-steps", 1]):
        start(images, tmp_path, *flags, ranks=3).succeed()
    # Without the last checkpoint, the run starts from the one that ends the warm-up, and switches again.
    (tmp_path / "checkpoints/epoch0001-step00000007.pt").unlink()
    assert "epoch0001-step00000006.pt" in start(images, tmp_path, "--max-steps", 1, ranks=3).succeed()
    start(images, tmp_path, ranks=3).succeed()
    assert kills.differences(tmp_path, unbroken) == []
    assert len(events(tmp_path, "switch")) == 1


def test_what_the_switch_reports(unbroken):
    (switch,) = events(unbroken, "switch")
    saved = 32 * 144 - 8 * (32 + 144), 64 * 288 - 16 * (64 + 288)
    assert switch["parameters_before"] - switch["parameters_after"] == sum(saved)
    assert switch["flops_before"] - switch["flops_after"] == 2 * (8 * 8 * saved[0] + 4 * 4 * saved[1])
    assert switch["top1_before"] == events(unbroken, "val")[0]["top1"]
    assert "6: rank 16, " in (unbroken / "train.log").read_text()
    assert [
        1 <= line["3"] <= limit for line, limit in zip(events(unbroken, "stable_rank"), (32, 8, 8), strict=True)
    ] == [True] * 3


def test_the_weights_serve_elsewhere(images, tmp_path, unbroken):
    low_rank, plain, pixels = load_lowrank_model(unbroken), tiny_net(8).eval(), torch.randn(4, 3, 32, 32)
    plain.load_state_dict(merge_factors(weights(unbroken)))
    torch.testing.assert_close(plain(pixels), low_rank(pixels), atol=1e-4, rtol=1e-4)
    start(images, tmp_path, "-e", "--init-from", unbroken / "weights.pt").succeed()
    assert events(tmp_path, "val")[0]["loss"] == pytest.approx(events(unbroken, "val")[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("has_weights", "flags", "first_epoch", "switch"),
    [
        (False, [], 0, 1),
        (False, ["--full-rank-warmup=FALSE"], 0, 0),
        (True, [], 1, 1),
        (True, ["--re-warmup=True"], 0, 1),
    ],
)
def test_one_schedule_spans_both_stages(images, tmp_path, has_weights, flags, first_epoch, switch):
    torch.save(tiny_net(8).state_dict(), tmp_path / "full.pt")
    flags = [*flags, "--lr", 0.01, "--lr-warmup=true", "-we", 2, "-mpl", 3, "--lr-decay-period", 2, "-ldf", 0.5]
    flags += ["--end-epoch-validation", "False"] + ["--init-from", tmp_path / "full.pt"] * has_weights
    start(images, tmp_path / "run", *flags).succeed()
    rates = {line["epoch"]: line["lr"] for line in events(tmp_path / "run", "train")}
    assert rates == pytest.approx(dict([(0, 0.01), (1, 0.02), (2, 0.015)][first_epoch:]))
    assert [line["epoch"] for line in events(tmp_path / "run", "switch") + events(tmp_path / "run", "val")] == [
        switch,
        2,
    ]


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--lr-warmup=", [0.1] * 5 + [0.01, 1e-3, 1e-4]),
        ("--lr-warmup=True", [0.1, 0.4, 1.3, 1.6, 1.6, 0.16, 0.016, 0.0016]),
    ],
)
def test_the_published_schedule(flag, expected):
    args = parse_args([flag], "train_lowrank")[0]
    assert [papers_rate(args, epoch) for epoch in (0, 1, 4, 5, 29, 30, 60, 80)] == pytest.approx(expected)


def test_smoothing_puts_nine_tenths_on_the_label():
    loss = cross_entropy(None, torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([1]))
    assert loss == pytest.approx(-0.9 * math.log(0.3) - 0.05 * math.log(0.5 * 0.2))


def check_that_the_full_model_is_freed(is_compiled, rank):
    from common.run.loop import Run

    if is_compiled:
        require_compiled(rank)
    register, end_step, old = Run.register, Run.end_step, []

    def noting(run, **objects):
        if "optimizer" in objects and not old:
            weight = max(objects["optimizer"].state, key=torch.numel)
            old.extend(map(weakref.ref, (weight, objects["optimizer"].state[weight]["momentum_buffer"])))
        register(run, **objects)

    def checking(run, *arguments):
        assert [reference() is None for reference in old] == [run.progress.epoch >= 2] * 2
        end_step(run, *arguments)

    Run.register, Run.end_step = noting, checking


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["--device", "cpu", "--dali", "--precision", "fp16", "--image-size", 16], marks=needs_dali),
        [*COMPILED_TEST, "-b", 64, "--compile", "--factorize", 6],
        pytest.param(["--device", "cuda", "--compile", "--precision", "fp16"], marks=pytest.mark.cuda),
    ],
)
def test_the_preset_passes_through_both_stages_and_frees_the_first(flags):
    ranks = 2 if "cpu" in flags else min(2, torch.cuda.device_count())
    output = Job(
        SCRIPT, ["--test", *flags], ranks, prepare=partial(check_that_the_full_model_is_freed, "--compile" in flags)
    ).succeed(timeout=400)
    assert "parameters_after" in output and "The test passed" in output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--factorize", "layer4"], "'layer4' matches no"),
        (["--fr-warmup-epoch", 3], "Lower --fr-warmup-epoch"),
        (["-rf", 1], "Raise --rank-factor"),
        (["--vanilla-arch", "resnet50"], "not resnet50"),
    ],
)
def test_mistakes_are_reported_before_training(images, tmp_path, flags, words):
    assert words in only_error(start(images, tmp_path, *flags, ranks=2))
    assert not events(tmp_path, "train")


def test_pufferfishs_published_command(few_images, tmp_path):
    published = f"""-a hybrid_resnet50 --vanilla-arch resnet50 {few_images} --lr 0.1 --model-save-dir {tmp_path}
        --lr-decay-period 30 60 80 --lr-decay-factor 0.1 --mode=lowrank --full-rank-warmup=True --re-warmup=True
        --fr-warmup-epoch=15 --lr-warmup= --warmup-epoch=5 -j 8 -p 40 --multiplier=16 -b 256"""
    small = ["--image-size", 8, "--iters", 1, "-b", 8, "-j", 0]
    Job(SCRIPT, [*published.split(), "--epochs", 2, "--fr-warmup-epoch", 1, *small]).succeed()
    assert events(tmp_path, "switch")[0]["parameters_after"] == 15_202_344 - 992 * 2049  # with 8 classes


@pytest.mark.smoke
def test_nodes_started_without_torchrun():
    meeting = ["--multiprocessing-distributed", "--world-size", "2", "--dist-url", f"tcp://127.0.0.1:{free_port()}"]
    flags = ["--test", "--device", "cpu", "-j", 0, "--image-size", 16, *meeting, "--rank"]
    first, second = (Job(SCRIPT, [*flags, rank], variables=lambda *_: {}) for rank in (0, 1))
    output = first.succeed(timeout=200)
    assert second.wait() == [0] and "2 ranks over gloo" in output and "The test passed" in output
