"""Batches of spectrograms of similar length, computed by threads ahead of the model."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from common.base.distributed import World
from common.base.seeding import Stream, derive, random_bits, sample_draws
from common.data.loader import Batch, map_ahead, threads_on
from common.data.sampler import Sampler
from common.data.sources.audio import HOP, read_wav, spectrogram
from common.data.sources.manifests import Utterance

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
