"""What a step expects of a sync, DDP as the plain one, and one model out of ranks whose models differ."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import averaging_gradients
from common.base.layers import copy_model
from common.checkpoint.state import Stateful, load_into

State = dict[str, torch.Tensor]


class Sync(Protocol):
    """Build it after the model's layers are final, and before the optimizer. All ranks make the same calls."""

    module: nn.Module  # what the step calls: the model in DDP, compiled, or bare
    group: dist.ProcessGroup | None  # the ranks that share one gradient; None if this rank has its own
    is_replicated: bool  # whether all ranks hold the same weights after every update
    bytes_sent: int  # of gradients or weights that this rank has handed to the network, since the log last took them
    # More to checkpoint, by name: what is equal on all ranks, and what is not.
    shared_state: dict[str, Stateful]
    rank_state: dict[str, Stateful]

    def begin_epoch(self, epoch: int) -> None: ...

    def backward(self, updates: bool) -> AbstractContextManager[Any]:
        """Around the forward and backward pass. Nothing is sent while gradients accumulate."""

    def before_update(self) -> None: ...

    def after_update(self, global_step: int, lr: float) -> None: ...

    def average(self) -> dict[str, torch.Tensor]:
        """The state_dict of the model to validate, save or factorise."""

    def metrics(self) -> dict[str, float]:
        """Its own part of a validation's line."""

    def state_dict(self) -> dict[str, Any]:
        """This rank's own."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def compression_hook(dtype: torch.dtype) -> Any:
    """For `data_parallel`: torch's hook that sends gradients as `dtype`."""
    if dtype == torch.float32:
        return None
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook

    hook = fp16_compress_hook if dtype == torch.float16 else bf16_compress_hook
    return lambda group, bucket: hook(group, bucket)  # by its own name, DDP allows bf16's only in builds with NCCL


class AllReduce:
    """Every update uses the mean of all ranks' gradients, sent as `dtype`. `module` is `data_parallel(model)`."""

    is_replicated = True

    def __init__(self, model: nn.Module, module: nn.Module | None = None, dtype: torch.dtype = torch.float32) -> None:
        self.module = model if module is None else module
        self.group: dist.ProcessGroup | None = dist.group.WORLD
        self.shared_state: dict[str, Stateful] = {}
        self.rank_state: dict[str, Stateful] = {}
        self._model, self.bytes_sent = model, 0
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self._bytes_per_update = trained * dtype.itemsize if dist.is_initialized() else 0

    def begin_epoch(self, epoch: int) -> None:
        pass

    def backward(self, updates: bool) -> AbstractContextManager[Any]:
        return averaging_gradients(self.module, now=updates)

    def before_update(self) -> None:
        pass

    def after_update(self, global_step: int, lr: float) -> None:
        self.bytes_sent += self._bytes_per_update

    def average(self) -> dict[str, torch.Tensor]:
        return self._model.state_dict()

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class AveragedState:
    """The averaged model as an object to checkpoint. Loading it gives this rank that model."""

    is_rank_average = True

    def __init__(self, gossip: Sync, model: nn.Module) -> None:
        self.state_dict = gossip.average
        self.model = model

    def load_state_dict(self, state: State) -> None:
        load_into(self.model, state, "The checkpoint")

    def as_module(self) -> nn.Module:
        return copy_with(self.model, self.state_dict())


class MeanOverRanks:
    """The same for a module that no sync mixes, such as each rank's moving average."""

    def __init__(self, own: nn.Module) -> None:
        self._own = own

    @property
    def module(self) -> "MeanOverRanks":
        return MeanOverRanks(self._own.get_submodule("module"))

    def state_dict(self) -> State:
        return mean_over_ranks(self._own.state_dict())

    def load_state_dict(self, state: State) -> None:
        load_into(self._own, state, "The checkpoint")


def mean_over_ranks(state: State, except_for: Collection[str] = ()) -> State:
    """`state`, with means in place of its floating-point tensors. The tensors themselves are not changed."""
    floating = (name for name, value in state.items() if torch.is_tensor(value) and value.is_floating_point())
    tensors = {name: state[name] for name in floating if name not in except_for}
    if tensors and dist.is_initialized():
        means = torch.cat([tensor.flatten() for tensor in tensors.values()]) / dist.get_world_size()
        dist.all_reduce(means)
        for name, mean in zip(tensors, means.split([tensor.numel() for tensor in tensors.values()]), strict=True):
            state[name] = mean.view_as(tensors[name])
    return state


def copy_with(model: nn.Module, state: State) -> nn.Module:
    twin = copy_model(model)
    twin.load_state_dict(state)
    return twin
