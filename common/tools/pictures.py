"""The images that `predict` is given, and the class of each where a folder says it."""

import logging
import os
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.archives import holds_tars
from common.data.sources.folders import ImageFolder
from common.data.sources.index import EXTENSIONS, FolderIndex, image_names, load_index
from common.data.sources.shards import open_tar_images
from common.data.sources.trained_images import TrainedImages

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Pictures:
    """Several sources end to end. A sample's label is its own number, so that a batch says which images it has."""

    sources: list[ImageFolder]
    starts: list[int]
    labels: np.ndarray
    truth: np.ndarray  # -1 where no folder names one of the run's classes

    def read(self, sample: int) -> bytes:
        source, own = self._find(sample)
        return source.read(own)

    def path(self, sample: int) -> object:
        source, own = self._find(sample)
        return source.path(own)

    def among(self, trained: TrainedImages, classes: list[str]) -> np.ndarray:
        """For each image, whether it is one of those."""
        truths = np.split(self.truth, self.starts[1:-1])
        labelled = (
            source.with_labels([*classes, ""], truth) for source, truth in zip(self.sources, truths, strict=True)
        )
        return np.concatenate([*map(trained.among, labelled)])

    def fingerprint(self) -> str:
        return "".join(source.fingerprint() for source in self.sources)

    def _find(self, sample: int) -> tuple[ImageFolder, int]:
        place = bisect_right(self.starts, sample) - 1
        return self.sources[place], sample - self.starts[place]


def find_pictures(paths: Sequence[Path], classes: list[str]) -> Pictures:
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    sources: list[ImageFolder] = []
    truths, unknown = [], []
    for path in dict.fromkeys(paths):
        if holds_tars([path], Validation()) and not (path.is_dir() and _has_own_images(path)):
            images, truth = open_tar_images([path], World(), classes)
            unknown += [path] if (truth < 0).any() else []
            sources.append(images)
            truths.append(truth)
            continue
        for source, folders in _sources(path):
            own = label_of.get(unicodedata.normalize("NFC", path.absolute().name), -1) if path.is_dir() else -1
            labels = np.array([label_of.get(unicodedata.normalize("NFC", name), own) for name in folders])
            unknown += [path / folders[place] for place in np.unique(source.labels) if labels[place] < 0]
            sources.append(source)
            truths.append(labels[source.labels])
    truth = np.concatenate(truths)
    starts = list(accumulate(map(len, truths), initial=0))
    if unknown and (truth >= 0).any():
        log.warning(
            f"The accuracy leaves out {(truth < 0).sum():,} image(s) in no class of the run: {first_few(unknown)}."
        )
    elif unknown:
        log.info(f"For an accuracy as well, sort the images into folders of the run's classes: {first_few(classes)}.")
    return Pictures(sources, starts, np.arange(len(truth)), truth)


def _has_own_images(folder: Path) -> bool:
    return bool(image_names(folder) or len(load_index(folder)))


def _sources(path: Path) -> list[tuple[ImageFolder, list[str]]]:
    """Each with the names of the folders that its labels stand for."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give images, folders of them, or tar files.")
    root, loose = (path, image_names(path)) if path.is_dir() else (path.parent, [path.name])
    indexes = [FolderIndex.of([""], np.zeros(len(loose), np.int32), list(map(os.fsencode, loose)))]
    if path.is_dir():
        indexes.append(load_index(path))
        if ignored := indexes[1].ignored:
            log.warning(
                f"Files in {path} that are not used: {first_few(f'{n:,} {kind}' for kind, n in ignored.items())}."
            )
    if not any(map(len, indexes)):
        raise UserError(f"Found no images ({' '.join(EXTENSIONS)}) in {path}. Check the path.")
    return [(ImageFolder(root, index), index.classes) for index in indexes if len(index)]
