"""One model out of ranks whose models differ."""

from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn

from common.base.layers import copy_model
from common.checkpoint.state import load_into
from common.sync.protocol import Sync

State = dict[str, torch.Tensor]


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
