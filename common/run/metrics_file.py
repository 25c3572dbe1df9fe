"""metrics.jsonl, and the same figures as TensorBoard events."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common.base.errors import UserError, writing
from common.base.files import durable_file

LINE_KEYS = ("event", "epoch", "global_step", "elapsed")


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs a package that is not installed. Run: pip install tensorboard")


def as_numbers(figures: Mapping[str, Any]) -> dict[str, float]:
    """Python's, from torch's and numpy's."""
    numbers = {}
    for name, value in figures.items():
        numbers[name] = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
        if not isinstance(numbers[name], int | float):
            raise UserError(f"The metric {name} is not a single number. Take its mean, or log each part by a name.")
        if name in LINE_KEYS:
            raise UserError(f"Each line of metrics.jsonl has its own {name!r}. Give the metric another name.")
    return numbers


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


def lines_up_to(path: Path, epoch: int, global_step: int) -> list[dict[str, Any]]:
    """Without those that a run restored to that place will redo."""

    def is_kept(line: dict[str, Any]) -> bool:
        # What happens between epochs has the number of the step before, but follows that step's checkpoint.
        is_between_epochs = line["event"] not in ("train", "checkpoint", "resume")
        is_redone = is_between_epochs and (line["global_step"], line["epoch"]) >= (global_step, epoch)
        return line["global_step"] <= global_step and not is_redone

    return list(filter(is_kept, read_metrics(path)))


def digest_of(lines: Iterable[Mapping[str, Any]], before: int = 0) -> int:
    """Tells one history from another. A checkpoint records that of the lines that led to it."""
    for line in lines:
        if line["event"] in ("train", "val"):
            before = zlib.crc32(f"{line['global_step']} {line.get('loss')} {line.get('elapsed')};".encode(), before)
    return before


class MetricsLog:
    """Appends to `path`, after dropping the lines that a run restored to `epoch` and `global_step` will redo."""

    def __init__(
        self, path: Path, epoch: int, global_step: int, *, tensorboard: bool = False, keep_all: bool = False
    ) -> None:
        self._path = path
        lines = read_metrics(path) if keep_all else lines_up_to(path, epoch, global_step)
        self.digest = digest_of(lines)
        self.best: dict[str, Any] = next((line for line in reversed(lines) if line["event"] == "best"), {})
        with durable_file(path) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
        with writing(path):
            self._file = path.open("ab", buffering=0)  # kept open: on a network disk, each opening is a round trip
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(path.parent / "tensorboard", purge_step=global_step + 1)

    def write(self, event: str, epoch: int, global_step: int, elapsed: float, figures: Mapping[str, float]) -> None:
        line = {"event": event, "epoch": epoch, "global_step": global_step, "elapsed": round(elapsed, 3)}
        line |= {name: value if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN
        text, self.digest = json.dumps(line).encode() + b"\n", digest_of([line], self.digest)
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
