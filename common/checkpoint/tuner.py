"""CheckFreq's interval: as short as the disk and the allowed overhead permit, measured as the run goes."""

import math
from collections import deque
from statistics import fmean

_MIN_STEPS = 5  # timed before the first save
_STEP_WINDOW = 100
_SAVE_WINDOW = 3


def tuned_interval(step: float, cost: float, duration: float, overhead: float) -> int:
    """The paper's rule. A save must end before the next begins, and cost at most `overhead` of its interval."""
    return max(math.ceil(duration / step), math.ceil(cost / (overhead * step)), 1)


class IntervalTuner:
    """Means rather than medians: on a GPU the host runs ahead, and then waits for many steps in one."""

    def __init__(self, overhead: float, min_seconds: float) -> None:
        self._overhead, self._min_seconds = overhead, min_seconds
        self._quiet_steps: deque[float] = deque(maxlen=_STEP_WINDOW)
        self._steps_beside_write: list[float] = []
        self._costs: deque[float] = deque(maxlen=_SAVE_WINDOW)
        self._durations: deque[float] = deque(maxlen=_SAVE_WINDOW)
        self._cost = self._duration = 0.0

    def record_step(self, seconds: float, beside_write: bool) -> None:
        (self._steps_beside_write if beside_write else self._quiet_steps).append(seconds)

    def begin_save(self) -> None:
        self._steps_beside_write.clear()

    def record_save(self, stall: float, duration: float) -> None:
        slowdown = sum(self._steps_beside_write) - len(self._steps_beside_write) * self._step
        self._costs.append(stall + min(max(slowdown, 0), duration))
        self._durations.append(duration)
        self._cost, self._duration = fmean(self._costs), fmean(self._durations)

    @property
    def interval(self) -> int | None:
        """In steps. None until enough of them are timed."""
        if not self._step:
            return None
        return max(tuned_interval(self._step, self._cost, self._duration, self._overhead), self._floor)

    def explain(self) -> str:
        if self.interval == self._floor > 1:
            reason = f"--chk-min-seconds allows one every {self._min_seconds:g} s"
        elif self._duration > self._cost / self._overhead:
            reason = "the disk is no faster"
        else:
            reason = f"that keeps the overhead within {100 * self._overhead:g}%"
        return (
            f"Checkpoint every {self.interval} steps, because {reason}. A step takes {self._step:.3g} s; "
            f"a save costs training {self._cost:.3g} s and lasts {self._duration:.3g} s."
        )

    @property
    def _step(self) -> float:
        return fmean(self._quiet_steps) if len(self._quiet_steps) >= _MIN_STEPS else 0.0

    @property
    def _floor(self) -> int:
        return math.ceil(self._min_seconds / self._step)
