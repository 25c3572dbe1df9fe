"""The part that both image loaders share: reading a batch's files and planning its crops."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common.data.cache import FileCache
from common.data.crops import CropPlan, Preprocessing, centre_crops, random_crops
from common.data.encoded import plain_image
from common.data.folders import ImageFolder
from common.data.sampler import Sampler
from common.errors import UserError


class EncodedBatch(NamedTuple):
    samples: np.ndarray
    files: list[bytes]
    labels: np.ndarray
    plan: CropPlan


@dataclass(frozen=True)
class Feeder:
    folder: ImageFolder
    sampler: Sampler
    preprocessing: Preprocessing
    cache: FileCache | None = None

    def read(self, epoch: int, samples: np.ndarray) -> EncodedBatch:
        root = os.fsencode(self.folder.root) + b"/"
        files, sizes = [], []
        for sample in samples.tolist():
            try:
                content, size = plain_image(self._content(root, sample))
            except Exception as error:  # Pillow raises many kinds
                raise self.unreadable(sample, error) from error
            files.append(content)
            sizes.append(size)
        shapes = np.array(sizes)
        if self.sampler.train:
            plan = random_crops(shapes, samples, self.sampler.seed, epoch, self.preprocessing)
        else:
            plan = centre_crops(shapes, self.preprocessing)
        return EncodedBatch(samples, files, self.folder.index.labels[samples].astype(np.int64), plan)

    def unreadable(self, sample: int, error: Exception) -> UserError:
        reason = getattr(error, "strerror", None) or str(error).partition(" <_io.")[0]
        return UserError(
            f"Cannot read the image {self.folder.path(sample)}: {reason}. Replace it with a good image and run "
            "the command again. (Deleting it changes the file list, which takes a new run.)"
        )

    def _content(self, root: bytes, sample: int) -> bytes:
        if self.cache and (content := self.cache.get(sample)):
            return content
        # Fewer system calls than `open`; each one hands the interpreter lock to the training thread and back.
        descriptor = os.open(root + self.folder.index.name(sample), os.O_RDONLY)
        try:
            content = os.read(descriptor, os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)
        if self.cache:
            self.cache.put(sample, content)
        return content
