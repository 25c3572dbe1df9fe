"""examples/fast_cifar.py: its model and augmentation, and its exact resume."""

import shutil
from functools import partial

import pytest
import torch
from PIL import Image
from torch import nn

from common.base.errors import UserError
from common.models.trained import load_model
from common.optim import Precision
from examples.fast_cifar import Net, Optimizer, augmented, plan_augmentation, whitening_filters
from tests.helpers import events
from tests.testbed import kills
from tests.testbed.jobs import Job


def test_the_published_model_and_its_whitening():
    assert sum(p.numel() for p in Net(10, 256).parameters() if p.requires_grad) == 1_971_352
    torch.manual_seed(0)
    images = nn.functional.avg_pool2d(torch.randn(50, 3, 34, 34), 3, 1) / 5
    outputs = torch.conv2d(images, whitening_filters(images)[:12]).transpose(0, 1).flatten(1)
    patches = images.unfold(2, 2, 1).unfold(3, 2, 1).permute(0, 2, 3, 1, 4, 5).reshape(-1, 12)
    values = torch.linalg.svdvals(patches.double()).flip(0).float() ** 2 / len(patches)
    expected = (values / (values + 5e-4)).diag()
    torch.testing.assert_close(outputs @ outputs.T / len(patches), expected, atol=1e-3, rtol=0)


def test_flips_alternate_and_shifts_reflect():
    plans = [plan_augmentation(3, epoch, 200) for epoch in range(3)]
    assert (plans[0] + plans[1])[:, 2].eq(1).all() and (plans[1] + plans[2])[:, 2].eq(1).all()
    assert 70 < plans[0][:, 2].sum() < 130 and plans[0][:, :2].unique().tolist() == [0, 1, 2, 3, 4]
    images = torch.randn(200, 3, 32, 32)
    for image, result, (top, left, flip) in zip(images, augmented(images, plans[0]), plans[0], strict=True):
        padded = nn.functional.pad(image.flip(2) if flip else image, (2, 2, 2, 2), "reflect")
        assert torch.equal(result, padded[:, top : top + 32, left : left + 32])


def test_an_overflow_changes_no_state():
    model, precision = Net(10, 8), Precision("fp16", torch.device("cpu"))
    optimizer, before = Optimizer(model, 0.24, 2), [parameter.clone() for parameter in model.parameters()]
    precision.backward(model(torch.randn(2, 3, 32, 32)).sum())
    model.head.weight.grad[0, 0] = torch.inf
    precision.update(optimizer)
    assert all(map(torch.equal, model.parameters(), before)) and not optimizer.state


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_learns_and_resumes_bit_equal(images, few_images, tmp_path, precision):
    few = shutil.copytree(images / "train", tmp_path / "few", ignore=shutil.ignore_patterns("0[1-9]*", "00[2-9]*"))
    data = few_images / "train" if precision == "fp32" else few  # fp16 is slow on most CPUs
    flags = ["--data", data, images / "val", "--width", 8, "-b", 20, "--epochs", 4, "--precision", precision, "-p", 1]
    for name, stop in (("unbroken", []), *[("run", ["--max-steps", 3])] * 2, ("run", [])):
        own = [*flags, *stop, "--deterministic", "--device", "cpu", "--output-dir", tmp_path / name]
        output = Job("examples/fast_cifar.py", own, 2).succeed()
    assert "the recipe is made for 25" in output
    assert kills.differences(tmp_path / "run", tmp_path / "unbroken") == []
    last = events(tmp_path / "run", "val")[-1]
    assert precision == "fp16" or min(last["top1"], last["tta_top1"]) > 37.5  # three times chance

    with pytest.raises(UserError, match="builds its own model"):
        load_model(tmp_path / "run")
    trained, files = load_model(tmp_path / "run", partial(Net, width=8)), sorted(images.glob("val/*/*"))
    labels = trained.model(torch.stack([trained.transform(Image.open(file)) for file in files])).argmax(1)
    right = sum(trained.classes[label] == file.parent.name for label, file in zip(labels, files, strict=True))
    assert precision == "fp16" or 100 * right / len(files) == pytest.approx(last["top1"])
