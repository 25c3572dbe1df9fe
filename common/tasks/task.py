"""What one loop expects of images, text and speech, the task of classifying images, and which models are scored."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.data.image_data import ImageData
from common.data.loader import Batch, Loader
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.means import validate
from common.sync.base import Sync, copy_with, mean_over_ranks
from common.tasks import selftest


class Task(Protocol):
    train: Loader
    held_out: dict[str, Loader]  # `val`, and `test` if there is one
    fingerprint: str | None  # of the training data
    details: dict[str, Any]  # for config.json
    model: nn.Module  # bare, and on the device
    example: Batch  # an input for counting FLOPs; none for an LSTM, which torch's counter leaves out

    def register(self, run: Run) -> None:
        """Put what is carried from step to step in the checkpoints."""

    def begin_epoch(self, epoch: int) -> None: ...

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor: ...

    def evaluate(self, run: Run, precision: Precision, split: str, model: nn.Module) -> dict[str, float]:
        """`model` is the task's own, or an average of it."""

    def verdict(self, figures: dict[str, float]) -> str:
        """Whether --test has learnt. Raises if not."""


class ImageTask:
    def __init__(
        self, data: ImageData, model: nn.Module, device: torch.device, label_smoothing: float, is_generated: bool
    ) -> None:
        self.train = data.loaders.get("train", data.val)  # --evaluate opens no training images
        self.held_out = {"val": data.val}
        self.fingerprint, self.details = data.fingerprint, data.describe()
        self.model = model
        self.example: Batch = (data.example(device),)
        self._data, self._label_smoothing = data, label_smoothing
        self._is_generated = is_generated

    def register(self, run: Run) -> None:
        pass

    def begin_epoch(self, epoch: int) -> None:
        self._data.begin_epoch(epoch)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels, label_smoothing=self._label_smoothing)

    def evaluate(self, run: Run, precision: Precision, split: str, model: nn.Module) -> dict[str, float]:
        return validate(model, run.stoppable(self.held_out[split]), run.world, precision)

    def verdict(self, figures: dict[str, float]) -> str:
        return selftest.verdict(figures["top1"], len(self._data.classes), is_generated=self._is_generated)


def validate_models(
    run: Run,
    loader: Loader,
    model: nn.Module,
    precision: Precision,
    sync: Sync | None = None,
    ema: AveragedModel | None = None,
) -> dict[str, float]:
    """`score_models` for a classifier. `model` is the bare one, without DDP."""
    return score_models(lambda each: validate(each, run.stoppable(loader), run.world, precision), model, sync, ema)


def score_models(
    score: Callable[[nn.Module], dict[str, float]],
    model: nn.Module,
    sync: Sync | None = None,
    ema: AveragedModel | None = None,
) -> dict[str, float]:
    """The metrics of the model that would be saved, of the sync, and of the moving average as `ema_…`."""
    average = ema.module if ema else None
    if sync and not sync.is_replicated:
        model = copy_with(model, sync.average())
        average = copy_with(ema.module, mean_over_ranks(ema.module.state_dict())) if ema else None
    metrics = dict(score(model))
    if average is not None:
        of_the_data = ("samples", "smallest_class")
        metrics |= {f"ema_{name}": value for name, value in score(average).items() if name not in of_the_data}
    if sync and not sync.is_replicated:
        metrics["consensus"] = sync.consensus_distance()
    return metrics | (sync.metrics() if sync else {})
