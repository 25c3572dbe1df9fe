"""Which samples each rank takes in each step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from common.base.errors import UserError
from common.base.seeding import Stream, derive, random_bits


@dataclass(frozen=True)
class Sampler:
    """One order of the samples for each epoch, cut into global batches that are dealt like cards.

    The order does not depend on the batch size or the number of ranks, so a count of consumed
    samples (`start`) is all it takes to continue an epoch with any of either.
    """

    size: int
    batch_size: int  # for each rank
    rank: int = 0
    world_size: int = 1
    seed: int = 0
    train: bool = True  # otherwise the order is fixed, and no sample is ever left out
    max_steps: int | None = None  # cuts every epoch short
    # Repeated augmentation (Hoffer et al., 2020): an epoch of the same length, with so many copies of fewer samples.
    repeats: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        if self.repeats != 1 and not 0 < self.repeats <= self.size:
            raise UserError(f"--repeat-augment is {self.repeats}. Give 1 to {self.size:,}, the number of samples.")
        if not self.steps_per_epoch:
            raise UserError(
                f"{self.size} sample(s) are too few for {self.world_size} rank(s): each needs at least "
                f"{self._smallest_batch // self.world_size}. Add data or start fewer ranks."
            )

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def epoch_size(self) -> int:
        return min(self.size, self.max_steps * self.global_batch) if self.max_steps else self.size

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.epoch_size, self.global_batch)
        return full + (rest >= self._smallest_batch)

    @property
    def _smallest_batch(self) -> int:
        # BatchNorm cannot always train on a single sample.
        return min(2, self.batch_size) * self.world_size if self.train else 1

    def step_at(self, position: int) -> int:
        """The number within its epoch of the step that follows `position` consumed samples."""
        return min(math.ceil(position / self.global_batch), self.steps_per_epoch - 1)

    def spans(self, start: int = 0) -> Iterator[range]:
        """The positions in the epoch's order that each remaining step covers, on all ranks together."""
        for first in range(start, self.epoch_size, self.global_batch):
            span = range(first, min(first + self.global_batch, self.epoch_size))
            if len(span) >= self._smallest_batch:
                yield span

    def share(self, span: range) -> range:
        return span[self.rank :: self.world_size]

    def order(self, epoch: int) -> np.ndarray:
        """The sample at each position. Copies are neighbours, so that they go to different ranks."""
        positions = np.arange(self.size)
        if not self.train:
            return positions
        shuffled = np.argsort(random_bits(derive(self.seed, Stream.ORDER, epoch), positions))
        return shuffled if self.repeats == 1 else shuffled[positions // self.repeats]

    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """This rank's samples for each remaining step. Validation's last step may have none for it."""
        return (samples for samples, _ in self.batches_with_copies(epoch, start))

    def batches_with_copies(self, epoch: int, start: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`batches`, and which copy of its sample each row is, from 0."""
        order = self.order(epoch)
        for span in self.spans(start):
            if share := self.share(span):
                positions = np.arange(share.start, share.stop, share.step)
                yield order[positions], positions % self.repeats

    def draw_ids(self, samples: np.ndarray, copies: np.ndarray, view: int = 0) -> np.ndarray:
        """What to seed each row's augmentation with: the sample itself at first, and a new number for each other."""
        return samples + self.size * (copies + self.repeats * view)
