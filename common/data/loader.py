"""What the loop expects of a loader."""

from collections.abc import Generator
from typing import Protocol

import torch

from common.data.sampler import Sampler

Batch = tuple[torch.Tensor, torch.Tensor]


class Loader(Protocol):
    @property
    def sampler(self) -> Sampler: ...

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """This rank's (inputs, targets) on the device, after the epoch's first `start` samples."""

    def close(self) -> None: ...
