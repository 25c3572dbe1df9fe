"""Transcribing speech: batches of spectrograms of similar length, the CTC loss, and error rates."""

import hashlib
import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.seeding import Stream, derive, random_bits, sample_draws
from common.data.loader import Batch, Loader, map_ahead, threads_on
from common.data.sampler import Sampler
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.means import evaluating
from common.tasks import selftest
from common.tasks.audio import (
    HOP,
    RATE,
    WINDOW,
    Utterance,
    output_frames,
    read_labels,
    read_utterances,
    read_wav,
    spectrogram,
)
from common.tasks.recurrent import DeepSpeech

log = logging.getLogger(__name__)

TEMPO, GAIN_DB = (0.85, 1.15), (-6.0, 8.0)
_LENGTH_JITTER = 0.2  # so that an utterance has other neighbours in each epoch


@dataclass(frozen=True)
class SimilarLengthSampler(Sampler):
    """Sorts by length, and in training shuffles that order in runs of `block` samples."""

    lengths: tuple[int, ...] = ()
    block: int = 1

    def order(self, epoch: int) -> np.ndarray:
        if not self.train:
            return np.argsort(self.lengths, kind="stable")
        jitter = sample_draws(self.seed, epoch, np.arange(self.size), 1, Stream.ORDER)[:, 0]
        by_length = np.argsort(np.array(self.lengths) * (1 + _LENGTH_JITTER * jitter), kind="stable")
        # The short last batch is drawn at random, or it would always hold the longest utterances.
        rest = super().order(epoch)[: self.size % self.block]
        blocks = by_length[~np.isin(by_length, rest)].reshape(-1, self.block)
        shuffled = np.argsort(random_bits(derive(self.seed, Stream.BLOCK_ORDER, epoch), np.arange(len(blocks))))
        return np.concatenate([blocks[shuffled].reshape(-1), rest])


class SpeechLoader:
    """Yields spectrograms and targets on the device, and the lengths of both on the host, where CTC wants them.

    The order depends on the global batch with which the epoch began. That is this object's state.
    """

    def __init__(
        self,
        utterances: list[Utterance],
        labels: list[str],
        batch_size: int,
        workers: int,
        world: World,
        seed: int,
        *,
        train: bool,
    ) -> None:
        lengths = tuple(utterance.samples for utterance in utterances)
        self.sampler = SimilarLengthSampler(
            len(lengths),
            batch_size,
            world.rank,
            world.size,
            seed,
            train,
            lengths=lengths,
            block=batch_size * world.size,
        )
        self._utterances, self._device = utterances, world.device
        self._label_of = {character: label for label, character in enumerate(labels)}
        self._threads = max(1, workers)
        self._pool = threads_on(world.device, self._threads, "spectrograms")

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        if start == 0:
            self.sampler = replace(self.sampler, block=self.sampler.global_batch)
        jobs = self.sampler.batches(epoch, start)
        with closing(map_ahead(self._pool, partial(self._batch, epoch), jobs, 1 + self._threads)) as batches:
            for spectrograms, frames, targets, characters in batches:
                device = self._device
                yield (
                    spectrograms.to(device, non_blocking=True),
                    frames,
                    targets.to(device, non_blocking=True),
                    characters,
                )

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def state_dict(self) -> dict[str, Any]:
        return {"block": self.sampler.block}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler = replace(self.sampler, block=state["block"])

    def _batch(self, epoch: int, samples: np.ndarray) -> Batch:
        features, targets = [], []
        for sample, (tempo_draw, gain_draw) in zip(
            samples, sample_draws(self.sampler.seed, epoch, samples, 2), strict=True
        ):
            utterance, hop, gain_db = self._utterances[sample], HOP, 0.0
            if self.sampler.train:
                hop, gain_db = round(HOP * np.interp(tempo_draw, (0, 1), TEMPO)), np.interp(gain_draw, (0, 1), GAIN_DB)
            features.append(spectrogram(read_wav(utterance.wav), hop if utterance.fits(hop) else HOP, gain_db).T)
            targets.append(torch.tensor([self._label_of[character] for character in utterance.text], dtype=torch.int64))
        padded = [pad_sequence(features, batch_first=True).mT.contiguous(), pad_sequence(targets, batch_first=True)]
        if self._device.type == "cuda":
            padded = [tensor.pin_memory() for tensor in padded]
        frames, characters = (torch.tensor([len(item) for item in items]) for items in (features, targets))
        return padded[0], frames, padded[1], characters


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


def decode_greedily(best: Sequence[int], labels: Sequence[str]) -> str:
    """`best` is each frame's most likely label. Repeats merge, and then blanks (0) go."""
    return " ".join("".join(labels[label] for label, _ in groupby(best) if label).split())


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Levenshtein's, a row of its table at a time."""
    guessed, places = np.array(list(hypothesis), object), np.arange(len(hypothesis) + 1)
    row = places
    for item in reference:
        without_insertions = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (guessed != item))])
        row = np.minimum.accumulate(without_insertions - places) + places
    return int(row[-1])


def count_errors(reference: str, hypothesis: str) -> list[int]:
    """Word edits, words, character edits and characters. Spaces count as characters."""
    words = reference.split()
    return [edit_distance(words, hypothesis.split()), len(words), edit_distance(reference, hypothesis), len(reference)]
