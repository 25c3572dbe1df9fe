"""A checkpoint's first phase: a copy of the state, in buffers that are allocated once."""

import logging
import threading
import time
from collections.abc import Collection
from typing import Any

import torch

from common.base.errors import UserError, first_few
from common.checkpoint.state import map_tensors

log = logging.getLogger(__name__)

Copies = list[tuple[torch.Tensor, torch.Tensor]]  # (buffer, source)
_NEGLIGIBLE_MS = 2.0


class Snapshot:
    """Tensors that only the optimizer changes are copied beside the next forward and backward pass."""

    def __init__(self, device: torch.device) -> None:
        self.allocation_seconds = 0.0  # of the last `take`; later ones do not pay it again
        self._buffers: dict[str, torch.Tensor] = {}
        self._gpu = _GpuCopier(device) if device.type == "cuda" else None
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


class _GpuCopier:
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
