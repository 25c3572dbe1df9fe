"""metrics.jsonl, and the same figures as TensorBoard events."""

import json
import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common.base.errors import UserError, writing
from common.base.files import durable_file


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs a package that is not installed. Run: pip install tensorboard")


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines of a metrics file, without any that a kill cut short."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and line.keys() >= {"event", "epoch", "global_step"}:
            lines.append(line)
    return lines


class MetricsLog:
    """Appends to `path`, after dropping the lines that a run restored to `epoch` and `global_step` will redo."""

    def __init__(self, path: Path, epoch: int, global_step: int, *, tensorboard: bool = False) -> None:
        self._path = path
        with durable_file(path) as file:
            for line in read_metrics(path):
                # What happens between epochs has the number of the step before, but follows that step's checkpoint.
                is_between_epochs = line["event"] not in ("train", "checkpoint", "resume")
                is_redone = is_between_epochs and (line["global_step"], line["epoch"]) >= (global_step, epoch)
                if line["global_step"] <= global_step and not is_redone:
                    file.write(json.dumps(line).encode() + b"\n")
        with writing(path):
            self._file = path.open("ab", buffering=0)  # kept open: on a network disk, each opening is a round trip
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(path.parent / "tensorboard", purge_step=global_step + 1)

    def write(self, event: str, epoch: int, global_step: int, elapsed: float, figures: Mapping[str, float]) -> None:
        line = {"event": event, "epoch": epoch, "global_step": global_step, "elapsed": round(elapsed, 3)}
        line |= {name: value if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN
        text = json.dumps(line).encode() + b"\n"
        with writing(self._path):
            while text:  # a disk that fills up takes a part, and only then fails
                text = text[self._file.write(text) :]
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(f"{event}/{name}", value, global_step)

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()
