"""A user's mistake ends every rank with one message, and loses nothing."""

import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from common.checkpoint.store import list_checkpoints, read_checkpoint
from tests.helpers import enter, file_contents, only_error, start, train
from tests.testbed.jobs import Job


def test_no_data(tmp_path):
    message = only_error(Job("train_imagenet.py", ["--device", "cpu"], 2, prepare=partial(enter, tmp_path)))
    assert all(words in message for words in (str(tmp_path / "train"), "DIR/train/cat/001.jpg", "--test"))


def test_a_run_folder_among_the_classes(images, tmp_path):
    data = shutil.copytree(images / "val", tmp_path / "data")
    assert "would count as a class" in only_error(start(data, data / "runs/a", "--val-split", 0.2))


def test_no_images(tmp_path):
    (tmp_path / "train/cat").mkdir(parents=True)
    assert "Found no images" in only_error(start(tmp_path, tmp_path / "run", ranks=2))


def test_a_class_that_only_validation_has(images, tmp_path):
    shutil.copytree(images / "val/hue0", tmp_path / "val/purple")
    job = start(images, tmp_path / "run", "--data", images / "train", tmp_path / "val", ranks=2)
    assert "training data lacks: purple" in only_error(job)


def test_a_bad_image_on_one_rank_where_none_is_allowed(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "train/hue3/007.jpg").write_text("not found")
    assert "hue3/007.jpg" in only_error(start(data, tmp_path / "run", "-j", 1, "--max-bad-share", 0, ranks=3))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--no-such-flag"], "unknown argument"),
        (["-a", "resnet51"], "Did you mean resnet"),
        (["-a", "squeezenet1_1", "--image-size", 8], "another --image-size"),
        (["--image-size", 8, "-b", 1], "Raise the batch size"),
        (["--start-epoch", 2], "Lower --start-epoch"),
        (["--amp", "--loss-scale", 1e12, "-b", 4], "Lower --loss-scale"),
        (["--classes", 3], "the data has 8"),
        (["--init-from", "nowhere.pt"], "no file nowhere.pt"),
        (["--resume", "nowhere.pt"], "does not exist"),
        (["--sync_bn"], "only on GPUs"),
        (["--output-dir", "/dev/null/run"], "Cannot write /dev/null/run"),
    ],
)
def test_flags(images, tmp_path, flags, words):
    assert words in only_error(start(images, tmp_path, *flags, ranks=2))


def poison_the_loss(_rank):
    cross_entropy = torch.nn.functional.cross_entropy
    torch.nn.functional.cross_entropy = lambda *tensors, **options: cross_entropy(*tensors, **options) * torch.nan


@pytest.mark.parametrize("flags", [["--chk-freq", 1], ["--chk-freq", 1, "--amp"], ["--max-steps", 2]])
def test_a_run_that_diverges_keeps_its_checkpoints(images, tmp_path, flags):
    train(images, tmp_path, *flags, "--max-steps", 3)
    before = file_contents(tmp_path / "checkpoints")
    assert "diverged" in only_error(start(images, tmp_path, *flags, ranks=2, prepare=poison_the_loss))
    assert file_contents(tmp_path / "checkpoints") == before


def test_a_rate_that_is_far_too_high(images, tmp_path):
    assert "Lower --lr" in only_error(start(images, tmp_path, "--lr", 1e30, ranks=2))
    assert not (tmp_path / "weights.pt").exists()


def test_a_folder_with_another_run_is_refused_until_fresh_moves_that_aside(images, tmp_path):
    train(images, tmp_path, "--iters", 2)
    before = file_contents(tmp_path)
    message = only_error(start(images, tmp_path, "--iters", 2, "--lr", 0.3, "--seed", 5))
    assert "--lr was 0.1 and is now 0.3; --seed was 0 and is now 5" in message
    assert "##Top-1" in train(images, tmp_path, "--iters", 2, "--evaluate")
    assert file_contents(tmp_path) == before
    train(images, tmp_path, "--iters", 2, "--lr", 0.3, "--fresh")
    assert file_contents(tmp_path / "previous-1").items() | {(Path(".lock"), b"")} == before.items()


def impatient(_rank):
    from common.run import folder as runfolder

    runfolder.LOCK_WAIT_SECONDS = 0.2


def test_two_live_jobs_cannot_share_a_folder(images, tmp_path):
    first = start(images, tmp_path, "--epochs", 1000)
    try:
        assert first.wait_until(lambda: "Epoch" in first.output)
        assert "Another job is running" in only_error(start(images, tmp_path, "--fresh", prepare=impatient))
        assert first.is_running
    finally:
        first.send(signal.SIGKILL)


def test_a_checkpoint_of_another_model_or_file_list(images, tmp_path):
    train(images, tmp_path / "run", "--max-steps", 2)
    before = file_contents(tmp_path / "run/checkpoints")
    job = start(images, tmp_path / "other", "-a", "tiny_groupnorm", "--resume", tmp_path / "run", ranks=2)
    assert "--arch was tiny and is now tiny_groupnorm" in only_error(job)
    data = shutil.copytree(images, tmp_path / "data")
    (data / "train/hue0/000.jpg").rename(data / "train/hue0/renamed.jpg")
    assert "another list of files" in only_error(start(data, tmp_path / "run", ranks=2))
    assert file_contents(tmp_path / "run/checkpoints") == before


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a disk at the run's checkpoints/, and returns a function that changes its options."""
    folder = tmp_path / "checkpoints"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(("options", "words"), [("size=300k", "No space left"), ("ro", "Read-only file system")])
@pytest.mark.parametrize("saving", [["--chk-freq", 3], ["--max-steps", 1]])
def test_a_full_or_read_only_disk(images, tmp_path, small_disk, options, words, saving):
    train(images, tmp_path, "--max-steps", 2)
    before = file_contents(tmp_path / "checkpoints")
    small_disk(options)
    assert words in only_error(start(images, tmp_path, *saving, ranks=2))
    assert file_contents(tmp_path / "checkpoints") == before


def test_a_failed_last_write_is_reported(images, tmp_path):
    train(images, tmp_path, "--iters", 2, "--epochs", 1)
    (tmp_path / "checkpoints/epoch0002-step00000004.pt.tmp").symlink_to("/dev/full")
    assert "No space left" in only_error(start(images, tmp_path, "--iters", 2, ranks=2))
    assert read_checkpoint(list_checkpoints(tmp_path / "checkpoints")[0])["progress"]["epoch"] == 1
