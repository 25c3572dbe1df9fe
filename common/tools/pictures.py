"""The images that `predict` is given, and the class of each where a folder says it."""

import logging
import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.folders import Folder, ImageFolder
from common.data.sources.index import ARCHIVE, FolderIndex, is_archive
from common.data.sources.layout import find_splits, is_pattern, narrowed
from common.data.sources.names import SPLIT_OF, positions_in, split_word
from common.data.sources.trained_images import TrainedImages

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Pictures:
    """Several sources end to end. A sample's label is its own number, so that a batch says which images it has."""

    sources: list[ImageFolder]
    starts: list[int]
    labels: np.ndarray
    truth: np.ndarray  # -1 where no folder names one of the run's classes
    is_training_split: bool = False  # whether the names of all paths say so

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
    """Of a path that holds several splits, only the validation images have a truth, so that no score joins two."""
    sources, truths, is_training = [], [], True
    real = {Path(os.path.abspath(path)): path for path in paths}
    for path in (path for place, path in real.items() if real.keys().isdisjoint(place.parents)):  # each image once
        if os.path.isfile(path) and not is_archive(path):
            sources.append(ImageFolder(path.parent, FolderIndex.of([""], np.zeros(1, int), [os.fsencode(path.name)])))
            truths.append(np.full(1, -1))
            continue
        if not (os.path.exists(path) or is_pattern(path)):
            raise UserError(f"{path} does not exist. Give images, folders of them, or tar files.")
        layout = find_splits([path], Validation(), World(), must_be_clear=False)
        scored = layout.val or layout.train
        assert scored
        is_training &= SPLIT_OF.get(split_word(scored.path.name)) == "train"
        for whole in dict.fromkeys(place.top for place in (layout.train, layout.val, *layout.unused) if place):
            if not whole.has_images:
                raise UserError(f"Found no images that Pillow reads in {whole}. Check the path.")
            samples = whole.samples
            sources.append(images := samples or whole.images(may_repeat=True))
            if whole != scored.top:
                truths.append(np.full(len(images.labels), -1))
            else:
                truths.append(_own_truth(samples, classes) if samples else _truth_by_folder(images, scored, classes))
    truth = np.concatenate(truths)
    if (truth < 0).all():
        log.info(f"For an accuracy as well, sort the images into folders of the run's classes: {first_few(classes)}.")
    elif unknown := np.count_nonzero(truth < 0):
        log.info(f"The accuracy leaves out {unknown:,} image(s) of other splits, or in no class of the run.")
    return Pictures(sources, list(accumulate(map(len, truths), initial=0)), np.arange(len(truth)), truth, is_training)


def _own_truth(samples: ImageFolder, classes: list[str]) -> np.ndarray:
    known = positions_in(classes, samples.index.classes, are_numbers=samples.are_numbers)
    return np.where(samples.labels < 0, -1, known[samples.labels])


def _truth_by_folder(images: ImageFolder, scored: Folder, classes: list[str]) -> np.ndarray:
    """`images` are all of `scored.top`. Without class folders, the name of their own folder may be a class."""
    place = narrowed(scored, "train", classes, Validation())
    label_of = dict(zip(place.folders, positions_in(classes, place.folders).tolist(), strict=True))
    own_name = ARCHIVE.sub("", place.path.absolute().name)
    has_classes = any(label >= 0 for label in label_of.values())
    own = -1 if has_classes else positions_in(classes, [own_name])[0]
    if has_classes and (others := [name for name in label_of if label_of[name] < 0]):
        log.warning(f"These folders in {place} are no classes of the run, and have no accuracy: {first_few(others)}.")
    names = (os.fsdecode(images.index.name(sample)) for sample in range(len(images.labels)))
    inner = (name.removeprefix(place.prefix) if name.startswith(place.prefix) else None for name in names)
    return np.array([-1 if name is None else max(own, label_of.get(name.partition("/")[0], -1)) for name in inner])
