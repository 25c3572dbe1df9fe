import csv
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from common.base.code import file_digest
from common.run.config import describe_launch
from common.run.settings import RunSettings
from common.tools import report, sweep
from common.tools.runs import read_runs
from tests.helpers import TINY, assert_same_weights, children, enter, events, is_alive, wait_for
from tests.testbed.jobs import ROOT, Job

AXES = "--a 1.0*2 --b 1.0*2"
BOWL = [(0, 0), (-1, 0), (0, -1), (0, 1), (1, 0), (1, -1), (1, 1), (2, 0), (2, -1), (2, -2), (3, -1), (1, -2), (3, -2)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "find_spec", lambda _: None)  # the figures have tests of their own
    script = Path(shutil.copy(Path(__file__).with_name("stand_in.py"), tmp_path))
    code = {"script_file": script.name, "code_files": {script.name: file_digest(script.read_bytes())}}
    Path("config.json").write_text(json.dumps(describe_launch(RunSettings("stand_in", "", 1), 1, code)))


def write_plan(*methods, more="", tune="--split held-out", name="my.plan"):
    lines = [f"run: {shlex.quote(sys.executable)} -S stand_in.py {more}", *[f"tune: {tune}"] * bool(tune), *methods]
    Path(name).write_text("\n".join(lines))


def call(*flags, name="my.plan"):
    """The runs that it starts, as (seed, i, j)."""
    (started := Path("started.jsonl")).write_text("")
    sweep.main([name, *map(str, flags)])
    return [tuple(json.loads(line)) for line in started.read_text().splitlines()]


def rows(folder="my"):
    with Path(folder, "report.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def listed(capsys, *flags, name="my.plan"):
    """The lines of a new round's file, or none if the report is made."""
    sweep.main([name, "--list", *map(str, flags)])
    if not (last := capsys.readouterr().out.splitlines()[-1]).startswith("sbatch"):
        return []
    _, array, job_file, file = shlex.split(last)
    lines = Path(file).read_text().splitlines()
    assert array == f"--array=1-{len(lines)}" and Path(job_file).is_file()
    return lines


def test_the_search_the_edge_and_more_trials(capsys):
    write_plan(f"mine: {AXES}")
    assert call("--trials", 9) == [*((0, *point) for point in BOWL[:9]), (1, 2, -1), (2, 2, -1), (3, 2, -1)]
    assert {row["name"] for row in rows()} == {"mine, at the edge"}
    output = capsys.readouterr().out
    assert "no trial had (a 8, b 0.5), (a 4, b 0.25). Raise --trials" in output and "9 trial(s) in 0:00:18" in output
    assert call() == [(0, *point) for point in BOWL[9:]]
    assert [(row["name"], row["seed"], row["last"]) for row in rows()] == [
        *(("mine", str(seed), f"{seed}.045") for seed in (1, 2, 3)),
        ("mine", "", "2.045"),
    ]
    table = Path("my/report.md").read_text()
    assert "a 4, b 0.5" in table and "last is a test figure, and best is not" in table and "edge" not in table
    assert call() == call("--trials", 9, "--seeds", 2) == []


def test_a_slope_ends_at_the_edge_and_a_new_winner_keeps_the_last_ones_seeds():
    write_plan(f"mine: {AXES} --loss slope")
    assert call("--trials", 5, "--seeds", 1)[-1] == (1, 1, 0)
    assert call("--seeds", 1)[-1] == (1, 3, 0)
    assert [(row["name"], row["last"]) for row in rows()] == [("mine, at the edge", "-2")]
    assert call("--trials", 5, "--seeds", 1) == [] and rows()[0]["last"] == "0"


def test_lists_run_in_reverse_give_the_same_sweep(capsys):
    odd = "--split 'a b $(touch x) `touch x`; touch x'"
    for name in ("my.plan", "it's listed.plan"):
        write_plan("plain:", f"mine: {AXES}", more=odd, name=name)
    call()
    sizes = []
    while lines := listed(capsys, name="it's listed.plan"):
        sizes.append(len(lines))
        subprocess.run(
            ["xargs", "-d", "\n", "-n", "1", "sh", "-c"], input="\n".join(lines[::-1]), text=True, check=True
        )
    assert sizes == [3 + 5, 4, 4, 3] and len([*Path("it's listed").glob("round-*.txt")]) == 4
    folders = [sorted(run.path.relative_to(top) for run in read_runs([Path(top)])) for top in ("my", "it's listed")]
    assert folders[0] == folders[1]
    assert Path("my/report.md").read_text() == Path("it's listed/report.md").read_text()
    assert [*dict.fromkeys(row["name"] for row in rows())] == ["plain, not tuned", "mine"]
    assert not Path("x").exists()
    assert {run.config["val_fingerprint"] for run in read_runs([Path("it's listed/final")])} == {shlex.split(odd)[1]}


def die_at_a_change(folder, changes, rank):
    """Before the sweep makes, writes or moves a file, or starts a run, for the `changes`-th time."""
    enter(folder, rank)
    report.find_spec = lambda _: None
    left = iter(range(changes - 1, -1, -1))

    def count(event, arguments):
        is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_writing or event in ("os.rename", "subprocess.Popen")) and not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def test_a_sweep_that_is_killed_again_and_again_runs_each_job_once(tmp_path):
    stages, draws, kills = [("--trials", "3", "--seeds", "2"), ("--trials", "5", "--seeds", "2")], random.Random(0), 0
    for name in ("calm.plan", "my.plan"):
        write_plan("mine: --a 1.0*2 --loss slope", name=name)
    calm = [run for flags in stages for run in call(*flags, name="calm.plan")]
    Path("started.jsonl").write_text("")
    for flags in stages:  # the second has a new winner
        while True:
            dying = partial(die_at_a_change, tmp_path, draws.randint(1, 5))
            if (job := Job(sweep.main, [["my.plan", *flags]], prepare=dying)).wait() == [0]:
                break
            assert job.wait() == [-signal.SIGKILL], job.output
            kills += 1
    assert kills > 8 and Path("my/replaced/mine/a=2/seed-2").is_dir()
    assert [tuple(json.loads(line)) for line in Path("started.jsonl").read_text().splitlines()] == calm
    assert Path("my/report.md").read_text() == Path("calm/report.md").read_text()


def test_a_trial_without_a_score_counts_once_and_never_wins(capsys):
    write_plan(*(f"{loss}: {AXES} --loss {loss}" for loss in ("cliff", "null", "hopeless")))
    started = call("--trials", 5, "--seeds", 1)
    assert (started.count((0, 1, 0)), started[15:]) == (3, [(1, 0, 0)] * 2)
    assert [row["name"] for row in rows()] == ["cliff", "null"]
    assert "All trials of hopeless have diverged" in capsys.readouterr().out
    assert call("--trials", 5, "--seeds", 1) == []
    write_plan(f"hopeless: {AXES} --loss hopeless")
    with pytest.raises(SystemExit, match="All trials have diverged"):
        call("--trials", 5)


@pytest.mark.parametrize("flags", ["--typo", "--omit weights", "--omit test"])
def test_a_run_that_is_still_due_ends_the_sweep_and_is_no_bad_score(flags):
    write_plan(f"mine: {AXES} {flags}")
    with pytest.raises(SystemExit, match=f"(?s)has failed or was stopped.*--b 1 {flags} .*my/tune/mine/a=1,b=1"):
        call()
    if flags == "--typo":  # nothing has trained under those words
        write_plan(f"mine: {AXES}")
        assert call("--trials", 1, "--seeds", 1) == [(0, 0, 0), (1, 0, 0)]


def test_an_edit_repeats_nothing_that_holds_and_keeps_nothing_that_does_not():
    few = ["--trials", 3, "--seeds", 1]
    write_plan("mine: --a 1.0*2", more="--epochs 2")
    call(*few)
    write_plan("mine: --a 2.0*2", "other: --b 4", more="--epochs 2")
    assert sorted(call(*few)) == [(0, 2, 0), (1, 0, 2), (1, 2, 0)]
    write_plan("mine: --a 2.0*2", more="--epochs 3")
    with pytest.raises(SystemExit, match=r"(?s)other words for my/tune/mine/a=2\..*--epochs 2.*--epochs 3"):
        call(*few)
    write_plan("mine: --a 2.0*2", more="--epochs 2")
    Path("stand_in.py").write_text(Path("stand_in.py").read_text() + "\n")
    with pytest.raises(SystemExit, match=r"stand_in\.py has changed since my/tune/mine/a=2 ran"):
        call(*few)
    assert call(*few, "--allow-edits") == []


def test_an_edited_file_of_flags_and_a_stale_list_are_refused(capsys):
    Path("flags.args").write_text("--epochs 2")
    write_plan("mine:", more="@flags.args")
    (line,) = listed(capsys, "--seeds", 1)
    subprocess.run(line.replace("@flags.args", "--split @flags.args"), shell=True, check=True)
    Path("flags.args").write_text("--epochs 3")
    with pytest.raises(SystemExit, match=r"(?s)It ran: .*--epochs 2.*Now: .*--epochs 3"):
        call("--seeds", 1)

    write_plan("other: --b 2")
    (stale,) = listed(capsys, "--seeds", 1)
    write_plan("other: --b 4")
    listed(capsys, "--seeds", 1)
    subprocess.run(stale, shell=True, check=True)
    with pytest.raises(SystemExit, match=r"(?s)It ran: .*--b 2.*Now: .*--b 4"):
        call("--seeds", 1)


@pytest.mark.parametrize(
    ("tune", "other", "words"),
    [
        ("", "", "has no test figure"),
        ("--epochs 2", "", "has no test figure"),
        ("--split held-out", "--epochs 2", "differ in their length"),
    ],
)
def test_an_unfair_plan_is_marked_under_the_table(tune, other, words):
    write_plan("one: --a 1.0*2", f"two: --a 1.0*2 {other}", tune=tune)
    call("--trials", 1, "--seeds", 1)
    assert words in Path("my/report.md").read_text()
    assert [row["name"] for row in rows()] == ["one, at the edge", "two, at the edge"]


def test_the_lowest_whole_value_is_an_edge():
    write_plan("mine: --b 2*2")
    call("--trials", 3, "--seeds", 1, "--target", 9)
    assert [(row["name"], row["reached_target"]) for row in rows()] == [("mine, at the edge", "1")]
    assert "If that may be a fraction, write 2.0" in Path("my/report.md").read_text()


def test_an_axis_that_another_spelling_overrules_is_refused():
    write_plan("mine: --epochs 1*2 --epoch 3")
    with pytest.raises(SystemExit, match=r"epochs=1 and .*epochs=2 ran with the same flags"):
        call()


def test_no_report_counts_the_winners_trial_as_a_seed():
    write_plan("mine: --a 1.0*2", tune="")
    call("--trials", 1, "--seeds", 2)
    report.main(["my", "--out", "my/report"])
    assert [(row["name"], row["n"]) for row in rows()][2:] == [("baseline", "2"), ("sweep trial", "1")]


def write_real_plan(name, images, *lines):
    flags = ["--data", images, *TINY, "-j", 0, "-b", 8, "--iters", 6, "--epochs", 2, "--deterministic", "--chk-freq", 2]
    run = shlex.join(map(str, [sys.executable, ROOT / "train_imagenet.py", *flags]))
    Path(name).write_text("\n".join([f"run: {run}", *lines]))


def print_opened_files(folder, rank):
    enter(folder, rank)
    sys.addaudithook(lambda event, arguments: event == "open" and print("opens", arguments[0], flush=True))


def test_kills_change_nothing_and_no_trial_reads_the_final_validation(few_images, tmp_path, capsys):
    draws, kills = random.Random(0), 0
    for name in ("calm.plan", "killed.plan"):
        write_real_plan(name, few_images, "tune: --val-split 0.2", "sgd: --lr 1e3*100 --wd 1")
        while lines := listed(capsys, "--trials", 3, "--seeds", 1, name=name):
            _, script, *flags = shlex.split(lines[-1])
            job = Job(script, flags, prepare=partial(print_opened_files, tmp_path))
            if name == "killed.plan" and draws.random() < 0.6:
                job.wait_until(lambda job=job: "Background checkpoints" in job.output)
                time.sleep(draws.uniform(0, 0.15))
                kills += job.is_running
                job.send(signal.SIGKILL)
            if job.wait() == [0]:
                assert bool(re.search("opens .*/val/.*jpg", job.output)) == ("/final/" in lines[-1])
    assert kills
    calm, killed = (read_runs([Path(top)]) for top in ("calm", "killed"))
    assert [(run.path.name, run.state) for run in calm] == [(run.path.name, run.state) for run in killed]
    assert {run.state for run in calm} == {"finished", "diverged"}
    assert_same_weights(Path("calm/final/sgd/seed-1"), Path("killed/final/sgd/seed-1"))
    assert [(row["seed"], row["last"]) for row in rows("killed")] == [("1", rows("calm")[0]["last"])]


def test_a_signal_lets_the_run_save_and_a_kill_leaves_no_run_behind(few_images, tmp_path, capsys):
    write_real_plan("my.plan", few_images, "long: --epochs 9999")
    folder = tmp_path / "my/final/long/seed-1"
    job = Job(sweep.main, [["my.plan", "--seeds", "1"]], prepare=partial(enter, tmp_path))
    assert job.wait_until(lambda: events(folder, "val"))
    assert read_runs([folder])[0].state == "running"
    sweep.main(["my.plan", "--seeds", "1", "--list"])
    assert "1 run(s) are still running" in capsys.readouterr().out and not [*Path("my").glob("round-*")]
    job.send(signal.SIGINT)
    assert "Stopped by SIGINT and saved" in job.stopped_by(signal.SIGINT) and "Traceback" not in job.output
    assert read_runs([folder])[0].state == "stopped"

    Path("my.plan").write_text("run: sh -c 'exec sleep 100'\nidle:")
    job = Job(sweep.main, [["my.plan"]], prepare=partial(enter, tmp_path))
    assert job.wait_until(lambda: "$ sh" in job.output and children(job.processes[0].pid))
    time.sleep(0.1)
    started = children(job.processes[0].pid)
    job.processes[0].kill()
    wait_for(lambda: not any(map(is_alive, started)), 10)
