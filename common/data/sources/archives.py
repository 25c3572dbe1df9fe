"""Whether --data means tar files. Every run asks this, and only then imports the code that reads them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common.data.image_data import Validation
from common.data.sources.classes import SPLIT_WORD
from common.data.sources.folders import find_splits
from common.data.sources.hdf5 import HDF5_NAME
from common.data.sources.index import EXTENSIONS

# With those that cannot be read, so that they get a message that says what to do.
ARCHIVE = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?|lz4))?|tgz|parquet)$", re.IGNORECASE)
URL = re.compile(r"pipe:|[a-z][a-z0-9+]+:/")  # Path has made one slash of two
PACK_INFO, UNFINISHED_PACK_INFO = "_info.json", "_unfinished.json"


def holds_tars(paths: Sequence[Path], validation: Validation) -> bool:
    """Extracted images win over tar files that lie beside them."""
    for path in paths:
        if os.path.isdir(path):
            if _has_archives(path, validation, is_alone=len(paths) == 1):
                return True
        elif is_archive(path) or (not os.path.exists(path) and re.search(rf"^({URL.pattern})|[*?{{]|::", str(path))):
            return True
    return False


def is_archive(path: Path) -> bool:
    if not ARCHIVE.search(path.name) and os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(262).endswith(b"ustar")
    return bool(ARCHIVE.search(path.name))


def visible_names(folder: Path) -> list[str]:
    with suppress(OSError):
        return sorted(name for name in os.listdir(folder) if name[0] != "." and name != "__MACOSX")
    return []


def _has_archives(folder: Path, validation: Validation, is_alone: bool) -> bool:
    splits = find_splits([folder])
    if any(map(_has_images, splits if is_alone and not validation.train_labels else [folder])):
        return False
    names = [name for place in (folder, folder / "data", *splits) for name in visible_names(place)]
    archives = [name for name in names if ARCHIVE.search(name) or name in (PACK_INFO, UNFINISHED_PACK_INFO)]
    if not archives or HDF5_NAME in names:
        return False
    may_hold_classes = validation.split or not any(map(SPLIT_WORD.search, archives))
    return not (may_hold_classes and sum(_has_images(folder / name) for name in visible_names(folder)) > 1)


def _has_images(folder: Path) -> bool:
    files = (name for _, _, names in os.walk(folder, followlinks=True) for name in names)
    return any(name[0] != "." and name.lower().endswith(EXTENSIONS) for name in files)
