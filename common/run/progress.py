"""How far a run has come, which is all of the loop's own state, and which validation is its best."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from common.base.errors import UserError, first_few
from common.data.sampler import Sampler

log = logging.getLogger(__name__)

# The first of these that validation reports decides which model is best. The sign makes higher better.
SCORES = {"top1": 1, "perplexity": -1, "wer": -1, "loss": -1}
_PLANNED_AT_ONCE = 128  # several times faster than between the steps, which empty the CPU's caches


class Step(NamedTuple):
    """A batch, and the update that it is part of. `index`, `per_epoch` and `is_last` count updates."""

    epoch: int
    index: int  # type: ignore[assignment]  # within the epoch
    per_epoch: int
    samples: int  # on all ranks together
    weight: float  # for this rank's mean loss, so that an update's gradient is the mean over all its samples
    is_last: bool = False  # of its epoch
    data_wait: float = 0.0  # seconds
    part: float = 1.0  # this batch's share of the update's samples
    updates: bool = True  # False while gradients accumulate
    is_logged: bool = False  # a line follows this update, so figures for it are worth computing


@dataclass
class Progress:
    epoch: int = 0
    position: int = 0  # the samples of this epoch that are consumed, on all ranks together
    global_step: int = 0
    elapsed: float = 0.0  # seconds, over all launches
    samples_seen: int = 0
    train_seconds: float = 0.0
    peak_lr: float = 0.0  # the highest that a step has had
    first_loss: float | None = None  # of the first batch, by which a finite loss is known to have blown up
    epoch_loss: float = 0.0  # the mean of the last epoch whose steps have ended, or of its part since a resume
    last_val: dict[str, float] | None = None
    best_val: dict[str, float] | None = None
    skipped: list[str] = field(default_factory=list)  # the unreadable files that this epoch has met

    _before_launch = (0, 0.0)

    @property
    def samples_per_s(self) -> float:
        """In this launch, since others may have had other hardware. NaN if it has not trained."""
        samples, seconds = self.samples_seen - self._before_launch[0], self.train_seconds - self._before_launch[1]
        return samples / seconds if seconds else float("nan")

    def begin_launch(self) -> None:
        self._before_launch = (self.samples_seen, self.train_seconds)


def plan_steps(sampler: Sampler, progress: Progress, batches_per_update: int, print_freq: int) -> Iterator[Step]:
    """A step for each batch that is left of the epoch. The last update may have fewer batches."""
    steps = _planned(sampler, progress, batches_per_update, print_freq)
    while some := list(islice(steps, _PLANNED_AT_ONCE)):
        yield from some


def _planned(sampler: Sampler, progress: Progress, batches_per_update: int, print_freq: int) -> Iterator[Step]:
    per_epoch, spans = math.ceil(sampler.steps_per_epoch / batches_per_update), sampler.spans(progress.position)
    update = list(islice(spans, batches_per_update))
    while update:
        following, samples = list(islice(spans, batches_per_update)), sum(map(len, update))
        index = sampler.step_at(update[0].start) // batches_per_update
        for span in update:
            yield Step(
                epoch=progress.epoch,
                index=index,
                per_epoch=per_epoch,
                samples=len(span),
                weight=len(sampler.share(span)) * sampler.world_size / samples,
                is_last=not following,
                part=len(span) / samples,
                updates=span is update[-1],
                is_logged=span is update[-1] and (not following or (index + 1) % print_freq == 0),
            )
        update = following


class BestChoice:
    def __init__(self, progress: Progress) -> None:
        self.by: dict[str, Any] | None = None  # as config.json has it
        self._progress, self._has_warned = progress, False

    def choose(self, metric: str, mode: str) -> None:
        if mode not in ("min", "max"):
            raise UserError(f"run.keep_best got the mode {mode!r}. Give 'min' or 'max'.")
        self.by = {"metric": metric, "higher": mode == "max"}

    def continue_from(self, earlier: Mapping[str, Any]) -> None:
        if earlier.get("best_by") != self.by and self._progress.best_val:
            log.info("best.pt was chosen by another metric so far, so it is chosen afresh from here on.")
            self._progress.best_val = None

    def is_best(self, metrics: Mapping[str, float]) -> bool:
        if self.by and self.by["metric"] not in metrics:
            raise UserError(
                f"run.keep_best names {self.by['metric']!r}, but the validation has {first_few(metrics, 10)}. "
                "Name one of those."
            )
        usual = next((item for item in SCORES.items() if item[0] in metrics), None)
        score = (self.by["metric"], 1 if self.by["higher"] else -1) if self.by else usual
        if score is None and not self._has_warned:
            self._has_warned = True
            log.warning(f"There is no best.pt. Choose one of {first_few(metrics)} with run.keep_best(NAME, 'min').")
        if score is None or not (math.isfinite(metrics[score[0]]) and math.isfinite(metrics.get("loss", 0))):
            return False
        (name, sign), best = score, self._progress.best_val
        if is_best := best is None or sign * (metrics[name] - best[name]) > 0:
            self._progress.best_val = dict(metrics)
        return is_best
