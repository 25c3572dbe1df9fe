"""Predicting the next word of Penn Treebank, WikiText or any text in their layouts, read as contiguous streams."""

import hashlib
import logging
import os
from array import array
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.base.files import read_blocks
from common.data.loader import Batch, Loader
from common.data.sampler import Sampler
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.means import evaluating
from common.tasks import selftest
from common.tasks.recurrent import Hidden, LanguageModel

log = logging.getLogger(__name__)

END, UNKNOWN = "<eos>", "<unk>"
IGNORED = -100  # as a target of cross_entropy
EVALUATION_STREAMS = 16  # on any number of ranks and with any batch size, so that the perplexity is the same
_PTB = "ptb.{}.txt"
_FILE_NAMES = (_PTB, "wiki.{}.tokens", "wiki.{}.raw", "{}.txt")


def read_corpus(root: Path) -> tuple[list[str], dict[str, torch.Tensor]]:
    """The vocabulary, and the tokens of `train`, `valid` and perhaps `test`. Each begins with an END as context."""
    layouts = ((at, name) for name in _FILE_NAMES for at in (root / "simple-examples/data", root / "data", root))
    folder, name = next(((at, name) for at, name in layouts if os.path.isfile(at / name.format("train"))), (root, _PTB))
    # Words are numbered as they come, and renumbered in place, so that neither the text nor a copy is ever held.
    arrival: dict[str, int] = defaultdict(count(1).__next__, {END: 0})
    tokens = {}
    for split in ("train", "valid", "test"):
        if os.path.isfile(file := folder / name.format(split)):
            numbers = array("q", [0])
            for words in _read_words(file, skip_blank_lines=name == _PTB):
                numbers.extend(map(arrival.__getitem__, words))
            tokens[split] = torch.from_numpy(np.frombuffer(numbers, np.int64))
            if not tokens[split].max():
                raise UserError(f"{file} has no words. Give it one sentence a line.")
            if split == "train":
                vocabulary = sorted({*arrival, UNKNOWN})
        elif split != "test":
            raise UserError(
                f"There is no {file.absolute()}. --data-dir takes a folder with ptb.train.txt and ptb.valid.txt, "
                "wiki.train.tokens and wiki.valid.tokens, or train.txt and valid.txt. "
                "To try the script without data, add --test."
            )
    number = {word: token for token, word in enumerate(vocabulary)}
    renumbered = torch.tensor([number.get(word, number[UNKNOWN]) for word in arrival])
    for text in tokens.values():
        for part in text.split(2**16):
            part.copy_(renumbered[part])
    return vocabulary, tokens


def _read_words(file: Path, skip_blank_lines: bool) -> Iterator[list[str]]:
    """With an END for each line. A line of PTB is a sentence, while WikiText's usual count includes the blank ones."""
    skipped, line_has_begun = 0, False
    for block in read_blocks(file):
        *lines, rest = block.split("\n")
        for line in lines:
            if (words := line.split()) or line_has_begun or not skip_blank_lines:
                yield [*words, END]
            else:
                skipped += 1
            line_has_begun = False
        yield rest.split()
        line_has_begun |= bool(rest.strip() if skip_blank_lines else rest)
    if line_has_begun:
        yield [END]
    if skipped:
        log.warning(
            f"{skipped:,} blank line(s) in {file} give no {END}. If they should, as in published perplexities of "
            "WikiText, name the files train.txt, valid.txt and test.txt."
        )


@dataclass(frozen=True)
class WindowSampler(Sampler):
    """Its samples are tokens to predict. A step takes the same number from each stream."""

    streams: int = 1  # on all ranks

    @property
    def _smallest_batch(self) -> int:
        return self.streams

    def spans(self, start: int = 0) -> Iterator[range]:
        stop = self.size - (self.size - start) % self.streams
        return (range(first, min(first + self.global_batch, stop)) for first in range(start, stop, self.global_batch))


class TrainingStreams:
    """The text is cut into one stream for each row of the global batch. Fewer tokens than streams are left out.

    If the number of streams changes within an epoch, what is left of the old ones is joined and cut anew. The
    places of those cuts are this object's state.
    """

    def __init__(self, tokens: torch.Tensor, batch_size: int, window: int, world: World) -> None:
        self.sampler = WindowSampler(
            len(tokens) - 1, batch_size * window, world.rank, world.size, streams=batch_size * world.size
        )
        self._tokens, self._window = tokens.to(world.device), window
        self._rows = slice(world.rank * batch_size, (world.rank + 1) * batch_size)
        self._cuts: list[tuple[int, int]] = []  # consumed tokens, and the number of streams from then on

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        self._cuts = [cut for cut in self._cuts if cut[0] < start]
        if not self._cuts or self._cuts[-1][1] != self.sampler.streams:
            self._cuts.append((start, self.sampler.streams))
        grids, left = [], self.sampler.size  # for each cut: streams, their length, and what is consumed of each
        for (first, streams), stop in zip(self._cuts, [*(cut[0] for cut in self._cuts[1:]), start], strict=True):
            grids.append((streams, left // streams, (stop - first) // streams))
            left -= stop - first
        *earlier, (_, length, consumed) = grids
        # Places are computed for one window at a time. A table of them would be as large as the tokens.
        steps = torch.arange(self._window, device=self._tokens.device)
        first_window = torch.arange(self._rows.start, self._rows.stop, device=steps.device)[:, None] * length + steps
        for column in range(consumed, length, self._window):
            places = first_window[:, : length - column] + column
            for streams, old_length, gone in reversed(earlier):
                # Each old stream up to the token's own had lost its first tokens when they were joined.
                kept = old_length - gone
                places += gone * ((places // kept + 1).clamp(max=streams) if kept else streams)
            yield self._tokens[places], self._tokens[places + 1]

    def close(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"cuts": list(self._cuts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cuts = list(state["cuts"])


class EvaluationStreams:
    """Every token is a target once. Where the text has ended, the targets are IGNORED."""

    def __init__(self, tokens: torch.Tensor, window: int, world: World) -> None:
        length = -(-(len(tokens) - 1) // EVALUATION_STREAMS)
        missing = length * EVALUATION_STREAMS - (len(tokens) - 1)
        self._inputs, self._targets = (
            torch.nn.functional.pad(part, (0, missing), value=filler)
            .view(-1, length)[world.rank :: world.size]
            .to(world.device)
            for part, filler in ((tokens[:-1], 0), (tokens[1:], IGNORED))
        )
        self.sampler = Sampler(length, window, train=False)  # all ranks walk through the same windows

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        for span in self.sampler.spans(start):
            yield self._inputs[:, span.start : span.stop], self._targets[:, span.start : span.stop]

    def close(self) -> None:
        pass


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
