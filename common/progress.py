"""How far a run has come, which is all of the loop's own state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# The first of these that validation reports decides which model is best. The sign makes higher better.
_SCORES = {"top1": 1, "perplexity": -1, "wer": -1, "loss": -1}


class Step(NamedTuple):
    epoch: int
    index: int  # type: ignore[assignment]  # within the epoch
    per_epoch: int
    samples: int  # on all ranks together
    weight: float  # for this rank's mean loss; not 1 where a short last batch gives the ranks unequal shares
    is_last: bool = False  # of its epoch
    data_wait: float = 0.0  # seconds


@dataclass
class Progress:
    epoch: int = 0
    position: int = 0  # the samples of this epoch that are consumed, on all ranks together
    global_step: int = 0
    elapsed: float = 0.0  # seconds, over all launches
    samples_seen: int = 0
    train_seconds: float = 0.0
    last_val: dict[str, float] | None = None
    best_val: dict[str, float] | None = None

    @property
    def samples_per_s(self) -> float:
        return self.samples_seen / self.train_seconds if self.train_seconds else float("nan")

    def record_validation(self, figures: Mapping[str, float]) -> bool:
        """Returns whether these are the best figures so far."""
        self.last_val = dict(figures)
        name = next(name for name in _SCORES if name in figures)
        is_best = self.best_val is None or _SCORES[name] * (figures[name] - self.best_val[name]) > 0
        if is_best:
            self.best_val = self.last_val
        return is_best
