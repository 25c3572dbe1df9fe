"""Folders of images, on a disk or within tar files, and the classes that their subfolders make."""

import hashlib
import logging
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.seeding import Stream, derive, random_bits
from common.data.sources.index import FolderIndex, folder_names, holds_images, load_index
from common.data.sources.names import labels_by_name, plain

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**30
Images = TypeVar("Images", bound="ImageFolder")


class NoLabels(UserError):
    """A split has no labelled image, as Kaggle's flat `test/`."""


@dataclass(frozen=True)
class ImageFolder:
    root: Path
    index: FolderIndex
    are_numbers: bool = field(default=False, kw_only=True)  # whether its labels come without names
    left_out: int = field(default=0, kw_only=True)  # files of its split that may be pictures, and are not among these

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

    def labelled_as(self: Images, classes: list[str]) -> Images:
        if self.are_numbers and not all(name.isdecimal() for name in classes):
            log.info(
                f"The labels in {self.root} are bare numbers, and are read as positions among the classes, from 0."
            )
        labels = labels_by_name(self.index.classes, self.labels, classes, self.root, are_numbers=self.are_numbers)
        return self.with_labels(classes, labels)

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


@dataclass(frozen=True)
class Folder:
    """On a disk, where only rank 0 looks, or as `TarFolder` within tar files. All ranks ask the same of it."""

    is_archived: ClassVar[bool] = False
    root: Path  # what --data has named
    world: World = field(default_factory=World, compare=False)
    prefix: str = ""  # its path within that, with a slash at the end

    def __str__(self) -> str:
        return str(self.path)

    @property
    def path(self) -> Path:
        return self.root / self.prefix

    @property
    def beside(self) -> Path:
        """On the disk, where files of labels are looked for."""
        return self.path

    @property
    def top(self) -> "Folder":
        return Folder(self.root, self.world)

    @property
    def exists(self) -> bool:
        return self.world.from_main(lambda: os.path.isdir(self.path))

    @cached_property
    def folders(self) -> list[str]:
        return self.world.from_main(lambda: folder_names(self.path) if os.path.isdir(self.path) else [])

    @property
    def has_images(self) -> bool:
        return self.exists and self.world.from_main(lambda: holds_images(self.path))

    @property
    def has_loose_images(self) -> bool:
        return self.exists and self.world.from_main(lambda: holds_images(self.path, at_any_depth=False))

    @property
    def may_be_parts(self) -> bool:
        """Whether its folders may be those of WebDataset's keys, such as `batch0`, and not classes."""
        return False

    def inner(self, name: str) -> "Folder":
        return Folder(self.root, self.world, f"{self.prefix}{name}/")

    @property
    def samples(self) -> ImageFolder | None:
        """Its images, if they bring labels of their own."""
        return None

    def images(self, *, may_repeat: bool = False) -> ImageFolder:
        """All, at any depth. Their labels are positions in `folders`, or -1."""
        index = self.world.from_main(lambda: load_index(self.path))
        state_unused(index, self.path)
        return ImageFolder(self.path, index)


def state_unused(index: FolderIndex, where: Path) -> None:
    if counts := [f"{count:,} {kind}" for kind, count in index.ignored.items() if count]:
        log.info(f"Files in {where} that are no images, and are not used: {first_few(counts, 10)}.")


def in_class_folders(images: Images, *, is_strict: bool = True) -> Images:
    """Of `Folder.images`, those that have a class. If it `is_strict`, no class may lack most of its pictures."""
    index, root = images.index, images.root
    counts = np.bincount(index.labels + 1, minlength=len(index.classes) + 1)
    lost: Counter[str] = Counter()
    for folder, count in index.lost.items():
        lost[folder.partition("/")[0]] += count
    broken = [name for name in sorted(index.broken_links) if "/" not in name and not Path(name).suffix]
    if broken and is_strict:
        raise UserError(f"{root / broken[0]} is a broken link, perhaps to a class's folder. Mend it, or remove it.")
    for name, count in zip(index.classes, counts[1:], strict=True):
        if lost[name] > count and is_strict:
            raise UserError(
                f"The class {name!r} in {root} has {count:,} image(s), and {lost[name]:,} file(s) that Pillow cannot "
                "read. Convert those, as to JPEG, or move them out."
            )
    if unread := {name: lost[name] for name in index.classes if lost[name]}:
        log.warning(
            f"{sum(unread.values()):,} file(s) of the classes {first_few(unread)} in {root} are nothing that Pillow "
            "reads, and are left out. Convert any that are pictures, as to JPEG."
        )
    if counts[0]:
        loose = first_few((images.path(sample).name for sample in np.flatnonzero(index.labels < 0)[:4]), 3)
        log.warning(f"{counts[0]:,} image(s) in {root} are in no class folder, and are not used: {loose}.")
        images = images.subset(np.flatnonzero(index.labels >= 0))
    return replace(images, left_out=sum(unread.values()) + int(counts[0]))


def hold_out(
    folder: ImageFolder, share: float, seed: int, *, by_position: bool = False
) -> tuple[ImageFolder, ImageFolder]:
    """Training and validation images. A class gives `share` of its images, but at least one and never all.

    They are the first by a hash of their names, so a file more or less moves at most one other across the split.
    """
    keys = np.arange(len(folder.labels)) if by_position else _name_hashes(folder.index)
    kept, held = split_classes(folder.labels, keys, share, seed, folder.root)
    folder = replace(folder, left_out=0)  # they are in neither
    return folder.subset(kept), folder.subset(held)


def split_classes(
    labels: np.ndarray, keys: np.ndarray, share: float, seed: int, source: object
) -> tuple[np.ndarray, np.ndarray]:
    """The samples that are kept, and those that are held out, in an order that `seed` and their `keys` decide."""
    counts = np.bincount(labels)
    by_class = np.lexsort((random_bits(derive(seed, Stream.SPLIT), keys), labels))
    place_in_class = np.arange(len(labels)) - (counts.cumsum() - counts)[labels[by_class]]
    wanted = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
    is_held = place_in_class < wanted[labels[by_class]]
    if not is_held.any():
        raise UserError(f"--val-split needs a class with two images or more, and {source} has none.")
    return np.sort(by_class[~is_held]), np.sort(by_class[is_held])


def _name_hashes(index: FolderIndex) -> np.ndarray:
    """Of the paths within their class folders, however a system spells accents."""
    paths = (index.name(sample).split(b"/", 1)[-1].decode(errors="surrogateescape") for sample in range(len(index)))
    names = (plain(path).encode(errors="surrogateescape") for path in paths)
    return np.frombuffer(b"".join(hashlib.sha256(name).digest()[:8] for name in names), "<u8")
