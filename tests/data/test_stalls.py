"""A disk that hangs. A named pipe that takes an image's place after the listing does just that."""

import os
import shutil
import signal
from functools import partial

import pytest

from common.data import loader
from common.data.sources.folders import ImageFolder
from common.run import Run
from tests.helpers import assert_same_weights, needs_dali, start, train

FLAGS = ["--deterministic", "--epochs", 1]


def hang_on(victim, _rank):
    loader.GRACE_SECONDS, loader.WARN_SECONDS, read = 0.5, 1, ImageFolder.read

    def hanging(folder, sample):
        if folder.path(sample) == victim:
            victim.unlink()
            os.mkfifo(victim)
        return read(folder, sample)

    def beginning(run, *given, **named):
        begin(run, *given, **named)
        ImageFolder.read = hanging

    begin, Run.begin = Run.begin, beginning


def stuck_and_stopped(images, tmp_path, split, *flags, ranks=1):
    data = shutil.copytree(images, tmp_path / "data")
    hang = partial(hang_on, data / split / "hue3/007.jpg")
    job = start(data, tmp_path / "run", *FLAGS, *flags, ranks=ranks, prepare=hang)
    assert job.wait_until(lambda: (data / split / "hue3/007.jpg").is_fifo()), job.output
    warned = job.output.count("has been stuck")  # a slow start may have caused a warning already
    assert job.wait_until(lambda: job.output.count("has been stuck") > warned, 60), job.output
    job.send(signal.SIGTERM)
    return job.wait(60), job.output


@pytest.mark.parametrize(
    ("split", "flags"), [("train", ["-j", 1]), ("val", []), pytest.param("train", ["--dali"], marks=needs_dali)]
)
def test_a_stuck_loader_is_named_and_a_stop_saves(images, tmp_path, split, flags):
    codes, output = stuck_and_stopped(images, tmp_path, split, *flags)
    assert codes == [143] and "Stopped by SIGTERM and saved" in output and f"The {split}" in output, output
    shutil.rmtree(tmp_path / "data")
    shutil.copytree(images, tmp_path / "data")
    for name in ("run", "unbroken"):
        train(tmp_path / "data", tmp_path / name, *FLAGS, *flags)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("flags", "ranks"), [(["--accum-steps", 20], 1), ([], 2)])
def test_a_stop_amid_an_update_ends_the_run_without_a_save(images, tmp_path, flags, ranks):
    codes, output = stuck_and_stopped(images, tmp_path, "train", *flags, ranks=ranks)
    assert all(codes) and "without a new save" in output and "Traceback" not in output, output
    assert ("The run waits on" if ranks == 1 else "give up after 1,800 s, or under gossip after 305 s") in output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--sync", "gossip"], "under gossip after 7 s"),
        pytest.param(["--device", "cuda"], "give up after 7 s", marks=[pytest.mark.cuda, pytest.mark.two_gpus]),
    ],
)
def test_the_other_ranks_give_up_when_the_warning_says(images, tmp_path, flags, words):
    data = shutil.copytree(images, tmp_path / "data")
    hang = partial(hang_on, data / "train/hue3/007.jpg")
    job = start(data, tmp_path / "run", *FLAGS, *flags, "--peer-timeout", 2, ranks=2, prepare=hang)
    assert all(job.wait(120)) and words in job.output, job.output
