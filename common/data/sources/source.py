"""What the loaders expect of a set of images."""

from collections.abc import Hashable
from typing import Protocol

import numpy as np


class ImageSource(Hashable, Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def read(self, sample: int) -> bytes: ...

    def path(self, sample: int) -> object: ...

    def fingerprint(self) -> str: ...
