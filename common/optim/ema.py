"""An exponential moving average of a model."""

from collections import defaultdict

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.base.layers import copy_model


class MovingAverage(AveragedModel):
    """Of parameters and floating-point buffers. Unlike torch's, an update never makes the host wait for the GPU.

    While it `warms_up`, update n has a decay of at most n / (n + 9), so the average soon forgets the first weights.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(nn.Identity(), use_buffers=True)
        self.module, self._decay, self.warms_up = copy_model(model), decay, True
        # Tables of indices and masks of -inf are no numbers to average.
        self._is_averaged = [parameter.is_floating_point() for parameter in model.parameters()]
        self._is_averaged += [
            buffer.is_floating_point() and bool(buffer.isfinite().all()) for buffer in model.buffers()
        ]

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        count = int(self.n_averaged)  # it stays on the host
        decay = min(self._decay, count / (count + 9)) if self.warms_up else self._decay
        kinds = defaultdict(list)
        for average, value, is_averaged in zip(_tensors(self.module), _tensors(model), self._is_averaged, strict=True):
            kinds[average.dtype, is_averaged].append((average, value))
        for (_, is_averaged), pairs in kinds.items():
            averages, values = map(list, zip(*pairs, strict=True))
            if is_averaged and count:
                torch._foreach_lerp_(averages, values, 1 - decay)
            else:
                torch._foreach_copy_(averages, values)
        self.n_averaged += 1


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]
