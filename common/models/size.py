"""How large a model is."""

from contextlib import suppress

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


def model_size(model: nn.Module, example: torch.Tensor | None = None) -> dict[str, int | None]:
    """For config.json. torch's counter passes over recurrent layers, so a model with those gets no FLOPs."""
    flops = None
    if example is not None and not any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        with suppress(RuntimeError):  # an operation that the counter cannot follow must not end the run
            flops = count_flops(model, example)
        model.train()
    return {"parameters": count_parameters(model), "flops": flops}
