"""Where the labels of the images in tar files come from: WebDataset's members, class folders, or a file of labels."""

import logging
import os
from bisect import bisect
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.sources.folders import TRAIN_NAMES, VAL_NAMES
from common.data.sources.index import EXTENSIONS
from common.data.sources.labels_file import flat_labels
from common.data.sources.shard_files import Shards, first_present, split_name
from common.data.sources.tables import common_folder, table_labels
from common.data.sources.tar_images import TarFiles, TarImages
from common.data.sources.tar_index import TarIndex, load_tar_index
from common.data.sources.tar_members import LEFT_OUT, SIDE_IMAGE

log = logging.getLogger(__name__)


class _Folder(NamedTuple):
    """Within the tar files. Their names are sorted, so a folder's images are a range."""

    path: str  # with a slash at its end, unless it is the top
    images: list[int]  # that lie directly in it
    folders: dict[str, range]


@dataclass(frozen=True)
class Tars:
    """Listed, but without labels yet."""

    shards: Shards
    listing: TarIndex
    images: TarImages
    label_key: str | None

    @classmethod
    def open(cls, shards: Shards, label_key: str | None, world: World) -> "Tars":
        label_key = label_key or shards.agreed("alt_label")
        listing, files = load_tar_index(shards, label_key, world), shards.files
        root = files[0] if len(files) == 1 else files[0].with_name(f"{files[0].name} to {files[-1].name}")
        images = TarImages(
            root, listing.index, TarFiles(files, listing.sizes), listing.places, "", shards.agreed("pack")
        )
        ignored = first_few(f"{count:,} {kind}" for kind, count in listing.index.ignored.items())
        hint = " To store the files that links point to, use `tar -h --hard-dereference`." * (
            "link" in listing.index.ignored
        )
        if not len(listing.index):
            raise UserError(
                f"{listing.fault}. Write the shard again."
                if listing.is_labelled
                else f"Found no images ({' '.join(EXTENSIONS)}) in {root}{f', only {ignored}' * bool(ignored)}.{hint}"
            )
        if ignored and (hint or not listing.is_labelled):  # a WebDataset sample may have any other files
            log.warning(f"Some files in {root} are not used: {ignored}.{hint}")
        return cls(shards, listing, images, label_key)

    @property
    def has_numbers(self) -> bool:
        """Whether its labels are numbers that no info file gives names to."""
        return self.listing.is_labelled and not self.shards.agreed("classes")

    def inner_splits(self) -> dict[str, _Folder]:
        """Of a tar file that holds folders such as `train/` and `val/`."""
        if self.listing.is_labelled:
            return {}
        folder = self._folder("", range(len(self.listing.index)))
        while True:
            names = {
                "train": first_present(TRAIN_NAMES, folder.folders),
                "val": first_present(VAL_NAMES, folder.folders),
            }
            splits = {split: self._inner(folder, name) for split, name in names.items() if name}
            # One such name among many other folders is a class.
            inside = sum(len(span) for inner in splits.values() for span in inner.folders.values())
            has_most = 2 * inside > sum(map(len, folder.folders.values()))
            if len(splits) == 2 or has_most or (splits and all(map(split_name, folder.folders))):
                return splits
            if not (wrapped := self._wrapped(folder)):
                return {}
            folder = wrapped

    def labelled(self, split: str, classes: list[str] | None, labels_file: Path | None, world: World) -> TarImages:
        """`classes` help to read a file of labels. The result may have others, which the caller matches by name."""
        if self.listing.is_labelled or self.label_key:
            if labels_file:
                raise UserError(f"The samples in {self.images.root} have labels of their own. Leave out --val-labels.")
            return self._samples()
        self._require_unique_names()
        splits = self.inner_splits()
        # Where the command line has made it this split, a lone folder may have the other's name.
        folder = (
            splits.get(split) or next(iter(splits.values()), None) or self._folder("", range(len(self.images.labels)))
        )
        while (wrapped := self._wrapped(folder)) and (
            wrapped.folders or next(iter(folder.folders)) not in (classes or ())
        ):
            folder = wrapped
        if folder.folders and not labels_file and (len(folder.folders) > 1 or not folder.images):
            return self._class_folders(folder)
        if split == "train":
            raise UserError(
                f"The images in {self.images.root} are neither in two or more class folders nor labelled "
                f"({self.listing.fault or 'they have no .cls files'}). Give --train-labels FILE, with rows of a file "
                "and its class, or --label-key FIELD for a field of the samples' .json files."
            )
        if not folder.images:
            raise UserError(f"The images in {self.images.root} are in class folders. Leave out --val-labels.")
        flat, beside = self.images.subset(np.array(folder.images), folder.path), self.shards.files[0].parent
        names = [os.fsdecode(flat.index.name(sample)) for sample in range(len(flat.index))]
        return flat.with_labels(*world.from_main(lambda: flat_labels(names, flat.root, classes, labels_file, beside)))

    def from_table(
        self, split: str, classes: list[str] | None, table: Path, key: str | None, world: World
    ) -> TarImages:
        self._require_unique_names()
        samples, classes, labels = world.from_main(lambda: table_labels(self.images, split, table, classes, key))
        return self.images.subset(samples, common_folder(self.images, samples)).with_labels(classes, labels)

    def _samples(self) -> TarImages:
        if self.listing.fault:
            raise UserError(f"{self.listing.fault}. Write the shard again, or name the label's field with --label-key.")
        labels, files = self.images.labels, self.shards.files
        counts = np.bincount(self.images.places["tar"][labels != SIDE_IMAGE], minlength=len(files))
        kept = np.bincount(self.images.places["tar"][labels >= 0], minlength=len(files))
        for number, file in enumerate(files):
            # A split with an `alt_label` may count only the samples that have one.
            if (listed := self.shards.listed.get(file)) and listed.length not in (None, counts[number], kept[number]):
                raise UserError(
                    f"{file} has {counts[number]:,} samples, and {listed.info_file} says {listed.length:,}. "
                    "Copy or download both again."
                )
        if not kept.any():
            raise UserError(f"Every label in {self.images.root} is negative. Give --data shards that have labels.")
        if left_out := np.count_nonzero(labels == LEFT_OUT):
            log.info(f"{left_out:,} sample(s) in {self.images.root} have a negative label, and are left out.")
        images = self.images.subset(np.flatnonzero(labels >= 0))
        largest = int(images.labels.argmax())
        classes = self.shards.agreed("classes") or [str(label) for label in range(images.labels[largest] + 1)]
        if images.labels[largest] >= len(classes):
            raise UserError(
                f"{images.path(largest)} has the label {images.labels[largest]}, but its info file names only "
                f"{len(classes):,} classes. Correct the file's `classes`, or remove them."
            )
        return images.with_labels(classes, images.labels)

    def _class_folders(self, folder: _Folder) -> TarImages:
        if folder.images:
            loose = first_few((self.images.path(sample).name for sample in folder.images), 3)
            log.warning(
                f"{len(folder.images):,} image(s) in {self.images.root} are in no class folder, and are not used: "
                f"{loose}."
            )
        inner = (name.removeprefix(folder.path) for name in self.listing.folders if name.startswith(folder.path))
        classes = sorted({*folder.folders, *(name.partition("/")[0] for name in inner)})
        spans = [folder.folders.get(name, range(0)) for name in classes]
        samples = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        labels = np.repeat(np.arange(len(classes), dtype=np.int32), [len(span) for span in spans])
        return self.images.subset(samples, folder.path).with_labels(classes, labels)

    def _require_unique_names(self) -> None:
        if self.listing.repeated and not self.listing.is_labelled:
            raise UserError(f"{self.listing.repeated}. Give --data only one of them, or write the tar file anew.")

    def _wrapped(self, folder: _Folder) -> _Folder | None:
        """The one folder that an archive often has around its content."""
        if len(folder.folders) != 1:
            return None
        ((name, span),) = folder.folders.items()
        return self._inner(folder, name) if len(span) > len(folder.images) else None

    def _inner(self, folder: _Folder, name: str) -> _Folder:
        return self._folder(f"{folder.path}{name}/", folder.folders[name])

    def _folder(self, path: str, span: range) -> _Folder:
        found, name_of, prefix = _Folder(path, [], {}), self.listing.index.name, os.fsencode(path)
        sample = span.start
        while sample < span.stop:
            name, slash, _ = name_of(sample).removeprefix(prefix).partition(b"/")
            if slash:
                inner = prefix + name + slash
                end = bisect(range(span.stop), False, sample, key=lambda other: not name_of(other).startswith(inner))
                found.folders[os.fsdecode(name)] = range(sample, end)
                sample = end
            else:
                found.images.append(sample)
                sample += 1
        return found
