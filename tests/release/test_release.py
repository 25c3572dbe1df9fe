"""What was written against a release, or by it, still works. `freeze.py` makes the fixtures."""

import json
import shutil
from functools import reduce
from importlib import import_module

import pytest
import torch

from testbed.jobs import ROOT, Job
from tests.helpers import assert_same_weights, events, weights
from tests.release.freeze import SCRIPTS, STOPPED_RUNS, default_folder, flags, parameters, stopped_run_flags

RELEASE = ROOT / "tests/fixtures/abecfca"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())


def broken_calls(old, new):
    """How a call that suits the parameters `old` could go wrong with `new`."""
    old, new = ([parameter.split(" ", 2) for parameter in side] for side in (old, new))
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    problems = []
    for place, (name, kind, default) in enumerate(old):
        new_place, new_kind, new_default = by_name.pop(name, (None, None, None))
        if new_kind != kind or (kind.startswith("POSITIONAL") and new_place != place):
            problems.append(f"{name} has moved or gone")
        elif default not in ("required", new_default):
            problems.append(f"{name} has another default")
    added = [name for name, (_, kind, default) in by_name.items() if default == "required" and "VAR" not in kind]
    return problems + [f"{name} is required now" for name in added]


@pytest.mark.parametrize(
    ("changed", "is_broken"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, False),
        (lambda a=0, b=1, e=0, *, c=2: 0, False),
        (lambda a, e=0, b=1, *, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_the_comparison_of_signatures(changed, is_broken):
    assert bool(broken_calls(parameters(lambda a, b=1, *, c=2: 0), parameters(changed))) == is_broken


@pytest.mark.parametrize("module", INTERFACE["names"])
def test_every_public_name_imports_and_takes_the_same_calls(module):
    imported = import_module(module)
    for name, released in INTERFACE["names"][module].items():
        value = reduce(getattr, name.split("."), imported)
        assert released is None or broken_calls(released, parameters(value)) == [], name


@pytest.mark.parametrize("script", SCRIPTS)
def test_flags_keep_their_names_and_defaults_and_runs_their_folders(script):
    assert INTERFACE["flags"][script].items() <= flags(script).items()
    for command, folder in INTERFACE["folders"][script].items():
        assert default_folder(script, command) == folder


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_frozen_script_resumes_and_gives_the_weights_of_todays(script, tmp_path):
    _, steps, _ = STOPPED_RUNS[script]
    frozen, common = RELEASE / f"{script}.py", stopped_run_flags(script)
    Job(frozen, [*common, "--output-dir", tmp_path / "frozen", "--max-steps", steps // 2], 2).succeed()
    assert "The test passed" in Job(frozen, [*common, "--output-dir", tmp_path / "frozen"], 2).succeed()
    assert "The test passed" in Job(f"{script}.py", [*common, "--output-dir", tmp_path / "today"], 2).succeed()
    assert_same_weights(tmp_path / "frozen", tmp_path / "today")
    for event in ("train", "val"):
        assert events(tmp_path / "frozen", event)[-1].keys() <= events(tmp_path / "today", event)[-1].keys()


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.smoke
def test_a_run_that_the_release_stopped_goes_on_as_if_unbroken(script, tmp_path):
    ranks, steps, _ = STOPPED_RUNS[script]
    shutil.copytree(RELEASE / "runs" / script, tmp_path / "old")
    output = Job(f"{script}.py", [*stopped_run_flags(script), "--output-dir", tmp_path / "old"], ranks).succeed()
    assert "afresh" not in output and [line["global_step"] for line in events(tmp_path / "old", "resume")] == [steps]
    Job(f"{script}.py", [*stopped_run_flags(script), "--output-dir", tmp_path / "new"], ranks).succeed()
    # Not bit-equal: the first steps ran on another CPU, whose kernels may round differently.
    torch.testing.assert_close(weights(tmp_path / "old"), weights(tmp_path / "new"), atol=0.02, rtol=0.02)


def test_a_run_from_before_the_modern_recipe_had_repeats_continues_without_them(tmp_path):
    command = [f"@{ROOT}/recipes/modern.args", "--test", "-a", "tiny", "--image-size", 32, "--train-sizes", 0, 32]
    command += ["--val-resize", 32, "-b", 32, "-j", 0, "--device", "cpu", "--max-steps", 1, "--output-dir"]
    Job(RELEASE / "train_imagenet.py", [*command, tmp_path / "old"]).succeed()
    for folder, repeats in (("old", 1), ("old", 1), ("new", 4), ("new", 4)):
        Job("train_imagenet.py", [*command, tmp_path / folder]).succeed()
        assert json.loads((tmp_path / folder / "config.json").read_text())["flags"]["repeat_augment"] == repeats
    assert len(events(tmp_path / "old", "resume")) == 2
