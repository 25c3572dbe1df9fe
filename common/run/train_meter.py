"""Training figures, kept on the device until a line is printed."""

import math
import time
from collections.abc import Mapping, Sequence
from operator import mul

import numpy as np
import torch
import torch.distributed as dist

from common.base.distributed import World
from common.run.metrics_file import as_numbers

DIVERGED_AFTER_STEPS = 10


class Reading:
    """Figures on their way through an all-reduce. No rank has to wait for a slower one just to log."""

    def __init__(
        self, totals: torch.Tensor, samples: int, seconds: float, world: World, steps: int, own: Sequence[str]
    ) -> None:
        """`totals` starts with a sum and a count for each of a script's `own` metrics."""
        self._own = own
        self.samples, self.seconds, self.steps = samples, seconds, steps
        self._totals, self._ranks = totals, world.size
        self._work = dist.all_reduce(totals, group=world.control, async_op=True) if world.size > 1 else None

    @property
    def is_ready(self) -> bool:
        return self._work is None or self._work.is_completed()

    def wait(self) -> tuple[list[float], float]:
        """Each step's loss, summed over its samples, and the mean seconds that a rank waited for data."""
        if self._work is not None:
            self._work.wait()
        *loss_sums, data_wait = self._totals.tolist()[2 * len(self._own) :]
        return loss_sums, data_wait / self._ranks

    def own_means(self) -> dict[str, float]:
        """After `wait`."""
        totals = self._totals.tolist()
        return {name: totals[2 * place] / totals[2 * place + 1] for place, name in enumerate(self._own)}


class TrainMeter:
    """Loss, speed and data wait over the steps since the last reading."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._losses: list[torch.Tensor] = []
        self._shares: list[float] = []  # the samples that each of this rank's losses stands for
        self._own: dict[str, list[tuple[torch.Tensor, float]]] = {}
        self._samples = 0  # on all ranks
        self._updates = 0
        self._data_wait = 0.0
        self._started = time.perf_counter()
        self._non_finite_steps = 0

    @property
    def has_diverged(self) -> bool:
        """Whether the loss has stayed non-finite. In fp16 a few such steps can be harmless."""
        return self._non_finite_steps >= DIVERGED_AFTER_STEPS

    def restart_clock(self) -> None:
        self._started = time.perf_counter()

    def add(self, loss: torch.Tensor, weight: float, samples: int, data_wait: float, updates: bool) -> None:
        self._updates += updates
        self._losses.append(loss.detach())
        self._shares.append(weight * samples / self._world.size)
        self._samples += samples
        self._data_wait += data_wait

    def add_own(self, metrics: Mapping[str, torch.Tensor]) -> None:
        """A script's metrics of the batch that was added last."""
        for name, value in metrics.items():
            self._own.setdefault(name, []).append((value.detach().float().mean(), self._shares[-1]))

    def read(self) -> Reading:
        """Start afresh. This is where the host waits for the device."""
        loss_sums = map(mul, torch.stack(self._losses).tolist(), self._shares)
        names, own = sorted(self._own), []
        for name in names:
            values, shares = zip(*self._own.pop(name), strict=True)
            own += [sum(map(mul, torch.stack(values).tolist(), shares)), sum(shares)]
        totals = torch.from_numpy(np.array([*own, *loss_sums, self._data_wait], np.float64))
        reading = Reading(totals, self._samples, time.perf_counter() - self._started, self._world, self._updates, names)
        self._losses, self._shares, self._samples, self._updates, self._data_wait = [], [], 0, 0, 0.0
        self.restart_clock()
        return reading

    def figures(self, reading: Reading) -> dict[str, float]:
        loss_sums, data_wait = reading.wait()
        for loss_sum in loss_sums:
            self._non_finite_steps = 0 if math.isfinite(loss_sum) else self._non_finite_steps + 1
        return {
            "loss": sum(loss_sums) / reading.samples,
            "samples_per_s": reading.samples / reading.seconds,
            "data_wait_s": data_wait,
            **as_numbers(reading.own_means()),
        }
