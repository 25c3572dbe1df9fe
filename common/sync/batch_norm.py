"""BatchNorm over the global batch, in a model that otherwise stays as it is.

torch's own converter puts a plain layer in each one's place. That loses hooks, by which --freeze works, and whatever a
subclass adds, such as the activation in timm's layers. So here each layer stays, and gains SyncBatchNorm as a base.
"""

import copy
import sys
from functools import cache
from typing import Any

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError


def synchronise_batch_norm(model: nn.Module, world: World) -> None:
    if world.size == 1:
        return
    if world.device.type != "cuda":
        raise UserError("torch synchronises BatchNorm only on GPUs. Leave out --sync-bn on the CPU.")
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.modules.batchnorm._BatchNorm) or isinstance(layer, nn.SyncBatchNorm):
            continue
        if type(layer).forward is not nn.BatchNorm2d.forward and not _converts_soundly(layer):
            raise UserError(
                f"--sync-bn cannot synchronise {name}, a {type(layer).__name__}, and keep what it computes. "
                "Make its forward take one tensor and normalise by super().forward, or leave out --sync-bn."
            )
        _convert(layer, nn.SyncBatchNorm)


def _convert(layer: Any, base: type) -> None:
    layer.__class__, layer.process_group = _with_base(type(layer), base), None  # type: ignore[arg-type]


@cache
def _with_base(kind: Any, base: type) -> type:
    timm = sys.modules.get("timm.layers")
    if timm and kind.forward is timm.BatchNormAct2d.forward:  # which does not call its base's
        return type(f"Sync{kind.__name__}", (timm.SyncBatchNormAct, base, kind), {})
    return type(f"Sync{kind.__name__}", (kind, base), {})


class _Witness(nn.SyncBatchNorm):
    was_called = False

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        self.was_called = True
        return super().forward(features)


@torch.no_grad()
def _converts_soundly(layer: Any) -> bool:
    """Whether a converted copy normalises through SyncBatchNorm, and gives the outputs of the layer as it is."""
    before, draws = copy.deepcopy(layer).cpu().eval(), torch.Generator().manual_seed(0)
    for parameter in before.parameters():  # a scale that starts at 0 would hide any difference
        parameter.uniform_(0.5, 1.5, generator=draws)
    _convert(after := copy.deepcopy(before), _Witness)
    axes = 1 if isinstance(layer, nn.BatchNorm1d) else 3 if isinstance(layer, nn.BatchNorm3d) else 2
    features = 4 * torch.randn([4, layer.num_features] + [2] * axes, generator=draws)
    try:
        return torch.allclose(before.forward(features.clone()), after.forward(features), atol=1e-6) and after.was_called
    except (RuntimeError, TypeError, ValueError):
        return False
