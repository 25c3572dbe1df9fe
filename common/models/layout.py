"""Channels-last, for the models that can take it."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import nn


def place(model: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    """`Module.to` would fail on the five axes of a Conv3d's weight."""
    model.to(device)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.ndim == 4:
            tensor.data = tensor.data.to(memory_format=layout)
    return model


def needs_channels_first(model: nn.Module, example: torch.Tensor) -> bool:
    """As one does that calls `view` on its features. It is tried on the example's device, whose kernels set strides."""
    return not _takes_a_step(model, example, channels_last=True) and _takes_a_step(model, example, channels_last=False)


def keep_channels_first(model: nn.Module, device: torch.device) -> nn.Module:
    """Also the batches that it is given, since a convolution passes its input's layout on."""
    model.register_forward_pre_hook(_contiguous_inputs)
    return place(model, device, channels_last=False)


def _contiguous_inputs(_model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.contiguous() if isinstance(each, torch.Tensor) else each for each in inputs)


def _takes_a_step(model: nn.Module, example: torch.Tensor, *, channels_last: bool) -> bool:
    device, inputs = example.device, torch.cat([example, example])
    trial = place(copy.deepcopy(model), device, channels_last)
    if channels_last and inputs.ndim == 4:
        inputs = inputs.to(memory_format=torch.channels_last)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            trial.eval()(inputs)
            trial.train()(inputs).sum().backward()
    except RuntimeError:
        return False
    return True
