"""Which gradients to send together, after MG-WFBP (Shi, Chu and Li, INFOCOM 2019).

Tensors come in the order of sending, each with the time at which its gradient is ready, and its bytes. A grouping is
the number of tensors in each group. A group starts when its last gradient is ready and the group before has ended.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

SLACK = 0.005  # of the earliest end, given up for fewer groups
MIB = 2**20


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
