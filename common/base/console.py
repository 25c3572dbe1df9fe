"""What a run prints: on rank 0's terminal, and again in train.log."""

import json
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PROGRESS = {"is_progress": True}  # `extra` for a line that the next one may replace
EVERY_RANK = {"is_from_any_rank": True}  # `extra` for what only this rank knows
_CLEAR_LINE = "\r\x1b[K"
# Control codes but the tab, what breaks or reverses a line, and the bytes of a file name that are not UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(name: object) -> str:
    """One line that a terminal shows, and does not obey."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], str(name))


def printable_lines(message: object) -> str:
    """Later lines are indented, so that a name with a line break cannot pass for another message."""
    return "\n  ".join(map(printable, str(message).split("\n")))


def tell_torchrun(error: str) -> None:
    """It then repeats `error` as the last words of its own long report, in which the earliest failure comes last."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": f"\n\n{error}", "timestamp": int(time.time()) - 1}))


class Console(logging.Handler):
    """Shows the records of the `common` logger. Ranks other than 0 show only errors, and what is for `EVERY_RANK`."""

    def __init__(self, is_main: bool) -> None:
        super().__init__()
        self.addFilter(lambda record: is_main or record.levelno >= logging.ERROR or hasattr(record, "is_from_any_rank"))
        self._file: BinaryIO | None = None
        self._earlier: list[str] = []
        self._progress_is_shown = False

    def copy_to(self, path: Path) -> None:
        """Append all lines to `path`, from the first one of this launch on."""
        with suppress(OSError):
            self._file = path.open("ab", buffering=0)
        self._append("".join(self._earlier))

    def emit(self, record: logging.LogRecord) -> None:
        is_problem = record.levelno >= logging.WARNING
        line = (f"{record.levelname.lower()}: " if is_problem else "") + printable_lines(record.getMessage())
        if record.levelno >= logging.ERROR:
            tell_torchrun(line)
        redraw = getattr(record, "is_progress", False) and sys.stdout.isatty()
        with suppress(OSError, UnicodeError):  # the terminal may be gone; that must not prevent a last save
            if self._progress_is_shown:
                print(_CLEAR_LINE, end="", flush=True)
            if redraw:
                print(line[: shutil.get_terminal_size().columns - 1], end="", flush=True)
            else:
                print(line + "\n", end="", file=sys.stderr if is_problem else sys.stdout, flush=True)  # one write
        self._progress_is_shown = redraw
        self._append(line + "\n")

    def _append(self, text: str) -> None:
        if self._file is None:
            self._earlier.append(text)
            return
        # A full disk is reported by the next write of metrics or of a checkpoint.
        with suppress(OSError):
            self._file.write(text.encode())

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


@contextmanager
def open_console(is_main: bool) -> Iterator[Console]:
    logger, console = logging.getLogger("common"), Console(is_main)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(console)
    try:
        yield console
    finally:
        logger.removeHandler(console)
        logger.propagate = True
        console.close()


class Throttle:
    """When a line of progress is due: often on a terminal, which redraws it, and rarely in a log."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def is_due(self) -> bool:
        if is_due := time.monotonic() - self._shown > (0.2 if sys.stdout.isatty() else 5):
            self._shown = time.monotonic()
        return is_due


def format_figures(figures: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.5g}" for name, value in figures.items()
    )


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
