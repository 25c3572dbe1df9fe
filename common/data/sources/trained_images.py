"""Which images a model has trained on, so that none of them counts as held out."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.data.sources.folders import ImageFolder

_MOST_PROBES, _MOST_PROBED_BYTES = 2000, 2**28
_COPIED_SHARE = 0.1
_SAMPLED = 16


@dataclass(frozen=True, eq=False)
class TrainedImages:
    """Hashes, from which no name can be read. Reading every image would take an epoch, so a sample is probed."""

    paths: np.ndarray  # of each image's real path
    names: np.ndarray  # of its class and its file's name, which a copy of the data keeps
    probes: np.ndarray  # a row for some of them: that name, and the content
    is_packed: bool = False  # a pack numbers its images, so only their content tells them

    @classmethod
    def of(cls, images: ImageFolder, compared_with: ImageFolder | None = None) -> "TrainedImages":
        """If they are `compared_with` only one set, only the namesakes of its images are probed."""
        paths, names = _hashes(images)
        order = np.argsort(names, kind="stable")  # which is as good as random
        if compared_with:
            order = order[np.isin(names[order], _hashes(compared_with)[1])]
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
        names = _hashes(val)[1][copies]
        return replace(
            self, names=np.setdiff1d(self.names, names), probes=self.probes[~np.isin(self.probes[:, 0], names)]
        )

    def among(self, images: ImageFolder, *, across_packs: bool = True) -> np.ndarray:
        """For each of `images`, whether it is a training image, or a copy of one with its class and its name."""
        paths, names = _hashes(images)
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

    def _by_content(self, images: ImageFolder, order: np.ndarray) -> np.ndarray:
        """Many data sets have a few duplicates of their own, which do not make them a copy."""
        contents, found = _contents(images, order), np.zeros(len(order), bool)
        found[[*contents]] = np.isin(np.array([*contents.values()], np.uint64), self.probes[:, 1])
        coverage = min(1, len(self.probes) / max(1, len(self.names))) * len(contents) / len(order)
        is_copy = found.sum() >= max(_COPIED_SHARE * coverage * len(order), 1 if coverage > 0.9 else 5)
        return (found | (coverage <= 0.9)) & is_copy  # of a large set, no more is known than that it is one


def overlap(train: ImageFolder, val: ImageFolder) -> tuple[np.ndarray, np.ndarray]:
    """The validation samples that are training files, also through a link, and those that are copies of one."""
    (paths, names), (val_paths, val_names) = _hashes(train), _hashes(val)
    is_same = np.isin(val_paths, paths)
    is_copy = TrainedImages.of(train, compared_with=val).among(val, across_packs=False) & ~is_same
    namesakes = np.flatnonzero(np.isin(names, val_names[is_copy])).tolist()
    originals = {_file_number(train.path(sample)) for sample in namesakes}
    originals.discard(None)
    is_same[is_copy] = [_file_number(val.path(sample)) in originals for sample in np.flatnonzero(is_copy).tolist()]
    return np.flatnonzero(is_same), np.flatnonzero(is_copy & ~is_same)


def content_sample(images: object) -> list[str] | None:
    """Digests of a few images, which tell other pictures under the same names."""
    if not isinstance(images, ImageFolder):
        return None
    samples = np.linspace(0, len(images.labels) - 1, _SAMPLED).astype(int)
    contents = _contents(images, samples)
    return [f"{contents.get(sample, 0):016x}"[:8] for sample in samples.tolist()]


def _file_number(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):  # a member of a tar file has none
        return (status := path.stat()).st_dev, status.st_ino
    return None


def _is_packed(images: ImageFolder) -> bool:
    return bool(getattr(images, "pack", None))


@lru_cache(maxsize=2)  # a launch asks several times for those of its two splits
def _hashes(images: ImageFolder) -> tuple[np.ndarray, np.ndarray]:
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
    return of_files ^ of_folders, of_files ^ of_classes[images.labels]


def _contents(images: ImageFolder, samples: np.ndarray) -> dict[int, int]:
    """The hashes of the first of them that can be read."""
    contents, size = {}, 0
    for sample in samples[:_MOST_PROBES].tolist():
        with suppress(OSError, ValueError):  # the loaders report a bad file
            if size < _MOST_PROBED_BYTES and (content := images.read(sample)):
                contents[sample], size = int.from_bytes(_hash(content), "little"), size + len(content)
    return contents


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]
