"""What the benchmarks share: interleaved timing, memory readings, photos, and the last line."""

import json
import logging
import os
import platform
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

import train_imagenet
import trainer_multi
from common.base.distributed import World
from common.cli import Recipe
from common.data.loader import Batch, Loader
from common.data.sampler import Sampler
from common.optim.basic import Preconditioner, fused_sgd, parameter_groups
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.settings import RunSettings
from common.run.startup import start_run
from common.sync import Sync
from common.sync.all_reduce import AllReduce
from common.tasks.task import Task


class ResidentLoader:
    """Serves one batch again and again, and notes when each step begins."""

    def __init__(self, images: torch.Tensor, steps: int, world: World) -> None:
        self.sampler = Sampler(steps * len(images) * world.size, len(images), world.rank, world.size)
        self.starts: list[float] = []
        self._batch = (images, images.new_zeros(len(images), dtype=torch.int64))

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        self.starts = []
        for _ in self.sampler.spans(start):
            _drain_gpu()
            self.starts.append(time.perf_counter())
            self.before_step()
            yield self._batch

    def before_step(self) -> None:
        pass

    def close(self) -> None:
        pass


@contextmanager
def scratch_run(parent: Path | None = None, **settings: Any) -> Iterator[Run]:
    """A quiet run in a temporary folder, for driving a script's own loop."""
    logging.disable(logging.INFO)
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        start_run(RunSettings("benchmark", "benchmark", epochs=1, output_dir=Path(folder), **settings)) as run,
    ):
        run.begin({})
        yield run


def sgd(model: nn.Module, lr: float) -> torch.optim.SGD:
    """As the scripts build it by default."""
    return fused_sgd(parameter_groups(model), lr, 0.9, 1e-4)


def imagenet_epoch(
    run: Run, loader: Loader, sync: Sync, optimizer: torch.optim.Optimizer, precision: Precision, lr: float
) -> None:
    """train_imagenet.py's own loop, by the default recipe."""
    train_imagenet.train_one_epoch(run, loader, sync.module, optimizer, precision, lr, Recipe(), sync, None)


def multi_epoch(
    run: Run,
    task: Task,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    lr: float,
    kfac: Preconditioner | None = None,
) -> None:
    """trainer_multi.py's own loop, on one rank and at a constant rate."""
    sync = AllReduce(task.model)
    epoch = partial(trainer_multi.train_one_epoch, batches_per_update=1, diagnose=False, unscale=True)
    epoch(run, task, sync.module, optimizer, precision, lambda _: lr, Recipe(), sync, kfac)


def seconds(work: Callable[[], object]) -> float:
    """How long `work` takes, including what it leaves queued on a GPU."""
    _drain_gpu()
    started = time.perf_counter()
    work()
    _drain_gpu()
    return time.perf_counter() - started


def interleaved_medians(candidates: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each candidate measures itself once a round, in a rotating order, after a round that warms up."""
    names = list(candidates)
    results: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(candidates[name]())
    return {name: median(values[1:]) for name, values in results.items()}


def memory_mb(field: str = "VmRSS") -> float:
    """This process's resident memory, or with `VmHWM` its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def print_hardware(device: torch.device) -> None:
    gpu = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    print(f"{os.cpu_count()} cores ({platform.machine()}){gpu}, torch {torch.__version__}", flush=True)


def print_ratios(**ratios: float) -> None:
    print(json.dumps({name: round(value, 4) for name, value in ratios.items()}))


def link_photos(source: Path, folder: Path, count: int) -> None:
    """Fill `folder` with class folders of `count` links to the JPEGs under `source`, repeating them if needed."""
    found = (path for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = sorted(islice(found, count))
    if not photos:
        raise SystemExit(f"error: there are no JPEG files under {source}. Give --data a folder of class folders.")
    for number, photo in zip(range(count), cycle(photos), strict=False):
        link = folder / f"class{number % 8}" / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photo.resolve())


def _drain_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
