"""A model's measurements and the buckets that follow from them, as buckets.json and a checkpoint hold them."""

import json
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path

from torch import nn

from common.base.errors import UserError
from common.base.files import durable_file
from common.sync.merging import MIB, Link, best_groups, capped_groups, end_time, group_bytes

LEAST_GAIN = 0.02  # of a step
# The fewest groups leave no time to spare, and beside a backward pass a link is slower than it measures alone.
CAUTION = 1.3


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
        """The first arguments of `merging`'s functions."""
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
        ready, sizes, link = plan.problem
        groups = best_groups(ready, sizes, Link(link.latency, CAUTION * link.seconds_per_byte))
        default = plan.exposed(None)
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
