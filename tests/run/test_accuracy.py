import csv
import shutil
from statistics import fmean

import pytest
import torch

from common.base.distributed import World
from common.optim.precision import Precision
from common.run.means import find_hits, validate
from common.tools import predict
from tests.helpers import events, train


@pytest.mark.parametrize("classes", [1, 3, 5, 20])
def test_accuracy_equals_counting_ranks(classes):
    logits, labels = torch.randn(200, classes), torch.randint(classes, (200,))
    better = (logits > logits.gather(1, labels[:, None])).sum(1)
    assert find_hits(logits, labels).sum(0).tolist() == [(better < 1).sum(), (better < 5).sum()]


def test_nan_is_never_correct():
    assert not find_hits(torch.full((4, 2), torch.nan), torch.tensor([0, 1, 0, 1])).any()


@pytest.mark.parametrize("sizes", [(200, 20, 10), (7, 7, 7)])
def test_the_mean_over_classes_is_logged_and_shown_if_they_are_unequal(sizes):
    labels = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    guesses = torch.where(torch.arange(len(labels)) % 5 == 0, labels, 0)
    batches = zip(torch.eye(4)[guesses].split(16), labels.split(16), strict=True)  # no image is of the fourth class
    metrics = validate(torch.nn.Identity(), batches, World(), Precision("fp32", torch.device("cpu")))
    recalls = [(guesses[labels == label] == label).double().mean() for label in range(3)]
    assert metrics["mean_class_top1"] == pytest.approx(100 * sum(recalls) / 3)
    assert metrics.get("smallest_class") == (10 if sizes[0] == 200 else None)


def test_unequal_classes_on_two_ranks_against_predict(few_images, tmp_path):
    data = shutil.copytree(few_images, tmp_path / "data")
    assert "mean_class_top1" not in train(data, tmp_path / "equal", "--iters", 2)
    assert (line := events(tmp_path / "equal", "val")[-1])["mean_class_top1"] == pytest.approx(line["top1"])
    for file in sorted((data / "train/hue0").iterdir())[:20]:
        file.rename(data / "val/hue0" / f"moved-{file.name}")
    assert "mean_class_top1" in train(data, tmp_path / "run", "--iters", 4, "--warmup-epochs", 0, ranks=2)
    predict.main([str(tmp_path / "run/weights.pt"), str(data / "val"), "--out", str(tmp_path / "out.csv")])
    with (tmp_path / "out.classes.csv").open() as file:
        expected = fmean(float(row["top1"]) for row in csv.DictReader(file))
    line = events(tmp_path / "run", "val")[-1]
    assert line["mean_class_top1"] == pytest.approx(expected, abs=0.01) != line["top1"]
