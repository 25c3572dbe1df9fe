"""The objects that a checkpoint holds: walking their state, comparing it between the ranks, and loading it back."""

import copy
import math
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import Diverged, UserError, first_few

PLAIN_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)
_ON_GPU = "tensors on the GPU"  # no attribute has spaces
DIVERGED = "The earlier checkpoints are untouched. Lower --lr, or avoid fp16, and start over with --fresh."
FIRST_SETTINGS = "first_settings"  # a key beside an optimizer's own state
_SAMPLES = 16
_TOLERANCE = 1e-4  # of a tensor's root mean square; replicas on unlike GPUs drift in their last digits
Summary = tuple[Any, dict[str, list[float]]]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Values(SimpleNamespace):
    """A few numbers or tensors as an object that a run can register: `Values(best=0.0)`.

    A tensor comes back on the device of the one that it replaces, or else on the GPU if it was saved from there.
    """

    def state_dict(self) -> dict[str, Any]:
        on_gpu = [where for where, device in _devices(vars(self)).items() if device.type == "cuda"]
        return dict(vars(self)) | ({_ON_GPU: on_gpu} if on_gpu else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        on_gpu = state.pop(_ON_GPU, [])
        devices = dict.fromkeys(on_gpu if torch.cuda.is_initialized() else [], torch.device("cuda"))
        devices |= _devices(vars(self))
        vars(self).update(map_tensors(state, lambda where, tensor: tensor.to(devices.get(where, tensor.device))))


def _devices(state: Any) -> dict[str, torch.device]:
    devices: dict[str, torch.device] = {}
    map_tensors(state, lambda where, tensor: devices.setdefault(where, tensor.device))
    return devices


def map_tensors(state: Any, function: Callable[[str, torch.Tensor], Any], where: str = "") -> Any:
    """A copy of nested `state` that has `function(where, tensor)` in each tensor's place."""
    if isinstance(state, torch.Tensor):
        return function(where, state)
    if type(state) in PLAIN_TYPES:
        return state
    if type(state) in (list, tuple):
        return type(state)(map_tensors(item, function, f"{where}/{key}") for key, item in enumerate(state))
    if type(state).__name__ in ("dict", "OrderedDict", "Counter"):
        mapped = copy.copy(state)  # keeps the metadata of a module's state_dict
        for key, item in state.items():
            mapped[map_tensors(key, function, where)] = map_tensors(item, function, f"{where}/{key}")
        return mapped
    raise UserError(
        f"The state at {where} is a {type(state).__name__}, which could be saved but never loaded safely. "
        "Make state_dict() return only tensors, Python numbers, strings, lists, tuples and dicts."
    )


def non_finite_tensors(state: Any) -> list[str]:
    """Where `state` holds NaN or +inf. Masks use -inf on purpose."""
    found = []

    def check(where: str, tensor: torch.Tensor) -> None:
        if not (tensor.is_floating_point() and tensor.numel()):
            return
        # numpy's maximum passes NaN on, and unlike torch's it takes only one core from training.
        values = tensor.detach().cpu()
        if not (values if values.element_size() >= 4 else values.float()).numpy().max() < math.inf:
            found.append(where.lstrip("/"))

    map_tensors(state, check)
    return found


def changed_only_by_updates(objects: Iterable[Stateful]) -> set[int]:
    """The addresses of the tensors that a forward and backward pass leave alone."""
    tensors: list[torch.Tensor] = []
    for owner in objects:
        if isinstance(owner, nn.Module):
            tensors += [parameter for parameter in owner.parameters() if parameter.requires_grad]
        elif isinstance(owner, torch.optim.Optimizer):
            tensors += [value for state in owner.state.values() for value in state.values() if torch.is_tensor(value)]
    return {tensor.data_ptr() for tensor in tensors}


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, str]]:
    """As text. A checkpoint holds those from before the first step, to tell an edit from an optimizer's own change."""
    return [{name: repr(group.get(name)) for name in optimizer.defaults} for group in optimizer.param_groups]


def has_torchs_form(state: Any) -> bool:
    """An optimizer with a state_dict of its own may give anything."""
    return isinstance(state, dict) and {"state", "param_groups"} <= state.keys()


def load_into(owner: Stateful, state: Any, source: object) -> None:
    if isinstance(owner, nn.Module):
        _require_same_shapes(owner.state_dict(), state, source)
    if isinstance(owner, torch.optim.Optimizer) and has_torchs_form(state):
        _load_optimizer(owner, state, source)
    else:
        owner.load_state_dict(state)


def _require_same_shapes(own: dict[str, Any], saved: dict[str, Any], source: object) -> None:
    shapes = [{(name, getattr(value, "shape", None)) for name, value in state.items()} for state in (own, saved)]
    if differing := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise UserError(
            f"{source} is a checkpoint of another model: {first_few(differing, 3)} do not match. "
            "Use the flags of the run that wrote it, or start over with --fresh."
        )


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any], source: object) -> None:
    groups, saved_groups = optimizer.param_groups, state["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in saved_groups]:
        raise UserError(
            f"The optimizer in {source} trains other parameters than this one. "
            "To keep only the weights, start a new run with --init-from."
        )
    # A setting that the script has changed wins over the saved one, which `load_state_dict` would bring back silently.
    first = dict(enumerate(state.get(FIRST_SETTINGS, ())))
    for place, (group, saved, now) in enumerate(zip(groups, saved_groups, settings_of(optimizer), strict=True)):
        changed = {name for name, value in now.items() if value != first.get(place, {}).get(name)}
        saved.update({name: group[name] for name in changed & group.keys() - {"lr"}})
    own_state = optimizer.state
    optimizer.load_state_dict({key: value for key, value in state.items() if key != FIRST_SETTINGS})
    if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
        # torch makes new dicts, which would cut an optimizer off from those that it wraps and shares them with.
        pairs: list[Any] = [(own_state, optimizer.state), *zip(groups, optimizer.param_groups, strict=True)]
        for own, loaded in pairs:
            own.clear()
            own.update(loaded)
        optimizer.state, optimizer.param_groups = own_state, groups
    # Fused kernels assume a parameter's layout in its state, and channels-last may have been switched.
    is_fused = optimizer.defaults.get("fused") or optimizer.defaults.get("foreach")
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        for parameter, key in zip(group["params"], saved["params"], strict=True):
            for name, value in state["state"].get(key, {}).items():
                tensors = optimizer.state[parameter]
                if is_fused and torch.is_tensor(value) and value.shape == parameter.shape != ():
                    tensors[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                elif name in tensors:
                    tensors[name] = _as_saved(value, tensors[name])


def _as_saved(saved: Any, loaded: Any) -> Any:
    """torch gives all of an optimizer's state the parameter's type, also integers, and garbles text."""
    if torch.is_tensor(saved) and torch.is_tensor(loaded):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if type(saved) is type(loaded) is dict:
        return loaded | {key: _as_saved(saved[key], loaded[key]) for key in saved.keys() & loaded.keys()}
    if type(saved) in (list, tuple) and type(saved) is type(loaded):
        return type(saved)(map(_as_saved, saved, loaded))
    return saved if isinstance(saved, str) else loaded


def require_finite(non_finite: list[str]) -> None:
    if non_finite:
        raise Diverged(f"Training has diverged: there are non-finite values in {first_few(non_finite, 2)}. {DIVERGED}")


def require_equal_on_all_ranks(objects: dict[str, Stateful], states: dict[str, Any], world: World) -> None:
    """Only rank 0 saves shared state, so the other ranks must lose nothing by that."""
    own = {name: _summary(name, objects[name], state) for name, state in states.items()}
    first = world.from_main(lambda: own)
    found = [
        where for name in own.keys() | first.keys() for where in _differences(name, own.get(name), first.get(name))
    ]
    differing = sorted({where for places in world.gather(found) for where in places})
    if apart := [where for where in differing if where.partition("/")[0] in ("model", "optimizer")]:
        raise UserError(
            f"The ranks should train one model, but they differ in {first_few(apart, 2)}. A sync must leave the same "
            "gradients on all ranks, in place, and an optimizer must not draw from torch's global generator, which "
            "differs by rank. If your sync is meant to let them differ, give its class `is_replicated = False`."
        )
    if differing:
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
