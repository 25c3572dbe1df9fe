from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import autoaugment, functional

from common.data.pipeline import augment
from common.data.pipeline.augment import OPERATIONS, plan_augmentation
from common.data.pipeline.crops import Augmentation, Preprocessing
from common.data.pipeline.dali import DaliLoader, define_pipeline
from common.data.pipeline.native import NativeLoader
from tests.data.pipeline.test_loaders import CPU, both_loaders, feeder_for, levels, picture
from tests.helpers import needs_dali

BOTH = Augmentation(trivial_augment=True, erase_chance=0.5)
SIDE = 80  # on smaller images, torchvision's equalizing rounds far from DALI's
NOISE = torch.from_numpy(np.random.RandomState(0).randint(0, 40, (3, SIDE, SIDE), np.uint8))  # for sharpness to show
IMAGE = functional.pil_to_tensor(picture(SIDE, SIDE)) // 2 + 30 + NOISE
WIDE = transforms.TrivialAugmentWide()._augmentation_space(31)
# TrivialAugment shears as DALI does, the other way than torchvision. Both signs are as likely.
WIDE |= {name: (-WIDE[name][0], True) for name in ("ShearX", "ShearY")}
# torchvision cuts translations to whole pixels, and in fp32 its 16 is just under that.
WIDE |= {name: (WIDE[name][0].round(), True) for name in ("TranslateX", "TranslateY")}


def torchvisions(image, space, name, magnitude, negated):
    name = name.title().replace("_", "")
    magnitudes, is_signed = space[name]
    value = float(magnitudes[magnitude]) if magnitudes.ndim else 0.0
    value = -value if is_signed and negated else value
    return autoaugment._apply_op(image, name, value, transforms.InterpolationMode.BILINEAR, [0.0] * 3).float()


@pytest.fixture(scope="module")
def uncropped(tmp_path_factory):
    """A feeder of one batch, in which every crop is IMAGE."""
    (folder := tmp_path_factory.mktemp("uncropped") / "a").mkdir()
    for number in range(200):
        functional.to_pil_image(IMAGE).save(folder / f"{number}.ppm")
    return replace(feeder_for(folder.parent, 200), preprocessing=Preprocessing(SIDE, SIDE, (1, 1), (1, 1)))


def unflipped_epoch(kind, feeder):
    with closing(kind(feeder, CPU, 0)) as loader:
        images, _ = levels(loader.epoch(0))
    batch = feeder.read(0, feeder.sampler.order(0))
    flips = torch.from_numpy(batch.plan.flip).bool().view(-1, 1, 1, 1)
    return torch.where(flips, images.flip(3), images), batch.augment


def assert_like_torchvision(images, space, operations, magnitudes, signs):
    """Each image is near torchvision's, and for each operation and sign far nearer than with the other sign."""
    errors = defaultdict(list)
    for image, operation, magnitude, negated in zip(images, operations, magnitudes, signs, strict=True):
        name = list(OPERATIONS)[operation]
        both = [torchvisions(IMAGE, space, name, magnitude, sign) for sign in (negated, not negated)]
        errors[name, negated].append([(image - theirs).abs().mean() for theirs in both])
    assert len(errors) == 2 * len(OPERATIONS)
    for (name, negated), rows in errors.items():
        right, flipped = np.mean(rows, axis=0)
        assert right < 2, (name, negated, right)
        if space[name.title().replace("_", "")][1]:
            assert right < flipped / 2, (name, negated, right, flipped)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("magnitude", [15, 30])  # where a translation is whole pixels
@pytest.mark.parametrize("negated", [False, True])
def test_the_operations_are_torchvisions(name, magnitude, negated):
    ours = OPERATIONS[name](IMAGE, (-1) ** negated * magnitude / 30)
    assert (ours - torchvisions(IMAGE, WIDE, name, magnitude, negated)).abs().max() <= 1


@both_loaders
def test_a_loader_does_each_operation_with_its_planned_sign(uncropped, kind, monkeypatch):
    def at_half_strength(*given):
        plan = plan_augmentation(*given)
        return plan._replace(magnitude=np.full_like(plan.magnitude, 15))

    monkeypatch.setattr(augment, "plan_augmentation", at_half_strength)
    images, plan = unflipped_epoch(kind, replace(uncropped, augmentation=Augmentation(trivial_augment=True)))
    assert_like_torchvision(images, WIDE, plan.operation, plan.magnitude, plan.negated)


def test_the_draws_follow_torchvisions():
    plan = plan_augmentation(BOTH, np.arange(14_000), seed=0, epoch=0, size=40)
    assert np.bincount(plan.operation) == pytest.approx(1000, rel=0.1)
    assert (set(plan.magnitude), set(plan.negated)) == (set(range(31)), {0, 1})
    assert (plan.erase_corner + plan.erase_extent).max() == 40
    torch.manual_seed(0)
    erased = [(transforms.RandomErasing(0.5)(torch.ones(1, 40, 40)) == 0).sum() for _ in range(3000)]
    assert plan.erase_extent.prod(axis=1).mean() == pytest.approx(np.mean(erased), rel=0.06)


@both_loaders
@pytest.mark.parametrize("how", [BOTH, Augmentation(erase_chance=0.5, rand_augment=(1, 9))], ids=["trivial", "rand"])
def test_a_sample_is_bit_equal_in_any_batch_and_its_box_is_erased(images, kind, how):
    feeder = replace(feeder_for(images / "val", 80, 32), augmentation=how)
    with closing(kind(feeder, CPU, 0)) as loader:
        ((whole, _),) = loader.epoch(1)
    with closing(
        kind(replace(feeder_for(images / "val", 5, 32, rank=1, world_size=2), augmentation=how), CPU, 1)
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
