"""A snapshot's copies out of GPU memory."""

import logging
from collections.abc import Collection

import torch

from common.checkpoint.snapshot import Copies

log = logging.getLogger(__name__)

_NEGLIGIBLE_MS = 2.0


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
