"""DDP: every update uses the mean of all ranks' gradients."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import averaging_gradients


class AllReduce:
    """`module` is `model` as `data_parallel` returns it, if that is not `model` itself."""

    is_replicated = True

    def __init__(self, model: nn.Module, module: nn.Module | None = None) -> None:
        self.module = model if module is None else module
        self.group: dist.ProcessGroup | None = dist.group.WORLD
        self._model = model

    def begin_epoch(self, epoch: int) -> None:
        pass

    def backward(self, updates: bool) -> AbstractContextManager[Any]:
        return averaging_gradients(self.module, now=updates)

    def before_update(self) -> None:
        pass

    def after_update(self, global_step: int) -> None:
        pass

    def average(self) -> dict[str, torch.Tensor]:
        return self._model.state_dict()

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
