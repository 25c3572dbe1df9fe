"""DDP with planned buckets. It is built in the first step, whose batch and precision the measurements need."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from common.base.distributed import World, averaging_gradients
from common.sync.all_reduce import AllReduce, compression_hook
from common.sync.bucket_plan import LEAST_GAIN, BucketPlan, gradient_sizes
from common.sync.measuring import time_gradients, time_link


class MergedAllReduce(AllReduce):
    """It measures, unless it is `given` a plan or a checkpoint brings one that fits. Build it before K-FAC.

    `wrap` is `data_parallel` with its world. `announce(plan, is_new)` is called on all ranks, in the first step.
    """

    least_gain = LEAST_GAIN

    def __init__(
        self,
        model: nn.Module,
        wrap: Callable[..., Any],
        world: World,
        *,
        deterministic: bool = False,
        dtype: torch.dtype = torch.float32,
        given: BucketPlan | None = None,
        announce: Callable[[BucketPlan, bool], None] = lambda *_: None,
    ) -> None:
        super().__init__(model, _BuiltAtFirstStep(model, self._build), dtype)
        self.plan: BucketPlan | None = None
        self.shared_state = {"buckets": self}
        self._wrap, self._world, self._deterministic, self._dtype = wrap, world, deterministic, dtype
        self._given, self._announce = given, announce
        self._copy = None if given else copy.deepcopy(model)  # now, while it has no hooks

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.plan) if self.plan else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and (state["ranks"], state["sizes"]) == (self._world.size, gradient_sizes(self._model)):
            self.plan = BucketPlan(**state)

    def _build(self, *inputs: Any, **named_inputs: Any) -> nn.Module:
        restored = self.plan
        found = self._given or restored
        plan = found or self._measure(inputs, named_inputs)
        if not found or plan.deterministic != self._deterministic:
            plan = self._world.from_main(partial(plan.solved, self._deterministic, self.least_gain))
        self.plan, self._copy = plan, None
        self._announce(plan, plan != restored)
        hook = compression_hook(self._dtype)
        return self._wrap(self._model, deterministic=self._deterministic, buckets=plan.caps, hook=hook)

    def _measure(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> BucketPlan:
        assert self._copy is not None
        sizes, world = gradient_sizes(self._copy), self._world
        ready, compute = time_gradients(self._copy.train(), inputs, named_inputs, world)
        return BucketPlan(world.size, *time_link(sum(sizes.values()), self._dtype, world), compute, ready, sizes)


class _BuiltAtFirstStep(nn.Module):
    def __init__(self, module: nn.Module, build: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.module, self._build, self._averages = module, build, True
        self.built: list[nn.Module] = []  # in a list, so that its parameters do not show twice

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._averages = False
        try:
            yield
        finally:
            self._averages = True

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        if not self.built and torch.is_grad_enabled():
            self.built.append(self._build(*inputs, **named_inputs))
        model = self.built[0] if self.built else self.module
        with averaging_gradients(model, now=self._averages):  # DDP decides in the forward pass
            return model(*inputs, **named_inputs)
