"""weights.pt, best.pt and ema.pt."""

from collections.abc import Mapping
from pathlib import Path

from common.base.errors import UserError
from common.checkpoint.checkpointer import require_finite
from common.checkpoint.state import Stateful, non_finite_tensors
from common.checkpoint.weights import save_weights
from common.run.runfolder import RunFolder


class WeightFiles:
    """All ranks call every method, since a model's `state_dict` may be a collective."""

    def __init__(self, folder: RunFolder, registered: Mapping[str, Stateful], *, writes: bool) -> None:
        self._folder, self._registered, self._writes = folder, registered, writes

    def save_best(self) -> None:
        self._save(self._folder.best, self._model)

    def save_final(self) -> None:
        if (average := getattr(self._registered.get("ema"), "module", None)) is not None:
            self._save(self._folder.ema, average)
        self._save(self._folder.weights, self._model)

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
