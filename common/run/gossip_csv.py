"""Each rank's CSV file, in the format that plotting scripts for the original SGP code read."""

import math
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

from common.base.distributed import World
from common.base.errors import writing
from common.base.files import sync
from common.run.means import find_hits
from common.run.progress import Step

HEADER = (
    "Epoch,itr,BT(s),avg:BT(s),std:BT(s),NT(s),avg:NT(s),std:NT(s),DT(s),avg:DT(s),std:DT(s),"
    "Loss,avg:Loss,Prec@1,avg:Prec@1,Prec@5,avg:Prec@5,val"
)


@dataclass
class Timing:
    """The last value, with a running mean and deviation (Welford's)."""

    last: float = 0.0
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, seconds: float) -> None:
        self.last, self.count, change = seconds, self.count + 1, seconds - self.mean
        self.mean += change / self.count
        self.squares += change * (seconds - self.mean)

    def columns(self) -> str:
        return f"{self.last:.3f},{self.mean:.3f},{math.sqrt(self.squares / max(1, self.count - 1)):.3f}"


class AgentCsv:
    """Register it as shared state, and `open` it afterwards: a resume drops the rows that it will write again."""

    def __init__(self, folder: Path, tag: str, world: World, print_freq: int, untimed_steps: int) -> None:
        self._path = folder / f"{tag}out_r{world.rank}_n{world.size}.csv"
        self._world, self._print_freq, self._untimed_steps = world, print_freq, untimed_steps
        self._timings = [Timing(), Timing(), Timing()]  # of the whole step, of forward and backward, and of data
        self._totals = torch.zeros(4, dtype=torch.float64, device=world.device)  # this epoch's loss, hits, samples
        self._epoch, self._bytes = -1, 0
        self._states: dict[str, Any] = {}  # by file name, also for the world sizes of earlier launches

    def open(self, workers: int, batch_size: int) -> None:
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)  # this node may have a disk of its own
            with self._path.open("ab") as file:
                self._bytes = file.truncate(min(self._bytes, file.tell()))
        if not self._bytes:
            sizes = f"World-Size,{self._world.size}\nNum-DLWorkers,{workers}\nBatch-Size,{batch_size}"
            self._append(f"BEGIN-TRAINING\n{sizes}\n{HEADER}")

    def add_step(
        self, step: Step, loss: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor, seconds: tuple[float, float]
    ) -> None:
        """`seconds` are those of the step without its wait for data, and of the forward and backward pass alone."""
        if self._untimed_steps:
            self._untimed_steps -= 1
        else:
            for timing, took in zip(
                self._timings, (seconds[0] + step.data_wait, seconds[1], step.data_wait), strict=True
            ):
                timing.add(took)
        if step.epoch != self._epoch:
            self._epoch = step.epoch
            self._totals.zero_()
        sums = torch.cat([loss.detach()[None] * len(labels), 100.0 * find_hits(logits.detach(), labels).sum(0)])
        self._totals[:3] += sums
        self._totals[3] += len(labels)
        if step.updates and (step.index % self._print_freq == 0 or step.is_last):
            pairs = zip((sums / len(labels)).tolist(), (self._totals[:3] / self._totals[3]).tolist(), strict=True)
            self._row(step.epoch, step.index, ",".join(f"{now:.4f},{mean:.4f}" for now, mean in pairs), "-1")

    def add_validation(self, epoch: int, top1: float) -> None:
        self._row(epoch, -1, ",".join(["-1"] * 6), f"{top1:.4f}")

    def state_dict(self) -> dict[str, Any]:
        if self._bytes:
            with writing(self._path):
                sync(self._path)
        own = (self._bytes, [astuple(timing) for timing in self._timings], self._epoch, self._totals.tolist())
        return self._states | dict(self._world.gather((self._path.name, own)))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states = state
        if self._path.name in state:
            self._bytes, timings, self._epoch, totals = state[self._path.name]
            self._timings = [Timing(*values) for values in timings]
            self._totals.copy_(self._totals.new_tensor(totals))

    def _row(self, epoch: int, index: int, training: str, validation: str) -> None:
        self._append(
            f"{epoch},{index},{','.join(timing.columns() for timing in self._timings)},{training},{validation}"
        )

    def _append(self, text: str) -> None:
        with writing(self._path), self._path.open("ab") as file:
            self._bytes += file.write(text.encode() + b"\n")
