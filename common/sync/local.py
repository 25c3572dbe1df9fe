"""Local SGD, SlowMo (Wang, Tantia, Ballas and Rabbat, ICLR 2020) and DiLoCo (Douillard et al., 2023).

All agents hold an anchor a and a momentum m. They step on their own, and every `steps` steps have a round:
with Δ = mean(a - x) and the round's mean rate γ, the rule moves the anchor, and every agent starts again from there.

    local:                      a ← a - Δ
    slowmo:  m ← βm + Δ/γ;      a ← a - ηγm
    diloco:  m ← βm + Δ;        a ← a - η(Δ + βm)
"""  # noqa: RUF002

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import collective_timeout
from common.sync.gossip import ALIGNMENT, Gossip, Graph


class LocalSteps(Gossip):
    """`outer_lr` is η and `outer_momentum` β. With a `graph` the agents also gossip, by `Gossip`'s `options`."""

    def __init__(
        self,
        model: nn.Module,
        rule: str,
        steps: int,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
        graph: Graph | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, graph, **options)
        self.steps, self._dtype = steps, options.get("message_dtype", torch.float32)
        self._leaders: Any = None
        if self.group is not None and self.agents > 1:
            timeout = collective_timeout(dist.get_backend(), self._timeout)
            self._leaders = dist.new_group(list(range(0, self._ranks, self._group_size)), timeout)
        held = {name: parameter for name, parameter in model.named_parameters() if self._holds(parameter)}
        self.outer = OuterOptimizer(self._flat, held, rule, outer_lr, outer_momentum)
        self.shared_state = {"outer": self.outer}

    def after_update(self, global_step: int, lr: float) -> None:
        """Only this causes a round, so saving and validating change nothing."""
        super().after_update(global_step, lr)
        self.outer.rates, self.outer.steps = self.outer.rates + lr, self.outer.steps + 1
        if (global_step + 1) % self.steps == 0:
            self.outer.step(self._mean_change())
            self._flat.copy_(self.outer.anchor)  # which has w = 1
            self._unread = 0

    def _mean_change(self) -> torch.Tensor:
        """The weights w add up to the number of agents, so a - Σx / Σw is the mean of wa - x."""
        share = self._own_share()
        change = share.neg_().addcmul_(self.outer.anchor, share[:1].neg()).div_(self.agents).to(self._dtype)
        change[:ALIGNMENT] = 0
        if self._is_leader and self.agents > 1:
            dist.all_reduce(change, group=self._leaders)
            self.bytes_sent += change.nbytes
        if self.group is not None:
            dist.broadcast(change, src=self.agent * self._group_size, group=self.group)
        return change.float()


class OuterOptimizer:
    """The anchor, the momentum and the round's rates, which are equal on all ranks. `parameters` lie in `flat`."""

    def __init__(
        self, flat: torch.Tensor, parameters: dict[str, nn.Parameter], rule: str, lr: float, momentum: float
    ) -> None:
        if rule not in ("local", "slowmo", "diloco"):
            raise ValueError(f"There is no rule {rule!r}")
        self.rule, self._lr, self._beta, self._parameters = rule, lr, momentum, parameters
        self.anchor = flat.clone()
        self._buffers = {"anchor": self.anchor} | ({} if rule == "local" else {"momentum": torch.zeros_like(flat)})
        self.rates, self.steps = 0.0, 0

    def step(self, change: torch.Tensor) -> None:
        rate, self.rates, self.steps = self.rates / self.steps, 0.0, 0
        if self.rule == "local":
            self.anchor.sub_(change)
        elif self.rule == "diloco":
            momentum = self._buffers["momentum"].mul_(self._beta).add_(change)
            self.anchor.sub_(change.add_(momentum, alpha=self._beta), alpha=self._lr)
        elif rate > 0:
            momentum = self._buffers["momentum"].mul_(self._beta).add_(change, alpha=1 / rate)
            self.anchor.sub_(momentum, alpha=self._lr * rate)

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self.rates, "steps": self.steps} | {name: self._by_parameter(name) for name in self._buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rates, self.steps = state["rates"], state["steps"]
        for buffer in self._buffers:
            for name, view in self._by_parameter(buffer).items():
                view.copy_(state[buffer][name])

    def _by_parameter(self, buffer: str) -> dict[str, torch.Tensor]:
        """In the parameters' shapes, so that the state outlives a change of their memory format."""
        return {
            name: self._buffers[buffer].as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())
            for name, parameter in self._parameters.items()
        }
