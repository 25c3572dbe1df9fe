"""train_imagenet.py as a whole: what it computes, and what it writes."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from torchvision import datasets, models, transforms

from common.data.pipeline.crops import IMAGENET_MEAN, IMAGENET_STD
from common.models.zoo import tiny_net
from tests.helpers import (
    COMPILED_TEST,
    Torchrun,
    events,
    imagenet_flags,
    needs_dali,
    require_compiled,
    start,
    train,
    weights,
)
from tests.testbed.jobs import Job, free_port

RECORDING = "tests/scripts/recording_train.py"


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    folder = tmp_path / "samples"
    folder.mkdir()
    monkeypatch.setenv("SAMPLES_DIR", str(folder))
    return lambda epoch: [int(word) for file in folder.glob(f"epoch{epoch}-*") for word in file.read_text().split()]


@needs_dali
@pytest.mark.smoke
def test_two_torchrun_nodes_see_each_sample_once_an_epoch(images, tmp_path, recorded):
    port, flags = free_port(), imagenet_flags(images, tmp_path / "run", "--dali", "-b", 25)
    first, second = (
        Torchrun(["--nnodes", 2, "--node-rank", node], RECORDING, flags, port=port, forks=True) for node in (0, 1)
    )
    with first, second:
        assert "2 ranks over gloo, started by torchrun" in first.succeed()
        second.succeed()
    assert sorted(recorded(0)) == sorted(recorded(1)) == list(range(640))
    assert recorded(0) != recorded(1)


def test_other_ranks_and_batches_go_on_with_the_samples_not_yet_seen(images, tmp_path, recorded):
    def launch(ranks, *flags):
        return Job(RECORDING, imagenet_flags(images, tmp_path / "run", "--epochs", 1, *flags), ranks).succeed()

    launch(3, "-b", 7, "--max-steps", 5, "-j", 1, "--mint", "--cache_size", 50)
    assert "Ranks 3 -> 2; global batch 21 -> 64; peak rate 0.00820313 -> 0.025" in launch(2, "--max-steps", 3)
    launch(1, "-b", 50)
    assert sorted(recorded(0)) == list(range(640))
    assert [line["world_size"] for line in events(tmp_path / "run", "resume")] == [2, 1]


def test_more_ranks_equal_one_rank_with_their_whole_batch(images, tmp_path):
    # With three ranks the last batch, of 640 - 10 x 60, is shared unequally.
    for ranks in (1, 2, 3):
        train(images, tmp_path / str(ranks), "-a", "tiny_groupnorm", "--lr", 1, "-b", 60 // ranks, ranks=ranks)
    for folder in (tmp_path / "2", tmp_path / "3"):
        torch.testing.assert_close(weights(folder), weights(tmp_path / "1"), atol=1e-5, rtol=1e-4)
        losses = [[line["loss"] for line in events(run, "train")] for run in (folder, tmp_path / "1")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_validation_equals_torchvisions_on_any_number_of_ranks(images, tmp_path):
    train(images, tmp_path / "run", "--epochs", 1, "--iters", 6, ranks=2)
    model = tiny_net(8).eval()
    model.load_state_dict(weights(tmp_path / "run"))
    steps = [transforms.Resize(36), transforms.CenterCrop(32), transforms.ToTensor()]
    steps.append(transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD))
    pixels, labels = torch.utils.data.default_collate(
        list(datasets.ImageFolder(images / "val", transforms.Compose(steps)))
    )
    logits = model(pixels).detach()
    for ranks in (1, 3):  # 80 samples in batches of 3 x 13 leave a rank without a last one
        train(images, tmp_path / str(ranks), "-e", "--init-from", tmp_path / "run/best.pt", "-b", 13, ranks=ranks)
    for name in ("run", "1", "3"):
        (line,) = events(tmp_path / name, "val")
        assert line["samples"] == 80
        assert line["top1"] == pytest.approx(100 * (logits.argmax(1) == labels).double().mean())
        assert line["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4)


def test_the_run_folder(images, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output = train(images, tmp_path, "--tensorboard", "--chk-freq", 7, "--start-epoch", 1, "--epochs", 3)
    assert re.fullmatch(r"##Top-1 [\d.]+ ##Top-5 [\d.]+ ##Perf [\d.]+", output.splitlines()[-1])
    assert (tmp_path / "train.log").read_text() == output
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["classes"][7], config["preprocessing"]["size"], config["world_size"]) == ("hue7", 32, 1)
    keys = {
        "train": {"loss", "lr", "position", "samples_per_s", "data_wait_s", "bytes_sent"},
        "val": {"samples", "loss", "top1", "top5", "mean_class_top1"},
        "checkpoint": {"stall_s", "write_s", "interval"},
    }
    for event, own_keys in keys.items():
        assert events(tmp_path, event)[0].keys() == {"event", "epoch", "global_step", "elapsed", *own_keys}
    rates = [0.1 * 32 / 256 * step / 100 for step in (30, 40, 50, 60)]
    assert [line["lr"] for line in events(tmp_path, "train")] == pytest.approx(rates)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [scalar.value for scalar in board.Scalars("train/lr")] == pytest.approx(rates)
    assert [line["global_step"] for line in events(tmp_path, "checkpoint")] == [7, 14, 20, 21, 28, 35, 40]
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["epoch0002-step00000035.pt", "epoch0003-step00000040.pt"]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (8, ["-j", 0, "--image-size", 16]),
        (1, ["--precision", "bf16", "--channels-last"]),
        pytest.param(2, ["--dali_cpu", "--amp"], marks=needs_dali),
    ],
)
@pytest.mark.smoke
def test_the_preset_learns(ranks, flags):
    assert "The test passed" in Job("train_imagenet.py", ["--test", "--device", "cpu", *flags], ranks).succeed()


def test_the_preset_fails_if_nothing_is_learnt():
    job = Job("train_imagenet.py", ["--test", "--lr", 0, "--epochs", 1])
    assert job.wait() == [1] and "The test failed" in job.output


def test_compile(tmp_path):
    flags = [*COMPILED_TEST, "--compile", "--output-dir", tmp_path]
    assert "The test passed" in Job("train_imagenet.py", flags, 2, prepare=require_compiled).succeed(timeout=400)
    tiny_net(8).load_state_dict(weights(tmp_path))


def slurm_variables(rank, ranks, port):
    variables = {"PROCID": rank, "LOCALID": rank, "NTASKS": ranks, "STEP_ID": 0, "JOB_NODELIST": "localhost"}
    return {f"SLURM_{name}": value for name, value in variables.items()} | {"MASTER_PORT": port}


def mpi_variables(rank, ranks, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": ranks, "LOCAL_SIZE": ranks}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in variables.items()} | {"MASTER_PORT": port}


@pytest.mark.parametrize(("variables", "launcher"), [(slurm_variables, "srun"), (mpi_variables, "mpirun")])
def test_other_launchers(images, tmp_path, variables, launcher):
    output = train(images, tmp_path, "--iters", 2, ranks=2, variables=variables)
    assert f"2 ranks over gloo, started by {launcher}" in output


@needs_dali
def test_checkfreqs_published_command(images, tmp_path):
    published = "--dali -a resnet18 -b 256 --workers 3 --epochs 2 --deterministic --noeval --barrier --checkfreq"
    flags = [*published.split(), "--chk-prefix", tmp_path, "--cf_iterator", "--data", images]
    output = Job(
        "train_imagenet.py", [*flags, "--image-size", 32, "-b", 8, "--iters", 2, "--device", "cpu"], 2
    ).succeed()
    assert "##Perf" in output and not events(tmp_path, "val")
    models.resnet18(num_classes=8).load_state_dict(weights(tmp_path))


def test_two_classes_in_two_paths_with_a_batch_larger_than_the_data(images, tmp_path):
    for split, names in (("train", ["hue0", "hue4"]), ("val", ["hue4"])):
        for name in names:
            shutil.copytree(images / split / name, tmp_path / split / name)
    paths = ["--data", tmp_path / "train", tmp_path / "val"]
    train(images, tmp_path / "run", *paths, "-b", 500, "--epochs", 12, "--lr", 0.1, ranks=2)
    assert [events(tmp_path / "run", "val")[-1][key] for key in ("global_step", "top1", "top5")] == [12, 100, 100]


def test_prof_writes_a_trace_of_ten_steps(images, tmp_path):
    assert "saved at step 10" in start(images, tmp_path, "--prof").succeed()
    assert "aten::convolution_backward" in (tmp_path / "trace.json").read_text()


@pytest.mark.cuda
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--precision", "fp32"],
        ["--amp"],
        ["--precision", "bf16", "--compile"],
        pytest.param(["--dali"], marks=needs_dali),
    ],
)
def test_the_preset_learns_on_gpus(flags):
    job = Job(
        "train_imagenet.py", ["--test", "--device", "cuda", "--sync_bn", *flags], min(2, torch.cuda.device_count())
    )
    assert "The test passed" in job.succeed(timeout=400)


@pytest.mark.skipif("TEST_PHOTOS" not in os.environ, reason="see docs/development.md for TEST_PHOTOS")
@pytest.mark.parametrize("loader", [[], pytest.param(["--dali"], marks=needs_dali)])
def test_a_pretrained_model_on_real_photos(tmp_path, loader):
    photos = Path(os.environ["TEST_PHOTOS"])
    for ranks in (1, 2, 3):
        flags = ["-e", "--data", photos, "--init-from", photos / "model.safetensors", "-b", 10, "-j", 1, *loader]
        Job("train_imagenet.py", [*flags, "--device", "cpu", "--output-dir", tmp_path / str(ranks)], ranks).succeed()
    lines = [events(tmp_path / str(ranks), "val")[0] for ranks in (1, 2, 3)]
    ((samples, top1, top5),) = {(line["samples"], line["top1"], line["top5"]) for line in lines}
    assert (samples, 1.28 * top1, 1.28 * top5) == pytest.approx((128, 111, 123), abs=1)
