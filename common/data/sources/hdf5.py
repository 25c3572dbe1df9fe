"""ImageNet in the one HDF5 file of MG-WFBP's trainer."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from common.base.errors import UserError, importing
from common.data.image_data import Validation
from common.data.pipeline.encoded import bitmap
from common.data.sources.names import MAX_LABEL, labels_by_name

_FORMAT = "It needs train_img and val_img (N x H x W x 3, uint8), and train_labels and val_labels (N numbers from 0)."


class Hdf5Images:
    """The split `train` or `val`. It serves bitmap files, so both loaders treat it like a folder."""

    def __init__(self, file: Path, split: str) -> None:
        self._file, self._split = file, split
        self._opened: dict[int, Any] = {}  # by process: HDF5's handles do not survive a fork
        try:
            with self._open() as content:
                images, labels = content[f"{split}_img"], np.asarray(content[f"{split}_labels"]).reshape(-1)
                fits = images.dtype == np.uint8 and images.shape[3:] == (3,) and len(images) == len(labels) > 0
        except KeyError:
            fits = False
        except OSError as error:
            raise UserError(f"{file} is cut short, or no HDF5 file ({error}). Copy or convert it again.") from error
        if not (fits and labels.dtype.kind in "iuf" and 0 <= labels.min() <= labels.max() < MAX_LABEL):
            raise UserError(f"{file} has no usable {split}_img and {split}_labels. {_FORMAT}")
        self.labels = labels.astype(np.int32)

    def read(self, sample: int) -> bytes:
        if os.getpid() not in self._opened:
            self._opened[os.getpid()] = self._open()[f"{self._split}_img"]
        return bitmap(self._opened[os.getpid()][sample])

    def path(self, sample: int) -> str:
        return f"{self._file}, {self._split}_img[{sample}]"

    def fingerprint(self) -> str:
        return hashlib.sha256(self.labels.data).hexdigest()[:16]

    def _open(self) -> Any:
        with importing("h5py", self._file):
            import h5py
        return h5py.File(self._file, "r", locking=False)  # many cluster disks have no locks


def open_hdf5(file: Path, how: Validation, classes: list[str] | None) -> tuple[list[str], Hdf5Images, Hdf5Images]:
    if how.is_chosen:
        raise UserError(f"{file} has its own validation images. Leave out --val-split and --val-labels.")
    if how.train_labels or how.label_key:
        raise UserError(f"{file} has its own labels. Leave out --train-labels and --label-key.")
    train, val = Hdf5Images(file, "train"), Hdf5Images(file, "val")
    numbers = [str(label) for label in range(1 + max(train.labels.max(), val.labels.max()))]
    if len(numbers) == 1 and not classes:
        raise UserError(f"Every label in {file} is 0, so any model would score 100%. Convert the data again.")
    for split in (train, val):
        split.labels = labels_by_name(numbers, split.labels, classes or numbers, file)
    return classes or numbers, train, val
