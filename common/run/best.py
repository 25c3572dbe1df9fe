"""Which validation makes best.pt."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from common.base.errors import UserError, first_few
from common.run.progress import SCORES, Progress

log = logging.getLogger(__name__)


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
        return self._progress.record_validation(metrics, score)
