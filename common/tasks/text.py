"""Predicting the next word."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.data.loader import Batch, Loader
from common.data.text import IGNORED, EvaluationStreams, TrainingStreams, read_corpus
from common.models.recurrent import Hidden, LanguageModel
from common.optim.precision import Precision
from common.run.accuracy import evaluating
from common.run.loop import Run
from common.tasks import selftest

log = logging.getLogger(__name__)


class TextTask:
    """The hidden state carries from window to window. It is this object's state, and differs between ranks."""

    def __init__(self, root: Path, batch_size: int, window: int, width: int, layers: int, world: World) -> None:
        vocabulary, tokens = read_corpus(root)
        for split in tokens.keys() - {"train"}:
            if torch.equal(tokens[split], tokens["train"]):
                raise UserError(f"The {split} text in {root} is the training text. Give text that is held out.")
        self._streams = TrainingStreams(tokens["train"], batch_size, window, world)
        self.train: Loader = self._streams
        self.held_out: dict[str, Loader] = {
            name: EvaluationStreams(tokens[split], window, world)
            for name, split in (("val", "valid"), ("test", "test"))
            if split in tokens
        }
        self.fingerprint: str | None = hashlib.sha256(tokens["train"].numpy().data).hexdigest()[:16]
        self.details: dict[str, Any] = {"vocabulary": vocabulary}
        self.details["val_fingerprint"] = hashlib.sha256(tokens["valid"].numpy().data).hexdigest()[:16]
        self.model: nn.Module = LanguageModel(len(vocabulary), width, layers).to(world.device)
        self.example: Batch = ()
        self._batch_size, self._device = batch_size, world.device
        self._hidden: Hidden = []
        self._epoch = -1  # that the hidden state is from

        counts = tokens["train"][1:].bincount(minlength=len(vocabulary)).clamp(min=1).double()
        self.unigram_perplexity = (counts.sum() / counts)[tokens["valid"][1:]].log().mean().exp().item()
        log.info(
            f"Data: {len(tokens['train']) - 1:,} training and {len(tokens['valid']) - 1:,} validation tokens of "
            f"{len(vocabulary):,} words. Their frequencies alone give a perplexity of {self.unigram_perplexity:.1f}."
        )

    def register(self, run: Run) -> None:
        run.register(streams=self._streams)
        run.register_per_rank(hidden=self)

    def begin_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._hidden = epoch, []

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        inputs, targets = batch
        logits, hidden = model(inputs, self._hidden)
        self._hidden = [(h.clone(), c.clone()) for h, c in hidden]  # a CUDA graph overwrites its outputs
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def evaluate(self, run: Run, precision: Precision, split: str, model: nn.Module) -> dict[str, float]:
        totals, hidden = torch.zeros(2, dtype=torch.float64, device=self._device), None
        with evaluating(model, run.world):
            for inputs, targets in run.stoppable(self.held_out[split]):
                with precision.autocast():
                    logits, hidden = model(inputs, hidden)
                totals[0] += nn.functional.cross_entropy(
                    logits.float().flatten(0, 1), targets.flatten(), reduction="sum"
                )
                totals[1] += (targets != IGNORED).sum()
        loss_sum, tokens = run.world.sum(totals)
        return {
            "samples": int(tokens),
            "loss": float(loss_sum / tokens),
            "perplexity": float((loss_sum / tokens).exp()),
        }

    def verdict(self, figures: dict[str, float]) -> str:
        return selftest.verdict_below("the perplexity", figures["perplexity"], self.unigram_perplexity / 3)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "hidden": self._hidden}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["hidden"] and state["hidden"][0][0].shape[1] == self._batch_size:  # or the streams are others
            self._epoch = state["epoch"]
            self._hidden = [(h.to(self._device), c.to(self._device)) for h, c in state["hidden"]]
