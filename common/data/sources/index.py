"""What a source of images is, which files are images, and the list of those in a folder: in arrays, with a cache."""

import hashlib
import io
import json
import logging
import os
import re
import stat
import time
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from PIL import Image

from common.base.errors import UserError
from common.base.files import private_opener

log = logging.getLogger(__name__)

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
SIDE_FILES = (".txt", ".md", ".json", ".xml", ".csv", ".yaml", ".html", ".db", ".ini", ".cls", ":zone.identifier")
# With those that cannot be read, so that they get a message that says what to do.
ARCHIVE = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?|lz4))?|tgz|parquet)$", re.IGNORECASE)
URL = re.compile(r"pipe:|[a-z][a-z0-9+]+:/")  # Path has made one slash of two
PACK_INFO, UNFINISHED_PACK_INFO = "_info.json", "_unfinished.json"
# What macOS, Synology and Windows keep beside their users' files: thumbnails, and what has been deleted.
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"}
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow knows them, but leaves them to other programs
_MAX_DEPTH = 100
_CACHE_VERSION = 4
_MIN_FILES_TO_CACHE = 1000
_CLOCK_TICK_NS = 2_000_000_000  # the coarsest time stamps that file systems keep
CACHE_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
HDF5_NAME = "imagenet-shuffled.hdf5"


class ImageSource(Hashable, Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def read(self, sample: int) -> bytes: ...

    def path(self, sample: int) -> object: ...

    def fingerprint(self) -> str: ...


@dataclass(frozen=True, eq=False)
class FolderIndex:
    """Arrays rather than lists: a forked worker would copy every page whose reference counts it touches."""

    classes: list[str]  # at first, the outermost folders
    labels: np.ndarray  # -1 for an image that is in none
    names: np.ndarray  # the bytes of all relative paths, end to end
    offsets: np.ndarray  # where each path starts in `names`, and where the last one ends
    ignored: dict[str, int] = field(default_factory=dict)  # the counts of all other files, by kind
    lost: dict[str, int] = field(default_factory=dict)  # those that may be pictures all the same, by folder
    broken_links: list[str] = field(default_factory=list)  # when it was listed; any other missing file has vanished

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


def is_image(name: str, opened: Callable[[], BinaryIO]) -> bool:
    """By a usual ending, so that a damaged picture counts as a bad file, or else by its content."""
    if name.lower().endswith(EXTENSIONS):
        return True
    if name.lower().endswith((*SIDE_FILES, ".npy", ".zip")) or ARCHIVE.search(name):
        return False
    with suppress(Exception), opened() as file, Image.open(file) as image:  # Pillow raises many kinds
        return image.format not in _NOT_DECODED
    return False


def kind_of(name: str) -> str:
    return Path(name).suffix.lower() or "without ending"


def is_archive(path: Path) -> bool:
    if not ARCHIVE.search(path.name) and os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(262).endswith(b"ustar")
    return bool(ARCHIVE.search(path.name))


def is_hidden(name: str) -> bool:
    return name[:1] == "." or name in SYSTEM_FOLDERS


def visible_names(folder: Path) -> list[str]:
    with suppress(OSError):
        return sorted(filterfalse(is_hidden, os.listdir(folder)))
    return []


def folder_names(root: Path) -> list[str]:
    return [entry.name for entry in _entries(str(root)) if _kind(entry) == "folder"]


def holds_images(root: Path, *, at_any_depth: bool = True) -> bool:
    """It stops at the first."""
    return any(kind == "image" for _, kind in _walk(str(root), "", {}, (), descends=at_any_depth))


def load_index(root: Path) -> FolderIndex:
    """Scan `root`, unless a cached index exists and none of the folders has changed since."""
    cached = ListingCache(str(root.absolute()), str(root.resolve()))
    if listing := cached.read():
        return FolderIndex(**listing)
    index, stamps = _scan(root)
    if len(index) >= _MIN_FILES_TO_CACHE:
        cached.write(vars(index), stamps)
    return index


def _scan(root: Path) -> tuple[FolderIndex, dict[str, int]]:
    stamps: dict[str, int] = {}
    label_of = {name: label for label, name in enumerate(folder_names(root))}
    names, offsets, labels, broken = bytearray(), array("q", [0]), array("i"), []
    ignored, lost = Counter[str](), Counter[str]()
    for name, kind in _walk(str(root.absolute()), "", stamps, ()):
        if kind == "broken link":
            broken.append(name)
        if kind == "image" or (kind == "broken link" and name.lower().endswith(EXTENSIONS)):
            names += os.fsencode(name)
            offsets.append(len(names))
            labels.append(label_of.get(name.partition("/")[0], -1))
        else:
            ignored[kind_of(name) if kind in ("file", "side file") else kind] += 1
            if kind not in ("side file", "hidden"):
                lost[name.rpartition("/")[0]] += 1
    arrays = np.array(labels), np.frombuffer(names, np.uint8), np.array(offsets)
    return FolderIndex([*label_of], *arrays, dict(ignored.most_common()), dict(lost), broken), stamps


def _walk(
    folder: str, prefix: str, stamps: dict[str, int], parents: tuple[Path, ...], *, descends: bool = True
) -> Iterator[tuple[str, str]]:
    """The name and the kind of all but the folders. A file of an image's name, as its raw original, is a side file."""
    if len(parents) > _MAX_DEPTH:
        raise UserError(f"{parents[1]} has folders over {_MAX_DEPTH} levels deep. Flatten them, or move them out.")
    if (real := Path(folder).resolve()) in parents:  # a link back to a folder above
        return
    entries = _entries(folder, stamps)
    stems = cache(lambda: {each.name.rpartition(".")[0] for each in entries if each.name.lower().endswith(EXTENSIONS)})
    for entry in entries:
        name, kind = entry.name, _kind(entry)
        if kind == "folder":
            yield from _walk(entry.path, f"{prefix}{name}/", stamps, (*parents, real)) if descends else ()
        elif kind == "file" and (name.lower().endswith(EXTENSIONS) or is_image(name, partial(io.FileIO, entry))):
            yield prefix + name, "image"
        elif kind == "file" and (name.lower().endswith(SIDE_FILES) or name.rpartition(".")[0] in stems()):
            yield prefix + name, "side file"
        else:
            yield prefix + name, kind


def _kind(entry: os.DirEntry[str]) -> str:
    if is_hidden(entry.name):
        return "hidden"
    try:
        if entry.is_dir():
            return "folder"
        is_pipe = not entry.is_file() and stat.S_ISFIFO(entry.stat().st_mode)  # reading one would wait for ever
        return "named pipe" if is_pipe else "file"
    except OSError:
        return "broken link"


def _entries(folder: str, stamps: dict[str, int] | None = None) -> list[os.DirEntry[str]]:
    try:
        if stamps is not None:
            stamps[folder] = stamp(folder)
        with os.scandir(folder) as entries:
            return sorted(entries, key=attrgetter("name"))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def stamp(path: str) -> int:
    # Not the modification time, which tar and rsync set back after they add files.
    return os.stat(path).st_ctime_ns


class ListingCache:
    """A file with arrays and with what JSON can hold, which is valid while some paths keep their stamps."""

    def __init__(self, *key: object) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
        self._file, self._started = home / f"training-scripts/index-v{_CACHE_VERSION}-{digest}.npz", time.time_ns()

    def read(self) -> dict[str, Any] | None:
        with suppress(*CACHE_ERRORS), np.load(self._file) as saved:
            facts, stamps = json.loads(saved["about"].tobytes())
            if all(stamp(path) == then for path, then in stamps.items()):
                return facts | {name: saved[name] for name in saved if name != "about"}
        return None

    def write(self, listing: dict[str, Any], stamps: dict[str, int]) -> None:
        if max(stamps.values()) > self._started - _CLOCK_TICK_NS:  # it could change again, and keep that stamp
            return
        arrays: dict[str, Any] = {name: value for name, value in listing.items() if isinstance(value, np.ndarray)}
        about = json.dumps([{name: listing[name] for name in listing.keys() - arrays}, stamps]).encode()
        folder, temporary = self._file.parent, self._file.with_suffix(f".{os.getpid()}.npz")  # jobs may scan at once
        try:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)  # the names in it may be from folders that others cannot list
            with open(temporary, "wb", opener=private_opener) as file:
                np.savez(file, about=np.frombuffer(about, np.uint8), **arrays)
            temporary.replace(self._file)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            log.warning(
                f"Cannot cache the file list in {folder} ({error.strerror}), so every launch scans the data. "
                "Set XDG_CACHE_HOME to a writable folder."
            )


def find_hdf5(data: Path) -> Path | None:
    return next((path for path in (data / HDF5_NAME, data) if os.path.isfile(path) and not is_archive(path)), None)
