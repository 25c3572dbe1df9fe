"""Only rank 0 saves shared state. This makes sure that the other ranks lose nothing by that."""

from typing import Any

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.checkpoint.state import Stateful, map_tensors

_SAMPLES = 16
_TOLERANCE = 1e-4  # of a tensor's root mean square; replicas on unlike GPUs drift in their last digits
Summary = tuple[Any, dict[str, list[float]]]


def require_equal_on_all_ranks(objects: dict[str, Stateful], states: dict[str, Any], world: World) -> None:
    own = {name: _summary(name, objects[name], state) for name, state in states.items()}
    first = world.from_main(lambda: own)
    found = [
        where for name in own.keys() | first.keys() for where in _differences(name, own.get(name), first.get(name))
    ]
    if differing := sorted({where for places in world.gather(found) for where in places}):
        raise UserError(
            f"{first_few(differing, 3)} differs between the ranks, so a resume would give them all rank 0's. "
            "Register it with run.register_per_rank in place of run.register, or keep it equal on all ranks."
        )


def _summary(name: str, owner: Stateful, state: Any) -> Summary:
    """The state without its tensors, and for each tensor the allowed error, its size, its mean and a few values."""
    tensors, exempt = {}, {f"{name}/{buffer}" for buffer in _per_rank_by_design(name, owner)}

    def summarise(where: str, tensor: torch.Tensor) -> None:
        if where not in exempt and tensor.numel():
            values = tensor.detach().flatten().float()
            size = torch.linalg.vector_norm(values)[None] / len(values) ** 0.5
            allowed = size * (_TOLERANCE * tensor.is_floating_point())
            samples = values[:: max(1, len(values) // _SAMPLES)]
            tensors[where] = torch.cat([allowed, size, values.mean()[None], samples]).tolist()

    return map_tensors(state, summarise, name), tensors


def _per_rank_by_design(name: str, owner: Stateful) -> list[str]:
    """Under DDP, rank 0's buffers are the ones that count."""
    if not isinstance(owner, nn.Module):
        return []
    return [
        f"{prefix}.{buffer}".lstrip(".")
        for prefix, layer in owner.named_modules(remove_duplicate=False)
        if name in ("model", "ema") or isinstance(layer, nn.modules.batchnorm._NormBase)
        for buffer, _ in layer.named_buffers(recurse=False)
    ]


def _differences(name: str, own: Summary | None, first: Summary | None) -> list[str]:
    # By their text too, since NaN equals nothing.
    if (
        not (own and first)
        or own[1].keys() != first[1].keys()
        or (own[0] != first[0] and repr(own[0]) != repr(first[0]))
    ):
        return [name]
    return [
        where
        for where, (allowed, *values) in first[1].items()
        if len(own[1][where]) != 1 + len(values)
        or any(abs(ours - theirs) > allowed for ours, theirs in zip(own[1][where][1:], values, strict=True))
    ]
