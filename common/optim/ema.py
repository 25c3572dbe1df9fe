"""An exponential moving average of a model."""

from collections import defaultdict

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


class MovingAverage(AveragedModel):
    """torch's, of parameters and buffers, except that an update never makes the host wait for the GPU."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
        self._decay = decay

    @property
    def share_of_first_weights(self) -> float:
        return self._decay ** max(0, int(self.n_averaged) - 1)

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        assert self.multi_avg_fn
        averages, values = ([*side.parameters(), *side.buffers()] for side in (self.module, model))
        by_type = defaultdict(list)
        for average, value in zip(averages, values, strict=True):
            by_type[average.dtype].append((average, value))
        for pairs in by_type.values():
            averages, values = map(list, zip(*pairs, strict=True))
            if self.n_averaged == 0:  # it stays on the host, from where torch would copy it to the GPU each time
                torch._foreach_copy_(averages, values)
            else:
                self.multi_avg_fn(averages, values, self.n_averaged)
        self.n_averaged += 1
