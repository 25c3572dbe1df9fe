"""A user's own model, and the check that it is a classifier of the right size."""

from collections.abc import Callable

import torch
from torch import nn

from common.base.code import takes
from common.base.errors import UserError
from common.base.layers import copy_model


def build_own(build: Callable[..., nn.Module], name: str, classes: int) -> nn.Module:
    if takes(build, num_classes=classes):
        model = build(num_classes=classes)
    elif takes(build, classes):
        model = build(classes)
    else:
        raise UserError(f"{name} must take the number of classes, and need nothing else: def NAME(num_classes).")
    if not isinstance(model, nn.Module):
        raise UserError(f"{name} returns a {type(model).__name__}. Make it return a torch.nn.Module.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"{name} has no parameter to train. Assign its layers as attributes, or in an nn.ModuleList.")
    return model


def require_logits(model: nn.Module, name: str, example: torch.Tensor, classes: int) -> None:
    """In both modes, since some models return more while they train."""
    inputs = torch.cat([example, example])
    for is_training in (False, True):
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                output = (copy_model(model).train() if is_training else model.eval())(inputs)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"{name} cannot take a batch of shape {list(inputs.shape)} ({str(error).partition(chr(10))[0]}). "
                "Change the model, or the input: --image-size for folders, the transform for a Dataset."
            ) from error
        if not isinstance(output, torch.Tensor) or output.shape != (2, classes):
            found = f"shape {list(output.shape)}" if torch.is_tensor(output) else f"a {type(output).__name__}"
            raise UserError(
                f"{name} returns {found} for 2 samples{' in training' * is_training}. "
                f"Make it return one tensor of logits, of shape [2, {classes}], with num_classes in its last layer."
            )
    model.train()
