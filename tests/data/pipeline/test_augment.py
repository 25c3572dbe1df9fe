from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import autoaugment, functional

from common.data.pipeline.augment import OPERATIONS, Augmentation, plan_augmentation
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.dali import DaliLoader, define_pipeline
from common.data.pipeline.native import NativeLoader
from tests.data.pipeline.test_loaders import CPU, both_loaders, feeder_for, levels, picture
from tests.helpers import needs_dali

BOTH = Augmentation(trivial_augment=True, erase_chance=0.5)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("magnitude", "sign"), [(10, 1), (25, -1)])
def test_the_operations_are_torchvisions(name, magnitude, sign):
    image, theirs = functional.pil_to_tensor(picture(64, 64)) // 2 + 40, name.title().replace("_", "")
    magnitudes, is_signed = transforms.TrivialAugmentWide()._augmentation_space(31)[theirs]
    value = float(magnitudes[magnitude]) if magnitudes.ndim else 0.0
    strength = magnitude / 30
    if name.startswith("translate"):  # torchvision cuts these to whole pixels
        strength = int(value) / 32
    candidates = [
        autoaugment._apply_op(image, theirs, way * value, transforms.InterpolationMode.BILINEAR, None).float()
        for way in ((1, -1) if is_signed else (1,))
    ]
    ours = OPERATIONS[name](image, sign * strength)
    assert min((ours - candidate).abs().mean() for candidate in candidates) < 1


def test_the_draws_follow_torchvisions():
    plan = plan_augmentation(BOTH, np.arange(14_000), seed=0, epoch=0, size=40)
    assert np.bincount(plan.operation) == pytest.approx(1000, rel=0.1)
    assert (set(plan.magnitude), set(plan.negated)) == (set(range(31)), {0, 1})
    assert (plan.erase_corner + plan.erase_extent).max() == 40
    torch.manual_seed(0)
    erased = [(transforms.RandomErasing(0.5)(torch.ones(1, 40, 40)) == 0).sum() for _ in range(3000)]
    assert plan.erase_extent.prod(axis=1).mean() == pytest.approx(np.mean(erased), rel=0.06)


@both_loaders
def test_a_sample_is_bit_equal_in_any_batch_and_its_box_is_erased(images, kind):
    feeder = replace(feeder_for(images / "val", 80, 32), augmentation=BOTH)
    with closing(kind(feeder, CPU, 0)) as loader:
        ((whole, _),) = loader.epoch(1)
    with closing(
        kind(replace(feeder_for(images / "val", 5, 32, rank=1, world_size=2), augmentation=BOTH), CPU, 1)
    ) as loader:
        assert torch.equal(torch.cat([batch for batch, _ in loader.epoch(1, start=32)]), whole[33::2])
    planned = feeder.read(1, feeder.sampler.order(1)).augment.erase_extent.prod(axis=1)
    assert (whole.abs() < 0.009).all(dim=1).sum(dim=(1, 2)).tolist() == pytest.approx(planned, abs=2)


@needs_dali
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_both_loaders_do_the_same_to_each_image(images, device):
    feeder = replace(feeder_for(images / "train", 200, 48, max_steps=1), augmentation=BOTH)
    with closing(NativeLoader(feeder, CPU, 0)) as native, closing(DaliLoader(feeder, torch.device(device), 1)) as dali:
        differences = (levels(native.epoch(0))[0] - levels(dali.epoch(0))[0]).abs().mean(dim=(1, 2, 3))
    operations = feeder.read(0, feeder.sampler.order(0)[:200]).augment.operation
    by_operation = {name: float(differences[operations == number].mean()) for number, name in enumerate(OPERATIONS)}
    assert max(by_operation.values()) < 6, by_operation


@needs_dali
def test_the_augmented_gpu_graph_is_well_formed():
    pipeline = define_pipeline(
        Preprocessing(), 4, 1, device_id=None, on_gpu=True, channels_last=True, augmentation=BOTH
    )
    assert b"Erase" in pipeline.serialize()
    assert [output.device for output in pipeline._graph_outputs] == ["gpu"]
