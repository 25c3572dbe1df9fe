"""A user's own pair of Datasets of inputs and class numbers, in place of image folders."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.dataset import DatasetLoader, require_map_style
from common.data.image_data import ImageData, LoaderOptions, Validation
from common.data.loader import Loader, Workers
from common.data.pipeline.crops import Preprocessing
from common.data.sources.folders import ImageFolder
from common.data.sources.index import FolderIndex
from common.data.sources.names import describe_classes
from common.data.trained_images import overlap

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetData(ImageData):
    """The Dataset prepares its own inputs, so `preprocessing` holds only their width and channels."""

    zeros: torch.Tensor = field(default_factory=lambda: torch.zeros(0))

    def example(self, device: torch.device) -> torch.Tensor:
        return self.zeros.to(device)

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "input_shape": self.zeros.shape[1:], "val_fingerprint": self.val_fingerprint}


def check_pair(pair: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        found = f"{len(pair)} values" if isinstance(pair, tuple | list) else f"a {type(pair).__name__}"
        raise UserError(f"{name} returns {found}. Make it return two Datasets: return train, val")
    for split, dataset in zip(("training", "validation"), pair, strict=True):
        require_map_style(dataset, f"The {split} set of {name}")
        if not len(dataset):
            raise UserError(f"The {split} set of {name} is empty. Check the path that it reads.")
    return pair[0], pair[1]


def inner_attribute(dataset: Any, name: str) -> Any:
    """Also of the Dataset that `random_split` or `Subset` has wrapped."""
    while isinstance(dataset, Subset) and not hasattr(dataset, name):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


@contextmanager
def open_datasets(
    pair: Any, name: str, count: int | None, options: LoaderOptions, world: World, seed: int
) -> Iterator[ImageData]:
    """`pair` is what the callable `name` has returned. `count` is the number of classes, if the sets name none."""
    train, val = check_pair(pair, name)
    classes = _classes(train, val, name, count)
    # In a worker, or all later ones would share any file that the Dataset opens at its first sample.
    with closing(Workers(_Checked(val, name, len(classes)).__getitem__, min(1, options.workers), pin=False)) as probe:
        ((first, _),) = probe.map([0])
    zeros = torch.zeros_like(first)[None]
    with ExitStack() as stack:

        def loader(dataset: Any, world: World, *, is_training: bool) -> DatasetLoader:
            extras = (options.views, options.indices) if is_training else ()
            checked = _Checked(dataset, name, len(classes), *extras)
            opened = DatasetLoader(
                checked, options.batch_size, world, train=is_training, seed=seed, workers=options.workers
            )
            if is_training:
                opened.sampler = replace(opened.sampler, max_steps=options.max_steps_per_epoch, repeats=options.repeats)
            return stack.enter_context(closing(opened))

        loaders: dict[str, Loader] = {"val": loader(val, world, is_training=False)}
        if options.train:
            loaders["train"] = loader(train, world, is_training=True)
        if options.whole_val:
            loaders["whole_val"] = loader(val, World(device=world.device), is_training=False)
        fingerprints = _fingerprint(train), _fingerprint(val)
        if len(set(world.gather(fingerprints))) > 1:
            raise UserError(f"{name} returns other samples on each rank. Sort its files, and seed any split.")
        files = _files_of(train, classes), _files_of(val, classes)
        if options.val:
            world.from_main(lambda: _require_apart(train, val, files, name, options.validation))
        log.info(f"Data: {len(train):,} training and {len(val):,} validation samples from {name}.")
        log.info(describe_classes(classes))
        side, channels = zeros.shape[-1], zeros.shape[1] if zeros.ndim > 1 else 1
        how = Preprocessing(side, side, mean=(0.0,) * channels, std=(1.0,) * channels)
        known: dict[str, Any] = {"val_fingerprint": fingerprints[1], "training_files": files[:1] if files[0] else ()}
        known["validation_files"] = files[1]
        yield DatasetData(classes, how, fingerprints[0], loaders, zeros=zeros, **known)


class _Checked:
    """Cross-entropy on a GPU meets a wrong label with an assertion that names nothing."""

    def __init__(self, dataset: Any, name: str, classes: int, views: int = 1, indices: bool = False) -> None:
        self._dataset, self._name, self._classes, self._views, self._indices = dataset, name, classes, views, indices

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        inputs, labels = zip(*(self._sample(index) for _ in range(self._views)), strict=True)
        return (*inputs, labels[0], *[index] * self._indices)

    def _sample(self, index: int) -> tuple[torch.Tensor, int]:
        sample, where = self._dataset[index], f"Sample {index} of {self._name}"
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise UserError(f"{where} is no pair. Return (input, class number), or copy examples/minimal.py.")
        inputs, label = sample
        if not isinstance(inputs, torch.Tensor | np.ndarray):
            raise UserError(
                f"{where} has an input of the type {type(inputs).__name__}. End the transform with ToTensor()."
            )
        number = label.item() if isinstance(label, torch.Tensor | np.generic) and not label.ndim else label
        if not isinstance(number, int) or not 0 <= number < self._classes:
            raise UserError(
                f"{where} has the label {repr(number)[:50]}. Make it a whole number from 0 to {self._classes - 1}, "
                "or correct the number of classes."
            )
        return torch.as_tensor(inputs), int(number)


def _classes(train: Any, val: Any, name: str, count: int | None) -> list[str]:
    found = (inner_attribute(dataset, "classes") for dataset in (train, val))
    lists = [list(map(str, range(each) if isinstance(each, int) else each)) for each in found if each is not None]
    if len(lists) == 2 and lists[0] != lists[1]:
        raise UserError(
            f"The two sets of {name} have different classes ({first_few(lists[0])}, and {first_few(lists[1])}), "
            "so a label would not mean the same in both. Give them one list."
        )
    if not (lists or count):
        raise UserError(f"The sets of {name} have no `classes`. Give them that list of names, or add --classes N.")
    classes = lists[0] if lists else list(map(str, range(count or 0)))
    if len(classes) < 2:
        raise UserError(f"{name} has fewer than two classes, so any model would score 100%. Check its `classes`.")
    return classes


def _parts(dataset: Any, indices: np.ndarray | None = None) -> list[tuple[Any, np.ndarray]]:
    """The Datasets inside any Subsets and ConcatDatasets, each with the indices of its samples that are taken."""
    indices = np.arange(len(dataset)) if indices is None else indices
    if isinstance(dataset, Subset):
        return _parts(dataset.dataset, np.asarray(dataset.indices, np.int64)[indices])
    if not isinstance(dataset, ConcatDataset):
        return [(dataset, indices)]
    spans = zip(dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False)
    return [part for one, a, b in spans for part in _parts(one, indices[(a <= indices) & (indices < b)] - a)]


def _files_of(dataset: Any, classes: list[str]) -> ImageFolder | None:
    """Those that it lists as torchvision's ImageFolder does."""
    listed = [(one, taken) for one, taken in _parts(dataset) if isinstance(one, DatasetFolder)]
    samples = [one.samples[index] for one, taken in listed if len(one.samples) == len(one) for index in taken]
    if not samples:
        return None
    names = [os.fsencode(os.path.abspath(path)).lstrip(b"/") for path, _ in samples]
    labels = np.clip([label for _, label in samples], 0, len(classes) - 1)
    return ImageFolder(Path("/"), FolderIndex.of(classes, labels, names))


def _require_apart(
    train: Any, val: Any, files: tuple[ImageFolder | None, ImageFolder | None], name: str, validation: Validation
) -> None:
    pairs = product(_parts(train), _parts(val))
    both = sum(np.isin(held, trained).sum() for (one, trained), (other, held) in pairs if one is other)
    if files[0] and files[1]:
        both = max(both, len(overlap(files[0], files[1])[0]))
    if both:
        raise UserError(
            f"{both:,} of the {len(val):,} validation samples of {name} are training samples too, so their score "
            "would be too high. Return two sets that share none, as random_split does."
        )
    if files[1] and validation.unseen:
        validation.unseen(files[1])


def _fingerprint(dataset: Any) -> str:
    """Of as much as can be known without reading the samples: their number, a subset's indices, and `targets`."""
    parts = [str(len(dataset)).encode()]
    while isinstance(dataset, Subset):
        parts.append(np.asarray(dataset.indices, np.int64).tobytes())
        dataset = dataset.dataset
    if isinstance(targets := getattr(dataset, "targets", None), list | np.ndarray | torch.Tensor):
        parts.append(np.asarray(targets).astype(str).tobytes())
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
