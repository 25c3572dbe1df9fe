"""Fine-tuning: modules that stay as they are, and a backbone that learns more slowly than the head."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from common.base.errors import UserError, first_few
from common.base.layers import matches
from common.optim.basic import Groups


def parameters_named(model: nn.Module, patterns: Sequence[str], flag: str) -> dict[str, nn.Parameter]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: dict[str, nn.Parameter] = {}
    for pattern in patterns:
        names = [name for name in parameters if matches(name, [pattern])]
        if not names:
            outermost = first_few(dict.fromkeys(name.partition(".")[0] for name in parameters), 12)
            raise UserError(f"{flag} {pattern} names nothing with parameters. The outermost names are: {outermost}.")
        chosen |= {name: parameters[name] for name in names}
    return chosen


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A frozen BatchNorm also keeps its statistics, and uses them in training."""
    frozen = parameters_named(model, patterns, "--freeze")
    for parameter in frozen.values():
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("--freeze leaves nothing to train. Leave out the pattern that covers the head.")
    fixed = set(frozen.values())
    for name, layer in model.named_modules(remove_duplicate=False):
        own = [parameter in fixed for parameter in layer.parameters(recurse=False)]
        if getattr(layer, "running_mean", None) is not None and (all(own) if own else matches(name, patterns)):
            layer.register_forward_pre_hook(_evaluation_mode)


def slow_backbone(groups: Groups, head: Sequence[nn.Parameter], factor: float) -> Groups:
    """Split each group, so that `set_lr` gives all but the `head` that share of the rate."""
    in_head = set(head)
    parts = (
        {**group, "params": [p for p in group["params"] if (p in in_head) == is_head]}
        | {"lr_factor": share, "is_head": is_head}
        for group in groups
        for is_head, share in ((False, factor), (True, 1.0))
    )
    return [part for part in parts if part["params"]]


def _evaluation_mode(layer: nn.Module, _inputs: Any) -> None:
    layer.training = False  # in a hook, since every `model.train()` would undo it
