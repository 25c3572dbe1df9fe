"""Stop signals, the ranks' agreement on when to act on them, and Slurm's requeue."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from common.base.console import printable_lines
from common.base.distributed import World
from common.base.errors import UserError, naming_missing_files

log = logging.getLogger(__name__)


class Stop(IntEnum):
    """Why a run stops. Where ranks have different reasons, the highest counts."""

    NONE = 0
    ORPHANED = 1
    SIGUSR1 = 2
    SIGHUP = 3
    SIGINT = 4
    SIGTERM = 5

    @property
    def cause(self) -> str:
        return {Stop.NONE: "--max-steps", Stop.ORPHANED: "the end of torchrun"}.get(self, self.name)

    @property
    def status(self) -> int:
        """For the process to end with, so that nothing that waits for a finished run goes on."""
        return 128 + signal.Signals["SIGHUP" if self == Stop.ORPHANED else self.name] if self else 0


BEAT_SECONDS = 0.5  # between the looks of a thread that watches over the run
STOP_SIGNALS = (signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 2  # a rank can get one Ctrl-C twice: from the terminal, and from torchrun


class StopRequests:
    """Remembers signals, so that the loop can act on them between two steps."""

    def __init__(self, watch_parent: bool) -> None:
        self._parent = os.getppid() if watch_parent else None
        self._received = Stop.NONE
        self._first_interrupt: float | None = None

    @property
    def reason(self) -> Stop:
        if not self._received and self._parent is not None and os.getppid() != self._parent:
            return Stop.ORPHANED
        return self._received

    def cause_to_give_up(self) -> Stop | None:
        """For a rank that still waits for the others. SIGUSR1 asks for a requeue, which takes all of them."""
        return None if self.reason in (Stop.NONE, Stop.SIGUSR1) else self.reason

    def handle(self, number: int, _frame: object) -> None:
        self._received = max(self._received, Stop[signal.Signals(number).name])
        if number == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            if time.monotonic() - self._first_interrupt > _ECHO_SECONDS:
                os._exit(128 + number)  # the user insists, and the last checkpoint is safe at any moment


@contextmanager
def catch_stop_signals(*, watch_parent: bool) -> Iterator[StopRequests]:
    """With `watch_parent`, the death of the launcher counts as a request too."""
    requests = StopRequests(watch_parent)
    numbers: tuple[int, ...] = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers = tuple(number for number in numbers if number != signal.SIGHUP)
    previous = {number: signal.signal(number, requests.handle) for number in numbers}
    try:
        yield requests
    finally:
        if requests.reason == Stop.NONE:  # otherwise a repeated signal could kill a rank on its way out
            for number, handler in previous.items():
                signal.signal(number, handler)


def end_process(reason: Stop) -> NoReturn:
    """After Ctrl-C a shell's loop stops only if its program dies of the signal, which shows as 130 too."""
    if reason != Stop.SIGINT:
        raise SystemExit(reason.status)
    show = sys.excepthook
    sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else show(kind, *rest)
    raise KeyboardInterrupt from None  # Python cleans up, and then sends itself the signal


@contextmanager
def running_tool() -> Iterator[None]:
    """A `UserError` or Ctrl-C ends it without a traceback."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not be valid UTF-8
    try:
        with naming_missing_files():
            yield
    except UserError as error:
        raise SystemExit(f"error: {printable_lines(error)}") from None
    except KeyboardInterrupt:
        end_process(Stop.SIGINT)


class Ballot:
    """A maximum of a few numbers over the ranks. Only `result` waits for them."""

    def __init__(self, world: World, size: int) -> None:
        self._world = world
        self._votes = torch.zeros(size, dtype=torch.int64)
        self._counting: Any = None

    def result(self) -> list[int]:
        """The maximum over the ranks of each number that was cast last."""
        if self._counting is not None:
            self._counting.wait()
            self._counting = None
        return self._votes.tolist()

    def cast(self, *votes: int) -> None:
        self._votes = torch.tensor(votes, dtype=torch.int64)
        if self._world.size > 1:
            self._counting = dist.all_reduce(self._votes, dist.ReduceOp.MAX, self._world.control, async_op=True)


def requeue_slurm_job() -> None:
    """Put this job back in Slurm's queue, if it is a Slurm job."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task's plain id also names the whole array
        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    log.info(f"Requeueing Slurm job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise UserError(f"The run is saved, but `scontrol requeue {job}` failed: {reason}. Submit it again.") from error
