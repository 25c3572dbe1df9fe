"""SOAP (Vyas et al., 2024, arXiv 2409.11321): Adam in the eigenbasis of Shampoo's two factors.

    optimizer = Soap(split_for_muon(model), lr=0.003, weight_decay=0.05)

For a hidden weight's gradient G, the factors are the running means of GGᵀ (left) and GᵀG (right). Adam's step is
taken on G as their eigenvectors see it, and then rotated back. AdamW takes all other parameters, as under Muon.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import torch
import torch.distributed as dist

from common.optim.muon import Group, Muon

log = logging.getLogger(__name__)

State = dict[str, Any]
_SIDES = {"left": 0, "right": 1}  # and the axis of the matrix that each belongs to


class Soap(Muon):
    """The bases are refreshed `every` so many steps. A side that is longer than `max_side` is not rotated.

    `group` holds the ranks that share a gradient, and is None for a rank that has its own. A factor of low rank has
    many eigenbases, so one of those ranks chooses each and sends it to the others.
    """

    def __init__(
        self,
        groups: Iterable[Group],
        lr: float = 0.003,
        weight_decay: float = 0.0,
        *,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        every: int = 10,
        max_side: int = 10_000,
        group: dist.ProcessGroup | Literal["all"] | None = "all",
    ) -> None:
        super().__init__(groups, lr, weight_decay, betas=betas, eps=eps)
        self._every, self._max_side, self._has_warned = every, max_side, False
        self._ranks = dist.group.WORLD if isinstance(group, str) else group

    def memory_bytes(self) -> int:
        """Of all state, once every parameter has had a gradient."""
        numbers = 0
        for group in self.param_groups:
            for parameter in group["params"]:
                sides = (len(parameter), parameter[0].numel()) if group["muon"] else ()
                numbers += 2 * parameter.numel() + sum(2 * side**2 for side in sides if side <= self._max_side)
        return 4 * numbers

    def step_matrices(self, group: Group, parameters: list[Any]) -> None:
        allowed, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, False
        try:
            with torch.autocast(parameters[0].device.type, enabled=False):
                for parameter in parameters:
                    self._update(group, parameter)
                self._refresh([self.state[p] for p in parameters if self.state[p]["steps"] % self._every == 0])
        finally:
            torch.backends.cuda.matmul.allow_tf32 = allowed

    def _update(self, group: Group, parameter: Any) -> None:
        state, lr, (beta1, beta2) = self.state[parameter], group["lr"], group["betas"]
        gradient = parameter.grad.reshape(len(parameter), -1).to(torch.promote_types(parameter.dtype, torch.float32))
        gradient = gradient.contiguous()
        if state:
            state["steps"] += 1
            state["exp_avg"].lerp_(gradient, 1 - beta1)
            state["exp_avg_sq"].lerp_(_rotated(gradient, state).square(), 1 - beta2)
            update = _rotated(state["exp_avg"], state) / state["exp_avg_sq"].sqrt().add_(group["eps"])
            update = _rotated(update, state, back=True).reshape(parameter.shape)
            correction = (1 - beta2 ** state["steps"]) ** 0.5 / (1 - beta1 ** state["steps"])
            parameter.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-lr * correction)
        else:  # the first gradient only gives the first bases
            state.update(steps=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
            for side, length in zip(_SIDES, gradient.shape, strict=True):
                if length <= self._max_side:
                    state[side] = gradient.new_zeros(length, length)
                    state[f"{side}_basis"] = torch.eye(length, dtype=gradient.dtype, device=gradient.device)
        for side, rows in zip(_SIDES, (gradient, gradient.T), strict=True):
            if side in state:
                state[side].addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)

    def _refresh(self, states: list[State]) -> None:
        """Each rank first works out all its bases, so that none waits for another's."""
        rank, size = (self._ranks.rank(), self._ranks.size()) if self._ranks else (0, 1)
        factors = [(number % size, state, side) for number, state in enumerate(states) for side in _SIDES]
        factors = [(owner, state, side) for owner, state, side in factors if side in state]
        messages = [
            _next_basis(state, side) if owner == rank else state[side].new_empty(len(state[side]) + 1, len(state[side]))
            for owner, state, side in factors
        ]
        for (owner, state, side), message in zip(factors, messages, strict=True):
            if size > 1:
                dist.broadcast(message, group=self._ranks, group_src=owner)
            if message.isfinite().all():
                state[f"{side}_basis"].copy_(message[1:])
                state["exp_avg_sq"] = state["exp_avg_sq"].index_select(_SIDES[side], message[0].long())
            elif not self._has_warned:
                self._has_warned = True
                log.warning("One of SOAP's new bases is not finite, so the one before stays.")


def _rotated(matrix: torch.Tensor, state: State, *, back: bool = False) -> torch.Tensor:
    if (left := state.get("left_basis")) is not None:
        matrix = (left if back else left.T) @ matrix
    if (right := state.get("right_basis")) is not None:
        matrix = matrix @ (right.T if back else right)
    return matrix


def _next_basis(state: State, side: str) -> torch.Tensor:
    """As one contiguous message: a row with the new order of the old columns, and below it the basis."""
    factor, basis = state[side], state[f"{side}_basis"]
    if state["steps"]:  # one round of the power method
        product = factor @ basis
        order = (basis * product).sum(0).argsort(descending=True, stable=True)
        basis = torch.linalg.qr(product[:, order]).Q
    else:
        order, basis = torch.arange(len(factor), device=factor.device), _eigenvectors(factor)
    return torch.cat([order[None].to(factor.dtype), basis]).contiguous()


def _eigenvectors(factor: torch.Tensor) -> torch.Tensor:
    """As columns, with the largest eigenvalue first. NaN if they cannot be found."""
    for dtype in (factor.dtype, torch.float64):
        with suppress(torch.linalg.LinAlgError):
            if (vectors := torch.linalg.eigh(factor.to(dtype)).eigenvectors).isfinite().all():
                return vectors.flip(1).to(factor.dtype)
    return torch.full_like(factor, torch.nan)
