"""A data set as `train/` and `val/` folders: finding them, and checking them against each other."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.data.index import EXTENSIONS, FolderIndex, class_names, load_index
from common.distributed import World
from common.errors import UserError, first_few

log = logging.getLogger(__name__)

LAYOUT = """--data takes a folder laid out like this, or the two paths TRAIN VAL:
    DIR/train/cat/001.jpg    DIR/val/cat/101.jpg
    DIR/train/dog/002.jpg    DIR/val/dog/102.jpg
To try the script without data, add --test."""


@dataclass(frozen=True)
class ImageFolder:
    root: Path
    index: FolderIndex

    def path(self, sample: int) -> Path:
        return self.root / os.fsdecode(self.index.name(sample))


def find_splits(data: Sequence[Path]) -> tuple[Path, Path]:
    if len(data) > 2:
        raise UserError(f"--data got {len(data)} paths. Quote a path that has spaces.\n{LAYOUT}")
    return (data[0] / "train", data[0] / "val") if len(data) == 1 else (data[0], data[1])


def open_train_folder(root: Path, world: World) -> ImageFolder:
    _require_folder(root, "training")
    return ImageFolder(root, world.from_main(lambda: _index_with_images(root)))


def read_classes(train_root: Path, world: World) -> list[str]:
    _require_folder(train_root, "training")
    return world.from_main(lambda: class_names(train_root))


def open_val_folder(root: Path, classes: list[str], world: World) -> ImageFolder:
    """Its labels are positions in `classes`, the training folder's list, whichever of them it has."""
    _require_folder(root, "validation")
    index = world.from_main(lambda: _index_with_images(root))
    label_of = {name: label for label, name in enumerate(classes)}
    present = [index.classes[label] for label in np.unique(index.labels)]
    if unknown := [name for name in present if name not in label_of]:
        raise UserError(
            f"{root} has classes that the training folder lacks: {first_few(unknown)}. Labels come from the "
            "training folder, so give these the same names in both, or move them out."
        )
    relabel = np.array([label_of.get(name, -1) for name in index.classes], np.int32)
    return ImageFolder(root, replace(index, classes=classes, labels=relabel[index.labels]))


def _require_folder(root: Path, purpose: str) -> None:
    if not os.path.isdir(root):
        raise UserError(f"Found no {purpose} folder: looked for {root.absolute()}.\n{LAYOUT}")


def _index_with_images(root: Path) -> FolderIndex:
    index = load_index(root)
    if not len(index):
        kinds = " ".join(EXTENSIONS)
        raise UserError(f"Found no images ({kinds}) in class folders under {root.absolute()}.\n{LAYOUT}")
    return index
