"""`Sync`, the base of every way to agree on a model, and one model out of ranks whose models differ."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common.base.distributed import World, averaging_gradients
from common.base.errors import UserError
from common.base.layers import copy_model
from common.checkpoint.state import Stateful, load_into

State = dict[str, torch.Tensor]


class Sync:
    """By itself it exchanges nothing. Define `reduce_gradients` to share gradients, or `after_update` to mix weights.

    It is built after the model's layers are final, and before the optimizer. All ranks make the same calls.
    """

    def __init__(self, model: nn.Module, world: World | None = None) -> None:
        self.model = model
        self.world = world or (World(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else World())
        self.module = model  # what the step calls: the model in DDP, compiled, or bare
        self.bytes_sent = 0  # that this rank has handed to the network, since the log last took them
        self.loss_scaler: torch.amp.GradScaler | None = None
        # What else to checkpoint, by name: that which is equal on all ranks, and that which is not.
        self.shared_state: dict[str, Stateful] = {}
        self.rank_state: dict[str, Stateful] = {}

    @cached_property
    def is_replicated(self) -> bool:
        """Whether all ranks hold the same weights and optimizer after every update."""
        return self.defines("reduce_gradients") or isinstance(self.module, DistributedDataParallel)

    @cached_property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks that share one gradient, or None if this rank has its own."""
        return dist.group.WORLD if self.is_replicated else None

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Sync, method)

    def begin_epoch(self, epoch: int) -> None:
        pass

    @contextmanager
    def backward(self, updates: bool) -> Iterator[None]:
        """Around the forward and backward pass. Nothing is sent while gradients accumulate."""
        with averaging_gradients(self.module, now=updates):
            yield
        if updates and self.defines("reduce_gradients"):
            _reduce_true_gradients(self)

    def reduce_gradients(self, gradients: State) -> int | None:
        """Turn this rank's gradients, in place, into those that all ranks use. Returns the bytes that it sent.

        It may return None if `all_reduce_mean` and `all_gather` have counted them.
        """
        return 0

    def before_update(self) -> None:
        pass

    def after_update(self, global_step: int, lr: float) -> None:
        pass

    @torch.no_grad()
    def all_reduce_mean(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give each tensor its mean over the ranks, in one message, and count the bytes."""
        tensors = list(tensors)
        if tensors and self.world.size > 1:
            torch._foreach_copy_(tensors, means := _means(tensors))
            self.bytes_sent += sum(mean.nbytes for mean in means)

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor of this shape, in rank order. Its bytes count once for each other rank."""
        own = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.world.size == 1:
            return [own]
        tensors = [torch.empty_like(own) for _ in range(self.world.size)]
        dist.all_gather(tensors, own)
        self.bytes_sent += (self.world.size - 1) * own.nbytes
        return tensors

    def average(self) -> State:
        """The state_dict of the model to validate, save or factorise."""
        if self.is_replicated:
            return self.model.state_dict()
        frozen = {name for name, parameter in self.model.named_parameters() if not parameter.requires_grad}
        return mean_over_ranks(self.model.state_dict(), except_for=frozen)  # a mean of equals would round them

    def metrics(self) -> dict[str, float]:
        """Its own part of a validation's line."""
        return {}

    def consensus_distance(self) -> float:
        """The root mean square, over the ranks, of the Euclidean distance from their weights to the mean."""
        trained = [parameter.detach() for parameter in self.model.parameters() if parameter.requires_grad]
        gaps = torch._foreach_sub(_means(trained), trained) if self.world.size > 1 else []
        return float((self.world.sum(nn.utils.get_total_norm(gaps).square()) / self.world.size).sqrt())

    def state_dict(self) -> dict[str, Any]:
        """This rank's own."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@torch.no_grad()
def _reduce_true_gradients(sync: Sync) -> None:
    """A compressor carries errors from step to step, so it must see neither fp16's loss scale nor an overflow."""
    gradients = {name: p.grad for name, p in sync.model.named_parameters() if p.grad is not None}
    tensors, scale = list(gradients.values()), sync.loss_scaler.get_scale() if sync.loss_scaler else 1
    if sync.loss_scaler:
        torch._foreach_div_(tensors, scale)
        if not sync.world.sum(nn.utils.get_total_norm(tensors)).isfinite():
            tensors[0].fill_(torch.inf)  # so that all ranks skip the step
            return
    counted, sent = sync.bytes_sent, sync.reduce_gradients(gradients)
    is_in_place = [*map(id, gradients.values())] == [*map(id, tensors)]
    if not (is_in_place and isinstance(sent, int | None)):
        raise UserError(
            f"{type(sync).__name__}.reduce_gradients must change the gradients in place, as `gradient.copy_(…)` does, "
            "and return the number of bytes that it sent, as an int."
        )
    if sent is not None and sync.world.size > 1:
        sync.bytes_sent = counted + sent
    if scale != 1:
        torch._foreach_mul_(tensors, scale)


class AveragedState:
    """The averaged model as an object to checkpoint. Loading it gives this rank that model."""

    is_rank_average = True

    def __init__(self, sync: Sync, model: nn.Module) -> None:
        self.state_dict = sync.average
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
        state.update(zip(tensors, _means([*tensors.values()]), strict=True))
    return state


def copy_with(model: nn.Module, state: State) -> nn.Module:
    twin = copy_model(model)
    twin.load_state_dict(state)
    return twin


def _means(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    flat = torch.cat([tensor.flatten() for tensor in tensors]) / dist.get_world_size()
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]
