from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, functional

from common.data.pipeline.crops import Preprocessing
from common.data.resident import LabelledImages, ResidentImages
from common.data.sampler import Sampler
from tests.data.pipeline.test_loaders import CPU, both_loaders, feeder_for, levels, picture

BICUBIC = InterpolationMode.BICUBIC


@both_loaders
@pytest.mark.parametrize("train", [False, True])
def test_bicubic_pixels_are_pillows(tmp_path, kind, train):
    for number, shape in enumerate([(375, 500), (257, 259), (40, 31), (90, 200)]):
        (tmp_path / str(number)).mkdir()
        picture(*shape, number).save(tmp_path / f"{number}/x.png")
    feeder = feeder_for(tmp_path, 4, train=train)
    feeder = replace(feeder, preprocessing=Preprocessing(56, 64, interpolation="bicubic"))
    with closing(kind(feeder, CPU, 0)) as loader:
        images, labels = levels(loader.epoch(0))
    plan = feeder.read(0, np.array(labels)).plan
    for row, sample in enumerate(labels):
        image = Image.open(feeder.folder.path(sample))
        if train:
            image = functional.resized_crop(image, *plan.corner[row], *plan.extent[row], [56, 56], BICUBIC)
        else:
            image = functional.center_crop(functional.resize(image, [64], BICUBIC), [56])
        difference = (
            images[row] - functional.pil_to_tensor(functional.hflip(image) if plan.flip[row] else image)
        ).abs()
        # DALI repeats the edge where Pillow shortens its filter, and clips the overshoot only after both passes.
        difference = difference[:, 4:-4, 4:-4] if kind.__name__ == "DaliLoader" else difference
        assert difference.mean() < 0.3 and difference.quantile(0.99) <= 1


def test_resident_images_are_resized_bicubically():
    pixels = functional.pil_to_tensor(image := picture(32, 32))[None].numpy()
    preprocessing = Preprocessing(48, 48, interpolation="bicubic")
    loader = ResidentImages(LabelledImages(pixels, np.zeros(1, np.int64)), Sampler(1, 1), preprocessing, CPU)
    expected = functional.pil_to_tensor(functional.resize(image, [48], BICUBIC))
    torch.testing.assert_close(levels(loader.epoch(0))[0][0], expected.float(), rtol=0, atol=1)
