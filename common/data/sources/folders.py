"""A data set as `train/` and `val/` folders: finding them, and checking them against each other."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.seeding import Stream, derive, random_bits
from common.data.sources.index import EXTENSIONS, FolderIndex, class_names, image_names, load_index
from common.data.sources.labels_file import index_flat_folder

log = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test")
MAX_FILE_BYTES = 2**30
LAYOUT = """--data takes a folder laid out like this, or the two paths TRAIN VAL:
    DIR/train/cat/001.jpg    DIR/val/cat/101.jpg
    DIR/train/dog/002.jpg    DIR/val/dog/102.jpg
With only DIR/train/, or only DIR/cat/ and DIR/dog/, add --val-split 0.1. To try the script without data, add --test."""


@dataclass(frozen=True)
class ImageFolder:
    root: Path
    index: FolderIndex

    @property
    def labels(self) -> np.ndarray:
        return self.index.labels

    def path(self, sample: int) -> Path:
        return self.root / os.fsdecode(self.index.name(sample))

    def fingerprint(self) -> str:
        return self.index.fingerprint()

    def read(self, sample: int) -> bytes:
        # Fewer system calls than `open`; each one hands the interpreter lock to the training thread and back.
        descriptor = os.open(self._prefix + self.index.name(sample), os.O_RDONLY)
        try:
            if (size := os.fstat(descriptor).st_size) > MAX_FILE_BYTES:
                raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)

    @cached_property
    def _prefix(self) -> bytes:
        return os.fsencode(self.root) + b"/"


def find_splits(data: Sequence[Path]) -> tuple[Path, Path]:
    if len(data) > 2:
        raise UserError(f"--data got {len(data)} paths. Quote a path that has spaces.\n{LAYOUT}")
    if len(data) == 2:
        return data[0], data[1]
    return _subfolder(data[0], TRAIN_NAMES), _subfolder(data[0], VAL_NAMES)


def has_bare_classes(data: Sequence[Path]) -> bool:
    """Whether the class folders lie directly in the one path. A `train` with images but no folders is a class."""
    train_root = find_splits(data)[0]
    return len(data) == 1 and not (os.path.isdir(train_root) and class_names(train_root))


def open_train_folder(root: Path, world: World) -> ImageFolder:
    _require_folder(root, "training")
    return ImageFolder(root, world.from_main(lambda: _with_images(load_index(root), root)))


def read_classes(train_root: Path, world: World) -> list[str]:
    _require_folder(train_root, "training")
    return world.from_main(lambda: class_names(train_root))


def open_val_folder(root: Path, classes: list[str], world: World, labels_file: Path | None = None) -> ImageFolder:
    """Its labels are positions in `classes`, the training folder's list, whichever of them it has."""
    _require_folder(root, "validation")
    return ImageFolder(root, world.from_main(lambda: _index_validation(root, classes, labels_file)))


def hold_out(folder: ImageFolder, share: float, seed: int) -> tuple[ImageFolder, ImageFolder]:
    """Training and validation images. A class gives `share` of its images, but at least one and never all."""
    labels, counts = folder.labels, np.bincount(folder.labels)
    by_class = np.lexsort((random_bits(derive(seed, Stream.SPLIT), np.arange(len(labels))), labels))
    place_in_class = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[by_class]]
    wanted = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    is_held = place_in_class < wanted[labels[by_class]]
    if not is_held.any():
        raise UserError(f"--val-split needs a class with two images or more, and {folder.root} has none.")
    train, val = (folder.index.subset(np.sort(by_class[chosen])) for chosen in (~is_held, is_held))
    return ImageFolder(folder.root, train), ImageFolder(folder.root, val)


def _subfolder(parent: Path, names: Sequence[str]) -> Path:
    """The first of `names` that exists in any letter case, or else the very first."""
    present: list[str] = []
    with suppress(UserError):
        present = class_names(parent)[::-1]  # so that lower case wins
    return parent / next((found for name in names for found in present if found.lower() == name), names[0])


def _index_validation(root: Path, classes: list[str], labels_file: Path | None) -> FolderIndex:
    index = load_index(root)
    if labels_file and not image_names(root):
        raise UserError(f"--val-labels is for images that lie directly in {root}, and there are none. Leave it out.")
    if labels_file or (not len(index) and image_names(root)):
        return index_flat_folder(root, classes, labels_file)
    # The two folders may have come from systems that spell an accented letter in different ways.
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    relabel = np.array([label_of.get(unicodedata.normalize("NFC", name), -1) for name in index.classes], np.int32)
    if unknown := [index.classes[label] for label in np.unique(index.labels) if relabel[label] < 0]:
        raise UserError(
            f"{root} has classes that the training folder lacks: {first_few(unknown)}. Labels come from the "
            "training folder, so give these the same names in both, or move them out."
        )
    return replace(_with_images(index, root), classes=classes, labels=relabel[index.labels])


def _require_folder(root: Path, purpose: str) -> None:
    if not os.path.isdir(root):
        raise UserError(f"Found no {purpose} folder: looked for {root.absolute()}.\n{LAYOUT}")


def _with_images(index: FolderIndex, root: Path) -> FolderIndex:
    if not len(index):
        kinds = " ".join(EXTENSIONS)
        raise UserError(f"Found no images ({kinds}) in class folders under {root.absolute()}.\n{LAYOUT}")
    if loose := image_names(root):
        log.warning(
            f"{len(loose):,} image(s) in {root} are in no class folder, and are not used: {first_few(loose, 3)}."
        )
    return index
