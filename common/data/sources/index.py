"""The list of images in a folder of class folders, in arrays, with a cache."""

import hashlib
import json
import logging
import os
import time
import zipfile
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.base.errors import UserError

log = logging.getLogger(__name__)

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_CACHE_VERSION = 1
_MIN_FILES_TO_CACHE = 1000
_CLOCK_TICK_NS = 2_000_000_000  # the coarsest time stamps that file systems keep


@dataclass(frozen=True, eq=False)
class FolderIndex:
    """Arrays rather than lists: a forked worker would copy every page whose reference counts it touches."""

    classes: list[str]
    labels: np.ndarray
    names: np.ndarray  # the bytes of all relative paths, end to end
    offsets: np.ndarray  # where each path starts in `names`, and where the last one ends

    @classmethod
    def of(cls, classes: list[str], labels: np.ndarray, names: list[bytes]) -> "FolderIndex":
        return cls(classes, labels, np.frombuffer(b"".join(names), np.uint8), np.cumsum([0, *map(len, names)]))

    def subset(self, samples: np.ndarray) -> "FolderIndex":
        return FolderIndex.of(self.classes, self.labels[samples], [self.name(sample) for sample in samples.tolist()])

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, sample: int) -> bytes:
        return self.names[self.offsets[sample] : self.offsets[sample + 1]].tobytes()

    def fingerprint(self) -> str:
        """Changes with any name or label, but not when the folder is moved or copied."""
        digest = hashlib.sha256(self.names.data)
        digest.update(self.labels.data)
        return digest.hexdigest()[:16]


def class_names(root: Path) -> list[str]:
    return [entry.name for entry in _entries(str(root)) if entry.is_dir()]


def image_names(folder: Path) -> list[str]:
    """Of the images that lie directly in `folder`."""
    return [entry.name for entry in _entries(str(folder)) if entry.name.lower().endswith(EXTENSIONS)]


def load_index(root: Path) -> FolderIndex:
    """Scan `root`, unless a cached index exists and none of the folders has changed since."""
    cache = _cache_path(root)
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cache) as saved:
        about = json.loads(saved["about"].tobytes())
        if all(_stamp(folder) == stamp for folder, stamp in about["stamps"].items()):
            return FolderIndex(about["classes"], saved["labels"], saved["names"], saved["offsets"])
    started = time.time_ns()
    index, stamps = _scan(root)
    # A folder that changed a moment ago could change again without getting a new stamp.
    if len(index) >= _MIN_FILES_TO_CACHE and max(stamps.values()) < started - _CLOCK_TICK_NS:
        _write_cache(cache, index, stamps)
    return index


def _scan(root: Path) -> tuple[FolderIndex, dict[str, int]]:
    root = root.absolute()
    stamps = {str(root): _stamp(str(root))}
    classes = class_names(root)
    names, offsets, labels = bytearray(), array("q", [0]), array("i")
    for label, class_name in enumerate(classes):
        for name in _walk(str(root / class_name), class_name, stamps, (root.resolve(),)):
            names += os.fsencode(name)
            offsets.append(len(names))
            labels.append(label)
    return FolderIndex(classes, np.array(labels), np.frombuffer(names, np.uint8), np.array(offsets)), stamps


def _walk(folder: str, prefix: str, stamps: dict[str, int], parents: tuple[Path, ...]) -> Iterator[str]:
    real = Path(folder).resolve()
    if real in parents:  # a link back to a folder above
        return
    entries = _entries(folder, stamps)
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}/{entry.name}", stamps, (*parents, real))
        elif entry.name.lower().endswith(EXTENSIONS):
            yield f"{prefix}/{entry.name}"


def _entries(folder: str, stamps: dict[str, int] | None = None) -> list[os.DirEntry[str]]:
    try:
        if stamps is not None:
            stamps[folder] = _stamp(folder)
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name != "__MACOSX"]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _stamp(folder: str) -> int:
    # Not the modification time, which tar and rsync set back after they add files.
    return os.stat(folder).st_ctime_ns


def _cache_path(root: Path) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    key = hashlib.sha256(os.fsencode(f"{root.absolute()}\0{root.resolve()}")).hexdigest()[:24]
    return home / "training-scripts" / f"index-v{_CACHE_VERSION}-{key}.npz"


def _write_cache(cache: Path, index: FolderIndex, stamps: dict[str, int]) -> None:
    about = np.frombuffer(json.dumps({"classes": index.classes, "stamps": stamps}).encode(), np.uint8)
    temporary = cache.with_suffix(f".{os.getpid()}.npz")  # several jobs may scan one folder at once
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.savez(temporary, about=about, labels=index.labels, names=index.names, offsets=index.offsets)
        temporary.replace(cache)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        log.warning(
            f"Cannot cache the file list in {cache.parent} ({error.strerror}), so every launch scans the "
            "data. Set XDG_CACHE_HOME to a writable folder."
        )
