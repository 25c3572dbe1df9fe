"""Penn Treebank, or any text in its layout, as contiguous streams of words."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.base.distributed import World
from common.base.errors import UserError
from common.base.rows import read_lines
from common.data.loader import Batch
from common.data.sampler import Sampler

END, UNKNOWN = "<eos>", "<unk>"
IGNORED = -100  # as a target of cross_entropy
EVALUATION_STREAMS = 16  # on any number of ranks and with any batch size, so that the perplexity is the same


def read_corpus(root: Path) -> tuple[list[str], dict[str, torch.Tensor]]:
    """The vocabulary, and the tokens of `train`, `valid` and perhaps `test`. Each begins with an END as context."""
    folder = next(
        (at for at in (root / "simple-examples/data", root / "data") if os.path.isfile(at / "ptb.train.txt")), root
    )
    words = {}
    for split in ("train", "valid", "test"):
        if os.path.isfile(file := folder / f"ptb.{split}.txt"):
            words[split] = [END, *(word for _, line in read_lines(file) for word in (*line.split(), END))]
            if len(words[split]) == 1:
                raise UserError(f"{file} has no words. Give it one sentence a line.")
        elif split != "test":
            raise UserError(
                f"There is no {file.absolute()}. --data-dir takes a folder with ptb.train.txt and ptb.valid.txt, "
                "one sentence a line. To try the script without data, add --test."
            )
    vocabulary = sorted({*words["train"], UNKNOWN})
    number = {word: token for token, word in enumerate(vocabulary)}
    return vocabulary, {
        split: torch.tensor([number.get(word, number[UNKNOWN]) for word in words[split]]) for split in words
    }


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
        targets = np.arange(1, len(self._tokens))  # as places in the text
        for (first, streams), stop in zip(self._cuts, [*(cut[0] for cut in self._cuts[1:]), start], strict=True):
            grid, rest = np.split(targets, [len(targets) // streams * streams])
            grid = grid.reshape(streams, -1)[:, (stop - first) // streams :]
            targets = np.concatenate([grid.reshape(-1), rest])
        places = torch.from_numpy(grid[self._rows]).to(self._tokens.device)
        for window in places.split(self._window, dim=1):
            yield self._tokens[window - 1], self._tokens[window]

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
