"""Keeps a folder's checkpoints, logs and weight files to one history. What leaves that is moved, never deleted."""

import logging
import shutil
from functools import cached_property
from pathlib import Path

from common.base.errors import writing
from common.checkpoint.store import Restored, list_checkpoints, place_of
from common.run.metrics_file import digest_of, lines_up_to
from common.run.progress import Progress
from common.run.runfolder import RunFolder, free_name

log = logging.getLogger(__name__)


class History:
    """How the folder stands to the checkpoint from which a launch continues. Only rank 0 has one."""

    def __init__(self, folder: RunFolder, restored: Restored, progress: Progress, prefix: str) -> None:
        self._folder = folder
        own = list_checkpoints(folder.checkpoints, prefix)
        others = [path for path in own if not path.samefile(restored.path)]
        self.is_own_checkpoint = len(others) < len(own)
        logged = digest_of(lines_up_to(folder.metrics, progress.epoch, progress.global_step))
        self._log_agrees = restored.shared.get("log", logged) == logged
        is_foreign = not (self._log_agrees or self.is_own_checkpoint)
        self.abandoned = [
            path for path in others if is_foreign or place_of(path) >= (progress.global_step, progress.epoch)
        ]
        self.goes_on = self.is_own_checkpoint and not self.abandoned

    def cut_back(self, *, is_finished: bool) -> None:
        """Make room for what follows the checkpoint."""
        folder = self._folder
        if not (is_finished and self.goes_on):
            if self.goes_on and folder.weights.exists() and folder.best.exists():  # a finished run trains on
                with writing(folder.best):
                    shutil.copy(folder.best, self._superseded)
            self.supersede(folder.weights, folder.ema)
        if not self._log_agrees:
            self.supersede(folder.metrics, *folder.agent_logs())
        elif not self.goes_on:  # the lines after the checkpoint are about to be dropped
            for file in filter(Path.exists, (folder.metrics, *folder.agent_logs())):
                with writing(file):
                    shutil.copy(file, self._superseded)

    def supersede(self, *files: Path) -> None:
        for file in filter(Path.exists, files):
            with writing(file):
                file.rename(self._superseded / file.name)
            log.info(f"Moved {file.name} to {self._superseded}, since this launch goes on without it.")

    @cached_property
    def _superseded(self) -> Path:
        (path := free_name(self._folder.path, "superseded")).mkdir()
        return path
