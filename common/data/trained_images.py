"""Which images a model has trained on, so that none of them counts as held out."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from common.base.seeding import random_bits
from common.data.sources.folders import ImageFolder

_MOST_PROBES, _MOST_PROBED_BYTES = 2000, 2**28
_COPIED_SHARE = 0.1
_SAMPLED = {"train": 16, "val": 500}
ORIGINS = "_origins.bin"  # in a pack. For each image, the hashes of its `packed_name`, and of its original's
ORIGIN = np.dtype([("packed", "<u8"), ("name", "<u8"), ("content", "<u8")])


class Readable(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    def read(self, sample: int) -> bytes: ...


@dataclass(frozen=True, eq=False)
class TrainedImages:
    """Hashes, from which no name can be read. Reading every image would take an epoch, so a sample is probed."""

    paths: np.ndarray  # of each image's real path
    names: np.ndarray  # of its class and its file's name, which a copy of the data keeps
    probes: np.ndarray  # a row for some of them: that name, and the content
    is_packed: bool = False  # in a pack without `ORIGINS`, whose images only their content tells

    @classmethod
    def of(cls, images: ImageFolder, compared_with: ImageFolder | None = None) -> "TrainedImages":
        """If they are `compared_with` only one set, only the namesakes of its images are probed."""
        paths, names, _ = _hashes(images)
        order = np.argsort(names, kind="stable")  # which is as good as random
        if compared_with:
            order = order[np.isin(names[order], _hashes(compared_with).names)]
        contents = _contents(images, order)
        probes = np.array([(names[sample], content) for sample, content in contents.items()], np.uint64)
        return cls(paths, names, probes.reshape(-1, 2), _is_packed(images))

    @classmethod
    def load(cls, file: Path) -> "TrainedImages":
        with np.load(file) as saved:
            return cls(saved["paths"], saved["names"], saved["probes"], bool(saved["is_packed"]))

    def save(self, file: BinaryIO) -> None:
        np.savez(file, paths=self.paths, names=self.names, probes=self.probes, is_packed=self.is_packed)

    def __or__(self, other: "TrainedImages") -> "TrainedImages":
        probes = np.unique(np.concatenate([self.probes, other.probes]), axis=0)
        paths, names = np.union1d(self.paths, other.paths), np.union1d(self.names, other.names)
        return TrainedImages(paths, names, probes, self.is_packed or other.is_packed)

    def without_copies_in(self, val: ImageFolder, copies: np.ndarray) -> "TrainedImages":
        """The run has scored those and said so. Elsewhere too they then count as its validation images."""
        names = _hashes(val).names[copies]
        return replace(
            self, names=np.setdiff1d(self.names, names), probes=self.probes[~np.isin(self.probes[:, 0], names)]
        )

    def among(self, images: ImageFolder, *, across_packs: bool = True) -> np.ndarray:
        """For each of `images`, whether it is a training image, or a copy of one with its class and its name."""
        paths, names, _ = _hashes(images)
        by_path, by_name = np.isin(paths, self.paths), np.isin(names, self.names)
        contents = _contents(images, np.flatnonzero(np.isin(names, self.probes[:, 0])))
        probed = np.array([*contents], np.int64)
        is_equal = np.isin(np.array([*contents.values()], np.uint64), self.probes[:, 1])
        # Files that are numbered from 0 in each split share their names, so a name alone proves nothing.
        is_copy = (is_equal & ~by_path[probed]).any()
        is_replaced = by_path[probed].any() and not is_equal.any()
        found = (by_path & (not is_replaced)) | (by_name & is_copy)
        found[probed[~is_equal & ~by_path[probed]]] = False
        is_renamed = across_packs and (self.is_packed or _is_packed(images)) and not by_path.any()
        return found | self._by_content(images, np.argsort(names)) if is_renamed else found

    def has_files_of(self, images: ImageFolder) -> bool:
        """As opposed to copies."""
        return bool(np.isin(_hashes(images).paths, self.paths).any())

    def _by_content(self, images: ImageFolder, order: np.ndarray) -> np.ndarray:
        """Many data sets have a few duplicates of their own, which do not make them a copy."""
        contents, found = _contents(images, order), np.zeros(len(order), bool)
        found[[*contents]] = np.isin(np.array([*contents.values()], np.uint64), self.probes[:, 1])
        coverage = min(1, len(self.probes) / max(1, len(self.names))) * len(contents) / len(order)
        is_copy = found.sum() >= max(_COPIED_SHARE * coverage * len(order), 1 if coverage > 0.9 else 5)
        return (found | (coverage <= 0.9)) & is_copy  # of a large set, no more is known than that it is one


@lru_cache(maxsize=1)  # a launch asks for both parts
def overlap(train: ImageFolder, val: ImageFolder) -> tuple[np.ndarray, np.ndarray]:
    """The validation samples that are training files, also through a link, and those that are copies of one."""
    (paths, names, _), (val_paths, val_names, _) = _hashes(train), _hashes(val)
    is_same = np.isin(val_paths, paths)
    is_copy = TrainedImages.of(train, compared_with=val).among(val, across_packs=False) & ~is_same
    namesakes = np.flatnonzero(np.isin(names, val_names[is_copy])).tolist()
    originals = {_file_number(train.path(sample)) for sample in namesakes}
    originals.discard(None)
    is_same[is_copy] = [_file_number(val.path(sample)) in originals for sample in np.flatnonzero(is_copy).tolist()]
    return np.flatnonzero(is_same), np.flatnonzero(is_copy & ~is_same)


def content_sample(images: Readable | None, split: str) -> list[str] | None:
    """Digests that tell other pictures under the same names. Any of them changes a score, so validation gets one."""
    if images is None:
        return None
    samples = np.argsort(random_bits(0, np.arange(len(images.labels))))[: _SAMPLED[split]]
    contents = _contents(images, samples, as_stored=True)
    digests = [f"{contents.get(sample, 0):016x}"[:8] for sample in samples.tolist()]
    return digests if split == "train" else [_hash("".join(digests).encode()).hex()]


def _file_number(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):  # a member of a tar file has none
        return (status := path.stat()).st_dev, status.st_ino
    return None


def _is_packed(images: ImageFolder) -> bool:
    return bool(getattr(images, "pack", None)) and not _hashes(images).contents.any()


def origin(images: object, sample: int, content: bytes, packed_name: str) -> tuple[int, int, int]:
    """A row of `ORIGINS`. An image without a name goes by its content."""
    hashes = _hashes(images) if isinstance(images, ImageFolder) else None
    digest = (hashes and int(hashes.contents[sample])) or _number(content)
    return _number(packed_name.encode()), int(hashes.names[sample]) if hashes else digest, digest


class _Hashes(NamedTuple):
    paths: np.ndarray
    names: np.ndarray
    contents: np.ndarray  # of the originals, as far as a pack has recorded them, and else 0


def _hashes(images: ImageFolder) -> _Hashes:
    if "hashes" not in vars(images):  # a launch asks several times
        vars(images)["hashes"] = _computed_hashes(images)
    return vars(images)["hashes"]


def _computed_hashes(images: ImageFolder) -> _Hashes:
    roots, root_of = images.roots()

    @cache
    def of_folder(root: int, folder: bytes) -> bytes:
        return _hash(os.path.realpath(os.fsencode(roots[root] / os.fsdecode(folder))))

    text, ends, files, folders = images.index.names.tobytes(), images.index.offsets.tolist(), bytearray(), bytearray()
    for root, start, end in zip(root_of.tolist(), ends, ends[1:], strict=False):
        folder, _, name = text[start:end].rpartition(b"/")
        files += _hash(name)
        folders += of_folder(root, folder)
    classes = b"".join(_hash(b"class/" + os.fsencode(name)) for name in images.index.classes)
    of_files, of_folders, of_classes = (np.frombuffer(hashes, "<u8") for hashes in (files, folders, classes))
    hashes = _Hashes(of_files ^ of_folders, of_files ^ of_classes[images.labels], np.zeros_like(of_files))
    if getattr(images, "pack", None) and os.path.isfile(file := roots[0].parent / ORIGINS):
        rows = np.fromfile(file, ORIGIN)
        shards = [os.fsencode(root.name.rpartition("-")[0]) for root in roots]
        named = (shards[root] + b"/" + text[a:b] for root, a, b in zip(root_of.tolist(), ends, ends[1:], strict=False))
        _, own, theirs = np.intersect1d(np.fromiter(map(_number, named), "<u8"), rows["packed"], return_indices=True)
        hashes.names[own], hashes.contents[own] = rows["name"][theirs], rows["content"][theirs]
    return hashes


def _contents(images: Readable, samples: np.ndarray, *, as_stored: bool = False) -> dict[int, int]:
    """The hashes of the first of them that can be read."""
    contents, size = {}, 0
    originals = images if isinstance(images, ImageFolder) and not as_stored else None
    for sample in samples[:_MOST_PROBES].tolist():
        with suppress(OSError, ValueError):  # the loaders report a bad file
            if originals is not None and (recorded := int(_hashes(originals).contents[sample])):
                contents[sample] = recorded
            elif size < _MOST_PROBED_BYTES and (content := images.read(sample)):
                contents[sample], size = _number(content), size + len(content)
    return contents


def _number(content: bytes) -> int:
    return int.from_bytes(_hash(content), "little")


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]
