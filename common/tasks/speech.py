"""Transcribing speech."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.loader import Batch, Loader
from common.data.sources.audio import HOP, RATE, WINDOW, output_frames
from common.data.sources.manifests import read_labels, read_utterances
from common.data.speech import SpeechLoader
from common.models.recurrent import DeepSpeech
from common.optim.precision import Precision
from common.run.accuracy import evaluating
from common.run.loop import Run
from common.tasks import selftest
from common.tasks.error_rates import count_errors, decode_greedily

log = logging.getLogger(__name__)


class SpeechTask:
    def __init__(
        self, root: Path, batch_size: int, workers: int, width: int, layers: int, world: World, seed: int
    ) -> None:
        self._labels = labels = world.from_main(lambda: read_labels(root))
        train, val = world.from_main(lambda: [read_utterances(root, split, labels) for split in ("train", "val")])
        if both := world.from_main(lambda: sorted({u.wav.resolve() for u in train} & {u.wav.resolve() for u in val})):
            raise UserError(
                f"{len(both):,} validation utterances are training utterances too, so their score would be too good: "
                f"{first_few(both, 3)}. Take them out of one list."
            )
        self._training = SpeechLoader(train, labels, batch_size, workers, world, seed, train=True)
        self.train: Loader = self._training
        self.held_out: dict[str, Loader] = {
            "val": SpeechLoader(val, labels, batch_size, workers, world, seed, train=False)
        }
        content = repr([(utterance.text, utterance.samples) for utterance in train])
        self.fingerprint: str | None = hashlib.sha256(content.encode()).hexdigest()[:16]
        self.details: dict[str, Any] = {"labels": labels, "preprocessing": {"rate": RATE, "window": WINDOW, "hop": HOP}}
        held_out = repr([(utterance.text, utterance.samples) for utterance in val])
        self.details["val_fingerprint"] = hashlib.sha256(held_out.encode()).hexdigest()[:16]
        self.model: nn.Module = DeepSpeech(len(labels), width, layers).to(world.device)
        self.example: Batch = ()
        minutes = sum(utterance.samples for utterance in train) / RATE / 60
        log.info(f"Data: {len(train):,} training utterances of {minutes:.1f} minutes, and {len(val):,} for validation.")

    def register(self, run: Run) -> None:
        run.register(order=self._training)

    def begin_epoch(self, epoch: int) -> None:
        pass

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return _summed_ctc(model(*batch[:2]), batch) / len(batch[0])

    def evaluate(self, run: Run, precision: Precision, split: str, model: nn.Module) -> dict[str, float]:
        totals = torch.zeros(6, dtype=torch.float64)
        with evaluating(model, run.world):
            for batch in run.stoppable(self.held_out[split]):
                spectrograms, frames, targets, characters = batch
                with precision.autocast():
                    logits = model(spectrograms, frames)
                totals[:2] += torch.tensor([len(logits), _summed_ctc(logits, batch).item()])
                rows = zip(logits.argmax(2).tolist(), output_frames(frames), targets.tolist(), characters, strict=True)
                for best, best_length, target, target_length in rows:
                    reference = "".join(self._labels[label] for label in target[:target_length])
                    totals[2:] += torch.tensor(
                        count_errors(reference, decode_greedily(best[:best_length], self._labels))
                    )
        samples, loss, word_edits, words, character_edits, all_characters = run.world.sum(totals).tolist()
        return {
            "samples": int(samples),
            "loss": loss / samples,
            "wer": 100 * word_edits / max(1, words),
            "cer": 100 * character_edits / max(1, all_characters),
        }

    def verdict(self, figures: dict[str, float]) -> str:
        return selftest.verdict_below("CER in percent", figures["cer"], 40)


def _summed_ctc(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    _, frames, targets, characters = batch
    log_probabilities = logits.float().log_softmax(2).transpose(0, 1)
    if torch.are_deterministic_algorithms_enabled():  # CTC's backward pass on CUDA is not
        log_probabilities, targets = log_probabilities.cpu(), targets.cpu()
    loss = nn.functional.ctc_loss(log_probabilities, targets, output_frames(frames), characters, reduction="sum")
    return loss.to(logits.device)
