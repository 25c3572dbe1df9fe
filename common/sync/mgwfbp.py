"""MG-WFBP: Efficient Data Communication for Distributed Synchronous SGD Algorithms (Shi, Chu and Li, INFOCOM 2019).

A gradient can be sent while the backward pass goes on, but every message pays the link's latency. MG-WFBP measures
when each gradient is ready and how long an all-reduce takes, and merges gradients into the groups that end soonest.
`best_groups` is that choice, and `MergedAllReduce` makes the groups DDP's buckets.

In the functions below, tensors come in the order of sending, each with the time at which its gradient is ready, and
its bytes. A grouping is the number of tensors in each group. A group starts when its last gradient is ready and the
group before has ended.
"""

import copy
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from common.base.distributed import World, averaging_gradients
from common.base.errors import UserError
from common.base.files import durable_file
from common.sync.all_reduce import AllReduce, compression_hook

SLACK = 0.005  # of the earliest end, given up for fewer groups
MIB = 2**20
_WARM_PASSES, _TIMED_PASSES, _TIMED_ALL_REDUCES = 3, 10, 5
LEAST_GAIN = 0.02  # of a step
UNCERTAINTY = 1.3  # by this factor a link may be slower or faster against the backward pass than it has measured


class Link(NamedTuple):
    """The time of an all-reduce."""

    latency: float
    seconds_per_byte: float

    def seconds(self, size: float) -> float:
        return self.latency + self.seconds_per_byte * size


def fit_link(sizes: Sequence[int], seconds: Sequence[float]) -> Link:
    """By least relative error, or the large sizes would drown the latency."""
    x, t = np.array(sizes, float), np.array(seconds, float)
    weights = t**-2 / (t**-2).sum()
    centred = x - weights @ x
    slope = max(0.0, weights @ (centred * (t - t[0])) / (weights @ centred**2))
    return Link(max(1e-6, float(weights @ (t - slope * x))), float(slope))


def best_groups(ready: Sequence[float], sizes: Sequence[int], link: Link, slack: float = SLACK) -> list[int]:
    """The fewest groups that end within `slack` of the earliest possible end."""
    sums, ends = np.array([0, *accumulate(sizes)]), np.zeros(len(sizes) + 1)
    for j, at in enumerate(ready, 1):
        ends[j] = (np.maximum(ends[:j], at) + link.latency + link.seconds_per_byte * (sums[j] - sums[:j])).min()
    deadline, groups, last = ends[-1] * (1 + slack + 1e-12), [], len(sizes)
    while last:
        first = last - 1
        while first and ready[last - 1] + link.seconds(sums[last] - sums[first - 1]) <= deadline:
            first -= 1
        deadline -= link.seconds(sums[last] - sums[first])
        groups.append(last - first)
        last = first
    return groups[::-1]


def robust_groups(ready: Sequence[float], sizes: Sequence[int], link: Link) -> list[int]:
    """The fewest groups leave no time to spare: a faster link idles between them, and a slower one falls behind."""
    links = [Link(link.latency, factor * link.seconds_per_byte) for factor in (1 / UNCERTAINTY, 1, UNCERTAINTY)]
    choices = [best_groups(ready, sizes, each) for each in links]
    all_cuts = sorted({cut for groups in choices for cut in accumulate(groups)})
    choices.append(np.diff([0, *all_cuts]).tolist())
    return min(choices, key=lambda groups: sum(end_time(ready, sizes, each, groups) for each in links))


def capped_groups(sizes: Sequence[int], cap: float = 25 * MIB, first_cap: float = MIB) -> list[int]:
    """As DDP fills its buckets, by default: each closes on reaching its cap."""
    groups: list[int] = []
    count = filled = 0
    for size in sizes:
        count, filled = count + 1, filled + size
        if filled >= (cap if groups else first_cap):
            groups.append(count)
            count = filled = 0
    return groups + [count] * bool(count)


def group_bytes(sizes: Sequence[int], groups: Sequence[int]) -> list[int]:
    return [sum(sizes[last - count : last]) for count, last in zip(groups, accumulate(groups), strict=True)]


def end_time(ready: Sequence[float], sizes: Sequence[int], link: Link, groups: Sequence[int]) -> float:
    end = 0.0
    for size, last in zip(group_bytes(sizes, groups), accumulate(groups), strict=True):
        end = max(end, ready[last - 1]) + link.seconds(size)
    return end


def time_gradients(
    model: nn.Module, inputs: Sequence[Any], named_inputs: Mapping[str, Any], world: World
) -> tuple[dict[str, float], float]:
    """The seconds into the backward pass at which each gradient is ready, in rank 0's order, and those of both passes.

    Each is the slowest rank's median. It spoils `model`, so give it a copy.
    """
    mark, between = _clock(world.device)
    marks: dict[str, Any] = {}
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, parameter in trained.items():
        parameter.register_post_accumulate_grad_hook(partial(lambda name, _: marks.update({name: mark()}), name))
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # a copy's lie apart, which cuDNN would mend in every call

    passes: list[tuple[dict[str, float], float]] = []
    with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
        for _ in range(_WARM_PASSES + _TIMED_PASSES):
            own, own_named = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (inputs, named_inputs))
            marks.clear()
            model.zero_grad()
            torch.clear_autocast_cache()
            world.barrier()
            started = mark()
            outputs = [each for each in tree_leaves(model(*own, **own_named)) if getattr(each, "requires_grad", False)]
            with torch.autocast(world.device.type, enabled=False):
                loss = torch.stack([output.float().square().mean() for output in outputs]).sum()
                turned = mark()
                loss.backward()
            ended = mark()
            # One without a gradient counts as ready last.
            passes.append(
                ({name: between(turned, marks.get(name, ended)) for name in trained}, between(started, ended))
            )
    timed = passes[_WARM_PASSES:]
    medians = {name: median(ready[name] for ready, _ in timed) for name in {**marks, **trained}}
    of_ranks = world.gather((medians, median(total for _, total in timed)))
    return {name: max(ready[name] for ready, _ in of_ranks) for name in of_ranks[0][0]}, max(t for _, t in of_ranks)


def time_link(most_bytes: int, dtype: torch.dtype, world: World) -> Link:
    """On DDP's own group and device. Bytes are those of the fp32 gradients, which travel as `dtype`."""
    mark, between = _clock(world.device)
    sizes: list[int] = []
    seconds: list[float] = []
    size = 4096
    while len(sizes) < 3 or (size <= min(most_bytes, 64 * MIB) and seconds[-1] <= 1):
        message = torch.zeros(size // 4, dtype=dtype, device=world.device)
        dist.all_reduce(message)
        between(mark(), mark())  # waits for the GPU
        world.barrier()
        started = mark()
        for _ in range(_TIMED_ALL_REDUCES):
            dist.all_reduce(message)
        seconds.append(max(world.gather(between(started, mark()))) / _TIMED_ALL_REDUCES)
        sizes.append(size)
        size *= 4
    return fit_link(sizes, seconds)


def _clock(device: torch.device) -> tuple[Callable[[], Any], Callable[[Any, Any], float]]:
    """A mark in time that never waits for a GPU, and the seconds between two, which does."""
    if device.type != "cuda":
        return time.perf_counter, lambda first, second: second - first

    def mark() -> torch.cuda.Event:
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def between(first: torch.cuda.Event, second: torch.cuda.Event) -> float:
        second.synchronize()
        return first.elapsed_time(second) / 1000

    return mark, between


@dataclass(frozen=True)
class BucketPlan:
    ranks: int
    latency_s: float
    seconds_per_byte: float
    compute_s: float  # forward and backward
    ready_s: dict[str, float]  # in the order of coming
    sizes: dict[str, int]  # in the order of definition
    deterministic: bool = False  # DDP then fills its buckets in the order of definition, and sends the last first
    groups: list[int] | None = None  # tensors in each bucket, as they are sent; None keeps DDP's own

    @property
    def names(self) -> list[str]:
        """In the order of sending."""
        return [*self.sizes][::-1] if self.deterministic else [*self.ready_s]

    @property
    def problem(self) -> tuple[list[float], list[int], Link]:
        """The first arguments of `best_groups` and `end_time`."""
        ready = list(accumulate((self.ready_s[name] for name in self.names), max))
        return ready, [self.sizes[name] for name in self.names], Link(self.latency_s, self.seconds_per_byte)

    @property
    def default_groups(self) -> list[int]:
        sizes = self.problem[1]
        return capped_groups(sizes[::-1])[::-1] if self.deterministic else capped_groups(sizes)

    @property
    def bucket_bytes(self) -> list[int]:
        return group_bytes(self.problem[1], self.groups or self.default_groups)

    @property
    def caps(self) -> list[float] | None:
        """For `data_parallel`. A bucket closes on reaching its cap, so the groups come out exact."""
        caps = [size / MIB for size in self.bucket_bytes]
        return None if self.groups is None else caps[::-1] if self.deterministic else caps

    def exposed(self, groups: list[int] | None) -> float:
        """The predicted seconds of communication after the backward pass."""
        return end_time(*self.problem, groups or self.default_groups) - max(self.ready_s.values())

    def solved(self, deterministic: bool, least_gain: float = LEAST_GAIN) -> "BucketPlan":
        plan = replace(self, deterministic=deterministic)
        groups, default = robust_groups(*plan.problem), plan.exposed(None)
        is_worth_it = default - plan.exposed(groups) >= least_gain * (self.compute_s + default)
        return replace(plan, groups=groups if is_worth_it else None)


def gradient_sizes(model: nn.Module) -> dict[str, int]:
    return {name: parameter.nbytes for name, parameter in model.named_parameters() if parameter.requires_grad}


def read_plans(file: Path) -> list[BucketPlan]:
    """One for each form of the model: a low-rank run has two."""
    try:
        plans = [BucketPlan(**fields) for fields in json.loads(file.read_bytes())]
        for plan in plans:
            if plan.ready_s.keys() != plan.sizes.keys() or sum(plan.groups or [len(plan.sizes)]) != len(plan.sizes):
                raise ValueError("its groups, times and sizes are not of the same tensors")
            if min(plan.bucket_bytes) <= 0 or not plan.exposed(plan.groups) >= 0:
                raise ValueError("it has an empty group, or a negative time")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"Cannot read the plan {file}: {getattr(error, 'strerror', None) or error}. --buckets takes default, auto, "
            "a size in MiB, or the buckets.json of a run with --buckets auto."
        ) from error
    return plans


def add_plan(file: Path, plan: BucketPlan) -> None:
    """In place of an earlier one of the same model."""
    plans = read_plans(file) if file.exists() else []
    if plan not in plans:
        kept = [other for other in plans if other.sizes != plan.sizes]
        with durable_file(file) as output:
            output.write(json.dumps([*map(asdict, [*kept, plan])], indent=1).encode() + b"\n")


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
        if state and (state["ranks"], state["sizes"]) == (self._world.size, gradient_sizes(self.model)):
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
        return self._wrap(self.model, deterministic=self._deterministic, buckets=plan.caps, hook=hook)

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
