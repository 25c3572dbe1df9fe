"""The job files of slurm/, on a real Slurm."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import TINY, children, events, imagenet_flags, wait_for
from tests.testbed.jobs import ROOT, free_port

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        cluster = subprocess.Popen([Path(__file__).with_name("cluster.sh"), folder, str(free_port())])
        env = {**os.environ, "SLURM_CONF": f"{folder}/slurm.conf", "MASTER_ADDR": "127.0.0.1"}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

        def run(*command, **more):
            return subprocess.run(
                list(map(str, command)), env=env | more, cwd=ROOT, capture_output=True, text=True
            ).stdout

        try:
            wait_for(lambda: Path(folder, "node2.pid").exists() and run("sinfo", "-ho", "%t %D") == "idle 2\n", 60)
            yield run
            run("scancel", "--partition=all")
            wait_for(lambda: not run("squeue", "-h"))  # slurmd does not end while a job does
        finally:
            cluster.terminate()
            cluster.wait()


def without_gpus(job_file, folder):
    lines = (ROOT / job_file).read_text().splitlines(keepends=True)
    (copy := folder / Path(job_file).name).write_text("".join(line for line in lines if "--gpus-per-node" not in line))
    return copy


def submit(slurm, job_file, ranks_per_node, log, flags):
    copy = without_gpus(f"slurm/{job_file}", log.parent)
    options = ["--parsable", "--cpus-per-task=2", f"--output={log}"]
    command = ["--local-addr=127.0.0.1", "train_imagenet.py", *flags]
    job = slurm("sbatch", *options, copy, *command, RANKS_PER_NODE=str(ranks_per_node))
    wait_for(lambda: log.exists() and "Epoch 2/" in log.read_text(), explain=lambda: log.read_text())
    return job.strip()


@pytest.mark.parametrize(
    ("job_file", "ranks_per_node"), [("one_node.sbatch", 2), ("many_nodes.sbatch", 1), ("elastic.sbatch", 1)]
)
def test_submit_signal_requeue_finish(slurm, images, tmp_path, job_file, ranks_per_node):
    log, folder = tmp_path / "job.out", tmp_path / "run"
    job = submit(
        slurm, job_file, ranks_per_node, log, imagenet_flags(images, folder, "--epochs", 20, "-j", 1, "--fresh")
    )
    slurm("scancel", "--signal=USR1", job)  # what --signal does before the time limit
    wait_for(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), 240, log.read_text)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert log.read_text().count("Requeueing") == log.read_text().count("Stopped by SIGUSR1") == 1
    assert [line["world_size"] for line in events(folder, "resume")] == [2]
    assert [line["epoch"] for line in events(folder, "val")] == list(range(20))


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, images, tmp_path):
    log = tmp_path / "job.out"
    job = submit(slurm, "one_node.sbatch", 2, log, imagenet_flags(images, tmp_path / "run", "--epochs", 1000, "-j", 1))
    slurm("scancel", job)
    wait_for(lambda: "JobState=CANCELLED" in slurm("scontrol", "show", "job", job), 60, log.read_text)
    assert "Stopped by SIGTERM and saved" in log.read_text() and "Requeueing" not in log.read_text()


def test_a_job_that_a_signal_stops_does_not_release_those_after_it(slurm, images, tmp_path):
    log = tmp_path / "job.out"
    job = submit(slurm, "one_node.sbatch", 2, log, imagenet_flags(images, tmp_path / "run", "--epochs", 1000, "-j", 1))
    after = slurm("sbatch", "--parsable", f"--dependency=afterok:{job}", "--output=/dev/null", "--wrap=true").strip()
    slurm("scancel", "--signal=TERM", job)
    wait_for(lambda: "DependencyNeverSatisfied" in slurm("scontrol", "show", "job", after), 120, log.read_text)
    assert "Stopped by SIGTERM and saved" in log.read_text()
    assert "JobState=FAILED" in slurm("scontrol", "show", "job", job)


def test_an_elastic_job_outlives_its_second_node(slurm, images, tmp_path):
    log, folder = tmp_path / "job.out", tmp_path / "run"
    job = submit(slurm, "elastic.sbatch", 1, log, imagenet_flags(images, folder, "--epochs", 20, "--global-batch", 64))
    commands = {int(path.parent.name): read_or_empty(path) for path in Path("/proc").glob("[0-9]*/cmdline")}
    (agent,) = [pid for pid, words in commands.items() if "is_host=0" in words and str(folder) in words]
    for process in [*children(agent), agent]:
        os.kill(process, signal.SIGKILL)
    wait_for(lambda: "Finished in" in log.read_text(), 240, log.read_text)
    assert [line["world_size"] for line in events(folder, "resume")] == [1]
    assert "1 rank(s) take 64 each" in log.read_text() and "Restarts=0" in slurm("scontrol", "show", "job", job)


def test_a_sweeps_array_task_at_its_time_limit_requeues_only_itself(slurm, images, tmp_path):
    (data := tmp_path / "my $(photos)").symlink_to(images)
    launcher = "torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2"
    flags = shlex.join(map(str, ["--data", data, *TINY, "-b", 32]))
    (plan := tmp_path / "my.plan").write_text(
        f"run: {launcher} train_imagenet.py {flags}\nshort: --epochs 1\nlong: --epochs 9999\n"
    )
    sweep = ["python", "-m", "common.tools.sweep", plan, "--seeds", 1, "--list"]
    sbatch, array, job_file, lines = shlex.split(slurm(*sweep).splitlines()[-1])
    options = ["--parsable", "--cpus-per-task=2", "--time=2", "--signal=USR1@70", f"--output={tmp_path}/%a.out"]
    job = slurm(sbatch, array, *options, without_gpus(job_file, tmp_path), lines).strip()
    log, folder = tmp_path / "2.out", tmp_path / "my/final/long/seed-1"
    wait_for(lambda: events(folder, "resume"), 300, lambda: log.read_text())
    assert f"Requeueing Slurm job {job}_2." in log.read_text() and "Stopped by SIGUSR1 and saved" in log.read_text()
    assert "Restarts=1" in slurm("scontrol", "show", "job", f"{job}_2")
    first = slurm("scontrol", "show", "job", f"{job}_1")
    assert "JobState=COMPLETED" in first and "Restarts=0" in first
    assert slurm(*sweep) == "1 run(s) are still running, and are not listed. Call again when they have ended.\n"
    slurm("scancel", job)
    wait_for(lambda: not slurm("squeue", "-h", "-j", job))
    assert "--array=1-1" in slurm(*sweep)


def read_or_empty(path):
    try:
        return path.read_text(errors="replace")
    except OSError:  # the process has ended
        return ""
