"""Copying a model."""

import copy

import torch
from torch import nn


def copy_model(model: nn.Module) -> nn.Module:
    """`deepcopy` refuses a layer that keeps a computed tensor, as under `weight_norm`."""
    kept = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, torch.Tensor))
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf})
