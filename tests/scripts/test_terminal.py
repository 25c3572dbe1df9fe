"""What a user reads: the help, an epoch's line, and an error under torchrun."""

import re
from importlib import import_module

import pytest

from tests.helpers import Torchrun, events, imagenet_flags, train
from tests.testbed.jobs import ROOT

SCRIPTS = sorted(path.stem for path in ROOT.glob("train*.py"))


def printed(parser, flag, capsys):
    with pytest.raises(SystemExit) as ending:
        parser.parse([flag])
    assert ending.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_is_short_and_help_all_is_whole(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    parser = import_module(script).build_parser()
    short, whole = (printed(parser, flag, capsys) for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) <= 70
    assert max(map(len, short.splitlines())) <= 80
    assert all(f" {flag} " in short for flag in ("--data", "--arch", "--epochs", "--lr", "--optimizer", "--sync"))
    assert "--kl-clip" not in short
    assert set(parser._option_string_actions) - set(re.findall(r"-[\w-]+", whole)) == {"--local-rank"}


def test_help_gives_no_fixed_default_where_the_data_set_chooses_it():
    script = import_module("trainer_multi")
    by_dataset = {name for row in script.DEFAULTS.values() for name in row}
    parser = script.build_parser()
    used = vars(parser.parse([]))
    wrong = [one for one in parser._actions if one.dest in by_dataset and one.default not in (None, used[one.dest])]
    assert wrong and all("(default: by --dataset)" in one.help for one in wrong)


def test_help_shows_the_flags_that_a_copy_adds(capsys):
    parser = import_module("train_imagenet").build_parser()
    parser.add_argument("--rho", default=0.05, help="radius of SAM")
    parser.group("mine", may_change=True).add_argument("--probe", action="store_true")
    text = " ".join(printed(parser, "-h", capsys).split())
    assert "--rho RHO radius of SAM (default: 0.05)" in text
    assert "mine: --probe" in text


def test_each_epoch_leaves_its_loss_and_deterministic_warns_of_nothing(images, tmp_path):
    flags = ["--deterministic", "-b", 28, "-p", 1]
    first = train(images, tmp_path, *flags, "--max-steps", 15, ranks=2)
    second = train(images, tmp_path, *flags, ranks=2)
    assert "warning" not in (first + second).lower()

    lines = [line for line in events(tmp_path, "train") if line["epoch"] == 0]
    samples = len(list(images.glob("train/*/*")))
    sizes = [min(56, samples - 56 * step) for step in range(len(lines))]
    assert sizes[-1] < 56  # so that a plain mean would be wrong
    mean = sum(line["loss"] * size for line, size in zip(lines, sizes, strict=True)) / samples
    assert f"Training in epoch 1: loss {mean:.5g} " in first
    assert "Training in epoch 2 since the resume: loss " in second


@pytest.mark.parametrize(("flags", "words"), [(["--lrr", 1], "did you mean --lr"), (["-a", "resnet19"], "resnet19")])
def test_torchrun_ends_with_our_error(images, tmp_path, flags, words):
    with Torchrun(["--nproc-per-node", 2], "train_imagenet.py", imagenet_flags(images, tmp_path, *flags)) as torchrun:
        assert all(torchrun.wait())
    *_, last, rule = torchrun.output.rstrip().splitlines()
    assert set(rule) == {"="}
    assert last.startswith("error: ")
    assert words in last


def test_local_steps_say_how_often_they_average(images, tmp_path):
    flags = ["--sync", "diloco", "--iters", 4]
    assert "every 8 of the run's 8 steps" in train(images, tmp_path / "a", *flags, "--local-steps", 8, ranks=2)
    assert "warning: --sync diloco never acts in this run" in train(images, tmp_path / "b", *flags, ranks=2)
