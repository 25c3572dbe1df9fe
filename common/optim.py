"""torch's fused SGD, set up so that it is safe under loss scaling."""

import torch
from torch import nn


def sgd(model: nn.Module, lr: float, momentum: float, weight_decay: float) -> torch.optim.SGD:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr, momentum, weight_decay=weight_decay, fused=True)
    if momentum:
        # The fused kernel leaves these uninitialised if fp16 skips the first step. Zeros give the same steps.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
