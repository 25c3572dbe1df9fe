"""However a run is interrupted, it ends with the weights of an unbroken one."""

import os
import random
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from common.checkpoint.store import list_checkpoints
from tests.helpers import (
    Torchrun,
    assert_same_weights,
    children,
    events,
    imagenet_flags,
    is_alive,
    needs_dali,
    only_error,
    start,
    train,
    wait_for,
    weights,
)
from tests.testbed import kills
from tests.testbed.jobs import Job

EXACT = ["--deterministic", "--epochs", 3, "-p", 1]
ENDLESS = ["--epochs", 10_000]


@pytest.fixture(scope="module")
def unbroken(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(images, folder, *EXACT, ranks=2)
    return folder


@pytest.mark.parametrize(("variant", "seed"), [("native", 1), pytest.param("dali fp16", 2, marks=needs_dali)])
def test_sigkill(few_images, tmp_path, variant, seed):
    flags = [*kills.flags(few_images, variant, epochs=3), "--image-size", 16]
    Job("train_imagenet.py", [*flags, "--output-dir", tmp_path / "unbroken"], kills.RANKS).succeed()
    assert kills.run_with_kills("train_imagenet.py", flags, tmp_path / "killed", random.Random(seed), most=3)
    assert kills.differences(tmp_path / "killed", tmp_path / "unbroken") == []


def signal_self(number, victim, method, call, rank):
    """Has the rank `victim` signal its own process group, workers included, at the `call`th call of a method."""
    from common.run import means
    from common.run.loop import Run

    owner, calls = {"end_step": Run, "find_hits": means}[method], iter(range(1, 10**6))
    original = getattr(owner, method)

    def wrapper(*arguments):
        if rank == victim and next(calls) == call:
            os.killpg(0, number)
        return original(*arguments)

    setattr(owner, method, wrapper)


@pytest.mark.smoke
def test_stop_signals_to_one_rank(images, tmp_path, unbroken):
    for number, victim, step in ((signal.SIGTERM, 1, 4), (signal.SIGINT, 0, 8), (signal.SIGUSR1, 1, 12)):
        stop = partial(signal_self, number, victim, "end_step", 3)
        output = start(images, tmp_path, *EXACT, "-j", 2, ranks=2, prepare=stop).stopped_by(number)
        assert f"Stopped by {number.name} and saved at step {step}." in output
    train(images, tmp_path, *EXACT, ranks=2)
    assert kills.differences(tmp_path, unbroken) == []


def test_a_stop_during_validation(images, tmp_path):
    flags = ["--deterministic", "-b", 8, "--iters", 3, "-j", 1]
    stop = partial(signal_self, signal.SIGTERM, 1, "find_hits", 1)
    job = start(images, tmp_path / "run", *flags, ranks=2, prepare=stop)
    assert "saved at step 3." in job.stopped_by(signal.SIGTERM)
    assert not events(tmp_path / "run", "val")
    for name in ("run", "unbroken"):
        train(images, tmp_path / name, *flags, ranks=2)
    assert kills.differences(tmp_path / "run", tmp_path / "unbroken") == []


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGTERM, "SIGTERM"), (signal.SIGUSR1, "the end of torchrun")])
@pytest.mark.smoke
def test_signals_to_torchrun_save_and_leave_no_process(images, tmp_path, number, cause):
    flags = imagenet_flags(images, tmp_path, *ENDLESS, "-j", 1)
    with Torchrun(["--nproc-per-node", 2], "train_imagenet.py", flags) as torchrun:
        torchrun.wait_for("Validation")
        ranks = children(torchrun.pid)
        processes = ranks + [worker for rank in ranks for worker in children(rank)]
        assert len(processes) >= 6
        os.kill(torchrun.pid, number)  # torchrun does not handle SIGUSR1, and dies of it
        wait_for(lambda: not any(map(is_alive, processes)), timeout=25, explain=lambda: torchrun.output)
    step = events(tmp_path, "train")[-1]["global_step"]
    assert f"Stopped by {cause} and saved at step {step}." in torchrun.output


def test_torchrun_restarts_a_killed_rank(few_images, tmp_path):
    flags = ["--deterministic", "--epochs", 8, "--fresh", "--image-size", 16]
    train(few_images, tmp_path / "unbroken", *flags, ranks=2)
    options = ["--nproc-per-node", 2, "--max-restarts", 1]
    flags = imagenet_flags(few_images, tmp_path / "run", *flags)
    with Torchrun(options, "train_imagenet.py", flags, forks=True) as torchrun:
        torchrun.wait_for("Epoch 3/8")
        os.kill(children(torchrun.pid)[-1], signal.SIGKILL)
        assert "Resuming from" in torchrun.succeed()
    assert kills.differences(tmp_path / "run", tmp_path / "unbroken") == []


@pytest.mark.parametrize(
    ("number", "victim", "words"),
    [
        (signal.SIGKILL, 2, "Lost contact with rank 2"),
        (signal.SIGSTOP, 1, "No sign of life from rank 1 for 4 s"),
    ],
)
def test_a_dead_or_silent_rank_is_named(images, tmp_path, number, victim, words):
    job = start(images, tmp_path, *ENDLESS, "--peer-timeout", 4, ranks=3)
    assert job.wait_until(lambda: "Epoch" in job.output)
    job.send(number, victim)
    job.wait_until(lambda: sum(process.is_alive() for process in job.processes) <= (number == signal.SIGSTOP), 30)
    job.send(signal.SIGKILL)
    assert words in only_error(job)


def on_own_disk(root, rank):
    (root / f"node{rank}").mkdir(exist_ok=True)
    os.chdir(root / f"node{rank}")


def test_nodes_that_share_no_disk(images, tmp_path, unbroken):
    for flags in (["--max-steps", 13], []):
        train(images, "run", *EXACT, *flags, ranks=2, prepare=partial(on_own_disk, tmp_path))
    assert not list((tmp_path / "node1").iterdir())
    assert_same_weights(tmp_path / "node0/run", unbroken)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_byte, "checksum does not match"),
        (lambda path: os.truncate(path, 5000), "cut short"),
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: torch.save({"x": 1}, path), "not a checkpoint of these scripts"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(images, tmp_path, unbroken, damage, words):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    newest, earlier = list_checkpoints(folder / "checkpoints")
    damage(newest)
    (folder / "weights.pt").unlink()
    output = train(images, folder, *EXACT, ranks=2)
    assert words in output and f"Using the earlier {earlier.name}" in output
    assert kills.differences(folder, unbroken) == []


def test_when_all_checkpoints_are_damaged_nothing_starts_over(images, tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    for path in list_checkpoints(folder / "checkpoints"):
        flip_a_byte(path)
    assert "No checkpoint can be used" in only_error(start(images, folder, *EXACT, ranks=2))
    assert len(events(folder, "val")) == 3


def test_a_finished_run_says_so_and_can_be_extended(images, tmp_path, unbroken):
    first = train(images, tmp_path, *EXACT, "--epochs", 2, "--synchronous", "--chk-freq", 4, ranks=2)
    assert all(line["stall_s"] >= line["write_s"] for line in events(tmp_path, "checkpoint"))
    again = train(images, tmp_path, *EXACT, "--epochs", 2, "--synchronous", "--chk-freq", 4, ranks=2)
    assert "This run is finished" in again
    assert again.splitlines()[-1] == first.splitlines()[-1].partition("##Perf")[0] + "##Perf nan"
    train(images, tmp_path, *EXACT, ranks=2)
    assert_same_weights(tmp_path, unbroken)
    elapsed = [line["elapsed"] for line in events(tmp_path, "train")]
    assert elapsed == sorted(elapsed)


def test_repeating_a_command_with_resume_path_goes_on_from_its_own_checkpoints(images, tmp_path, unbroken):
    flags = [*EXACT, "--resume", list_checkpoints(unbroken / "checkpoints")[1], "--max-steps", 6]
    assert "saved at step 26" in train(images, tmp_path, *flags, ranks=2)
    assert "Finished" in train(images, tmp_path, *flags, ranks=2)
    assert_same_weights(tmp_path, unbroken)


def slow_steps(_rank):
    from common.optim.precision import Precision

    update = Precision.update
    Precision.update = lambda *arguments: time.sleep(0.02) or update(*arguments)


@pytest.mark.parametrize(("flags", "saves_mid_epoch"), [([], False), (["--checkfreq"], True)])
def test_tuned_saves_and_their_floor(images, tmp_path, flags, saves_mid_epoch):
    flags = [*flags, "-b", 4, "--epochs", 1, "--chk-overhead", 0.5]
    output = train(images, tmp_path, *flags, ranks=2, prepare=slow_steps)
    assert (len(events(tmp_path, "checkpoint")) > 1) == ("Checkpoint every" in output) == saves_mid_epoch


def test_a_run_folder_of_format_1_continues(images, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/format1"
    folder = shutil.copytree(fixture, tmp_path / "run")
    output = train(images, folder, "--max-steps", 1, "--lr", 0)
    assert "after 96 samples" in output and "saved at step 4" in output
    old, new = (torch.load(list_checkpoints(run / "checkpoints")[0])["state"] for run in (fixture, folder))
    assert torch.equal(new["model"]["0.weight"], old["model"]["0.weight"])  # the rate is 0
    assert new["model"]["1.num_batches_tracked"] == 4
    assert [line["global_step"] for line in events(folder, "train")] == [3, 4]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resume_on_gpus_is_bit_equal(images, tmp_path, precision):
    flags, ranks = (
        [*EXACT, "--device", "cuda", "--precision", precision, "--chk-freq", 2],
        min(3, torch.cuda.device_count()),
    )
    train(images, tmp_path / "unbroken", *flags, ranks=ranks)
    for stop in (["--max-steps", 9], []):
        train(images, tmp_path / "run", *flags, *stop, ranks=ranks)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert not any(tensor.is_cuda for tensor in weights(tmp_path / "run").values())
