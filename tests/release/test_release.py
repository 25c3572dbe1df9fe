"""The run folders that a release wrote open, and its examples run. `freeze.py` makes the fixtures."""

import csv
import json
import shutil
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from common.checkpoint.weights import read_weights
from common.data.pipeline import native
from common.models.trained import load_model
from common.run.config import read_config
from common.run.settings import former_defaults
from common.run.upgrade import upgraded
from common.tools import report
from common.tools.experiments import find_experiments
from common.tools.runs import read_runs
from tests.helpers import enter, events, file_contents, parse_args, weights
from tests.release.freeze import write_data
from tests.testbed.jobs import ROOT, Job

SCRIPTS = ["train_imagenet", "train_lowrank", "train_gossip", "trainer_multi"]
FIRST, SECOND = ROOT / "tests/fixtures/abecfca", ROOT / "tests/fixtures/1121f71"
RUNS = sorted(file.parent.relative_to(SECOND / "stopped") for file in SECOND.glob("stopped/**/config.json"))


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def flags_of(folder):
    """Those of the run's command, without the one that stopped it."""
    return [word for word in config_in(folder)["command"][1:] if not word.startswith("--max-steps=")]


SCRIPTS_RUNS = [run for run in RUNS if config_in(SECOND / "stopped" / run)["script"] in SCRIPTS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.fixture
def beside(data, tmp_path, monkeypatch):
    """Copies a folder's runs/ to the working directory, beside the data that its commands name."""
    for each in data.iterdir():
        (tmp_path / each.name).symlink_to(each)
    monkeypatch.chdir(tmp_path)
    return lambda folder: shutil.copytree(folder / "runs", "runs")


@pytest.mark.smoke
@pytest.mark.parametrize("run", RUNS, ids=str)
def test_its_command_takes_a_stopped_run_to_where_the_release_took_it(run, beside, tmp_path):
    beside(SECOND / "stopped")
    config, finished = config_in(run), SECOND / "finished" / run
    script = (ROOT if config["script"] in SCRIPTS else SECOND / "examples") / f"{config['script']}.py"
    output = Job(script, flags_of(run), config["world_size"], prepare=partial(enter, tmp_path)).succeed()
    assert f"Resuming from {run}/" in output and "afresh" not in output
    assert [line["lr"] for line in events(run, "train")] == [line["lr"] for line in events(finished, "train")]
    for event in ("train", "val"):
        assert events(finished, event)[-1].keys() <= events(run, event)[-1].keys()

    stopped = read_weights(next(SECOND.glob(f"stopped/{run}/checkpoints/*[0-9][0-9].pt")))
    start, ours, theirs = (
        parameters_to_vector(state[name].contiguous() for name in stopped if name.endswith("weight"))
        for state in (stopped, weights(run), weights(finished))
    )
    # Not bit-equal: the release ran on another CPU, whose kernels may round differently.
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()


@pytest.mark.parametrize("run", SCRIPTS_RUNS, ids=str)
def test_a_finished_run_is_scored_and_loaded_and_trains_on(run, beside, launch):
    beside(SECOND / "finished")
    script, before, last = import_module(config_in(run)["script"]), file_contents(run), events(run, "val")[-1]
    for flags in (flags_of(run), ["--output-dir", run, "--device", "cpu", "-j", 0]):
        assert f"top1 {last['top1']:g}  top5 {last['top5']:g}" in launch(*flags, "--evaluate", script=script)
    torch.testing.assert_close(load_model(run).model.state_dict(), weights(run), atol=0, rtol=0, check_stride=False)
    assert file_contents(run) == before
    assert f"Resuming from {run}/" in launch(*flags_of(run), "--epochs", 3, "--resume", run, script=script)
    assert [line["epoch"] for line in events(run, "val")] == [0, 1, 2]


def test_the_report_has_each_finished_runs_score(beside):
    beside(SECOND / "finished")
    report.main(["runs", "--metrics"])
    with open("report.csv", encoding="utf-8-sig") as file:
        rows = {Path(row["run"]): row for row in csv.DictReader(file)}
    assert sorted(rows) == RUNS
    for run, row in rows.items():
        assert float(row["last"]) == pytest.approx(events(run, "val")[-1][row["metric"]], rel=1e-3)


@pytest.mark.smoke
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_that_the_first_release_stopped_goes_on_as_if_unbroken(script, tmp_path):
    old = shutil.copytree(FIRST / "runs" / script, tmp_path / "old")
    config, flags = config_in(old), flags_of(old)
    assert "afresh" not in Job(f"{script}.py", [*flags, "--output-dir", old], config["world_size"]).succeed()
    assert [line["global_step"] for line in events(old, "resume")] == [config["flags"]["max_steps"]]
    Job(f"{script}.py", [*flags, "--output-dir", tmp_path / "new"], config["world_size"]).succeed()
    torch.testing.assert_close(weights(old), weights(tmp_path / "new"), atol=0.02, rtol=0.02)


def test_a_run_from_before_the_modern_recipe_had_repeats_continues_without_them(beside, launch):
    beside(FIRST / "modern")
    (old,) = Path("runs/train_imagenet").iterdir()
    command = config_in(old)["command"][1:]
    for _ in range(2):
        launch(*command)
        launch(*command, "--output-dir", "new")
        assert [config_in(folder)["flags"]["repeat_augment"] for folder in (old, Path("new"))] == [1, 4]
    assert len(events(old, "resume")) == 2
    assert "--repeat-augment was" in launch(*command, "--repeat-augment=4", "--output-dir", old, fails=True)


def test_a_run_from_before_auto_was_the_default_stays_in_fp32_and_keeps_all_of_kfacs_patches(
    beside, launch, monkeypatch
):
    beside(SECOND / "stopped")
    monkeypatch.setattr("common.cli.flags.has_bf16", lambda _: True)
    (run,) = (run for run in RUNS if "kfac" in flags_of(run))
    for _ in range(2):
        assert "goes on with --precision fp32" in launch(*flags_of(run), "--max-steps", 1)
    assert len(events(run, "resume")) == 2 and config_in(run)["precision"] == "fp32"
    assert config_in(run)["flags"]["kfac_patch_share"] == 1
    assert "this run is in bf16" in launch(*flags_of(run), "--max-steps", 1, "--fresh")


def test_a_run_of_diloco_around_sgd_keeps_its_outer_momentum_and_its_rounds(beside, launch):
    beside(SECOND / "stopped")
    (run,) = (run for run in RUNS if "diloco" in flags_of(run))
    released = config_in(run)
    for folder, momentum in ((run, 0.9), (run, 0.9), (Path("new"), 0.5)):
        launch(*flags_of(run), "--max-steps", 1, "--output-dir", folder, script=import_module("train_gossip"))
        assert config_in(folder)["flags"]["outer_momentum"] == momentum
    assert len(events(run, "resume")) == 2

    released["flags"]["local_steps"] = 20  # the default then; the frozen run gave its own
    today = parse_args(["--test", "--sync", "diloco"])[-1].flags
    assert former_defaults(upgraded(released, run), today, ())["local_steps"] == 20


def test_only_a_new_run_decodes_jpegs_at_a_smaller_scale(beside, launch, monkeypatch):
    beside(SECOND / "stopped")
    scales, decode = set(), native.decode_boxes
    monkeypatch.setattr(native, "decode_boxes", lambda *given: scales.add(given[-1]) or decode(*given))
    for flags, expected in (([], {1}), ([], {1}), (["--fresh"], {1, 2})):
        launch(*flags_of(Path("runs/amp")), "--max-steps", 1, *flags)
        assert scales == expected


def test_an_old_run_and_todays_have_the_same_flags_and_pool_as_seeds(beside, launch):
    beside(SECOND / "finished")
    for run in SCRIPTS_RUNS:
        flags = [word for word in flags_of(run) if word not in ("--logdir", "runs/logdir")]
        today = parse_args(flags, config_in(run)["script"])[-1].flags
        old = read_config(run / "config.json")["flags"]
        assert old.keys() == today.keys()
        former = {"precision", "lr", "output_dir", "tensorboard", *["kfac_patch_share"] * (old["optimizer"] == "kfac")}
        former |= {"outer_momentum"} if old["sync"] == "diloco" else set()
        assert {name for name in old if old[name] != today[name]} <= former
    (run,) = Path("runs/trainer_multi").iterdir()
    launch(*flags_of(run), "--seed", 1, "--lr", 0.1, script=import_module("trainer_multi"))
    (experiment,), _ = find_experiments(read_runs([run.parent]), {}, ["code", "data"])  # the data has moved
    assert len(experiment.runs) == 2


def test_an_old_runs_changes_and_training_images_are_known(beside, launch):
    beside(SECOND / "finished")
    launches = [json.loads(line) for line in Path("runs/amp/launches.jsonl").read_text().splitlines()]
    assert read_config(Path("runs/amp/config.json"))["changes"] == []
    launches[0]["flags"]["batch_size"] = 2
    Path("runs/amp/launches.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in launches))
    assert read_config(Path("runs/amp/config.json"))["changes"] == ["--batch-size 2 -> 16 at step 7"]
    flags = ["-e", "--init-from", "runs/amp", "--data", "images", "--val-split", 0.1, "-j", 0]
    assert "has trained on 64 of 64" in launch(*flags, fails=True)


@pytest.mark.parametrize("recipe", ["mgwfbp", "mlbfgs"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "slim"])
def test_an_old_run_of_trainer_multi_keeps_its_default_rate(recipe, optimizer):
    config = config_in(next(SECOND.glob("stopped/runs/trainer_multi/*")))
    for dataset in ("mnist", "cifar10", "ptb", "an4"):
        chosen = {"recipe": recipe, "optimizer": optimizer, "dataset": dataset}
        today = parse_args([f"--{name}={value}" for name, value in chosen.items()], "trainer_multi")[-1]
        old = upgraded(config | {"flags": config["flags"] | chosen}, SECOND)
        assert (today.flags | former_defaults(old, today.flags, ()))["lr"] == 0.1


def test_amp_after_a_recipes_auto_stays_fp16():
    config = config_in(SECOND / "stopped/runs/amp")
    config["flags"]["auto_precision"] = True  # as `@recipes/classic.args --amp` left it
    assert upgraded(config, SECOND)["flags"]["precision"] == "fp16"


def test_an_own_scripts_flags_are_left_alone():
    config = config_in(next(SECOND.glob("stopped/runs/minimal/*")))
    config["flags"] |= {"amp": True, "opt_level": "O1", "dnn": "mine", "optimizer": "ADAM"}
    assert upgraded(config, SECOND)["flags"] == config["flags"] | {"allow_edits": False, "wandb": False}
