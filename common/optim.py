"""torch's fused SGD, set up so that it is safe under loss scaling."""

from typing import Any

import torch
from torch import nn


def parameter_groups(model: nn.Module, *, decay_1d: bool = True) -> list[dict[str, Any]]:
    """Without `decay_1d`, biases and the scales of norms get no weight decay."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if decay_1d:
        return [{"params": parameters}]
    return [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]


def sgd(
    model: nn.Module, lr: float, momentum: float, weight_decay: float, *, decay_1d: bool = True, nesterov: bool = False
) -> torch.optim.SGD:
    groups = parameter_groups(model, decay_1d=decay_1d)
    optimizer = torch.optim.SGD(groups, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)
    if momentum:
        # The fused kernel leaves these uninitialised if fp16 skips the first step. Zeros give the same steps.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
