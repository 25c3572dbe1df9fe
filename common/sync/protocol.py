"""What a step expects of a way of syncing."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from common.checkpoint.state import Stateful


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
