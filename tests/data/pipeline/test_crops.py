import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import RandomResizedCrop

from common.data.pipeline.crops import Preprocessing, random_crops

DEFAULT = Preprocessing()


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), min_size=1, max_size=8), st.integers(0, 99))
def test_crops_fit_and_depend_only_on_their_sample(shapes, epoch):
    shapes, samples = np.array(shapes), 7 * np.arange(len(shapes))
    plan = random_crops(shapes, samples, 1, epoch, DEFAULT)
    assert (plan.corner >= 0).all() and (plan.extent > 0).all() and (plan.corner + plan.extent <= shapes).all()
    alone = random_crops(shapes[-1:], samples[-1:], 1, epoch, DEFAULT)
    assert all(np.array_equal(one[0], many[-1]) for one, many in zip(alone, plan, strict=True))


@pytest.mark.parametrize("shape", [(375, 500), (500, 120), (10, 900)])
def test_crops_are_distributed_like_torchvisions(shape):
    torch.manual_seed(0)
    count, image = 1500, torch.empty(3, *shape)
    theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)])
    plan = random_crops(np.tile(shape, (count, 1)), np.arange(count), 0, 0, DEFAULT)
    for ours, reference in zip(np.hstack([plan.corner, plan.extent]).T, theirs.T, strict=True):
        levels = np.arange(max(shape) + 1)[:, None]
        distance = np.abs((ours <= levels).mean(1) - (reference <= levels).mean(1)).max()
        assert distance < 1.95 * (2 / count) ** 0.5  # Kolmogorov-Smirnov, p = 0.001
    assert plan.flip.mean() == pytest.approx(0.5, abs=0.045)
