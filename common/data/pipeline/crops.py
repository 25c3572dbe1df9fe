"""What is done to each image: its crop, any augmentation, and sizes that change by epoch. Both loaders follow this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from common.base.errors import UserError
from common.base.seeding import sample_draws

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
INTERPOLATIONS = ("bilinear", "bicubic")
_ATTEMPTS = 10
MAGNITUDES = 31


@dataclass(frozen=True)
class Preprocessing:
    size: int = 224
    val_resize: int = 256  # the shorter side, before validation's centre crop
    crop_area: tuple[float, float] = (0.08, 1.0)
    crop_ratio: tuple[float, float] = (3 / 4, 4 / 3)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    exif_rotate: bool = False  # off, as in torchvision, whose published figures depend on it
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS:
            raise UserError(f"The loaders have no {self.interpolation} interpolation. Choose bilinear or bicubic.")
        if self.val_resize < self.size:
            raise UserError(f"--val-resize {self.val_resize} is below the image size, {self.size}. Raise it.")
        if not 0 < self.crop_area[0] <= self.crop_area[1] <= 1:
            raise UserError("--crop-area takes MIN MAX with 0 < MIN <= MAX <= 1, such as 0.08 1.")
        if not 0 < self.crop_ratio[0] <= self.crop_ratio[1]:
            raise UserError("--crop-ratio takes MIN MAX with 0 < MIN <= MAX, such as 0.75 1.33.")


class CropPlan(NamedTuple):
    """For each image: cut out a box, resize it, take the final square at `offset`, and perhaps flip it.

    All but `flip` have a row for each image, with the vertical value first.
    """

    corner: np.ndarray
    extent: np.ndarray
    resized: np.ndarray
    offset: np.ndarray
    flip: np.ndarray


def random_crops(
    shapes: np.ndarray, samples: np.ndarray, seed: int, epoch: int, preprocessing: Preprocessing
) -> CropPlan:
    """The distribution of torchvision's RandomResizedCrop and RandomHorizontalFlip, for a batch at once."""
    draws = sample_draws(seed, epoch, samples, 3 + 2 * _ATTEMPTS)
    flip_draw, corner_draws, area_draws, ratio_draws = np.split(draws, [1, 3, 3 + _ATTEMPTS], axis=1)
    (min_area, max_area), (min_ratio, max_ratio) = preprocessing.crop_area, preprocessing.crop_ratio

    area = shapes.prod(axis=1, keepdims=True) * (min_area + (max_area - min_area) * area_draws)
    ratio = min_ratio * np.exp(math.log(max_ratio / min_ratio) * ratio_draws)
    attempts = np.rint(np.sqrt(np.stack([area / ratio, area * ratio], axis=2)))
    fits = ((attempts > 0) & (attempts <= shapes[:, None])).all(axis=2)
    first_fit = attempts[np.arange(len(shapes)), fits.argmax(axis=1)]

    # Where no attempt fits: the largest centred box of an allowed ratio.
    widest = np.rint(shapes[:, ::-1] * [1 / min_ratio, max_ratio])
    found = fits.any(axis=1, keepdims=True)
    extent = np.where(found, first_fit, np.clip(widest, 1, shapes))
    corner = np.where(found, np.floor(corner_draws * (shapes - extent + 1)), (shapes - extent) // 2)
    resized = np.full_like(shapes, preprocessing.size)
    return _plan(corner, extent, resized, np.zeros_like(shapes), flip_draw[:, 0] < 0.5)


def centre_crops(shapes: np.ndarray, preprocessing: Preprocessing) -> CropPlan:
    """torchvision's Resize and CenterCrop, with their rounding: half a pixel off changes the accuracy."""
    resized = preprocessing.val_resize * shapes // shapes.min(axis=1, keepdims=True)
    offset = np.rint((resized - preprocessing.size) / 2)
    return _plan(np.zeros_like(shapes), shapes, resized, offset, np.zeros(len(shapes)))


def _plan(*columns: np.ndarray) -> CropPlan:
    return CropPlan(*(column.astype(np.int32) for column in columns))


@dataclass(frozen=True)
class Augmentation:
    trivial_augment: bool = False
    erase_chance: float = 0.0
    rand_augment: tuple[int, int] | None = None  # the number of operations, and their magnitude

    def __post_init__(self) -> None:
        if self.rand_augment and self.trivial_augment:
            raise UserError("--rand-augment cannot be used with --trivial-augment: give one, in any @FILE too")
        if self.rand_augment and not (self.rand_augment[0] > 0 and 0 <= self.rand_augment[1] < MAGNITUDES):
            raise UserError("--rand-augment takes 1 or more operations and a magnitude from 0 to 30, such as 2 9")


@dataclass(frozen=True)
class Stage:
    """A field left at None has the value that the run would have without stages."""

    epoch: int = 0
    size: int | None = None  # of the training crops
    val_resize: int | None = None  # if given, validation crops have `size` too
    batch_size: int | None = None
    min_crop_area: float | None = None
    train_suffix: str = ""  # appended to the path of the data
    val_suffix: str = ""

    def for_training(self, base: Preprocessing) -> Preprocessing:
        size, crop_area = self.size or base.size, (self.min_crop_area or base.crop_area[0], base.crop_area[1])
        return replace(base, size=size, val_resize=max(size, base.val_resize), crop_area=crop_area)

    def for_validation(self, base: Preprocessing) -> Preprocessing:
        return replace(base, size=self.size or base.size, val_resize=self.val_resize) if self.val_resize else base


def from_first_epoch(stages: Sequence[Stage]) -> list[Stage]:
    return [*stages] if stages and stages[0].epoch == 0 else [Stage(), *stages]


def stage_at(stages: Sequence[Stage], epoch: int) -> Stage:
    return [stage for stage in from_first_epoch(stages) if stage.epoch <= epoch][-1]
