"""Which augmentations follow the crop. Those that draw and apply them are imported only when one is asked for."""

from dataclasses import dataclass

from common.base.errors import UserError

MAGNITUDES = 31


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
