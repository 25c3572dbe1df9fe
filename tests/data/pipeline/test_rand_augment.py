from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision import transforms

from common.base.errors import UserError
from common.data.pipeline.augment import OPERATIONS, plan_rand_augment
from common.data.pipeline.crops import Augmentation, Preprocessing
from common.data.pipeline.dali import define_pipeline
from tests.data.pipeline.test_augment import IMAGE, SIDE, assert_like_torchvision, torchvisions, unflipped_epoch
from tests.data.pipeline.test_augment import uncropped as uncropped
from tests.data.pipeline.test_loaders import both_loaders
from tests.helpers import needs_dali


def space(side=SIDE):
    return transforms.RandAugment()._augmentation_space(31, (side, side))


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_magnitude_and_sign_is_torchvisions(name):
    for magnitude in range(31):
        plan = plan_rand_augment(Augmentation(rand_augment=(1, magnitude)), np.arange(2), 0, 0, SIDE)
        plan.operation[:], plan.negated[:, 0] = list(OPERATIONS).index(name), (0, 1)
        for negated in (0, 1):
            difference = (
                plan.apply(IMAGE, negated, ()).float() - torchvisions(IMAGE, space(), name, magnitude, negated)
            ).abs()
            assert difference.max() <= 1, (magnitude, negated)


def test_translations_are_torchvisions_whole_pixels_at_any_size():
    for side in (16, 32, 176, 224, 299, 384):
        plans = [plan_rand_augment(Augmentation(rand_augment=(1, m)), np.arange(1), 0, 0, side) for m in range(31)]
        assert [plan.shift[0] for plan in plans] == space(side)["TranslateX"][0].int().tolist()


@both_loaders
def test_a_loader_does_each_operation_as_torchvision_does(uncropped, kind):
    images, plan = unflipped_epoch(kind, replace(uncropped, augmentation=Augmentation(rand_augment=(1, 22))))
    assert_like_torchvision(images, space(), plan.operation[:, 0], plan.magnitude, plan.negated[:, 0])


@both_loaders
def test_a_loader_follows_torchvisions_own_transform_given_the_same_draws(uncropped, kind, monkeypatch):
    images, plan = unflipped_epoch(kind, replace(uncropped, augmentation=Augmentation(rand_augment=(2, 9))))
    transform = transforms.RandAugment(2, 9, interpolation=transforms.InterpolationMode.BILINEAR, fill=0)
    theirs, draws, differences = space(), [], []
    monkeypatch.setattr(torch, "randint", lambda *_: torch.tensor([draws.pop(0)]))
    for image, operations, signs in zip(images, plan.operation, plan.negated, strict=True):
        for operation, negated in zip(operations, signs, strict=True):
            name = list(OPERATIONS)[operation].title().replace("_", "")
            draws += [list(theirs).index(name)] + [negated] * theirs[name][1]
        differences.append((image - transform(IMAGE)).abs().mean())
    # Solarizing and equalizing magnify what the operations before them have rounded differently.
    assert np.median(differences) < 1 and np.quantile(differences, 0.95) < 4


def test_the_draws_are_even_and_independent():
    plan = plan_rand_augment(Augmentation(erase_chance=0.5, rand_augment=(2, 9)), np.arange(200_000), 0, 0, 40)
    assert np.bincount(plan.operation @ [14, 1]) == pytest.approx(200_000 / 14**2, rel=0.12)
    assert np.bincount(plan.negated @ [2, 1]) == pytest.approx(50_000, rel=0.02)
    assert plan.erase_extent.all(axis=1).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("rand_augment", [(0, 9), (2, 31), (2, -1)])
def test_numbers_out_of_range(rand_augment):
    with pytest.raises(UserError, match="magnitude from 0 to 30"):
        Augmentation(rand_augment=rand_augment)


@needs_dali
def test_the_gpu_graph_is_well_formed():
    augmentation = Augmentation(rand_augment=(2, 9))
    pipeline = define_pipeline(
        Preprocessing(), 4, 1, device_id=None, on_gpu=True, channels_last=True, augmentation=augmentation
    )
    assert b"Rotate" in pipeline.serialize()
    assert [output.device for output in pipeline._graph_outputs] == ["gpu"]
