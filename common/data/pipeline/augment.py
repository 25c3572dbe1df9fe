"""TrivialAugment (Müller and Hutter, 2021), RandAugment (Cubuk et al., 2020) and random erasing (Zhong et al., 2020).

torchvision's and DALI's own transforms draw from generators, which a resumed run could not follow. So the draws
are made here, for each sample, and those libraries carry them out. RandAugment has torchvision's ranges.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from common.base.seeding import Stream, sample_draws
from common.data.pipeline.crops import MAGNITUDES, Augmentation

_ERASED_AREA, _ERASED_RATIO, _ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10  # as in torchvision's RandomErasing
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


class AugmentPlan(NamedTuple):
    """A row for each image. Where nothing is to be erased, the extent is 0."""

    operation: np.ndarray  # a position in OPERATIONS
    magnitude: np.ndarray
    negated: np.ndarray
    erase_corner: np.ndarray
    erase_extent: np.ndarray

    def apply(self, image: torch.Tensor, row: int, mean: tuple[float, ...]) -> torch.Tensor:
        """Carry out one row on a uint8 image."""
        strength = (-1) ** int(self.negated[row]) * int(self.magnitude[row]) / (MAGNITUDES - 1)
        image = list(OPERATIONS.values())[self.operation[row]](image, strength)
        return erase(image, self.erase_corner[row], self.erase_extent[row], mean)


def _warp(
    image: torch.Tensor, angle: float = 0, shift: tuple[float, float] = (0, 0), shear: tuple[float, float] = (0, 0)
) -> torch.Tensor:
    shear_angles = [-math.degrees(math.atan(slope)) for slope in shear]
    corner = [0.0, 0.0] if any(shear) else None
    return functional.affine(image, angle, list(shift), 1, shear_angles, InterpolationMode.BILINEAR, 0, corner)


# The "wide" space of the paper, in DALI's order. Each takes a strength from -1 to 1.
OPERATIONS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "translate_x": lambda image, strength: _warp(image, shift=(32 * strength, 0)),
    "translate_y": lambda image, strength: _warp(image, shift=(0, 32 * strength)),
    "shear_x": lambda image, strength: _warp(image, shear=(0.99 * strength, 0)),
    "shear_y": lambda image, strength: _warp(image, shear=(0, 0.99 * strength)),
    "rotate": lambda image, strength: _warp(image, angle=-135 * strength),
    "brightness": lambda image, strength: functional.adjust_brightness(image, 1 + 0.99 * strength),
    "contrast": lambda image, strength: functional.adjust_contrast(image, 1 + 0.99 * strength),
    "color": lambda image, strength: functional.adjust_saturation(image, 1 + 0.99 * strength),
    "sharpness": lambda image, strength: functional.adjust_sharpness(image, 1 + 0.99 * strength),
    "posterize": lambda image, strength: functional.posterize(image, round(8 - 6 * abs(strength))),
    "solarize": lambda image, strength: functional.solarize(image, 255 * (1 - abs(strength))),
    "equalize": lambda image, _: functional.equalize(image),
    "auto_contrast": lambda image, _: functional.autocontrast(image),
    "identity": lambda image, _: image,
}


def plan_augmentation(augmentation: Augmentation, samples: np.ndarray, seed: int, epoch: int, size: int) -> AugmentPlan:
    draws = sample_draws(seed, epoch, samples, 6 + 2 * _ATTEMPTS, Stream.EXTRA_AUGMENTATION)
    choice_draws, erase_draw, corner_draws, area_draws, ratio_draws = np.split(draws, [3, 4, 6, 6 + _ATTEMPTS], axis=1)
    operation, magnitude, negated = (choice_draws * [len(OPERATIONS), MAGNITUDES, 2]).T
    if not augmentation.trivial_augment:
        operation[:] = list(OPERATIONS).index("identity")

    area = size**2 * np.interp(area_draws, (0, 1), _ERASED_AREA)
    ratio = np.exp(np.interp(ratio_draws, (0, 1), np.log(_ERASED_RATIO)))
    attempts = np.rint(np.sqrt(np.stack([area * ratio, area / ratio], axis=2)))
    fits = (attempts < size).all(axis=2)
    is_erased = (erase_draw < augmentation.erase_chance) & fits.any(axis=1, keepdims=True)
    extent = attempts[np.arange(len(samples)), fits.argmax(axis=1)] * is_erased
    columns = (operation, magnitude, negated, corner_draws * (size - extent + 1), extent)
    return AugmentPlan(*(column.astype(np.int32, order="C") for column in columns))


def erased_colour(mean: tuple[float, ...]) -> list[int]:
    """The colour that normalisation turns into 0."""
    return [round(255 * value) for value in mean]


def erase(image: torch.Tensor, corner: np.ndarray, extent: np.ndarray, mean: tuple[float, ...]) -> torch.Tensor:
    if not extent.all():
        return image
    colour = image.new_tensor(erased_colour(mean)).view(3, 1, 1)
    return functional.erase(image, *corner, *extent, colour)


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
    assert augmentation.rand_augment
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
