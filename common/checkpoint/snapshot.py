"""A checkpoint's first phase: a copy of the state, in buffers that are allocated once."""

import threading
import time
from collections.abc import Collection
from typing import Any

import torch

from common.base.errors import UserError, first_few
from common.checkpoint.state import map_tensors

Copies = list[tuple[torch.Tensor, torch.Tensor]]  # (buffer, source)


class Snapshot:
    """Tensors that only the optimizer changes are copied beside the next forward and backward pass."""

    def __init__(self, device: torch.device) -> None:
        self.allocation_seconds = 0.0  # of the last `take`; later ones do not pay it again
        self._buffers: dict[str, torch.Tensor] = {}
        self._gpu = None
        if device.type == "cuda":
            from common.checkpoint.gpu_copier import GpuCopier

            self._gpu = GpuCopier(device)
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
