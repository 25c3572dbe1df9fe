"""One path through the forward pass, the backward pass and the update for fp32, bf16 and fp16."""

import logging
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from typing import Any

import torch

from common.base.errors import Diverged, UserError
from common.base.hardware import has_bf16

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OVERFLOWS_IN_A_ROW = 50


class _NoAutocast(nullcontext[None], ContextDecorator):
    """Like a disabled autocast, without its cost."""


class Precision:
    """fp16 scales the loss: by `loss_scale`, or by a factor that adapts if that is None."""

    def __init__(self, name: str, device: torch.device, loss_scale: float | None = None) -> None:
        if name == "bf16" and device.type == "cuda" and not has_bf16(device):
            raise UserError("This GPU has no bf16. Use --precision fp16.")
        if loss_scale is not None and name != "fp16":
            log.warning(f"A loss scale has no effect in {name}; it applies to --precision fp16.")
        self.dtype = DTYPES[name]
        self.scaler = torch.amp.GradScaler(device.type, loss_scale or 2.0**16, enabled=name == "fp16")
        self._device_type = device.type
        self._fixed_scale = None if loss_scale is None else float(loss_scale)
        self._one, self._steps = torch.ones((), device=device), 0
        self._overflows = torch.zeros((), dtype=torch.int64, device=device)  # since the last step that was taken

    def autocast(self) -> AbstractContextManager[Any]:
        return _NoAutocast() if self.dtype == torch.float32 else torch.autocast(self._device_type, self.dtype)

    def convolution_dtype(self) -> torch.dtype:
        """What `autocast` turns a convolution's input into."""
        pixel = self._one.view(1, 1, 1, 1)
        with self.autocast():
            return torch.conv2d(pixel, pixel).dtype

    def backward(self, loss: torch.Tensor, weight: float = 1.0) -> None:
        """Of `weight` times the loss. It is mostly 1, which then costs no kernel."""
        self.scaler.scale(loss if weight == 1 else loss * weight).backward()

    def unscale(self, optimizer: torch.optim.Optimizer, max_norm: float | None = None) -> None:
        """Give the gradients their true values before the update, and clip their joint norm to `max_norm`."""
        self.scaler.unscale_(optimizer)
        if max_norm:
            torch.nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], max_norm)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Take the optimizer's step, unless fp16 overflowed."""
        self.scaler.step(optimizer)
        if not self.scaler.is_enabled():
            return
        scale = self.scaler.scale(self._one)
        self.scaler.update()
        stepped = self.scaler.scale(self._one) >= scale  # the scaler's wish to halve it gives a skipped step away
        self._overflows.add_(1).mul_(~stepped)
        if self._fixed_scale is not None:  # it cannot adapt, so it may skip every step
            self._steps += 1
            if self._steps % OVERFLOWS_IN_A_ROW == 0:
                self.require_steps(self.overflows)
            self.scaler.update(self._fixed_scale)

    @property
    def overflows(self) -> int:
        """The steps that fp16 has skipped in a row, up to now. The host waits for the answer."""
        return int(self._overflows) if self.scaler.is_enabled() else 0

    def require_steps(self, overflows: int, limit: int = OVERFLOWS_IN_A_ROW) -> None:
        if overflows >= limit:
            scale = f" at a loss scale of {self._fixed_scale:g}" if self._fixed_scale else ""
            raise Diverged(
                f"fp16 overflowed in {overflows} steps in a row{scale}, so nothing is learnt. "
                f"Lower {'--loss-scale' if scale else '--lr'}, or use --precision bf16."
            )

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """`step`, and clear the gradients."""
        self.step(optimizer)
        optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() | ({"overflows": self._overflows} if self.scaler.is_enabled() else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._overflows.fill_(int(state.get("overflows", 0)))
        if state and self._fixed_scale is None:  # empty if the checkpoint was not trained in fp16
            self.scaler.load_state_dict(state)
