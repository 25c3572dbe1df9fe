"""RandAugment (Cubuk et al., 2020) with torchvision's ranges: TrivialAugment's operations, several in a row."""

from typing import Any, NamedTuple

import numpy as np
import torch

from common.base.seeding import Stream, sample_draws
from common.data.pipeline.augment import OPERATIONS, erase, plan_augmentation
from common.data.pipeline.policy import MAGNITUDES, Augmentation

_MAX_SHIFT = 150 / 331  # of the image's side
# torchvision shears the other way than OPERATIONS and DALI do.
_MAX_SHEAR = -0.3
# The strongest magnitude, as a strength of OPERATIONS, whose ranges are wider.
_STRENGTHS = {
    **dict.fromkeys(("shear_x", "shear_y"), _MAX_SHEAR / 0.99),
    **dict.fromkeys(("brightness", "contrast", "color", "sharpness"), 0.9 / 0.99),
    "rotate": 30 / 135,
    "posterize": 4 / 6,
}


class RandAugmentPlan(NamedTuple):
    """A row for each image. The first two have a column for each operation."""

    operation: np.ndarray  # a position in OPERATIONS
    negated: np.ndarray
    magnitude: np.ndarray
    shift: np.ndarray  # of a translation, in whole pixels
    erase_corner: np.ndarray
    erase_extent: np.ndarray

    def apply(self, image: torch.Tensor, row: int, mean: tuple[float, ...]) -> torch.Tensor:
        """Carry out one row on a uint8 image."""
        for operation, negated in zip(self.operation[row].tolist(), self.negated[row].tolist(), strict=True):
            name = list(OPERATIONS)[operation]
            if name.startswith("translate"):
                strength = int(self.shift[row]) / 32
            else:
                strength = _STRENGTHS.get(name, 1) * int(self.magnitude[row]) / (MAGNITUDES - 1)
            image = OPERATIONS[name](image, -strength if negated else strength)
        return erase(image, self.erase_corner[row], self.erase_extent[row], mean)


def plan_rand_augment(
    augmentation: Augmentation, samples: np.ndarray, seed: int, epoch: int, size: int
) -> RandAugmentPlan:
    erasing = plan_augmentation(augmentation, samples, seed, epoch, size)
    assert erasing and augmentation.rand_augment
    count, magnitude = augmentation.rand_augment
    draws = sample_draws(seed, epoch, samples, 2 * count, Stream.RAND_AUGMENT)
    shift = _MAX_SHIFT * size * magnitude / (MAGNITUDES - 1)
    columns = (
        draws[:, 0::2] * len(OPERATIONS),
        draws[:, 1::2] * 2,
        np.full(len(samples), magnitude),
        np.full(len(samples), shift),
        erasing.erase_corner,
        erasing.erase_extent,
    )
    return RandAugmentPlan(*(column.astype(np.int32, order="C") for column in columns))


def dali_rand_augment(images: Any, count: int) -> Any:
    """The part of a DALI graph that carries out a plan's `count` operations."""
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug.core import select, signed_bin
    from nvidia.dali.auto_aug.rand_augment import get_rand_augment_suite

    suite = {operation.name: operation for operation in get_rand_augment_suite(use_shape=True)}
    # DALI shifts by a share of `shape`. All of a shape that is the planned shift gives whole pixels, at any image size.
    ranges: dict[str, Any] = {"translate_x": (1, 1), "translate_y": (1, 1), "solarize": (255, 0)}
    ranges |= dict.fromkeys(("shear_x", "shear_y"), (0, _MAX_SHEAR))
    suite |= {name: suite[name].augmentation(mag_range=limits) for name, limits in ranges.items()}
    operation, negated = fn.external_source(name="operation"), fn.external_source(name="negated")
    magnitude, shift = fn.external_source(name="magnitude"), fn.external_source(name="shift")
    for column in range(count):
        images = select(
            [suite[name] for name in OPERATIONS],
            operation[column],
            images,
            magnitude_bin=signed_bin(magnitude, negated[column]),
            num_magnitude_bins=MAGNITUDES,
            shape=fn.stack(shift, shift),
            fill_value=0,
            interp_type=types.INTERP_LINEAR,
        )
    return images
