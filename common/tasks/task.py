"""What one loop expects of images, text and speech."""

from typing import Any, Protocol

import torch
from torch import nn

from common.data.loader import Batch, Loader
from common.optim.precision import Precision
from common.run.loop import Run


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
