"""A job under elastic torchrun outlives a node, and takes a new one in."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest

from tests.helpers import Torchrun, children, events, imagenet_flags, only_error, start, train, wait_for
from tests.testbed import kills
from tests.testbed.jobs import Job, free_port, launcher_variables

SCRIPTS = {
    "train_imagenet.py": "--sync powersgd",
    "train_lowrank.py": "--factorize 3 6 --fr-warmup-epoch 1",
    "train_gossip.py": "--overlap",
    "trainer_multi.py": "--sync diloco --local-steps 4",
}


def flags_of(script, images, folder, *more):
    same = ["--recipe", "standard", "--global-batch", 24, "--chk-freq", 5, "-p", 1, "--deterministic", "--fresh"]
    return imagenet_flags(images, folder, *same, "--image-size", 16, *SCRIPTS[script].split(), *more)


def of_the_job(name, rank, ranks, port):
    return launcher_variables(rank, ranks, port) | {"TORCHELASTIC_RUN_ID": name}


def slowed(script, folder, gate):
    """The script, whose steps take their time until the file `gate` exists."""
    (file := folder / "slowed.py").write_text(
        "import os, sys, time\nsys.path.insert(0, '.')\n"
        f"from common.run.loop import Run\nimport {script[:-3]} as script\n"
        "end_step = Run.end_step\n"
        f"Run.end_step = lambda *a: (time.sleep(0 if os.path.exists({str(gate)!r}) else 0.4), end_step(*a))\n"
        "script.main()\n"
    )
    return file


@pytest.mark.parametrize("script", SCRIPTS if os.environ.get("TEST_ELASTIC") else ["train_gossip.py"])
def test_a_node_joins_and_rank_0s_is_lost(few_images, tmp_path, monkeypatch, script):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    folder, gate, port = tmp_path / "run", tmp_path / "hurry", free_port()
    flags = flags_of(script, few_images, folder, "--epochs", 4, "--keep-checkpoints", "--peer-timeout", 20)
    options = ["--nnodes=2:3", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    options += ["--rdzv-id=job7", "--monitor-interval=0.2", "--rdzv-conf"]
    timing = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=6"

    with ExitStack() as stack:

        def node(address, is_host=False):
            """Ranks follow the order of the addresses."""
            own = [*options, f"{timing},is_host={is_host}", f"--local-addr={address}"]
            return stack.enter_context(Torchrun(own, slowed(script, tmp_path, gate), flags, forks=True))

        def wait_for_a_checkpoint(launches):
            def has_saved():
                resumes = [line["global_step"] for line in events(folder, "resume")]
                saves = [line["global_step"] for line in events(folder, "checkpoint")]
                return len(resumes) == launches - 1 and max(saves, default=0) > max(resumes, default=0)

            wait_for(has_saved, explain=lambda: "\n".join(each.output for each in nodes))

        nodes = [node("127.0.0.2", is_host=True), node("127.0.0.3")]
        wait_for_a_checkpoint(1)
        nodes.append(node("127.0.0.1"))
        wait_for_a_checkpoint(2)
        lost = nodes.pop()
        assert "3 rank(s) take 8 each" in lost.output and "--fresh is ignored" in lost.output
        for process in [*children(lost.pid), lost.pid]:
            os.kill(process, signal.SIGKILL)
        shutil.copytree(folder, tmp_path / "by hand")
        gate.touch()
        for survivor in nodes:
            survivor.succeed()

    assert [line["world_size"] for line in events(folder, "resume")] == [3, 2] and not [*folder.glob("previous-*")]
    by_hand = [flag for flag in flags if flag != "--fresh"]
    Job(script, [*by_hand, "--output-dir", tmp_path / "by hand"], 2).succeed()
    assert kills.differences(folder, tmp_path / "by hand") == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_same_job_on_other_ranks_goes_on_in_spite_of_fresh(few_images, tmp_path, script):
    def launch(ranks, *more, job="job7"):
        flags = flags_of(script, few_images, tmp_path, "--iters", 3, *more)
        return Job(script, flags, ranks, variables=partial(of_the_job, job)).succeed()

    launch(2, "--max-steps", 2)
    assert "global batch 24, as before" in launch(3)
    assert "--fresh is ignored" in launch(3) and not (tmp_path / "previous-1").exists()
    if script == "train_imagenet.py":
        assert "Moved the old run" in launch(3, job="job8") and "Moved the old run" in launch(3, job="none")
        assert "Moved the old run" in launch(3, job="none")


def enter(folder, rank):
    os.chdir(folder / f"node{rank}")


def test_a_rank_0_that_sees_no_checkpoint_does_not_start_over(images, tmp_path):
    (tmp_path / "node0").mkdir()
    train(images, tmp_path / "node1/run", "--max-steps", 2)
    message = only_error(start(images, "run", ranks=2, prepare=partial(enter, tmp_path)))
    assert "Rank 1 on" in message and "of step 2" in message and "all nodes share" in message
    assert not (tmp_path / "node0/run/config.json").exists()


def short_lock_wait(_rank):
    from common.run import folder as runfolder

    runfolder.LOCK_WAIT_SECONDS = 0


def restarted(rank, ranks, port):
    return launcher_variables(rank, ranks, port) | {"TORCHELASTIC_RESTART_COUNT": 1}


def test_a_restart_waits_for_the_lock_of_a_lost_rank_0(images, tmp_path):
    program = (
        "import fcntl, sys; fcntl.lockf(lock := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / ".lock"], **pipes) as holder:
        holder.stdout.readline()
        waiting = start(images, tmp_path, "--iters", 2, prepare=short_lock_wait, variables=restarted)
        waiting.wait_until(lambda: "train_imagenet on" in waiting.output)
        assert "Another job is running" in only_error(start(images, tmp_path, prepare=short_lock_wait))
        holder.communicate(b"\n")
    assert "Finished" in waiting.succeed()
