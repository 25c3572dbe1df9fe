"""Image size, batch size and folders that change from one epoch on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from common.data.pipeline.crops import Preprocessing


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
