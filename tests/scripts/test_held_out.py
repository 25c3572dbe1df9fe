"""Held out means never trained on."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer_multi
from common.data import trained_images
from common.data.sources.folders import Folder
from common.data.trained_images import TrainedImages
from common.tasks.synthetic import WRITERS, write_cifar, write_mnist
from common.tools import pack, predict, report
from tests.helpers import events, only_error
from tests.tars import write_tar
from tests.testbed.jobs import Job

SMALL = ["-a", "tiny", "--image-size", 8, "-j", 0, "--device", "cpu", "-b", 8, "--iters", 1, "--epochs", 1]


@pytest.fixture
def photos(images, tmp_path, monkeypatch):
    """Ten in each of 8 classes. `images` has other ones under the same names."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(images / "val", "photos"))


@pytest.fixture
def run(photos, launch):
    launch(*SMALL, "--data", photos, "--val-split", 0.2, "--output-dir", "run")
    return Path("run")


@pytest.mark.parametrize("kind", ["same", "link", "one link", "one hard link", "tar", "resident"])
def test_validation_on_training_images_is_refused(photos, images, launch, kind):
    data = [photos, photos]
    if kind == "link":
        (val := Path("val")).symlink_to(photos)
        data = [photos, val]
    elif kind.startswith("one"):
        data[1] = shutil.copytree(images / "train", "val")
        (file := Path("val/hue3/004.jpg")).unlink()
        (file.hardlink_to if "hard" in kind else file.symlink_to)(photos.absolute() / "hue3/004.jpg")
    elif kind == "tar":
        members = {str(file.relative_to(photos)): file.read_bytes() for file in photos.glob("*/*")}
        data = [write_tar(Path("all.tar"), members)] * 2
    message = launch(*SMALL, "--data", *data, *["--dataset", "cifar10"] * (kind == "resident"), fails=True)
    assert f"{'1 of the 640' if 'one' in kind else '80 of the 80'} validation images are training" in message


def test_copies_of_training_images_mark_the_row(photos, few_images, launch):
    val = shutil.copytree(few_images / "train", "val", ignore=shutil.ignore_patterns("0[1-9]*"))
    shutil.copytree(photos / "hue3", "val/hue3", dirs_exist_ok=True)
    flags = [*SMALL, "--data", photos, val, "--epochs", 2, "--output-dir", "run"]
    for more in (["--max-steps", 1], []):
        launch(*flags, *more)
    assert "scored on 10 copies of training images" in launch("run", script=report)
    assert "of 80 images" in launch("run", val, "-j", 0, script=predict)
    assert "Top-1" not in launch("run", photos, "-j", 0, script=predict)


@pytest.mark.parametrize(
    "sets",
    ["[whole] * 2", "Subset(whole, range(50)), Subset(read(), range(49, 80))", "whole + read(), Subset(read(), [3])"],
)
def test_so_are_own_datasets_that_share_samples(photos, launch, sets):
    Path("mine.py").write_text(
        "from torch.utils.data import Subset\nfrom torchvision import datasets, transforms as t\n"
        "read = lambda: datasets.ImageFolder('photos', t.Compose([t.Resize((8, 8)), t.ToTensor()]))\n"
        f"whole = read()\ndef sets(): return {sets}\n"
    )
    assert "are training samples too" in launch("-a", "tiny", "--data", "mine.py:sets", "--classes", 8, fails=True)


@pytest.mark.parametrize(("dataset", "names"), [("ptb", "ptb.{}.txt"), ("an4", "an4_{}_manifest.csv")])
def test_so_are_text_and_speech(tmp_path, launch, dataset, names):
    WRITERS[dataset](tmp_path)
    shutil.copy(tmp_path / names.format("train"), tmp_path / names.format("valid" if dataset == "ptb" else "val"))
    flags = ["--dataset", dataset, "--data", tmp_path, "--hidden-size", 8, "--output-dir", tmp_path / "run"]
    assert "training" in launch(*flags, script=trainer_multi, fails=True).partition("error:")[2]


def test_another_split_is_refused_also_on_moved_data_and_in_a_later_generation(run, photos, launch):
    launch(*SMALL, "--data", photos, "--val-split", 0.2, "--init-from", run, "--output-dir", "child")
    photos.rename("moved")
    shutil.copy("child/best.pt", "child/for-the-paper.pt")
    for weights in (run, "child/for-the-paper.pt"):
        flags = [*SMALL, "--data", "moved", "--init-from", weights, "--val-split"]
        assert "Give that run's --val-split 0.2 --split-seed 0" in launch(*flags, 0.2, "--split-seed", 1, fails=True)
        assert "has trained on 48 of 64" in launch(*flags, 0.8, "-e", fails=True)
        assert "samples 16" in launch(*flags, 0.2, "-e")


def test_a_run_remembers_what_its_first_weights_trained_on(run, photos, images, launch):
    launch(*SMALL, "--data", images / "train", "--val-split", 0.1, "--init-from", run, "--output-dir", "child")
    shutil.rmtree(run)
    assert "has trained on 64 of 80" in launch("-e", "--init-from", "child", "--data", "none", photos, fails=True)


def test_images_that_new_files_move_across_the_split_are_not_scored(run, photos, images, launch):
    for file in images.glob("train/*/01[0-2].jpg"):  # each class now holds out three in place of two
        shutil.copy(file, photos / file.parent.name)
    flags = [*SMALL, "--data", photos, "--val-split", 0.2, "--init-from", run, "--output-dir", "child", "--epochs", 2]
    assert "moved across the split" in launch(*flags, "--max-steps", 1)
    shutil.rmtree(run)
    assert "other validation data" not in launch(*flags)
    assert 16 <= events(Path("child"), "val")[-1]["samples"] < 24


@pytest.mark.parametrize("place", ["photos", "copy"])
def test_predict_labels_all_images_and_scores_those_held_out(run, photos, launch, place):
    shutil.copytree(photos, "copy")
    output = launch(run, place, "-j", 0, script=predict)
    assert f"Top-1 {events(run, 'val')[-1]['top1']:.3f}" in output and "of 16 images" in output
    assert len(Path("predictions.csv").read_text().splitlines()) == 81
    with open("predictions.classes.csv") as file:
        assert [row["images"] for row in csv.DictReader(file)] == ["2"] * 8


@pytest.mark.parametrize("shrink", [[], ["--short-side", 12, "--resize-val"]])
def test_a_pack_hides_no_training_image(run, photos, launch, shrink):
    launch(photos, "pack", "--val-split", 0.2, *shrink, script=pack)
    launch(*SMALL, "--data", "pack", "--output-dir", "on-pack")
    assert "of 16 images" in launch(run, "pack", "-j", 0, script=predict)
    assert "of 16 images" in launch("on-pack", photos, "-j", 0, script=predict)
    assert "samples 16" in launch("-e", "--init-from", run, "--data", "pack", "-j", 0)
    launch(photos, "other", "--val-split", 0.8, *shrink, script=pack)
    assert "has trained on 48 of 64" in launch("-e", "--init-from", run, "--data", "other", fails=True)


def test_a_run_without_its_record_is_known_by_its_moved_data(run, photos, launch):
    (run / "trained-on.npz").unlink()
    assert "of 16 images" in launch(run, photos.rename("moved"), "-j", 0, script=predict)
    flags = [*SMALL, "--data", "moved", "--init-from", run, "--val-split", 0.8]
    assert "has trained on 48 of 64" in launch(*flags, fails=True)


def test_predict_joins_no_splits_and_names_a_training_score(few_images, images, tmp_path, launch, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(few_images, Path("data"))
    launch(*SMALL, "--data", data, "--output-dir", "run")
    shutil.copytree(images / "val", data / "test")
    assert "of 16 images" in launch("run", data, "-j", 0, script=predict)
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 384 + 16 + 80
    assert "op-1" not in launch("run", data / "train", "-j", 0, script=predict)
    output = launch("run", few_images / "train", "-j", 0, script=predict)
    assert "Training top-1" in output and "Top-1" not in output


def test_nor_may_a_teacher_have_trained_on_them(run, photos):
    flags = [*SMALL, "--data", photos.absolute(), "--teacher", run.absolute(), "--val-split", 0.8]
    student = Job("examples/distill.py", [*flags, "--output-dir", Path("student").absolute()])
    assert "has trained on 48 of 64" in only_error(student)


@given(chosen=st.sets(st.integers(0, 79), min_size=1), probes=st.sampled_from([1, 2000]))
@settings(max_examples=20)
def test_training_images_are_found_in_place_and_in_a_copy_but_not_in_namesakes(images, few_images, chosen, probes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trained_images, "_MOST_PROBES", probes)
        everything = Folder(few_images / "train").images()
        trained = TrainedImages.of(everything.subset(np.array(sorted(chosen))))
        original, namesakes = (Folder(images / split).images() for split in ("train", "val"))
        names = {everything.index.name(sample) for sample in chosen}
        for folder, expected in ((everything, names), (original, names), (namesakes, set())):
            assert {folder.index.name(sample) for sample in np.flatnonzero(trained.among(folder))} == expected


def test_evaluate_scores_no_random_weights_but_those_that_a_model_loads_itself(run, images, launch):
    Path("mine.py").write_text(
        "import torch\nfrom common.models.zoo import tiny_net\ndef loaded(classes):\n"
        "    (model := tiny_net(classes)).load_state_dict(torch.load('run/weights.pt'))\n    return model\n"
    )
    flags = [*SMALL, "--data", images, "-e", "--output-dir", "mistyped"]
    for model in ("tiny", "mine.py:tiny_net"):
        assert "random weights" in launch(*flags, "-a", model, fails=True)
    assert "Validation" in launch(*flags, "-a", "mine.py:loaded")
    assert "no moving average" in launch("-e", "--output-dir", run, "--ema-decay", 0.9, fails=True)


def test_a_split_of_cifars_own_files_is_held_out_of_the_first_weights_too(tmp_path, monkeypatch, launch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    write_cifar("cifar10", Path("data"))
    flags, split = [*SMALL, "--dataset", "cifar10", "--data", "data"], ["--val-split", 0.25]
    launch(*flags, "--output-dir", "whole")
    assert "482 training and 158 validation" in launch(*flags, *split, "--output-dir", "split")
    assert "Leave out --val-split" in launch(*flags, *split, "--init-from", "whole", fails=True)
    assert "--split-seed 0" in launch(*flags, *split, "--split-seed", 1, "--init-from", "split", fails=True)
    assert "samples 158" in launch(*flags, *split, "--init-from", "split")
    assert "samples 158" in launch("-e", "--output-dir", "split")
    assert "samples 100" in launch(*flags, "--init-from", "split")


def test_a_split_of_mnist_leaves_the_test_images_unread(tmp_path, launch):
    write_mnist(tmp_path)
    for file in tmp_path.glob("t10k*"):
        file.write_bytes(b"damaged")
    flags = [*SMALL, "-a", "lr", "--image-size", 28, "--dataset", "mnist", "--data", tmp_path, "--val-split", 0.25]
    assert "960 training and 320 validation" in launch(*flags, "--output-dir", tmp_path / "run")
