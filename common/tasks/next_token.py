"""Predicting the next token of windows that stand alone, as a GPT does."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from common.base.errors import UserError
from common.data.loader import Batch, Loader
from common.data.tokens import IGNORED, EvaluationWindows
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.means import evaluating
from common.tasks import selftest


class NextTokenTask:
    def __init__(
        self,
        model: nn.Module,
        train: Loader,
        held_out: dict[str, EvaluationWindows],
        fingerprint: str,
        details: dict[str, Any],
    ) -> None:
        self.model, self.train, self.details = model, train, details
        self.held_out: dict[str, Loader] = {**held_out}
        self.fingerprint: str | None = fingerprint
        self.example: Batch = ()
        self._validation = held_out["val"].windows

    def register(self, run: Run) -> None:
        pass

    def begin_epoch(self, epoch: int) -> None:
        pass

    def loss(self, model: nn.Module, batch: Batch, reduction: str = "mean") -> torch.Tensor:
        inputs, targets = batch
        return nn.functional.cross_entropy(model(inputs).float().flatten(0, 1), targets.flatten(), reduction=reduction)

    def evaluate(self, run: Run, precision: Precision, split: str, model: nn.Module) -> dict[str, float]:
        totals = torch.zeros(2, dtype=torch.float64, device=run.world.device)
        with evaluating(model, run.world):
            for batch in run.stoppable(self.held_out[split]):
                with precision.autocast():
                    totals[0] += self.loss(model, batch, "none").sum(dtype=torch.float64)
                totals[1] += (batch[1] != IGNORED).sum()
        loss_sum, tokens = run.world.sum(totals).cpu()
        loss = loss_sum / tokens
        # Other tokens have unknown lengths, or <unk> hides them.
        per_byte = {"bits_per_byte": float(loss) / math.log(2)} if self.details["token_kind"] == "bytes" else {}
        return {"samples": int(tokens), "loss": float(loss), "perplexity": float(loss.exp()), **per_byte}

    def verdict(self, figures: dict[str, float]) -> str:
        """No model that sees only the last token can pass, so attention must work."""
        rows = self._validation.read(np.arange(self._validation.count))
        pairs = np.stack([rows[:, :-1], rows[:, 1:]])[:, rows[:, 1:] != IGNORED]
        limit = math.exp(_entropy(pairs) - _entropy(pairs[:1]))
        return selftest.verdict_below("the perplexity", figures["perplexity"], limit)


def require_causal_logits(model: nn.Module, name: str, tokens: torch.Tensor, vocab_size: int) -> None:
    """Of a user's own model. One that sees its targets would reach a loss that no fair model can."""
    half = (tokens.shape[1] + 1) // 2
    other = torch.cat([tokens[:, :half], (tokens[:, half:] + 1) % vocab_size], 1)
    try:
        with torch.no_grad():
            logits, after_change = model.eval()(tokens), model(other)
    except (RuntimeError, AssertionError, ValueError, IndexError, TypeError) as error:
        raise UserError(
            f"{name} cannot take tokens of shape {list(tokens.shape)} ({str(error).partition(chr(10))[0]}). "
            "Change the model, or --num-steps."
        ) from error
    model.train()
    if not torch.is_tensor(logits) or logits.shape != (*tokens.shape, vocab_size):
        found = f"shape {list(logits.shape)}" if torch.is_tensor(logits) else f"a {type(logits).__name__}"
        raise UserError(
            f"{name} returns {found}. Make it return one tensor of logits, of shape {[*tokens.shape, vocab_size]}."
        )
    if (logits - after_change)[:, :half].abs().max() > 1e-4 * logits.abs().max():
        raise UserError(
            f"The logits of {name} change with later tokens, so it would read its targets. "
            "Make its attention causal, and turn its dropout off in evaluation mode."
        )


def _entropy(columns: np.ndarray) -> float:
    shares = np.unique(columns, axis=1, return_counts=True)[1] / columns.shape[1]
    return float(-(shares * np.log(shares)).sum())
