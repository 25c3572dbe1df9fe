"""The job files of slurm/, on a real Slurm."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import children, events, imagenet_flags, wait_for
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


def submit(slurm, job_file, ranks_per_node, log, flags):
    without_gpus = log.with_name(job_file)
    lines = (ROOT / "slurm" / job_file).read_text().splitlines(keepends=True)
    without_gpus.write_text("".join(line for line in lines if "--gpus-per-node" not in line))
    options = ["--parsable", "--cpus-per-task=2", f"--output={log}"]
    command = ["--local-addr=127.0.0.1", "train_imagenet.py", *flags]
    job = slurm("sbatch", *options, without_gpus, *command, RANKS_PER_NODE=str(ranks_per_node))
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


def read_or_empty(path):
    try:
        return path.read_text(errors="replace")
    except OSError:  # the process has ended
        return ""
