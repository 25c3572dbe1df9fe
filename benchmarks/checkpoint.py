"""What checkpoints of ResNet-50 and its momentum (205 MB) cost training."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import count, pairwise
from statistics import fmean, median, stdev

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchvision import models

from benchmarks.harness import (
    ResidentLoader,
    default_device,
    imagenet_epoch,
    interleaved_medians,
    memory_mb,
    print_hardware,
    print_ratios,
    scratch_run,
    seconds,
    sgd,
)
from common.base.distributed import World
from common.base.files import durable_file
from common.checkpoint.checkfreq import Checkpointer
from common.checkpoint.pacing import SavePolicy
from common.checkpoint.store import checkpoint_name
from common.optim.precision import Precision
from common.run.meters import read_metrics
from common.sync.all_reduce import AllReduce

SLOW_DISK_OVERHEAD = 0.25  # keeps the intervals, and so that part of the benchmark, short
SLOW_DISK_SECONDS = 1.5  # added to each of a save's three syncs


class Trainee:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, self.args, self.device = folder, args, default_device()
        self.model: nn.Module = models.resnet50().to(self.device)
        self.optimizer = sgd(self.model, 0.0)
        self.state_mb = sum(tensor.nbytes for tensor in self.model.parameters()) * 2 / 1e6
        self.images = torch.randn(args.batch_size, 3, args.image_size, args.image_size, device=self.device)
        self._steps = count()
        self.checkpointer = Checkpointer(World(device=self.device))
        self.checkpointer.register({"model": self.model, "optimizer": self.optimizer})

    def state(self) -> dict[str, object]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def start_save(self) -> None:
        self.checkpointer.save(self.folder / checkpoint_name(0, next(self._steps)), {})

    def train(self, policy: SavePolicy, saves: int, on_save: Callable[[int], None] = lambda _: None) -> "Timeline":
        """The script's own loop, until `saves` checkpoints are on the disk."""
        with scratch_run(self.folder, saving=policy) as run:
            run.register(model=self.model, optimizer=self.optimizer)
            timeline = Timeline(self.images, run.folder.metrics, saves, on_save)
            with suppress(Timeline.Done):
                imagenet_epoch(
                    run, timeline, AllReduce(self.model), self.optimizer, Precision("fp32", self.device), 0.0
                )
        return timeline


class Timeline(ResidentLoader):
    """Also follows the run's saves, and ends the epoch after enough of them."""

    class Done(Exception):
        pass

    def __init__(self, images: torch.Tensor, metrics: Path, saves: int, on_save: Callable[[int], None]) -> None:
        super().__init__(images, 10**9, World())
        self.saves: list[dict[str, float]] = []
        self._metrics, self._metrics_size, self._wanted, self._on_save = metrics, 0, saves, on_save

    def before_step(self) -> None:
        if (size := self._metrics.stat().st_size) != self._metrics_size:
            self._metrics_size = size
            self.saves = [line for line in read_metrics(self._metrics) if line["event"] == "checkpoint"]
            self._on_save(len(self.saves))
        if len(self.saves) >= self._wanted:
            raise Timeline.Done


def stall(trainee: Trainee) -> dict[str, float]:
    def ours() -> float:
        """Both waits count: for the snapshot to start, and before the next update for it to end."""
        took = seconds(trainee.start_save)
        trainee.model(trainee.images).sum().backward()
        took += seconds(trainee.checkpointer.wait_for_snapshot)
        trainee.optimizer.zero_grad()
        trainee.checkpointer.finish()
        return took

    def blocking() -> None:
        with durable_file(trainee.folder / "blocking.pt") as file:
            torch.save(trainee.state(), file)

    def async_save() -> float:
        started = time.perf_counter()
        writing = dcp.async_save(trainee.state(), checkpoint_id=trainee.folder / "dcp", no_dist=True)
        took = time.perf_counter() - started
        writing.result()  # type: ignore[union-attr]
        return took

    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    times = interleaved_medians({"ours": ours, "blocking": lambda: seconds(blocking), "async_save": async_save}, 11)
    print("Stall: " + ", ".join(f"{name} {1e3 * took:.0f} ms" for name, took in times.items()))
    return {f"stall_vs_{name}": times["ours"] / times[name] for name in ("blocking", "async_save")}


def overhead(trainee: Trainee) -> dict[str, float]:
    """Each interval is compared with the steps next to its save in which nothing is written."""
    timeline = trainee.train(SavePolicy(min_seconds=0), saves=trainee.args.intervals + 3)
    starts, steps = timeline.starts, [int(save["global_step"]) for save in timeline.saves]
    losses, lengths = [], []
    for save, (first, last) in list(zip(timeline.saves, pairwise(steps), strict=False))[2:]:  # after it has settled
        # Step `first - 1` ends with the snapshot. A step more leaves room for anything that the write left behind.
        quiet_from = 1 + next(step for step in range(first, last) if starts[step] > starts[first] + save["write_s"])
        quiet_step = (starts[last - 1] - starts[quiet_from]) / (last - 1 - quiet_from)
        losses.append(1 - (last - first) * quiet_step / (starts[last - 1] - starts[first - 1]))
        lengths.append((last - first, starts[last] - starts[first]))
    noise = stdev(losses) / len(losses) ** 0.5
    print(
        f"Overhead: median {median(losses):.2%}, mean {fmean(losses):.2%} with a standard error of {noise:.2%}, "
        f"over {len(losses)} intervals of {median(n for n, _ in lengths):.0f} steps or "
        f"{median(s for _, s in lengths):.1f} s"
    )
    return {"overhead": median(losses), "overhead_noise": noise}


def adaptation(trainee: Trainee) -> dict[str, float]:
    """The disk is slowed by a pause in each fsync, for the second of three sets of saves."""
    fsync, pause, per_phase = os.fsync, [0.0], 4

    def slow_fsync(descriptor: int) -> None:
        time.sleep(pause[0])
        fsync(descriptor)

    def set_disk(saves_done: int) -> None:
        pause[0] = SLOW_DISK_SECONDS if saves_done // per_phase == 1 else 0

    os.fsync = slow_fsync  # type: ignore[assignment]
    try:
        saves = trainee.train(SavePolicy(overhead=SLOW_DISK_OVERHEAD, min_seconds=0), 3 * per_phase, set_disk).saves
    finally:
        os.fsync = fsync
    before, slow, after = (save["interval"] for save in saves[per_phase - 1 :: per_phase])
    print(f"Interval: {before} steps, {slow} on a slow disk, {after} once it has recovered")
    return {"slow_disk_interval": slow / before, "recovered_interval": after / before}


def memory(trainee: Trainee) -> dict[str, float]:
    before, growth = memory_mb(), []
    for _ in range(trainee.args.saves):
        trainee.start_save()
        trainee.checkpointer.finish()
        growth.append(memory_mb() - before)
    print(f"Extra memory: {growth[0]:.0f} MB after one save, {growth[-1]:.0f} MB after {len(growth):,}")
    return {"memory_vs_state": max(growth) / trainee.state_mb}


def main() -> None:
    parts = {part.__name__: part for part in (memory, stall, overhead, adaptation)}
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure (default: the temporary folder)")
    parser.add_argument("--batch-size", type=int, default=128 if on_gpu else 4)
    parser.add_argument("--image-size", type=int, default=224 if on_gpu else 64)
    parser.add_argument("--intervals", type=int, default=10, help="for the overhead")
    parser.add_argument("--saves", type=int, default=1000, help="for the memory")
    args = parser.parse_args()
    print_hardware(default_device())
    ratios: dict[str, float] = {}
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        trainee = Trainee(Path(folder), args)
        for name in sorted(args.only, key=list(parts).index):  # memory first, before any buffer exists
            ratios |= parts[name](trainee)
    print_ratios(**ratios)


if __name__ == "__main__":
    main()
