"""Training figures, kept on the device until a line is printed."""

import math
import time

import torch

from common.distributed import World

DIVERGED_AFTER_STEPS = 10


class TrainMeter:
    """Loss, speed and data wait over the steps since the last reading."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._losses: list[torch.Tensor] = []
        self._shares: list[float] = []  # the samples that each of this rank's losses stands for
        self._sizes: list[int] = []  # each step's samples on all ranks
        self._data_wait = 0.0
        self._started = time.perf_counter()
        self._non_finite_steps = 0

    @property
    def has_diverged(self) -> bool:
        """Whether the loss has stayed non-finite. In fp16 a few such steps can be harmless."""
        return self._non_finite_steps >= DIVERGED_AFTER_STEPS

    @property
    def samples(self) -> int:
        return sum(self._sizes)

    def __len__(self) -> int:
        return len(self._losses)

    def restart_clock(self) -> None:
        self._started = time.perf_counter()

    def add(self, loss: torch.Tensor, weight: float, samples: int, data_wait: float) -> None:
        self._losses.append(loss.detach())
        self._shares.append(weight * samples / self._world.size)
        self._sizes.append(samples)
        self._data_wait += data_wait

    def read(self) -> dict[str, float]:
        """Reduce over the ranks and start afresh. This is where the host waits for the device."""
        local = torch.stack(self._losses).cpu().double() * torch.tensor(self._shares, dtype=torch.float64)
        *loss_sums, data_wait = self._world.sum(torch.cat([local, local.new_tensor([self._data_wait])])).tolist()
        for loss_sum in loss_sums:
            self._non_finite_steps = 0 if math.isfinite(loss_sum) else self._non_finite_steps + 1
        samples = self.samples
        figures = {
            "loss": sum(loss_sums) / samples,
            "samples_per_s": samples / (time.perf_counter() - self._started),
            "data_wait_s": data_wait / self._world.size,
        }
        self._losses, self._shares, self._sizes, self._data_wait = [], [], [], 0.0
        self.restart_clock()
        return figures
