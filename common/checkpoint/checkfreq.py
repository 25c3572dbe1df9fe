"""CheckFreq: Frequent, Fine-Grained DNN Checkpointing (Mohan, Phanishayee and Chidambaram, FAST 2021).

A killed job should lose seconds of work, not an epoch, so saving must be cheap enough to do often. A save has two
phases. A `Snapshot` copies the state in memory, beside the next forward and backward pass, and then a `Checkpointer`
writes that copy while training goes on. The `IntervalTuner` measures what a save costs, and picks the shortest
interval that keeps that within a share of the training time.
"""

import logging
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from common.base.distributed import World
from common.base.errors import UserError, first_few, writing
from common.base.files import sync
from common.checkpoint.state import (
    FIRST_SETTINGS,
    Stateful,
    changed_only_by_updates,
    has_torchs_form,
    map_tensors,
    non_finite_tensors,
    require_equal_on_all_ranks,
    require_finite,
    settings_of,
)
from common.checkpoint.store import commit

log = logging.getLogger(__name__)

Copies = list[tuple[torch.Tensor, torch.Tensor]]  # (buffer, source)
_NEGLIGIBLE_MS = 2.0
_MIN_STEPS = 5  # timed before the first save
_STEP_WINDOW = 100
_SAVE_WINDOW = 3


class Snapshot:
    """Tensors that only the optimizer changes are copied beside the next forward and backward pass."""

    def __init__(self, device: torch.device) -> None:
        self.allocation_seconds = 0.0  # of the last `take`; later ones do not pay it again
        self._buffers: dict[str, torch.Tensor] = {}
        self._gpu = GpuCopier(device) if device.type == "cuda" else None
        self._late_on_host: Copies = []
        self._late_versions: list[tuple[str, torch.Tensor, int]] = []
        self._copying = threading.Lock()

    @property
    def may_be_reading(self) -> bool:
        return bool(self._late_versions)

    def take(self, state: Any, steady: Collection[int] = ()) -> Any:
        """Start copying `state`, and return the copy, which is whole after `wait_until_copied`.

        The tensors at the addresses `steady` must not change until `wait_before_update`. Others may at once.
        """
        old, self._buffers = self._buffers, {}
        self.allocation_seconds, self._late_versions = 0.0, []
        from_gpu: Copies = []

        def copy(where: str, tensor: torch.Tensor) -> torch.Tensor:
            while where in self._buffers:  # the keys 0 and "0", say
                where += "'"
            buffer = old.pop(where, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                started = time.perf_counter()
                buffer = torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                self.allocation_seconds += time.perf_counter() - started
            self._buffers[where] = buffer
            if is_late := tensor.data_ptr() in steady:
                self._late_versions.append((where, tensor, tensor._version))
            if tensor.is_cuda or is_late:
                (from_gpu if tensor.is_cuda else self._late_on_host).append((buffer, tensor))
            else:
                buffer.copy_(tensor)
            return buffer

        with torch.no_grad():
            snapshot = map_tensors(state, copy)
            if self._gpu and from_gpu:
                self._gpu.start(from_gpu, steady)
        return snapshot

    def wait_before_update(self) -> None:
        """For the training thread. On a GPU it is the stream that waits, not the host."""
        if self.may_be_reading:
            self._copy_late_on_host()
            if self._gpu:
                self._gpu.wait_before_update()
            with self._copying:  # or the writer could take the coming update for a forbidden change
                self._require_unchanged()
                self._late_versions = []

    def wait_until_copied(self) -> None:
        """For the writer's thread."""
        self._copy_late_on_host()
        if self._gpu:
            self._gpu.copied.synchronize()
        with self._copying:
            self._require_unchanged()

    def _copy_late_on_host(self) -> None:
        """Whichever thread comes first does the work, and the other waits for it."""
        with self._copying, torch.no_grad():
            if self._late_on_host:
                buffers, sources = zip(*self._late_on_host, strict=True)
                torch._foreach_copy_(buffers, sources)  # one call, so one turn at the interpreter lock
                self._late_on_host = []

    def _require_unchanged(self) -> None:
        if changed := [where for where, tensor, version in self._late_versions if tensor._version != version]:
            raise UserError(
                f"{first_few(changed, 2)} changed while a snapshot was being taken. Call run.wait_for_snapshot() "
                "before anything in the step that changes parameters or optimizer state."
            )


class GpuCopier:
    """Copies to pinned memory on a side stream: straight from the state, or by way of spare GPU memory.

    The direct way costs no memory, but holds up the next update if it outlasts the forward and backward
    pass. When that is measured, the other way is tried once, and the cheaper one stays.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.copied = torch.cuda.Event(blocking=True)
        self._device = device
        self._update_must_wait = False
        self._staging: list[torch.Tensor] = []
        self._stalls: list[torch.cuda.Event] = []  # starts and ends of the last snapshot's work in the main stream
        self._direct_ms: float | None = None
        self._is_decided = False

    def start(self, copies: Copies, steady: Collection[int]) -> None:
        self._choose_way(copies)
        self._mark()
        if self._staging:
            for spare, (_, source) in zip(self._staging, copies, strict=True):
                spare.copy_(source)
            late = [(buffer, spare) for spare, (buffer, _) in zip(self._staging, copies, strict=True)]
        else:
            late = [(buffer, source) for buffer, source in copies if source.data_ptr() in steady]
            for buffer, source in copies:
                if source.data_ptr() not in steady:  # such as BatchNorm's, which the next forward pass changes
                    buffer.copy_(source, non_blocking=True)
        self._mark()
        self.stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self.stream):
            for buffer, source in late:
                buffer.copy_(source, non_blocking=True)
                source.record_stream(self.stream)
        self.copied.record(self.stream)
        self._update_must_wait = not self._staging

    def wait_before_update(self) -> None:
        if self._update_must_wait:
            self._mark()
            torch.cuda.current_stream(self._device).wait_event(self.copied)
            self._mark()
            self._update_must_wait = False

    def _mark(self) -> None:
        self._stalls.append(torch.cuda.Event(enable_timing=True))
        self._stalls[-1].record(torch.cuda.current_stream(self._device))

    def _choose_way(self, copies: Copies) -> None:
        stalls, self._stalls = self._stalls, []
        sources = [source for _, source in copies]
        if self._staging and [(t.shape, t.dtype) for t in self._staging] != [(t.shape, t.dtype) for t in sources]:
            self._staging, self._is_decided = [], False  # another model: measure again
            return
        if self._is_decided or not stalls:
            return
        stalls[-1].synchronize()
        stall_ms = sum(start.elapsed_time(end) for start, end in zip(stalls[::2], stalls[1::2], strict=True))
        if self._staging:
            assert self._direct_ms is not None
            self._is_decided = True
            if stall_ms >= self._direct_ms:
                self._staging = []
            log.info(
                f"Snapshots go to {'spare GPU' if self._staging else 'host'} memory: they stall the GPU for "
                f"{stall_ms:.1f} ms in GPU memory, and for {self._direct_ms:.1f} ms in host memory."
            )
        elif stall_ms > _NEGLIGIBLE_MS:
            free, _ = torch.cuda.mem_get_info(self._device)
            if 2 * sum(source.nbytes for source in sources) < free:
                self._direct_ms, self._staging = stall_ms, [torch.empty_like(source) for source in sources]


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
        self._first_settings: dict[str, list[dict[str, str]]] = {}  # of the optimizers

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
            if not hasattr(owner, "state_dict"):
                raise UserError(f"{name} has no state_dict to save. Wrap it: common.checkpoint.Values({name}=…).")
            map_tensors(owner.state_dict(), lambda _, tensor: tensor, name)  # fail now, not at the first save
            self._first_settings.pop(name, None)
            if isinstance(owner, torch.optim.Optimizer):
                owner.register_step_pre_hook(lambda *_: self.wait_for_snapshot())  # in case a loop forgets to wait
                self._first_settings[name] = settings_of(owner)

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
        for states in (shared, own):
            for name in states.keys() & self._first_settings.keys():
                if has_torchs_form(states[name]):
                    states[name] = {**states[name], FIRST_SETTINGS: self._first_settings[name]}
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


def tuned_interval(step: float, cost: float, duration: float, overhead: float) -> int:
    """The paper's rule. A save must end before the next begins, and cost at most `overhead` of its interval."""
    return max(math.ceil(duration / step), math.ceil(cost / (overhead * step)), 1)


class IntervalTuner:
    """Means rather than medians: on a GPU the host runs ahead, and then waits for many steps in one."""

    def __init__(self, overhead: float, min_seconds: float) -> None:
        self._overhead, self._min_seconds = overhead, min_seconds
        self._quiet_steps: deque[float] = deque(maxlen=_STEP_WINDOW)
        self._steps_beside_write: list[float] = []
        self._costs: deque[float] = deque(maxlen=_SAVE_WINDOW)
        self._durations: deque[float] = deque(maxlen=_SAVE_WINDOW)
        self._cost = self._duration = 0.0

    def record_step(self, seconds: float, beside_write: bool) -> None:
        (self._steps_beside_write if beside_write else self._quiet_steps).append(seconds)

    def begin_save(self) -> None:
        self._steps_beside_write.clear()

    def record_save(self, stall: float, duration: float) -> None:
        slowdown = sum(self._steps_beside_write) - len(self._steps_beside_write) * self._step
        self._costs.append(stall + min(max(slowdown, 0), duration))
        self._durations.append(duration)
        self._cost, self._duration = fmean(self._costs), fmean(self._durations)

    @property
    def interval(self) -> int | None:
        """In steps. None until enough of them are timed."""
        if not self._step:
            return None
        return max(tuned_interval(self._step, self._cost, self._duration, self._overhead), self._floor)

    def explain(self) -> str:
        if self.interval == self._floor > 1:
            reason = f"--chk-min-seconds allows one every {self._min_seconds:g} s"
        elif self._duration > self._cost / self._overhead:
            reason = "the disk is no faster"
        else:
            reason = f"that keeps the overhead within {100 * self._overhead:g}%"
        return (
            f"Checkpoint every {self.interval} steps, because {reason}. A step takes {self._step:.3g} s; "
            f"a save costs training {self._cost:.3g} s and lasts {self._duration:.3g} s."
        )

    @property
    def _step(self) -> float:
        return fmean(self._quiet_steps) if len(self._quiet_steps) >= _MIN_STEPS else 0.0

    @property
    def _floor(self) -> int:
        return math.ceil(self._min_seconds / self._step)
