"""The examples learn, and resume bit-equal. They also stand for a copied script's own metrics."""

import json
import re

import pytest
import torch

from tests.helpers import assert_same_weights, events, imagenet_flags, only_error, train
from tests.testbed.jobs import ROOT, Job

MINIMAL = (ROOT / "examples/minimal.py").read_text()
VALIDATION = MINIMAL[MINIMAL.index("run.end_epoch(") :]


def edited(folder, changes, *flags, ranks=1):
    source = MINIMAL.replace("Waves(2000)", "Waves(70)")
    for old, new in changes.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "copy.py").write_text(source)
    return Job(folder / "copy.py", ["--output-dir", folder / "run", "-j", 0, "--device", "cpu", *flags], ranks)


def test_minimal(tmp_path):
    for name, flags in (("unbroken", []), ("run", ["--max-steps", 40, "-j", 1]), ("run", [])):
        own = ["--output-dir", tmp_path / name, "--epochs", 3, "--deterministic", "--device", "cpu", "-j", 0]
        output = Job("examples/minimal.py", [*own, *flags], 2).succeed()
    assert "Resuming" in output
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert events(tmp_path / "run", "best")[-1]["mae"] < 0.2  # always answering 3 would give 1
    assert len(MINIMAL.splitlines()) <= 60 and not re.search(r"\._[a-z]", MINIMAL)


@pytest.mark.parametrize(("mode", "best_epoch"), [("min", 2), ("max", 1)])
def test_any_metric_chooses_the_best_across_a_stop(mode, best_epoch, tmp_path):
    mark = "model[2].bias.data.fill_(epoch); run.end_epoch({'mae': torch.tensor([2, 3, 1, torch.nan][epoch])})\n"
    changes = {'"min"': repr(mode), VALIDATION: mark}
    for _ in range(2):
        edited(tmp_path, changes, "--epochs", 4, "--max-steps", 7).succeed()
    assert torch.load(tmp_path / "run/best.pt")["2.bias"] == best_epoch == events(tmp_path / "run", "best")[-1]["epoch"]
    assert json.loads((tmp_path / "run/config.json").read_text())["best_by"] == {
        "metric": "mae",
        "higher": mode == "max",
    }


def test_own_metrics_are_means_over_all_samples_of_all_ranks(tmp_path):
    changes = {
        "run.end_step(loss, lr)": "run.end_step(loss, lr, {'hz': batch['hz'].mean(), 'plain': 7})",
        '{"mae": (model(batch["wave"]) - batch["hz"]).abs()}': "{'squared': batch['hz'] ** 2}",
        'run.keep_best("mae", "min")': "pass",
    }
    output = edited(tmp_path, changes, "--epochs", 1, "-b", 10, ranks=3).succeed()
    assert "hz 3  plain 7" in output and "There is no best.pt" in output
    assert events(tmp_path / "run", "train")[0]["hz"] == pytest.approx(3)
    assert events(tmp_path / "run", "val")[0]["squared"] == pytest.approx(torch.linspace(1, 5, 301).square().mean())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({'keep_best("mae"': 'keep_best("mse"'}, "names 'mse', but the validation has mae"),
        ({'"min"': '"lowest"'}, "'min' or 'max'"),
        ({".abs()}": ".abs().mean()}"}, "a value for each sample"),
        ({VALIDATION: "run.end_epoch({'mae': torch.ones(2)})"}, "not a single number"),
        ({VALIDATION: "run.end_epoch({'mae': 1, 'epoch': 5})"}, "another name"),
    ],
)
def test_mistakes_with_metrics(changes, words, tmp_path):
    assert words in only_error(edited(tmp_path, changes))


def test_distill(images, tmp_path):
    brief = ["--warmup-epochs", 0, "--lr", 1]
    train(images, tmp_path / "teacher", *brief)
    for name, flags in (("unbroken", []), ("run", ["--max-steps", 13]), ("run", [])):
        own = [*brief, "--teacher", tmp_path / "teacher", "--alpha", 1, "--deterministic", *flags]
        output = Job("examples/distill.py", imagenet_flags(images, tmp_path / name, *own), 2).succeed()
    assert "Resuming" in output and "distillation" in output
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    history, unbroken = (torch.load(tmp_path / name / "loss_history.pt") for name in ("run", "unbroken"))
    assert torch.equal(history, unbroken) and history.shape == (2, 640) and history.isfinite().all()
    assert history[1].mean() < history[0].mean()
    assert events(tmp_path / "run", "val")[-1]["top1"] > 40  # from the teacher alone; chance is 12.5
