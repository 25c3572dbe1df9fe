"""`predict` and `load_model` give what the run's own validation gave."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image

import train_gossip
import train_imagenet
import train_lowrank
import trainer_multi
from common.models.trained import load_model
from common.tools import pack, predict
from tests.helpers import events, imagenet_flags, needs_dali
from tests.tars import files_under, write_tar, write_tar_of_tars
from tests.testbed.jobs import ROOT

BRIEF = ["--recipe", "standard", "--iters", 5, "--warmup-epochs", 0, "--lr", 1]


def rows_of(file):
    with open(file, newline="", encoding="utf-8") as text:
        return list(csv.DictReader(text))


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_imagenet.main(list(map(str, imagenet_flags(images, folder, *BRIEF))))
    return folder


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (train_imagenet, "--image-size 20 --val-resize 27 --mean 0.2 --std 0.7 --interpolation bicubic"),
        pytest.param(train_imagenet, "--dali --precision bf16", marks=needs_dali),
        (train_lowrank, "--factorize 3 6 --fr-warmup-epoch 1"),
        (train_gossip, "--classes 10"),
        (trainer_multi, "--dataset cifar10"),
    ],
)
def test_top_1_and_loss_are_the_runs_own(script, flags, images, tmp_path, launch):
    launch(*imagenet_flags(images, tmp_path / "run", *BRIEF, *flags.split()), script=script)
    own, out = events(tmp_path / "run", "val")[-1], tmp_path / "out.csv"
    printed = launch(tmp_path / "run", images / "val", "--out", out, "--top", 99, "-j", 0, script=predict)
    assert f"Top-1 {own['top1']:.3f}" in printed and "80 of 80 images" in printed
    rows = rows_of(out)
    of_truth = [
        float(row[key.replace("label", "probability")])
        for row in rows
        for key in row
        if key.startswith("label") and row[key] == Path(row["path"]).parent.name
    ]
    assert len(of_truth) == 80
    assert -torch.tensor(of_truth).log().mean() == pytest.approx(own["loss"], rel=0.01 if "bf16" in flags else 1e-4)

    pairs = Counter((Path(row["path"]).parent.name, row["label"]) for row in rows)
    matrix = {row.pop("true / predicted"): row for row in rows_of(tmp_path / "out.confusion.csv")}
    assert +Counter({(true, said): int(n) for true, row in matrix.items() for said, n in row.items()}) == pairs
    by_class = rows_of(tmp_path / "out.classes.csv")
    assert [float(row["top1"]) for row in by_class] == [10 * pairs[f"hue{n}", f"hue{n}"] for n in range(8)]
    assert Image.open(tmp_path / "out.confusion.png").width > 500

    trained = load_model(tmp_path / "run")
    shares = trained.model(trained.transform(Image.open(rows[0]["path"]))[None]).softmax(1)[0]
    assert shares[trained.classes.index(rows[0]["label"])].item() == pytest.approx(float(rows[0]["probability"]), 0.05)


def test_tar_files_give_the_folders_predictions(run, images, tmp_path, launch):
    def predicted(path):
        printed = launch(run, path, "--out", tmp_path / "out.csv", "-j", 0, "-b", 1, script=predict)
        return sorted((row["label"], row["probability"]) for row in rows_of(tmp_path / "out.csv")), printed

    rows, _ = predicted(images / "val")
    matrix = rows_of(tmp_path / "out.confusion.csv")
    launch(images, tmp_path / "pack", "--shard-samples", 50, script=pack)
    write_tar(tmp_path / "folders.tar", files_under(images / "val", "data/val/"))
    write_tar_of_tars(tmp_path / "nested.tar", images / "val")
    for name in ("pack/validation-{0000..0001}.tar", "folders.tar", "nested.tar"):
        assert predicted(tmp_path / name)[0] == rows and rows_of(tmp_path / "out.confusion.csv") == matrix
    flat = {name.replace("/", "_"): content for name, content in files_under(images / "val").items()}
    flat_rows, printed = predicted(write_tar(tmp_path / "flat.tar", flat))
    assert flat_rows == rows and "Top-1" not in printed


def test_files_without_labels_with_a_bad_one_and_odd_names(run, images, tmp_path, launch, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch(run, images / "val/hue3", "-j", 0, script=predict)
    expected = [(row["label"], float(row["probability"])) for row in rows_of("predictions.csv")]
    assert Path("predictions.confusion.csv").exists()

    Path("new/deep/er").mkdir(parents=True)
    names = ['=a,"b".jpg', "new/é\n\x1b[2J.JPG", "new/deep/er/c.jpeg"]
    for number, name in enumerate(names):
        shutil.copy(images / f"val/hue3/00{number}.jpg", name)
    Path("new/bad.jpg").write_text("no image")
    printed = launch(run / "weights.pt", names[0], "new", "-j", 1, script=predict)
    assert "1 file(s) cannot be read" in printed and "Top-1" not in printed
    assert not Path("predictions.confusion.csv").exists()
    first, bad, *rest = rows_of("predictions.csv")
    rest.reverse()
    assert bad == {"path": "new/bad.jpg", "label": "", "probability": ""}
    for row, name, (label, share) in zip(
        [first, *rest], [f"./{names[0]}", r"new/é\n\x1b[2J.JPG", names[2]], expected, strict=False
    ):
        assert (row["path"], row["label"], float(row["probability"])) == (name, label, pytest.approx(share, 1e-4))


@pytest.mark.parametrize("script", ["train_imagenet", "train_lowrank"])
def test_a_run_of_the_release_loads(script):
    folder = ROOT / "tests/fixtures/abecfca/runs" / script
    trained = load_model(next(folder.glob("checkpoints/*[0-9].pt")))
    assert trained.model(torch.zeros(1, 3, 32, 32)).shape == (1, len(trained.classes))


def test_mistakes_get_one_message_and_overwrite_nothing(run, images, tmp_path, launch):
    (labels := tmp_path / "labels.csv").write_text("file,class\n")
    (tmp_path / "empty").mkdir()
    unfinished = shutil.copytree(run, tmp_path / "unfinished", ignore=shutil.ignore_patterns("weights.pt"))
    for arguments, words in [
        ([run, images, "--out", labels], "predict did not write it"),
        ([run, images, "--out", tmp_path], ".csv file"),
        ([images, images], "no run folder"),
        ([unfinished, images], "best.pt"),
        ([run, tmp_path / "nothing"], "does not exist"),
        ([run, tmp_path / "empty"], "Found no images"),
        ([run, labels], "No image can be read"),
    ]:
        message = launch("--out", tmp_path / "out.csv", "-j", 0, *arguments, script=predict, fails=True)
        assert words in message and message.count("error: ") == 1
    assert labels.read_text() == "file,class\n" and not (tmp_path / "out.csv").exists()
