"""Classifying images."""

import torch
from torch import nn

from common.data.image_data import ImageData
from common.data.loader import Batch
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.means import validate
from common.tasks import selftest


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
