"""A launch's first writes to the run folder, which come only once its set-up has succeeded."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from common.base.console import Console
from common.base.distributed import World
from common.base.files import durable_file
from common.checkpoint.store import Restored, set_aside
from common.run.config import describe_launch
from common.run.metrics_file import LINE_KEYS, MetricsLog
from common.run.progress import Progress
from common.run.runfolder import RunFolder
from common.run.settings import RunSettings
from common.run.weight_files import WeightFiles

log = logging.getLogger(__name__)


@dataclass
class Opening:
    """All ranks call every method. `writes` is true on rank 0 at most."""

    settings: RunSettings
    world: World
    folder: RunFolder
    progress: Progress
    writes: bool
    starts_over: bool
    console: Console
    record: str = ""  # of this launch, as JSON
    files: dict[Path, Callable[[BinaryIO], object]] = field(default_factory=dict)  # that a run writes once

    def open(self, details: Mapping[str, Any], *, is_current: bool = True) -> MetricsLog | None:
        folder, progress, settings, metrics = self.folder, self.progress, self.settings, None
        if self.writes:
            self._move_aside_if_asked()
            config = describe_launch(settings, self.world.size, {"first_step": progress.global_step, **details})
            folder.record_launch(config, settings, is_current=is_current)
            self.record = json.dumps(config)
            for path, write in self.files.items():
                if is_current and not (progress.global_step and path.exists()):
                    with durable_file(path) as file:
                        write(file)
            options = {"tensorboard": settings.tensorboard, "keep_all": settings.evaluate}
            metrics = MetricsLog(folder.metrics, progress.epoch, progress.global_step, **options)
            self.console.copy_to(folder.log)
        self.world.barrier()  # other ranks may write logs of their own
        return metrics

    def reopen(
        self, restored: Restored, details: Mapping[str, Any], weights: WeightFiles
    ) -> tuple[MetricsLog | None, bool]:
        """`open`, after cutting the folder back to the checkpoint. Also returns whether that is the folder's own."""
        from common.run.history import History

        progress = self.progress
        is_finished = progress.epoch >= self.settings.epochs

        def cut_back() -> tuple[Any, ...]:
            self._move_aside_if_asked()
            history = History(self.folder, restored, progress, self.settings.saving.prefix)
            history.cut_back(is_finished=is_finished)
            is_untouched = is_finished and history.goes_on and self.folder.weights.exists()
            has_best = is_untouched or weights.recover_best(restored, history)
            return history.abandoned, history.is_own_checkpoint, is_untouched, has_best

        abandoned, is_own, is_untouched, has_best = self.world.from_main(cut_back)
        set_aside(abandoned, self.world)
        if not has_best:
            progress.best_val = None
        metrics, best = self.open(details, is_current=not is_untouched), weights.best.get("metrics", {})
        if metrics and not is_untouched and not _is_line_of(metrics.best, best):
            metrics.write("best", progress.epoch, progress.global_step, progress.elapsed, best)
        return metrics, is_own

    def _move_aside_if_asked(self) -> None:
        if self.starts_over:
            self.folder.move_aside()
            self.starts_over = False


def _is_line_of(line: Mapping[str, Any], metrics: Mapping[str, float]) -> bool:
    logged = {name: value for name, value in line.items() if name not in LINE_KEYS and value is not None}
    return logged == {name: value for name, value in metrics.items() if math.isfinite(value)}
