"""Training figures, kept on the device until a line is printed."""

import math
import time
from operator import mul

import numpy as np
import torch
import torch.distributed as dist

from common.base.distributed import World

DIVERGED_AFTER_STEPS = 10


class Reading:
    """Figures on their way through an all-reduce. No rank has to wait for a slower one just to log."""

    def __init__(self, totals: torch.Tensor, samples: int, seconds: float, world: World, steps: int = 0) -> None:
        self.samples, self.seconds, self.steps = samples, seconds, steps or len(totals) - 1
        self._totals, self._ranks = totals, world.size
        self._work = dist.all_reduce(totals, group=world.control, async_op=True) if world.size > 1 else None

    @property
    def is_ready(self) -> bool:
        return self._work is None or self._work.is_completed()

    def wait(self) -> tuple[list[float], float]:
        """Each step's loss, summed over its samples, and the mean seconds that a rank waited for data."""
        if self._work is not None:
            self._work.wait()
        *loss_sums, data_wait = self._totals.tolist()
        return loss_sums, data_wait / self._ranks


class TrainMeter:
    """Loss, speed and data wait over the steps since the last reading."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._losses: list[torch.Tensor] = []
        self._shares: list[float] = []  # the samples that each of this rank's losses stands for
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

    def add(self, loss: torch.Tensor, weight: float, samples: int, data_wait: float, updates: bool = True) -> None:
        self._updates += updates
        self._losses.append(loss.detach())
        self._shares.append(weight * samples / self._world.size)
        self._samples += samples
        self._data_wait += data_wait

    def read(self) -> Reading:
        """Start afresh. This is where the host waits for the device."""
        loss_sums = map(mul, torch.stack(self._losses).tolist(), self._shares)
        totals = torch.from_numpy(np.array([*loss_sums, self._data_wait], np.float64))
        reading = Reading(totals, self._samples, time.perf_counter() - self._started, self._world, self._updates)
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
        }
