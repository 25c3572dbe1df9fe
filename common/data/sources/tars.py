"""Images that are read out of tar files by byte offset: WebDataset's samples, or folders as if extracted."""

import errno
import hashlib
import json
import logging
import os
import resource
import weakref
from bisect import bisect
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.sources.folders import MAX_FILE_BYTES, Folder, ImageFolder, NoLabels, state_unused
from common.data.sources.names import SPLIT_OF
from common.data.sources.tar_files import Shards, are_numbered
from common.data.sources.tar_index import LEFT_OUT, SIDE_IMAGE, TarIndex, load_tar_index

log = logging.getLogger(__name__)

_SPARE_DESCRIPTORS = 512  # for sockets, and for the batches in shared memory


class TarFiles:
    """`pread` has no position of its own, so threads and forked workers share the descriptors."""

    def __init__(self, paths: list[Path], sizes: list[int], times: list[int] | None = None) -> None:
        self.paths, self._sizes = paths, sizes
        self._times = times or [*map(_time_written, paths)]  # on this rank, whose node may have a copy of its own
        self._descriptors: dict[int, int] = {}
        self._highest_kept = _raise_file_limit(len(paths))
        weakref.finalize(self, lambda descriptors: [*map(os.close, descriptors.values())], self._descriptors)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is spawned, not forked, opens its own."""
        return TarFiles, (self.paths, self._sizes, self._times)

    def read(self, tar: int, offset: int, length: int) -> bytes:
        """Any failure is EIO, which stops the run. Others would count as one bad image after another."""
        try:
            descriptor = self._descriptors.get(tar) or os.open(self.paths[tar], os.O_RDONLY)
            try:
                content, status = os.pread(descriptor, length, offset), os.fstat(descriptor)
            finally:  # another thread may have opened it meanwhile
                if descriptor > self._highest_kept or self._descriptors.setdefault(tar, descriptor) != descriptor:
                    os.close(descriptor)
        except OSError as error:
            raise OSError(errno.EIO, error.strerror) from error
        if (status.st_size, status.st_mtime_ns, len(content)) != (self._sizes[tar], self._times[tar], length):
            raise OSError(errno.EIO, "its tar file has changed since the run listed it")
        return content


@dataclass(frozen=True, eq=False)
class TarImages(ImageFolder):
    """`root` only names the tar files in messages."""

    files: TarFiles
    places: np.ndarray
    folder: str = ""  # within the tar files, in front of the index's names
    pack: dict[str, Any] | None = None  # the settings of `common.tools.pack`

    def path(self, sample: int) -> Path:
        return self.files.paths[self.places[sample]["tar"]] / self.folder / os.fsdecode(self.index.name(sample))

    def roots(self) -> tuple[list[Path], np.ndarray]:
        return [path / self.folder for path in self.files.paths], self.places["tar"]

    def read(self, sample: int) -> bytes:
        tar, offset, length = self.places.item(sample)
        if length > MAX_FILE_BYTES:
            raise ValueError(f"it has over {MAX_FILE_BYTES:,} bytes, which is the limit")
        return self.files.read(tar, offset, length)

    def fingerprint(self) -> str:
        if not self.pack:
            return self.index.fingerprint()
        facts = json.dumps([self.index.fingerprint(), self.pack], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def subset(self, samples: np.ndarray, folder: str = "") -> "TarImages":
        if not folder and np.array_equal(samples, np.arange(len(self.places))):
            return self
        index = self.index.subset(samples, len(os.fsencode(folder)))
        return replace(self, index=index, places=self.places[samples], folder=self.folder + folder)


@dataclass(eq=False)
class Tars:
    """A split's files. All ranks list them together, and only once they are needed."""

    shards: Shards
    label_key: str | None
    world: World
    is_strict: bool = True
    needs_labels: bool = True

    @cached_property
    def listing(self) -> TarIndex:
        listing = load_tar_index(self.shards, self.label_key or self.shards.agreed("alt_label"), self.world)
        if self.needs_labels and listing.fault and (listing.is_labelled or self.label_key):
            raise UserError(f"{listing.fault}.")
        if self.is_strict and (links := listing.ignored.get("link to an image")):
            raise UserError(
                f"{links:,} image(s) in {self.name} are only links. Write it again with `tar -h --hard-dereference`."
            )
        state_unused(listing, self.name)
        return listing

    @property
    def name(self) -> Path:
        first, last = self.shards.files[0], self.shards.files[-1]
        return first if first == last else first.with_name(f"{first.name} to {last.name}")

    @cached_property
    def images(self) -> TarImages:
        listing, files = self.listing, TarFiles(self.shards.files, self.listing.sizes)
        left_out = max(getattr(self.shards.listed.get(file), "left_out", 0) for file in self.shards.files)
        return TarImages(self.name, listing, files, listing.places, pack=self.shards.agreed("pack"), left_out=left_out)

    @cached_property
    def samples(self) -> TarImages:
        """WebDataset's. Those with a negative label are left out, or get -1 if no labels are needed."""
        labels, tars, files = self.images.labels, self.images.places["tar"], self.shards.files
        counts, kept = (
            np.bincount(tars[chosen], minlength=len(files)) for chosen in (labels != SIDE_IMAGE, labels >= 0)
        )
        for number, file in enumerate(files):
            # A split with an `alt_label` may count only the samples that have one.
            if (listed := self.shards.listed.get(file)) and listed.length not in (None, counts[number], kept[number]):
                raise UserError(
                    f"{file} has {counts[number]:,} samples, and {listed.info_file} says {listed.length:,}. "
                    "Copy or download both again."
                )
        if left_out := np.count_nonzero(labels == LEFT_OUT):
            log.info(f"{left_out:,} sample(s) in {self.name} have a negative label, and are left out.")
        if further := np.count_nonzero(labels == SIDE_IMAGE):
            log.info(f"{further:,} image(s) in {self.name} are further ones of their samples, and are not used.")
        images = self.images.subset(np.flatnonzero(labels >= (0 if self.needs_labels else LEFT_OUT)))
        if not len(images.labels):
            raise NoLabels(f"No sample in {self.name} has a label of 0 or more. Give --data shards that have labels.")
        if self.is_strict:
            self._require_one_reading(images)
        largest, named = int(images.labels.argmax()), self.shards.agreed("classes")
        classes = named or [str(label) for label in range(images.labels[largest] + 1)]
        if images.labels[largest] >= len(classes):
            raise UserError(
                f"{images.path(largest)} has the label {images.labels[largest]}, but its info file names only "
                f"{len(classes):,} classes. Correct the file's `classes`, or remove them."
            )
        return replace(images.with_labels(classes, images.labels), are_numbers=not named)

    def _require_one_reading(self, samples: TarImages) -> None:
        """The folders in their keys mean nothing to WebDataset, but may to whoever has tarred them."""
        chosen = np.linspace(0, len(samples.labels) - 1, 2000).astype(int).tolist()
        pairs = {(os.path.dirname(os.fsdecode(samples.index.name(one))), samples.labels[one]) for one in chosen}
        folders = {folder for folder, _ in pairs}
        words = {next((part for part in folder.lower().split("/") if part in SPLIT_OF), "") for folder in folders}
        if len(words) > 1 and all(words):
            raise UserError(
                f"{self.name} has samples of several splits, in the folders {first_few(sorted(words))}. Write a tar "
                "file for each, named for it."
            )
        are_folders = len(folders) > 1 and self.listing.folders and not (self.listing.has_cls or self.label_key)
        if are_folders and not len(pairs) == len(folders) == len({label for _, label in pairs}):
            raise UserError(
                f"The folders in {self.name} and the `label` in its .json files give different classes. For the "
                "second, add --label-key label. For the folders, extract it."
            )


@dataclass(frozen=True)
class TarFolder(Folder):
    """The names in tar files are sorted, so a folder's images are a range."""

    is_archived = True
    tars: Tars = field(kw_only=True)
    span: range | None = None

    @property
    def beside(self) -> Path:
        return self.tars.shards.files[0].parent

    @property
    def top(self) -> "TarFolder":
        return replace(self, prefix="", span=None)

    @property
    def exists(self) -> bool:
        return self.world.from_main(lambda: all(map(os.path.exists, self.tars.shards.files)))

    @cached_property
    def folders(self) -> list[str]:
        return [*self._spans]

    @property
    def has_images(self) -> bool:
        return bool(self._range)

    @property
    def has_loose_images(self) -> bool:
        return len(self._range) > sum(map(len, self._spans.values()))

    def inner(self, name: str) -> "TarFolder":
        return replace(self, prefix=f"{self.prefix}{name}/", span=self._spans[name])

    @property
    def samples(self) -> TarImages | None:
        return self.tars.samples if self.tars.listing.is_labelled and not self.tars.listing.fault else None

    @property
    def may_be_parts(self) -> bool:
        return self.tars.listing.has_side_files and are_numbered(self.folders)

    def images(self, *, may_repeat: bool = False) -> TarImages:
        listing, first = self.tars.listing, self._range.start
        if listing.repeated and not (listing.is_labelled or may_repeat):
            raise UserError(f"{listing.repeated}. Give --data only one of them, or write the tar file anew.")
        labels = np.full(len(self._range), -1, np.int32)
        for label, span in enumerate(self._spans.values()):
            labels[span.start - first : span.stop - first] = label
        images = self.tars.images.subset(np.arange(first, self._range.stop), self.prefix)
        lost = {
            folder.removeprefix(self.prefix): count
            for folder, count in listing.lost.items()
            if f"{folder}/".startswith(self.prefix) and f"{folder}/" != self.prefix
        }
        return replace(images, index=replace(images.index, classes=self.folders, labels=labels, lost=lost))

    @property
    def _range(self) -> range:
        return range(len(self.tars.listing)) if self.span is None else self.span

    @cached_property
    def _spans(self) -> dict[str, range]:
        """Of the folders in this one, by their sorted names. The keys of WebDataset's samples make no folders."""
        listing, prefix, (sample, stop) = self.tars.listing, self.prefix, (self._range.start, self._range.stop)
        if listing.is_labelled:
            return {}
        names = (name.removeprefix(prefix) for name in (*listing.folders, *listing.lost) if name.startswith(prefix))
        spans = {name.partition("/")[0]: range(sample, sample) for name in names if name}
        name_of, start = listing.name, os.fsencode(prefix)
        while sample < stop:
            name, slash, _ = name_of(sample).removeprefix(start).partition(b"/")
            end, inner = sample + 1, start + name + slash
            if slash:
                end = bisect(range(stop), False, sample, key=lambda other: not name_of(other).startswith(inner))
                spans[os.fsdecode(name)] = range(sample, end)
            sample = end
        return dict(sorted(spans.items()))


def _time_written(path: Path) -> int:
    with suppress(OSError):  # the first read reports it
        return path.stat().st_mtime_ns
    return 0


def _raise_file_limit(wanted: int) -> int:
    """Returns the highest descriptor that may stay open. Other tar files are opened for each read."""
    soft, hard = (limit % 2**31 for limit in resource.getrlimit(resource.RLIMIT_NOFILE))  # -1 stands for none
    with suppress(OSError, ValueError):
        raised = min(hard, max(soft, 2 * (wanted + _SPARE_DESCRIPTORS)))  # with room for the other split
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        soft = raised
    return max(soft - _SPARE_DESCRIPTORS, soft // 4)
