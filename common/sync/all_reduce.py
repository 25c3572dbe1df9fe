"""The plain sync: DDP, in 32 or 16 bits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from common.sync.base import Sync


def compression_hook(dtype: torch.dtype) -> Any:
    """For `data_parallel`: torch's hook that sends gradients as `dtype`."""
    if dtype == torch.float32:
        return None
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook

    hook = fp16_compress_hook if dtype == torch.float16 else bf16_compress_hook
    return lambda group, bucket: hook(group, bucket)  # by its own name, DDP allows bf16's only in builds with NCCL


class AllReduce(Sync):
    """Every update uses the mean of all ranks' gradients, sent as `dtype`. `module` is `data_parallel(model)`."""

    is_replicated = True

    def __init__(self, model: nn.Module, module: nn.Module | None = None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(model)
        self.module = model if module is None else module
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self._bytes_per_update = trained * dtype.itemsize if dist.is_initialized() else 0

    def after_update(self, global_step: int, lr: float) -> None:
        self.bytes_sent += self._bytes_per_update
