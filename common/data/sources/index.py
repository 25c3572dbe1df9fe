"""The list of images in a folder of class folders, in arrays, with a cache."""

import hashlib
import json
import logging
import os
import stat
import time
import zipfile
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common.base.errors import UserError
from common.base.files import private_opener

log = logging.getLogger(__name__)

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
SIDE_FILES = (".txt", ".md", ".json", ".xml", ".csv", ".yaml", ".html", ".db", ".ini")  # that nobody takes for images
_MAX_DEPTH = 100
_CACHE_VERSION = 2
_MIN_FILES_TO_CACHE = 1000
_CLOCK_TICK_NS = 2_000_000_000  # the coarsest time stamps that file systems keep
CACHE_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


@dataclass(frozen=True, eq=False)
class FolderIndex:
    """Arrays rather than lists: a forked worker would copy every page whose reference counts it touches."""

    classes: list[str]
    labels: np.ndarray
    names: np.ndarray  # the bytes of all relative paths, end to end
    offsets: np.ndarray  # where each path starts in `names`, and where the last one ends
    ignored: dict[str, int] = field(default_factory=dict)  # the counts of other files that may be images, by kind
    broken_links: frozenset[str] = frozenset()  # when it was listed; any other file that is missing has vanished

    @classmethod
    def of(cls, classes: list[str], labels: np.ndarray, names: list[bytes]) -> "FolderIndex":
        return cls(classes, labels, np.frombuffer(b"".join(names), np.uint8), np.cumsum([0, *map(len, names)]))

    def subset(self, samples: np.ndarray, skip: int = 0) -> "FolderIndex":
        """Without the first `skip` bytes of each name."""
        offsets = np.zeros(len(samples) + 1, np.int64)
        np.cumsum(np.diff(self.offsets)[samples] - skip, out=offsets[1:])
        names = np.empty(offsets[-1], np.uint8)
        for first in range(0, len(samples), 4096):  # in pieces, as the place of a byte takes eight
            ends = offsets[first : first + 4097]
            shifts = self.offsets[samples[first : first + 4096]] + skip - ends[:-1]
            names[ends[0] : ends[-1]] = self.names[np.arange(ends[0], ends[-1]) + np.repeat(shifts, np.diff(ends))]
        return FolderIndex(self.classes, self.labels[samples], names, offsets, broken_links=self.broken_links)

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
    return [entry.name for entry in _entries(str(root)) if _kind(entry) == "folder"]


def image_names(folder: Path) -> list[str]:
    """Of the images that lie directly in `folder`."""
    return [entry.name for entry in _entries(str(folder)) if _is_image(entry.name, _kind(entry))]


def load_index(root: Path) -> FolderIndex:
    """Scan `root`, unless a cached index exists and none of the folders has changed since."""
    cache = cache_file(f"index-v{_CACHE_VERSION}", f"{root.absolute()}\0{root.resolve()}")
    with suppress(*CACHE_ERRORS), np.load(cache) as saved:
        about = json.loads(saved["about"].tobytes())
        if all(_stamp(folder) == stamp for folder, stamp in about["stamps"].items()):
            arrays = saved["labels"], saved["names"], saved["offsets"]
            return FolderIndex(about["classes"], *arrays, about["ignored"], frozenset(about["broken_links"]))
    started = time.time_ns()
    index, stamps = _scan(root)
    if len(index) >= _MIN_FILES_TO_CACHE and is_settled(max(stamps.values()), started):
        facts = {
            "classes": index.classes,
            "stamps": stamps,
            "ignored": index.ignored,
            "broken_links": [*index.broken_links],
        }
        write_cache(cache, facts, labels=index.labels, names=index.names, offsets=index.offsets)
    return index


def _scan(root: Path) -> tuple[FolderIndex, dict[str, int]]:
    root = root.absolute()
    stamps = {str(root): _stamp(str(root))}
    classes = class_names(root)
    names, offsets, labels = bytearray(), array("q", [0]), array("i")
    broken = {entry.name for entry in _entries(str(root)) if _kind(entry) == "broken link"}
    ignored = Counter("broken link" for name in broken if not name.lower().endswith(EXTENSIONS))  # perhaps to a class
    for label, class_name in enumerate(classes):
        for name, kind in _walk(str(root / class_name), class_name, stamps, (root.resolve(),)):
            if _is_image(name, kind):
                names += os.fsencode(name)
                offsets.append(len(names))
                labels.append(label)
            elif not name.lower().endswith(SIDE_FILES):
                ignored[(Path(name).suffix.lower() or "without extension") if kind == "file" else kind] += 1
            if kind == "broken link":
                broken.add(name)
    arrays = np.array(labels), np.frombuffer(names, np.uint8), np.array(offsets)
    return FolderIndex(classes, *arrays, dict(ignored.most_common()), frozenset(broken)), stamps


def _walk(folder: str, prefix: str, stamps: dict[str, int], parents: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    """The name and the kind of all that is no folder."""
    if len(parents) > _MAX_DEPTH:
        raise UserError(f"{parents[1]} has folders over {_MAX_DEPTH} levels deep. Flatten them, or move them out.")
    real = Path(folder).resolve()
    if real in parents:  # a link back to a folder above
        return
    for entry in _entries(folder, stamps):
        if (kind := _kind(entry)) == "folder":
            yield from _walk(entry.path, f"{prefix}/{entry.name}", stamps, (*parents, real))
        else:
            yield f"{prefix}/{entry.name}", kind


def _kind(entry: os.DirEntry[str]) -> str:
    try:
        if entry.is_dir():
            return "folder"
        return "file" if entry.is_file() or not stat.S_ISFIFO(entry.stat().st_mode) else "named pipe"
    except OSError:
        return "broken link"


def _is_image(name: str, kind: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and kind != "named pipe"  # reading one would wait for ever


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


def is_settled(stamp: int, listed_at: int) -> bool:
    """What changed a moment before it was listed could change again without getting a new stamp."""
    return stamp < listed_at - _CLOCK_TICK_NS


def cache_file(kind: str, key: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return home / "training-scripts" / f"{kind}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:24]}.npz"


def write_cache(cache: Path, facts: dict[str, Any], **arrays: Any) -> None:
    about = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    temporary = cache.with_suffix(f".{os.getpid()}.npz")  # several jobs may scan one folder at once
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.parent.chmod(0o700)  # the names in it may be from folders that others cannot list
        with open(temporary, "wb", opener=private_opener) as file:
            np.savez(file, about=about, **arrays)
        temporary.replace(cache)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        log.warning(
            f"Cannot cache the file list in {cache.parent} ({error.strerror}), so every launch scans the "
            "data. Set XDG_CACHE_HOME to a writable folder."
        )
