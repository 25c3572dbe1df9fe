"""A data set as `train/` and `val/` folders: finding them, and checking them against each other."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.seeding import Stream, derive, random_bits
from common.data.sources.classes import labels_by_name
from common.data.sources.index import EXTENSIONS, FolderIndex, class_names, image_names, load_index
from common.data.sources.labels_file import index_flat_folder

log = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test")
MAX_FILE_BYTES = 2**30
LAYOUT = """--data takes a folder laid out like this, or the two paths TRAIN VAL:
    DIR/train/cat/001.jpg    DIR/val/cat/101.jpg
    DIR/train/dog/002.jpg    DIR/val/dog/102.jpg
With only DIR/train/, or only DIR/cat/ and DIR/dog/, add --val-split 0.1. --evaluate needs only DIR/val/.
For tar files see docs/shards.md, and for labels in a table --train-labels.
To try the script without data, add --test."""
Images = TypeVar("Images", bound="ImageFolder")


@dataclass(frozen=True)
class ImageFolder:
    root: Path
    index: FolderIndex

    @property
    def labels(self) -> np.ndarray:
        return self.index.labels

    def path(self, sample: int) -> Path:
        return self.root / os.fsdecode(self.index.name(sample))

    def roots(self) -> tuple[list[Path], np.ndarray]:
        """What the index's names are relative to, and each sample's place in that list."""
        return [self.root], np.zeros(len(self.labels), np.int64)

    def fingerprint(self) -> str:
        return self.index.fingerprint()

    def read(self, sample: int) -> bytes:
        # Fewer system calls than `open`; each one hands the interpreter lock to the training thread and back.
        try:
            descriptor = os.open(self._prefix + self.index.name(sample), os.O_RDONLY)
        except OSError:
            if os.fsdecode(self.index.name(sample)) in self.index.broken_links:
                raise ValueError("it is a broken link") from None
            raise
        try:
            if (size := os.fstat(descriptor).st_size) > MAX_FILE_BYTES:
                raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)

    def labelled_as(self, classes: list[str]) -> "ImageFolder":
        return self.with_labels(classes, labels_by_name(self.index.classes, self.labels, classes, self.root))

    def with_labels(self: Images, classes: list[str], labels: np.ndarray) -> Images:
        return replace(self, index=replace(self.index, classes=classes, labels=labels))

    def subset(self: Images, samples: np.ndarray, folder: str = "") -> Images:
        """If they all lie in a `folder`, which ends with a slash, their names start after it."""
        index = self.index.subset(samples, len(os.fsencode(folder)))
        return replace(self, root=self.root / folder if folder else self.root, index=index)

    @property
    def classes_with_images(self) -> list[str]:
        return [self.index.classes[label] for label in np.unique(self.labels)]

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
    return world.from_main(lambda: _open_validation(root, classes, labels_file))


def hold_out(
    folder: ImageFolder, share: float, seed: int, *, by_position: bool = False
) -> tuple[ImageFolder, ImageFolder]:
    """Training and validation images. A class gives `share` of its images, but at least one and never all.

    They are the first by a hash of their names, so a file more or less moves at most one other across the split.
    """
    labels, counts = folder.labels, np.bincount(folder.labels)
    keys = np.arange(len(labels)) if by_position else _name_hashes(folder.index)
    by_class = np.lexsort((random_bits(derive(seed, Stream.SPLIT), keys), labels))
    place_in_class = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[by_class]]
    wanted = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    is_held = place_in_class < wanted[labels[by_class]]
    if not is_held.any():
        raise UserError(f"--val-split needs a class with two images or more, and {folder.root} has none.")
    return folder.subset(np.sort(by_class[~is_held])), folder.subset(np.sort(by_class[is_held]))


def _name_hashes(index: FolderIndex) -> np.ndarray:
    """Of the paths within their class folders, however a system spells accents."""
    paths = (index.name(sample).split(b"/", 1)[-1].decode(errors="surrogateescape") for sample in range(len(index)))
    names = (unicodedata.normalize("NFC", path).encode(errors="surrogateescape") for path in paths)
    return np.frombuffer(b"".join(hashlib.sha256(name).digest()[:8] for name in names), "<u8")


def _subfolder(parent: Path, names: Sequence[str]) -> Path:
    """The first of `names` that exists in any letter case, or else the very first."""
    present: list[str] = []
    with suppress(UserError):
        present = class_names(parent)[::-1]  # so that lower case wins
    return parent / next((found for name in names for found in present if found.lower() == name), names[0])


def _open_validation(root: Path, classes: list[str], labels_file: Path | None) -> ImageFolder:
    inner = [] if image_names(root) else class_names(root)
    if len(inner) == 1 and inner[0] not in classes and (labels_file or inner == ["images"]):  # as in Tiny ImageNet
        root /= inner[0]
    index = load_index(root)
    if labels_file and not image_names(root):
        raise UserError(
            f"--val-labels is for images that lie directly in {root}, and there are none. If its folders are "
            "classes, leave the flag out. Otherwise name the images' own folder: --data TRAIN VAL."
        )
    if labels_file or (not len(index) and image_names(root)):
        return ImageFolder(
            root, replace(index_flat_folder(root, classes, labels_file), broken_links=index.broken_links)
        )
    return ImageFolder(root, _with_images(index, root)).labelled_as(classes)


def _require_folder(root: Path, purpose: str) -> None:
    if not os.path.isdir(root):
        typed = root.absolute().parent if root.name.lower() in TRAIN_NAMES + VAL_NAMES else root.absolute()
        if not os.path.exists(typed):
            raise UserError(f"Found no {purpose} folder: {typed} does not exist. Check the path for a typing mistake.")
        hint = LAYOUT
        with suppress(UserError):  # an archive often unpacks into one more folder, which is not a class
            if len(found := class_names(root.parent)) == 1 and found[0].lower() not in TRAIN_NAMES + VAL_NAMES:
                hint = f"If the data is in {root.parent / found[0]}, point --data there.\n{LAYOUT}"
        raise UserError(f"Found no {purpose} folder: looked for {root.absolute()}.\n{hint}")


def _with_images(index: FolderIndex, root: Path) -> FolderIndex:
    kinds = " ".join(EXTENSIONS)
    if index.ignored:
        counts = first_few(f"{count:,} {kind}" for kind, count in index.ignored.items())
        log.warning(f"Some files in {root} are not used: {counts}. If they are images, save them as one of {kinds}.")
    if not len(index):
        raise UserError(f"Found no images ({kinds}) in class folders under {root.absolute()}.\n{LAYOUT}")
    if loose := image_names(root):
        log.warning(
            f"{len(loose):,} image(s) in {root} are in no class folder, and are not used: {first_few(loose, 3)}."
        )
    return index
