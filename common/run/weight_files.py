"""weights.pt, best.pt and ema.pt."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.base.errors import UserError, writing
from common.base.files import crc32_of, durable_file, sync
from common.checkpoint.state import Stateful, non_finite_tensors, require_finite
from common.checkpoint.store import Restored
from common.checkpoint.weights import save_weights
from common.run.runfolder import RunFolder, free_name
from common.run.upgrade import recorded_best

if TYPE_CHECKING:  # only a run that resumes imports it
    from common.run.history import History

log = logging.getLogger(__name__)


class WeightFiles:
    """All ranks call the methods that save, since a model's `state_dict` may be a collective."""

    def __init__(self, folder: RunFolder, registered: Mapping[str, Stateful], *, writes: bool) -> None:
        self.best: dict[str, Any] = {}  # best.pt's checksum and metrics, which each checkpoint records
        self._folder, self._registered, self._writes = folder, registered, writes

    def save_best(self, metrics: Mapping[str, float], *, is_first: bool) -> None:
        """The one before stays at hand, since the newest checkpoint still counts it as the best.

        If this one `is_first` since the choice began afresh, it has not beaten that one, which is kept for good.
        """
        folder = self._folder
        self._save(draft := folder.best.with_name(".best-next.pt"), self._model)
        if self._writes:
            self.best = {"checksum": crc32_of(draft), "metrics": dict(metrics)}
            with writing(folder.best):
                if folder.best.exists() and is_first:
                    (aside := free_name(folder.path, "superseded")).mkdir()
                    folder.best.replace(aside / folder.best.name)
                    log.info(f"Moved the best model so far to {aside}, since later scores do not compare with its own.")
                elif folder.best.exists():
                    folder.best.replace(folder.best_before)
                draft.replace(folder.best)
                sync(folder.path)

    def save_final(self) -> None:
        ema = self._registered.get("ema")
        if (average := getattr(ema, "module", None)) is not None:
            self._save(self._folder.ema, average)
        self._save(self._folder.weights, self._model)

    def finish(self) -> None:
        if self._writes:
            self._folder.best_before.unlink(missing_ok=True)

    def recover_best(self, restored: Restored, history: "History") -> bool:
        """Make best.pt the checkpoint's best model. False if that is not to be found. For rank 0 alone."""
        folder, best_val = self._folder, restored.shared["progress"]["best_val"]
        has_own = history.goes_on and folder.best.exists()
        self.best = recorded_best(restored.shared, lambda: crc32_of(folder.best) if has_own else None)
        its_run = RunFolder(restored.path.parent.parent)
        places = [folder.best, folder.best_before, its_run.best, its_run.best_before, *folder.path.glob("*-*/best.pt")]
        found = next((file for file in places if file.is_file() and crc32_of(file) == self.best.get("checksum")), None)
        if found != folder.best:
            history.supersede(folder.best)
        if found is None:
            self.best = {}
            if best_val:
                log.warning("The best model up to this checkpoint is gone, so best.pt will be the best from here on.")
        elif found != folder.best:
            with durable_file(folder.best) as copy, found.open("rb") as original:
                shutil.copyfileobj(original, copy)
        return found is not None

    @property
    def _model(self) -> Stateful:
        if "model" not in self._registered:
            raise UserError("The run has no model to save. Call run.register(model=model) before the first step.")
        return self._registered["model"]

    def _save(self, path: Path, model: Stateful) -> None:
        state = model.state_dict()
        if self._writes:
            require_finite(non_finite_tensors(state))
            save_weights(path, state)
