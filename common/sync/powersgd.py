"""PowerSGD (Vogels, Karimireddy and Jaggi, NeurIPS 2019): torch's hook, with a state that resumes exactly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from common.base.errors import UserError, first_few
from common.sync.all_reduce import AllReduce

# A zero gradient gives 0/0 without the first, and would leave Q at 0 for good without the second.
_EPSILON, _NOISE = 1e-8, 1e-12


class PowerSGD(AllReduce):
    """From step `start` on, the ranks exchange each gradient as two factors of rank `rank`, and carry the rest over.

    `wrap` is `data_parallel` with its world. `step` is the number of steps that the run has already taken.
    """

    def __init__(
        self, model: nn.Module, wrap: Callable[..., Any], *, rank: int = 1, start: int = 2, seed: int = 0, step: int = 0
    ) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        if scalars := [name for name, parameter in trained.items() if parameter.dim() == 0]:
            raise UserError(f"torch's PowerSGD cannot take {first_few(scalars, 3)}, a scalar. Give it the shape (1,).")
        self.hook_state = state = PowerSGDState(
            None, rank, start, orthogonalization_epsilon=_EPSILON, random_seed=seed % 2**32
        )
        state.iter = step
        self._seed, self._noise = seed % 2**32, torch.empty(0)
        # The hook blocks gloo's threads, so two buckets at once would hang. The errors are laid out by bucket, so
        # DDP must not regroup them either, which `deterministic` prevents.
        everything = 1 + sum(parameter.nbytes for parameter in trained.values()) / 2**20
        super().__init__(model, wrap(model, deterministic=True, buckets=everything, hook=self._exchange))
        self.shared_state = {"powersgd": _Tensors(model, p=state.p_memory_dict, q=state.q_memory_dict)}
        self.rank_state = {"powersgd_error": _Tensors(model, error=state.error_dict)}

    def after_update(self, global_step: int, lr: float) -> None:
        self.hook_state.iter = global_step + 1  # also in a step with two backward passes

    def _exchange(self, _state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        state = self.hook_state
        if (q := state.q_memory_dict.get(bucket.index())) is not None:
            if len(self._noise) != len(q):
                self._noise = torch.randn(len(q), generator=torch.Generator().manual_seed(self._seed)).to(q.device)
            q.add_(self._noise.to(q.device), alpha=_NOISE)
        is_compressed, before = state.iter >= state.start_powerSGD_iter, state.total_numel_after_compression
        future = powerSGD_hook(state, bucket)
        future.wait()  # or an all-reduce of DDP's own could come between the hook's three, in any order
        numbers = state.total_numel_after_compression - before if is_compressed else bucket.buffer().numel()
        self.bytes_sent += numbers * bucket.buffer().element_size()
        return future


class _Tensors:
    """Some of the hook's dictionaries. Their numbers follow the parameters' memory, so another layout drops them."""

    def __init__(self, model: nn.Module, **dictionaries: dict[int, torch.Tensor]) -> None:
        self._dictionaries, self._device = dictionaries, next(model.parameters()).device
        self._layout = [parameter.stride() for parameter in model.parameters()]

    def state_dict(self) -> dict[str, Any]:
        return {"layout": self._layout, **self._dictionaries}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, dictionary in self._dictionaries.items() if state["layout"] == self._layout else ():
            dictionary.update({bucket: tensor.to(self._device, copy=True) for bucket, tensor in state[name].items()})
