"""TrivialAugment (Müller and Hutter, 2021) and random erasing (Zhong et al., 2020), drawn for each sample.

torchvision's and DALI's own transforms draw from generators, which a resumed run could not follow. So the draws
are made here, and those libraries carry them out.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from common.base.seeding import Stream, sample_draws
from common.data.pipeline.policy import MAGNITUDES, Augmentation

_ERASED_AREA, _ERASED_RATIO, _ATTEMPTS = (0.02, 0.33), (0.3, 3.3), 10  # as in torchvision's RandomErasing


class AugmentPlan(NamedTuple):
    """A row for each image. Where nothing is to be erased, the extent is 0."""

    operation: np.ndarray  # a position in OPERATIONS
    magnitude: np.ndarray
    negated: np.ndarray
    erase_corner: np.ndarray
    erase_extent: np.ndarray

    def apply(self, image: torch.Tensor, row: int, mean: tuple[float, ...]) -> torch.Tensor:
        return augment(image, self, row, mean)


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


def plan_augmentation(
    augmentation: Augmentation, samples: np.ndarray, seed: int, epoch: int, size: int
) -> AugmentPlan | None:
    if augmentation == Augmentation():
        return None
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


def augment(image: torch.Tensor, plan: AugmentPlan, row: int, mean: tuple[float, ...]) -> torch.Tensor:
    """Carry out one row of `plan` on a uint8 image."""
    strength = (-1) ** int(plan.negated[row]) * int(plan.magnitude[row]) / (MAGNITUDES - 1)
    image = list(OPERATIONS.values())[plan.operation[row]](image, strength)
    return erase(image, plan.erase_corner[row], plan.erase_extent[row], mean)


def erase(image: torch.Tensor, corner: np.ndarray, extent: np.ndarray, mean: tuple[float, ...]) -> torch.Tensor:
    if not extent.all():
        return image
    colour = image.new_tensor(erased_colour(mean)).view(3, 1, 1)
    return functional.erase(image, *corner, *extent, colour)
