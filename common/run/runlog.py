"""What a run reports as it goes: lines in metrics.jsonl, and the same in words."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import torch

from common.base.console import PROGRESS, format_duration, format_figures
from common.base.distributed import World
from common.base.errors import Diverged
from common.checkpoint.state import DIVERGED
from common.run.metrics_file import MetricsLog, as_numbers
from common.run.progress import Progress, Step
from common.run.train_meter import DIVERGED_AFTER_STEPS, Reading, TrainMeter

log = logging.getLogger(__name__)

_USUAL_FIGURES = ("loss", "lr", "samples_per_s", "data_wait_s", "bytes_sent")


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
        self._progress, self._epochs = progress, epochs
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
        if figures:
            tensors = {name: value for name, value in figures.items() if isinstance(value, torch.Tensor)}
            self.meter.add_own(tensors)
            figures = {name: value for name, value in figures.items() if name not in tensors}
        if ends_line:
            self.flush()
            if self.sender:
                figures, self.sender.bytes_sent = {"bytes_sent": self.sender.bytes_sent, **(figures or {})}, 0
            self._pending = (
                self.meter.read(),
                step,
                self._progress.global_step,
                as_numbers({"lr": lr, **(figures or {})}),
            )
        if self._pending and self._pending[0].is_ready:
            self.flush()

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
        if self.meter.has_diverged:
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
