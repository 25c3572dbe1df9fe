"""The count of unreadable files, over all ranks and across a resume."""

import logging

from common.base.distributed import World
from common.base.errors import first_few
from common.data.loader import Loader
from common.run.progress import Progress

log = logging.getLogger(__name__)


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
