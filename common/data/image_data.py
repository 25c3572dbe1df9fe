"""What a script asks of its images, and what it gets, wherever they lie."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import torch

from common.base.errors import UserError
from common.data.loader import Loader
from common.data.pipeline.crops import Augmentation, Preprocessing, Stage, from_first_epoch

MAX_BAD_SHARE = 0.05


@dataclass(frozen=True)
class Validation:
    """Where validation images and labels come from, if not from class folders."""

    labels_file: Path | None = None
    split: float | None = None  # the share of the training images to hold out
    split_seed: int = 0
    by_position: bool = False  # in the file list, not by name: the split of runs that an earlier version began
    train_labels: Path | None = None  # a table of the training images
    label_key: str | None = None  # the column of that table, or the field of a WebDataset sample's JSON
    file_key: str | None = None  # the table's column of files
    class_order: str | None = None  # of numbered folders, for weights that name no classes: text, number or ask
    as_released: bool = False  # for a run that an earlier version began: images by their endings, and fewer refusals
    run_folder: Path | None = None  # which must not become a class
    unseen: Callable[[Any], np.ndarray] | None = None  # on rank 0: those that the first weights have not trained on

    @property
    def is_chosen(self) -> bool:
        return bool(self.labels_file or self.split)


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int  # for each rank
    workers: int = 4
    dali: bool = False
    dali_cpu: bool = False
    channels_last: bool = False
    pin_memory: bool = True
    cached_files: int = 0
    max_steps_per_epoch: int | None = None
    train: bool = True  # a split that is not needed does not have to exist
    val: bool = True
    whole_val: bool = False  # one more loader, which gives every rank all validation images
    validation: Validation = field(default_factory=Validation)
    augmentation: Augmentation = field(default_factory=Augmentation)
    max_bad_share: float = MAX_BAD_SHARE
    stages: tuple[Stage, ...] = ()  # by rising epoch
    last_epoch: int = 0  # the loaders start in its stage, which is that of the final model
    dtype: torch.dtype = torch.float32  # of DALI's batches
    classes: list[str] | None = None  # a trained model's; folders get their labels from these, by name
    detects_rotation: bool = False  # turn photos upright if a sample of them shows the need
    repeats: int = 1  # copies of a sample in a training epoch
    views: int = 1  # a training batch is (view_1, ..., view_V, labels)
    indices: bool = False  # and then each sample's index in the training set
    draft: bool = True  # decode a training JPEG at a half, a quarter or an eighth, where its crop leaves room

    def __post_init__(self) -> None:
        if not isinstance(self.views, int) or self.views < 1:
            raise UserError(f"views is {self.views!r}. Give the number of crops of each image, 1 or more.")

    @property
    def largest_batch(self) -> int:
        return max(stage.batch_size or self.batch_size for stage in from_first_epoch(self.stages))


@dataclass(frozen=True)
class ImageData:
    classes: list[str]
    preprocessing: Preprocessing
    fingerprint: str | None  # of the training files
    loaders: dict[str, Loader]
    begin_epoch: Callable[[int], None] = lambda _: None  # gives the loaders the sizes of that epoch's stage
    val_fingerprint: str | None = None
    locate: Callable[[int], object] = "training image {}".format  # for `train_path`
    training_files: tuple[Any, ...] = ()  # the `ImageFolder`s of the training images, if they are files
    validation_files: Any = None  # as one `ImageFolder`
    content_samples: dict[str, list[str] | None] = field(default_factory=dict)  # digests of a few of each split's
    split_of: str | None = None  # the fingerprint of MNIST's or CIFAR's own training images, under --val-split

    @property
    def train(self) -> Loader:
        return self.loaders["train"]

    @property
    def val(self) -> Loader:
        return self.loaders["val"]

    @property
    def train_size(self) -> int:
        """The number of training samples. A batch's indices lie below it."""
        return self.train.sampler.size

    def train_path(self, index: SupportsInt) -> str:
        """The file of a training sample, or its place in a file of many."""
        if not 0 <= int(index) < self.train_size:
            raise UserError(f"There is no training sample {int(index)}. Give an index from 0 to {self.train_size - 1}.")
        return str(self.locate(int(index)))

    def example(self, device: torch.device) -> torch.Tensor:
        """An input of the right shape."""
        size = self.preprocessing.size
        return torch.zeros(1, len(self.preprocessing.mean), size, size, device=device)

    def describe(self) -> dict[str, Any]:
        """What someone needs to know to use the trained model."""
        return {
            "classes": self.classes,
            "preprocessing": asdict(self.preprocessing),
            "val_fingerprint": self.val_fingerprint,
            "content_sample": self.content_samples.get("train"),
            "val_content_sample": self.content_samples.get("val"),
            **({"split_of": self.split_of} if self.split_of else {}),
        }
