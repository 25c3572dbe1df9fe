"""DDP: every update uses the mean of all ranks' gradients."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import averaging_gradients
from common.checkpoint.state import Stateful


def compression_hook(dtype: torch.dtype) -> Any:
    """For `data_parallel`: torch's hook that sends gradients as `dtype`."""
    if dtype == torch.float32:
        return None
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook

    hook = fp16_compress_hook if dtype == torch.float16 else bf16_compress_hook
    return lambda group, bucket: hook(group, bucket)  # by its own name, DDP allows bf16's only in builds with NCCL


class AllReduce:
    """`module` is `model` as `data_parallel` returns it, if that is not `model` itself. It sends `dtype`."""

    is_replicated = True

    def __init__(self, model: nn.Module, module: nn.Module | None = None, dtype: torch.dtype = torch.float32) -> None:
        self.module = model if module is None else module
        self.group: dist.ProcessGroup | None = dist.group.WORLD
        self.shared_state: dict[str, Stateful] = {}
        self.rank_state: dict[str, Stateful] = {}
        self._model, self.bytes_sent = model, 0
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self._bytes_per_update = trained * dtype.itemsize if dist.is_initialized() else 0

    def begin_epoch(self, epoch: int) -> None:
        pass

    def backward(self, updates: bool) -> AbstractContextManager[Any]:
        return averaging_gradients(self.module, now=updates)

    def before_update(self) -> None:
        pass

    def after_update(self, global_step: int, lr: float) -> None:
        self.bytes_sent += self._bytes_per_update

    def average(self) -> dict[str, torch.Tensor]:
        return self._model.state_dict()

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
