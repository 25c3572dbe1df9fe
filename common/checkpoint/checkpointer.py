"""Two-phase saves: a snapshot that stalls training briefly, then a write in the background."""

import logging
import threading
import time
import uuid
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.base.distributed import World
from common.base.errors import Diverged, first_few, writing
from common.base.files import sync
from common.checkpoint.snapshot import Snapshot
from common.checkpoint.state import Stateful, changed_only_by_updates, map_tensors, non_finite_tensors
from common.checkpoint.store import commit

log = logging.getLogger(__name__)

DIVERGED = "The earlier checkpoints are untouched. Lower --lr, or avoid fp16, and start over with --fresh."


def require_finite(non_finite: list[str]) -> None:
    if non_finite:
        raise Diverged(f"Training has diverged: there are non-finite values in {first_few(non_finite, 2)}. {DIVERGED}")


@dataclass(frozen=True)
class SaveReport:
    stall_s: float  # how long training stood still
    snapshot_s: float  # the part of that which lies between two steps, and which every save pays
    write_s: float  # from the end of the snapshot until the file was on the disk


class Checkpointer:
    """Saves the objects in `shared` from rank 0, and those in `per_rank` from every rank.

    All ranks must call `save` and `finish` at the same points. One save is in flight at a time.
    """

    def __init__(self, world: World, *, blocking: bool = False, companion: Path | None = None) -> None:
        """`companion` is a file that must be on the disk before any checkpoint that follows it."""
        self.shared: dict[str, Stateful] = {}
        self.per_rank: dict[str, Stateful] = {}
        self._world = world.with_own_channel()
        self._blocking, self._companion = blocking, companion
        self._launch = world.from_main(lambda: uuid.uuid4().hex)
        self._snapshot = Snapshot(world.device)
        self._write: Future[float | None] | None = None
        self._stall = self._wait = self._comparing = 0.0

    @property
    def is_writing(self) -> bool:
        return self._write is not None and not self._write.done()

    @property
    def has_failed(self) -> bool:
        return self._write is not None and self._write.done() and self._write.exception() is not None

    def register(self, objects: dict[str, Stateful], *, per_rank: bool = False) -> None:
        self.wait_for_snapshot()
        (self.per_rank if per_rank else self.shared).update(objects)
        for name, owner in objects.items():
            map_tensors(owner.state_dict(), lambda _, tensor: tensor, name)  # fail now, not at the first save
            if isinstance(owner, torch.optim.Optimizer):  # in case a loop forgets to wait
                owner.register_step_pre_hook(lambda *_: self.wait_for_snapshot())

    def save(
        self, path: Path, header: dict[str, Any], last_loss: torch.Tensor | None = None, *, compare_ranks: bool = False
    ) -> None:
        """Start a save. Call `finish` first if the report of the one before matters."""
        started = time.perf_counter()
        self.wait_for_snapshot()
        self.finish()
        # Every rank asks for the shared state, since `state_dict` may be a collective.
        shared = {name: owner.state_dict() for name, owner in self.shared.items()}
        own = {name: owner.state_dict() for name, owner in self.per_rank.items()}
        self._comparing = self._compare_ranks(shared) if compare_ranks else 0.0
        header = {
            **header,
            "launch": self._launch,
            "world_size": self._world.size,
            "has_rank_files": bool(own),
        }
        state = {
            "shared": {**header, "state": shared} if self._world.is_main else None,
            "own": {"launch": self._launch, "state": own} if own else None,
            "loss": last_loss,
        }
        steady = changed_only_by_updates([*self.shared.values(), *self.per_rank.values()])
        snapshot = self._snapshot.take(state, steady)
        self._write = Future()
        # A daemon, unlike a pool's thread, cannot keep a failed job from exiting.
        threading.Thread(target=self._persist, args=(path, snapshot, self._write), daemon=True).start()
        if self._blocking:
            self._write.result()
        self._stall, self._wait = time.perf_counter() - started, 0.0

    def wait_for_snapshot(self) -> None:
        """Call before anything changes parameters or optimizer state."""
        if self._snapshot.may_be_reading:
            started = time.perf_counter()
            self._snapshot.wait_before_update()
            self._wait += time.perf_counter() - started

    def finish(self) -> SaveReport | None:
        """Wait for the save in flight, if any, and raise its failure."""
        write, self._write = self._write, None
        write_seconds = write.result() if write else None
        if write_seconds is None:
            return None
        usual_stall = self._stall - self._snapshot.allocation_seconds - self._comparing
        return SaveReport(self._stall + self._wait, usual_stall, write_seconds)

    def _compare_ranks(self, shared: dict[str, Any]) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        # A run that keeps only the mean of its ranks' models has chosen rank 0's state for the rest.
        is_inexact = getattr(self.shared.get("model"), "is_rank_average", False) and not self.per_rank
        if self._world.size > 1 and not is_inexact:
            from common.checkpoint.consistency import require_equal_on_all_ranks

            require_equal_on_all_ranks(self.shared, shared, self._world)
        return time.perf_counter() - started

    def _persist(self, path: Path, snapshot: dict[str, Any], outcome: "Future[float | None]") -> None:
        started = time.perf_counter()
        try:
            if self._world.device.type == "cuda":  # a new thread's own GPU is number 0, where it would take memory
                torch.cuda.set_device(self._world.device)
            self._snapshot.wait_until_copied()
            if self._is_worth_keeping(path, snapshot):
                if self._companion:
                    with writing(self._companion):
                        sync(self._companion)
                commit(path, snapshot["shared"], snapshot["own"], self._world)
                outcome.set_result(time.perf_counter() - started)
            else:
                outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    def _is_worth_keeping(self, path: Path, snapshot: dict[str, Any]) -> bool:
        """A diverged run must not push its last good checkpoints out of the folder."""
        states = [snapshot[part]["state"] for part in ("shared", "own") if snapshot[part]]
        broken = [where for state in states for where in non_finite_tensors(state)]
        loss_is_finite = snapshot["loss"] is None or bool(snapshot["loss"].isfinite())
        verdicts = self._world.gather((broken, loss_is_finite))
        require_finite([where for names, _ in verdicts for where in names])
        if not all(is_finite for _, is_finite in verdicts):
            log.warning(f"{path.name} is not written, because the last loss was not finite.")
            return False
        return True
