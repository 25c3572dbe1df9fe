"""What a run reports as it goes: loss, speed and unreadable files, in metrics.jsonl, in dashboards and in words."""

import json
import logging
import math
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from operator import mul
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from common.base.console import PROGRESS, format_duration, format_figures
from common.base.distributed import World
from common.base.errors import Diverged, UserError, first_few, writing
from common.base.files import durable_file
from common.checkpoint.state import DIVERGED
from common.data.loader import Loader
from common.run.progress import Progress, Step
from common.run.wandb_mirror import WandbMirror

log = logging.getLogger(__name__)

LINE_KEYS = ("event", "epoch", "global_step", "elapsed")
DIVERGED_AFTER_STEPS = 10
_USUAL_FIGURES = ("loss", "lr", "position", "samples_per_s", "data_wait_s", "bytes_sent")


def require_dashboard(package: str) -> None:
    if find_spec(package) is None:
        raise UserError(f"--{package} needs a package that is not installed. Run: pip install {package}")


def as_numbers(figures: Mapping[str, Any]) -> dict[str, float]:
    """Python's, from torch's and numpy's."""
    numbers = {}
    for name, value in figures.items():
        numbers[name] = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
        if not isinstance(numbers[name], int | float):
            raise UserError(f"The metric {name} is not a single number. Take its mean, or log each part by a name.")
        if name in LINE_KEYS:
            raise UserError(f"Each line of metrics.jsonl has its own {name!r}. Give the metric another name.")
    return numbers


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines of a metrics file, without any that a kill cut short."""
    texts = path.read_bytes().splitlines() if path.exists() else []
    try:
        lines = json.loads(b"[%b]" % b",".join(texts))  # three times faster, which a report on many runs needs
    except ValueError:
        lines = []
        for text in texts:
            with suppress(ValueError):
                lines.append(json.loads(text))
    return [one for one in lines if type(one) is dict and "event" in one and "epoch" in one and "global_step" in one]


def lines_up_to(path: Path, epoch: int, global_step: int) -> list[dict[str, Any]]:
    """Without those that a run restored to that place will redo."""

    def is_kept(line: dict[str, Any]) -> bool:
        # What happens between epochs has the number of the step before, but follows that step's checkpoint.
        is_between_epochs = line["event"] not in ("train", "checkpoint", "resume")
        is_redone = is_between_epochs and (line["global_step"], line["epoch"]) >= (global_step, epoch)
        return line["global_step"] <= global_step and not is_redone

    return list(filter(is_kept, read_metrics(path)))


def digest_of(lines: Iterable[Mapping[str, Any]], before: int = 0) -> int:
    """Tells one history from another. A checkpoint records that of the lines that led to it."""
    for line in lines:
        if line["event"] in ("train", "val"):
            before = zlib.crc32(f"{line['global_step']} {line.get('loss')} {line.get('elapsed')};".encode(), before)
    return before


class MetricsLog:
    """Appends to `path`, after dropping the lines that a run restored to `epoch` and `global_step` will redo."""

    def __init__(
        self, path: Path, epoch: int, global_step: int, *, tensorboard: bool = False, keep_all: bool = False
    ) -> None:
        self._path = path
        lines = read_metrics(path) if keep_all else lines_up_to(path, epoch, global_step)
        self.digest = digest_of(lines)
        self.best: dict[str, Any] = next((line for line in reversed(lines) if line["event"] == "best"), {})
        with durable_file(path) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
        with writing(path):
            self._file = path.open("ab", buffering=0)  # kept open: on a network disk, each opening is a round trip
        self.mirror: WandbMirror | None = None
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(path.parent / "tensorboard", purge_step=global_step + 1)

    def write(self, event: str, epoch: int, global_step: int, elapsed: float, figures: Mapping[str, float]) -> None:
        line = {"event": event, "epoch": epoch, "global_step": global_step, "elapsed": round(elapsed, 3)}
        line |= {name: value if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN
        text, self.digest = json.dumps(line).encode() + b"\n", digest_of([line], self.digest)
        with writing(self._path):
            while text:  # a disk that fills up takes a part, and only then fails
                text = text[self._file.write(text) :]
        if self.mirror:
            self.mirror.add(line)
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(f"{event}/{name}", value, global_step)

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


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


class DataWaitWatch:
    """Says once that a run waits for its data, and what to try."""

    SHARE = 0.1
    AFTER_SECONDS = 10.0

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._waited = self._seconds = 0.0
        self._is_first_line = True

    def add(self, waited: float, seconds: float) -> None:
        if self._is_first_line:  # it includes starting the workers
            self._is_first_line = False
            return
        self._waited, self._seconds = self._waited + waited, self._seconds + seconds
        if self._advice and self._seconds >= self.AFTER_SECONDS and self._waited > self.SHARE * self._seconds:
            log.warning(f"The run waits for data {self._waited / self._seconds:.0%} of the time. {self._advice}")
            self._advice = ""


class RunLog:
    def __init__(self, world: World, progress: Progress, epochs: int, faster_loading: str) -> None:
        self.metrics: MetricsLog | None = None  # only where this rank writes
        self.meter = TrainMeter(world)
        self.sender: Any = None
        self.may_not_count = False
        self._expects_bytes = world.size > 1 and not progress.global_step
        self._progress, self._epochs, self._is_main = progress, epochs, world.is_main
        self._clock_zero = time.perf_counter() - progress.elapsed
        self._pending: tuple[Reading, Step, int, dict[str, float]] | None = None
        self._wait_watch = DataWaitWatch(faster_loading)
        self._epoch_sums = (0.0, 0, 0.0)  # loss, samples and seconds

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._clock_zero

    def restart_clock(self) -> None:
        self._clock_zero = time.perf_counter()

    def write(self, event: str, epoch: int, global_step: int, figures: Mapping[str, float]) -> None:
        if self.metrics:
            self.metrics.write(event, epoch, global_step, self.elapsed, figures)

    def step_ended(
        self, step: Step, loss: torch.Tensor, lr: float, *, ends_line: bool, figures: Mapping[str, Any] | None = None
    ) -> None:
        self.meter.add(loss, step.weight / step.part, step.samples, step.data_wait, step.updates)
        if isinstance(lr, int | float):  # reading a tensor would make the host wait
            self._progress.peak_lr = max(self._progress.peak_lr, float(lr))
        if figures:
            tensors = {name: value for name, value in figures.items() if isinstance(value, torch.Tensor)}
            self.meter.add_own(tensors)
            figures = {name: value for name, value in figures.items() if name not in tensors}
        if ends_line:
            self.flush()
            if self.sender and (self.sender.bytes_sent or not self.may_not_count):
                self._expects_bytes = False
                figures, self.sender.bytes_sent = {"bytes_sent": self.sender.bytes_sent, **(figures or {})}, 0
            self._pending = (
                self.meter.read(),
                step,
                self._progress.global_step,
                as_numbers({"lr": lr, "position": self._progress.position, **(figures or {})}),
            )
        if self._pending and self._pending[0].is_ready:
            self.flush()

    def warn_of_uncounted_bytes(self) -> None:
        if self._expects_bytes and self.may_not_count and not self.sender.bytes_sent and self._is_main:
            log.warning(
                f"{type(self.sender).__name__} has counted no bytes so far. Either the ranks have exchanged nothing, "
                "or it must add what it sends to self.bytes_sent. If that stays so, the report marks its row."
            )
        self._expects_bytes = False

    def flush(self) -> None:
        """Write the training line that is still waiting for other ranks, if there is one."""
        if self._pending is None:
            return
        (reading, step, global_step, more), self._pending = self._pending, None
        figures = self.meter.figures(reading) | more
        if not self._progress.samples_seen:
            loss_sums = reading.wait()[0]
            self._progress.first_loss = loss_sums[0] * len(loss_sums) / reading.samples
        self._progress.samples_seen += reading.samples
        self._progress.train_seconds += reading.seconds
        loss, samples, seconds = self._epoch_sums
        self._epoch_sums = (
            loss + figures["loss"] * reading.samples,
            samples + reading.samples,
            seconds + reading.seconds,
        )
        self.write("train", step.epoch, global_step, figures)
        steps_left = (self._epochs - step.epoch) * step.per_epoch - step.index - 1
        own = {name: value for name, value in figures.items() if name not in _USUAL_FIGURES}
        log.info(
            f"Epoch {step.epoch + 1}/{self._epochs}  step {step.index + 1}/{step.per_epoch}  "
            f"loss {figures['loss']:.4f}  lr {more['lr']:.3g}  {figures['samples_per_s']:,.0f} samples/s  "
            f"data wait {figures['data_wait_s'] / reading.seconds:.0%}  "
            f"{format_duration(steps_left * reading.seconds / reading.steps)} left  {format_figures(own)}".rstrip(),
            extra=PROGRESS,
        )
        self._wait_watch.add(figures["data_wait_s"], reading.seconds)
        # The ranks get here at different steps. If another raised, rank 0 would wait in a collective and not log it.
        if self.meter.has_diverged and self._is_main:
            raise Diverged(
                f"Training has diverged: the loss was not finite for {DIVERGED_AFTER_STEPS} steps. {DIVERGED}"
            )

    def steps_ended(self) -> None:
        """Leave a line for the epoch, since a terminal keeps none of those for its steps."""
        self.flush()
        (loss, samples, seconds), self._epoch_sums = self._epoch_sums, (0.0, 0, 0.0)
        if samples:
            self._progress.epoch_loss = loss / samples
            part = " since the resume" if samples < self._progress.position else ""
            speed = f"{samples / seconds:,.0f} samples/s"
            log.info(f"Training in epoch {self._progress.epoch + 1}{part}: loss {loss / samples:.5g}  {speed}")

    def close(self) -> None:
        if self.metrics:
            self.metrics.close()

    def close_mirror(self, *, is_final: bool, has_failed: bool) -> None:
        if self.metrics and self.metrics.mirror:
            self.metrics.mirror.close(is_final=is_final, has_failed=has_failed)


class SkippedFiles:
    """All ranks call every method."""

    def __init__(self, world: World, progress: Progress) -> None:
        self.training_loader: Loader | None = None
        self._world, self._progress = world, progress
        self._left_out: list[str] = []
        self._never_loaded = 0

    def count_training(self) -> None:
        """Bring `progress.skipped` up to date."""
        self._progress.skipped = sorted({*self._progress.skipped, *self._tally(self.training_loader)})

    def end_training(self) -> int:
        """The epoch's count."""
        self.count_training()
        if bad := self._progress.skipped:
            log.warning(f"Other images stood in for {len(bad)} unreadable one(s) in this epoch: {first_few(bad, 3)}.")
        return len(bad)

    def count_validation(self, loader: Loader) -> None:
        self._left_out, self._never_loaded = self._tally(loader), getattr(loader, "left_out", 0)

    def validation_metrics(self) -> dict[str, float]:
        if self._left_out:
            log.warning(f"Validation left out {len(self._left_out)} image(s): {first_few(self._left_out, 3)}.")
        return {"left_out": count} if (count := len(self._left_out) + self._never_loaded) else {}

    def _tally(self, loader: Loader | None) -> list[str]:
        bad_files = getattr(loader, "bad_files", None)
        return bad_files.tally(self._world) if bad_files else []
