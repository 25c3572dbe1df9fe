"""How large a model is."""

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_flops(model: nn.Module, example: torch.Tensor) -> int:
    """Of a forward pass in evaluation mode. A multiply-add counts as two."""
    was_training = model.training
    # torch's fused attention kernels, which it picks when no gradient is needed, are not all counted.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        model.eval()(example)
    model.train(was_training)
    return counter.get_total_flops()
