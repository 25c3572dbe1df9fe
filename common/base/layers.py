"""A model's layers: finding them by name, its head, and copying it."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn


def copy_model(model: nn.Module) -> nn.Module:
    """`deepcopy` refuses a layer that keeps a computed tensor, as under `weight_norm`."""
    kept = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, torch.Tensor))
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf})


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Patterns are shell-style, and one that names a module covers all that is in it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def head_of(model: nn.Module) -> str:
    """The name of the layer that gives the logits, which is taken to be the last one."""
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return (layers or [name.rpartition(".")[0] for name, _ in model.named_parameters()])[-1]


def heads_of(model: nn.Module) -> list[str]:
    """`head_of`, and any other that timm names, as in its distilled models."""
    last = head_of(model)
    for prefix, module in model.named_modules():
        settings = getattr(module, "pretrained_cfg", None)
        names = settings.get("classifier") if isinstance(settings, dict) else None
        heads = [f"{prefix}.{name}".lstrip(".") for name in names] if isinstance(names, tuple | list) else []
        if last in heads:
            return heads
    return [last]


def keep_one_head(model: nn.Module) -> None:
    """Make `heads_of` give only the last."""
    for module in model.modules():
        if isinstance(settings := getattr(module, "pretrained_cfg", None), dict):
            vars(module)["pretrained_cfg"] = settings | {"classifier": None}
