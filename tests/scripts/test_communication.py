"""The ways of syncing, through the real scripts."""

import pytest
import torch

from tests.helpers import events, imagenet_flags, only_error, parse_args, start, train, weights
from tests.testbed import kills
from tests.testbed.jobs import Job

BRIEF = ["--iters", 5, "--warmup-epochs", 0, "-p", 1, "--deterministic"]


@pytest.mark.parametrize(
    "sync",
    [
        "powersgd --powersgd-start 3",
        "local",
        "slowmo --local-steps 3 --overlap --lr-schedule cosine",
        "diloco --local-steps 3 --comm-dtype bf16",
    ],
)
def test_a_stop_at_any_kind_of_step_and_a_save_at_each_change_no_bit(few_images, tmp_path, sync):
    flags = [*BRIEF, "-b", 8, "--sync", *sync.split()]
    train(few_images, tmp_path / "unbroken", *flags, "--chk-freq", 0, ranks=3)
    for steps in (2, 1, 1):  # before the first round or PowerSGD's start, on that step, and after it
        train(few_images, tmp_path / "run", *flags, "--max-steps", steps, ranks=3)
    assert "afresh" not in train(few_images, tmp_path / "run", *flags, "--chk-freq", 1, ranks=3)
    assert kills.differences(tmp_path / "run", tmp_path / "unbroken") == []
    sent = [[line["bytes_sent"] for line in events(tmp_path / run, "train")] for run in ("run", "unbroken")]
    assert sent[0] == sent[1] and len(set(sent[0])) == 2

    output = train(few_images, tmp_path / "run", *flags, "--epochs", 3, "--channels-last", ranks=2)
    assert ("starts afresh" if "powersgd" in sync else "All agents start from") in output
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


def test_sixteen_bits_halve_the_bytes_and_change_the_weights_a_little(few_images, tmp_path):
    for dtype in ("fp32", "fp16", "bf16"):
        train(few_images, tmp_path / dtype, *BRIEF, "--comm-dtype", dtype, "--buckets", 0.001, ranks=2)
    exact = weights(tmp_path / "fp32")
    numbers = sum(value.numel() for name, value in exact.items() if name.endswith(("weight", "bias")))
    for dtype, size in {"fp32": 4, "fp16": 2, "bf16": 2}.items():
        assert {line["bytes_sent"] for line in events(tmp_path / dtype, "train")} == {size * numbers}
        torch.testing.assert_close(weights(tmp_path / dtype), exact, atol=0.01, rtol=0)
        assert torch.equal(weights(tmp_path / dtype)["0.weight"], exact["0.weight"]) == (dtype == "fp32")

    # In the release --all-reduce sent fp32 whatever --comm-dtype said.
    for flags, size in {"--all-reduce": 4, "--sync=allreduce": 2}.items():
        arguments = imagenet_flags(few_images, tmp_path / flags, *BRIEF, flags, "--comm-dtype", "bf16")
        Job("train_gossip.py", arguments, 2).succeed()
        assert events(tmp_path / flags, "train")[0]["bytes_sent"] == size * numbers


def test_powersgd_keeps_its_start_when_a_run_is_extended(images, tmp_path):
    flags = ["--sync", "powersgd", "--iters", 4, "--warmup-epochs", 1, "-p", 1]
    assert "from step 4 of 8" in train(images, tmp_path, *flags, "--max-steps", 1, ranks=2)
    assert "from step 4 of 400" in train(images, tmp_path, *flags, "--epochs", 100, "--max-steps", 5, ranks=2)
    sent = [line["bytes_sent"] for line in events(tmp_path, "train")]
    assert sent[0] == sent[3] > 3 * sent[4]


@pytest.mark.parametrize(
    "command",
    [
        "train_imagenet.py --sync powersgd",
        "train_lowrank.py --sync local",
        "train_gossip.py --sync slowmo --local-steps 8",
        "trainer_multi.py --dataset ptb --sync diloco --local-steps 4 --outer-momentum 0.5",
    ],
)
def test_each_method_passes_a_scripts_test(command):
    script, *flags = command.split()
    assert "The test passed" in Job(script, ["--test", "--device", "cpu", "-j", 0, *flags], 2).succeed()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sync powersgd --precision fp16", "cannot be used with fp16"),
        ("--sync powersgd --amp", "cannot be used with fp16"),
        ("--sync powersgd --comm-dtype bf16", "--comm-dtype cannot be used with --sync powersgd"),
        ("--sync powersgd --powersgd-start 1", "at least 2"),
        ("--sync local --outer-lr 2", "it is for --sync slowmo or diloco"),
        ("--sync diloco --overlap", "it is for --sync gossip or slowmo"),
        ("--sync slowmo --graph-type -1 --overlap", "that turns gossip off"),
        ("--sync gossip --buckets auto", "--buckets cannot be used with --sync gossip"),
        ("--buckets auto --compile", "try --buckets 2"),
        ("--buckets 0", "a number above 0"),
        ("--local-steps 4", "it is for --sync local or slowmo or diloco"),
    ],
)
def test_what_does_not_combine_is_refused_by_name(images, tmp_path, flags, words):
    assert words in only_error(start(images, tmp_path, *flags.split()))


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        ("train_imagenet", "", (10, 0.7, 0.5)),
        ("train_imagenet", "--outer-momentum 0.9", (10, 0.7, 0.9)),
        ("train_lowrank", "--outer-momentum 0 --local-steps 20", (20, 0.7, 0)),
        ("train_gossip", "--optimizer muon", (20, 0.7, 0.9)),
        ("trainer_multi", "--dataset text", (20, 0.7, 0.9)),
        ("trainer_multi", "--dataset text --optimizer SGD", (10, 0.7, 0.5)),
    ],
)
def test_dilocos_defaults_suit_the_optimizer_inside(script, flags, expected):
    settings = parse_args(["--test", "--sync", "diloco", *flags.split()], script)[-1]
    assert tuple(settings.flags[name] for name in ("local_steps", "outer_lr", "outer_momentum")) == expected
