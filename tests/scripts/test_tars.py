"""The scripts on tar files and on tables of labels."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.helpers import assert_same_weights, events, needs_dali, only_error, start, train
from tests.tars import write_tar_of_tars
from tests.testbed.jobs import Job
from tests.tools.test_pack import run_pack

EXACT = ["--deterministic", "--epochs", 1]


@pytest.fixture(scope="module")
def tars(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    for split in ("train", "val"):
        write_tar_of_tars(folder / f"ILSVRC2012_img_{split}.tar", images / split)
    return folder


@pytest.fixture(scope="module")
def packed(images, tmp_path_factory):
    run_pack(images, out := tmp_path_factory.mktemp("packed"), "--shard-samples", 200)
    return out


@pytest.mark.parametrize("loader", [["-j", 2], pytest.param(["--dali"], marks=needs_dali)], ids=["native", "dali"])
def test_a_folder_its_tars_and_its_pack_give_the_same_weights(images, tars, packed, tmp_path, loader):
    for name, data in {"folder": images, "tars": tars, "packed": packed}.items():
        train(data, tmp_path / name, *EXACT, "--iters", 5, *loader)
        assert_same_weights(tmp_path / name, tmp_path / "folder")
        assert events(tmp_path / name, "val")[-1]["loss"] == events(tmp_path / "folder", "val")[-1]["loss"]


def test_a_run_on_tars_continues_on_the_extracted_folder(images, tars, tmp_path):
    train(images, tmp_path / "unbroken", *EXACT, ranks=2)
    train(tars, tmp_path / "run", *EXACT, "--max-steps", 4, ranks=2)
    train(images, tmp_path / "run", *EXACT, ranks=2)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def record_samples(folder, rank):
    """Notes the file of each sample that reaches a step, and of each one that validation reads."""
    from common.data.pipeline.feeder import Feeder
    from common.run.loop import Run

    read, end_step, waiting = Feeder.read, Run.end_step, []

    def note(kind, paths):
        with Path(folder, f"{kind}-{rank}").open("a") as file:
            file.writelines(f"{path}\n" for path in paths)

    def reading(feeder, epoch, samples, **options):
        paths = [feeder.folder.path(sample) for sample in samples]
        waiting.append(paths) if feeder.sampler.train else note("val", paths)
        return read(feeder, epoch, samples, **options)

    def ending(*arguments, **keywords):
        note("train", waiting.pop(0))
        return end_step(*arguments, **keywords)

    Feeder.read, Run.end_step = reading, ending


def test_one_tar_from_2_ranks_to_3(tars, tmp_path):
    record = partial(record_samples, tmp_path)
    train(tars, tmp_path / "run", "--epochs", 1, "--max-steps", 4, ranks=2, prepare=record)
    train(tars, tmp_path / "run", "--epochs", 1, ranks=3, prepare=record)
    for kind, count in (("train", 640), ("val", 80)):
        seen = [line for file in tmp_path.glob(f"{kind}-*") for line in file.read_text().splitlines()]
        assert len(seen) == len(set(seen)) == count


def truncate_after_a_step(file, _rank):
    from common.run.loop import Run

    end_step = Run.end_step

    def ending(*arguments, **keywords):
        os.truncate(file, 10240)
        return end_step(*arguments, **keywords)

    Run.end_step = ending


def test_a_shard_that_is_cut_during_a_run_or_before_it(packed, tmp_path):
    data = shutil.copytree(packed, tmp_path / "data")
    cut = partial(truncate_after_a_step, data / "train-0001.tar")
    assert "train-0001.tar" in only_error(start(data, tmp_path / "run", "--max-bad-share", 1, prepare=cut))
    assert "train-0001.tar is cut short" in only_error(start(data, tmp_path / "run", ranks=2))  # rank 1 lists it


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("train_gossip.py", ["-a", "tiny", "--image-size", 32]),
        ("train_lowrank.py", ["-a", "tiny", "--image-size", 32]),
        ("trainer_multi.py", ["--dataset", "cifar10", "--dnn", "resnet20"]),
    ],
)
def test_the_other_scripts_take_shards_as_a_shell_expands_them(packed, tmp_path, script, flags):
    common = ["--data", *sorted(packed.iterdir()), "--output-dir", tmp_path, "--device", "cpu", "--max-steps", 1]
    output = Job(script, [*common, *flags, "--batch-size", 8, "--workers", 0, "--val-split", 0.1]).succeed()
    assert "576 training and 64 validation images in 8 classes" in output


def test_a_pack_that_is_too_small_for_the_crops(images, tmp_path):
    run_pack(images / "val", tmp_path / "small", "--short-side", 24, "--val-split", 0.2)
    assert "shrunk to a shorter side of 24" in train(tmp_path / "small", tmp_path / "run", "--max-steps", 1)


def test_a_flat_folder_with_a_table_trains_and_is_evaluated(images, tmp_path):
    rows = ["id,kind,note"]
    for number, file in enumerate(sorted(images.glob("val/*/*.jpg"))):
        shutil.copy(file, tmp_path / f"{number}.jpg")
        rows.append(f"{number},{file.parent.name},")
    (tmp_path / "train.csv").write_text("\n".join(rows))
    flags = ["--train-labels", "train.csv", "--label-key", "kind", "--val-split", 0.2, "--epochs", 1]
    assert "64 training and 16 validation images in 8 classes" in train(tmp_path, tmp_path / "run", *flags, ranks=2)
    output = Job("train_imagenet.py", ["-e", "--output-dir", tmp_path / "run", "--device", "cpu", "-j", 0]).succeed()
    assert "16 validation images" in output
