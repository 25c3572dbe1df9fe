"""When a run saves: at a fixed interval, or at the one that CheckFreq's tuner finds from the run's own timings."""

import logging
import time
from dataclasses import dataclass

from common.checkpoint.checkfreq import IntervalTuner, SaveReport

log = logging.getLogger(__name__)

_WARMUP_STEPS = 2  # compiling and autotuning make a launch's first steps slow
_WORTH_MENTIONING = 1.5  # the factor by which the interval must move to be logged again
_LONGEST_SKIP = 20  # steps


@dataclass(frozen=True)
class SavePolicy:
    every: int | None = None  # steps; 0 saves only at epoch ends and stops, and None tunes the interval
    overhead: float = 0.02
    min_seconds: float = 60.0
    blocking: bool = False
    prefix: str = ""  # of the files' names
    keep_epochs: bool = False  # never prune the checkpoint that ends an epoch

    def describe(self) -> str:
        cost = f"{100 * self.overhead:g}% of the time"
        if self.every is not None:
            interval = f"every {self.every} step(s), " if self.every else ""
        elif self.min_seconds:
            interval = f"every {self.min_seconds:g} s (less often if that costs over {cost}), "
        else:
            interval = f"as often as they fit into {cost}, "
        kind = "Blocking" if self.blocking else "Background"
        return f"{kind} checkpoints: {interval}after each epoch and on a stop."


class Pacer:
    def __init__(self, policy: SavePolicy) -> None:
        self._policy = policy
        self._tuner = IntervalTuner(policy.overhead, policy.min_seconds)
        self._steps = self._steps_since_save = self._next_look = 0
        self._step_started: float | None = None
        self._is_writing = self._is_measuring = False
        self._logged_interval = 0

    @property
    def interval(self) -> int:
        """In steps; 0 if there is none, or none yet."""
        return (self._tuner.interval or 0) if self._policy.every is None else self._policy.every

    def is_fixed_save(self, global_step: int) -> bool:
        return bool(self._policy.every and global_step % self._policy.every == 0)

    def wants_tuned_save(self) -> bool:
        steps = self._steps_since_save + 1  # the ranks agree on the next step
        if self._policy.every is not None or self._is_writing or steps < self._next_look:
            return False
        interval = self.interval
        # Working out the interval takes longer than a small model's step can spare, so skip the steps far from it.
        self._next_look = steps + min((interval - steps) // 2, _LONGEST_SKIP)
        return 0 < interval <= steps

    def step_ended(self) -> None:
        now = time.perf_counter()
        if self._step_started is not None and self._steps >= _WARMUP_STEPS:
            self._tuner.record_step(now - self._step_started, self._is_writing)
        self._step_started = now
        self._steps += 1
        self._steps_since_save += 1

    def save_started(self, *, between_steps: bool) -> None:
        """Only a save that has steps on both sides shows what saving costs training."""
        self._steps_since_save = self._next_look = 0
        self._is_writing, self._is_measuring = not self._policy.blocking, between_steps
        self._step_started = time.perf_counter() if between_steps else None
        self._tuner.begin_save()

    def steps_paused(self) -> None:
        self._step_started, self._is_measuring = None, self._is_measuring and not self._is_writing

    def save_ended(self, report: SaveReport | None) -> None:
        was_measuring, self._is_writing, self._is_measuring = self._is_measuring, False, False
        if not (report and was_measuring and self._policy.every is None):
            return
        self._tuner.record_save(report.snapshot_s, report.snapshot_s + report.write_s)
        smaller, larger = sorted((self.interval, self._logged_interval))
        if larger > _WORTH_MENTIONING * smaller:
            self._logged_interval = self.interval
            log.info(self._tuner.explain())
