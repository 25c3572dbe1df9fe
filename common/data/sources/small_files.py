"""The files of MNIST and CIFAR: finding, fetching and reading them."""

import gzip
import logging
import math
import os
import pickle
import socket
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torchvision import datasets
from torchvision.datasets.utils import download_and_extract_archive

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.index import PACK_INFO, visible_names
from common.data.sources.layout import is_pattern
from common.data.sources.split_names import split_word

log = logging.getLogger(__name__)

MAX_IDX_BYTES = 2**33
IDX_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "val": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
CIFAR = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
_IDX_FOLDERS = (".", "MNIST/raw", "FashionMNIST/raw", "raw")
_DOWNLOAD_TIMEOUT = 30
DOWNLOADS = Path("data")  # the one folder that a download may create
_OF_DOWNLOADS = {"MNIST", *(name for kind in CIFAR.values() for name in (kind.base_folder, kind.filename))}


class LabelledImages(NamedTuple):
    pixels: np.ndarray  # uint8: sample, channel, row, column
    labels: np.ndarray


class SmallSet(NamedTuple):
    classes: list[str]
    train: LabelledImages
    val: LabelledImages


def holds_own_images(name: str, paths: Sequence[Path], how: Validation) -> bool:
    """In any form that `open_splits` reads, as opposed to the files of MNIST or CIFAR."""
    if name == "mnist" or _cifar_folder(name, paths[0]):
        return False
    is_named = any(each == PACK_INFO or split_word(each) for each in visible_names(paths[0]) if "batch" not in each)
    is_file = os.path.isfile(paths[0]) or is_pattern(paths[0])
    return bool(len(paths) > 1 or how.is_chosen or how.train_labels or is_named or is_file)


def home_of(name: str) -> Path:
    """Without --data: the working folder if the set is there, and else the folder for downloads."""
    is_here = _idx_folder(Path()) if name == "mnist" else _cifar_folder(name, Path()) or os.path.isdir("train")
    return Path() if is_here else DOWNLOADS


def read_mnist(root: Path, world: World) -> SmallSet:
    """Or any set in its format, such as Fashion-MNIST."""
    if world.node_leader() == world.rank and not _idx_folder(root):
        wanted = ", ".join(f"{name}.gz" for pair in IDX_FILES.values() for name in pair)
        _download("mnist", root, f"put {wanted} from {datasets.MNIST.mirrors[0]} in {root.absolute()}")
    world.barrier()
    folder, splits = _idx_folder(root) or root, []
    for names in IDX_FILES.values():
        images_file, labels_file = (_idx_file(folder, name) or folder / name for name in names)
        pixels, labels = read_idx(images_file, dimensions=3), read_idx(labels_file, dimensions=1)
        if len(pixels) != len(labels):
            raise UserError(
                f"{images_file} has {len(pixels):,} images, and {labels_file} {len(labels):,} labels. "
                "Use files of one data set."
            )
        splits.append(LabelledImages(pixels[:, None], labels.astype(np.int64)))
    classes = 1 + max(split.labels.max() for split in splits)
    return SmallSet([str(label) for label in range(classes)], *splits)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            file: Any = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or not 0 < math.prod(shape) <= MAX_IDX_BYTES:
                raise ValueError(f"expected a header of {dimensions} dimension(s) and at most {MAX_IDX_BYTES:,} bytes")
            content = bytearray()
            while len(content) <= math.prod(shape) and (piece := file.read(2**24)):
                content += piece
            if len(content) != math.prod(shape):
                raise ValueError(f"its header promises {math.prod(shape):,} bytes, and {len(content):,} follow")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"The idx file {path} is missing, cut short or damaged ({reason}). Fetch it again.") from error
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_cifar(name: str, root: Path, world: World) -> SmallSet:
    kind = CIFAR[name]
    if world.node_leader() == world.rank and not _cifar_folder(name, root):
        _download(name, root, f"put {kind.url} in {root.absolute()}, or train/ and val/ folders of images")
    world.barrier()
    folder = _cifar_folder(name, root) or root
    (names,) = _read_pickle(folder / kind.meta["filename"], [kind.meta["key"]])
    classes = [label.decode() if isinstance(label, bytes) else str(label) for label in names]
    splits = []
    for files in (kind.train_list, kind.test_list):
        batches = [_read_cifar_batch(folder / file, name, len(classes)) for file, _ in files]
        splits.append(LabelledImages(*map(np.concatenate, zip(*batches, strict=True))))
    return SmallSet(classes, *splits)


def _idx_file(folder: Path, name: str) -> Path | None:
    paths = (folder / f"{stem}{end}" for stem in (name, name.replace("-idx", ".idx")) for end in ("", ".gz"))
    return next((path for path in paths if os.path.isfile(path)), None)


def _idx_folder(root: Path) -> Path | None:
    """One with any of the files. Fetching the others could mix two data sets."""
    names = [name for pair in IDX_FILES.values() for name in pair]
    return next((root / part for part in _IDX_FOLDERS if any(_idx_file(root / part, name) for name in names)), None)


def _cifar_folder(name: str, root: Path) -> Path | None:
    kind = CIFAR[name]
    names = (kind.meta["filename"], kind.train_list[0][0])
    return next(
        (at for at in (root / kind.base_folder, root) if any(os.path.isfile(at / file) for file in names)), None
    )


def _download(name: str, root: Path, by_hand: str) -> None:
    """Only into a folder that is meant for it. Its score would otherwise stand for data that its user has mistyped."""
    if not os.path.isdir(root) and root.absolute() != DOWNLOADS.absolute():
        raise UserError(
            f"{root.absolute()} is no folder. Check the path. To have {name} downloaded there, create it. Or {by_hand}."
        )
    is_fetched = name in CIFAR and os.path.isfile(root / CIFAR[name].filename)  # and only to be unpacked
    if not is_fetched and (others := [each for each in visible_names(root) if each not in _OF_DOWNLOADS]):
        raise UserError(
            f"{root.absolute()} holds no {name}, but other files: {first_few(others, 4)}. To use a copy of yours, "
            f"{by_hand}. To have it downloaded, give --data an empty folder."
        )
    log.info(f"Found no {name} in {root.absolute()}, so it is downloaded.")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)  # a compute node's firewall may never answer
    try:
        if name in CIFAR:
            download_and_extract_archive(CIFAR[name].url, root, filename=CIFAR[name].filename, md5=CIFAR[name].tgz_md5)
        else:
            datasets.MNIST(root, download=True)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise UserError(
            f"Cannot download {name} ({reason}). On a machine that is online, {by_hand}; "
            "or name its folder with --data. The four scripts also run without data, with --test."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _read_cifar_batch(path: Path, name: str, classes: int) -> LabelledImages:
    data, labels = _read_pickle(path, ["data", "labels" if name == "cifar10" else "fine_labels"])
    try:
        labels = np.array(labels, np.int64)
        if not 0 <= labels.min() <= labels.max() < classes:
            raise ValueError(f"its labels are not from 0 to {classes - 1}")
        pixels, count = data.to_numpy(), len(labels)
        if pixels.shape == (count, 32, 32, 3):
            pixels = pixels.transpose(0, 3, 1, 2)
        if pixels.shape not in ((count, 3072), (count, 3, 1024), (count, 3, 32, 32), (count * 3072,)):
            raise ValueError(f"its pixels have the shape {pixels.shape}, not {(count, 3072)}")
        return LabelledImages(np.ascontiguousarray(pixels).reshape(count, 3, 32, 32), labels)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is no batch of {name} ({error}). Fetch it again.") from error


def _read_pickle(path: Path, keys: Sequence[str]) -> list[Any]:
    try:
        with path.open("rb") as file:
            content = _PlainUnpickler(file, encoding="bytes").load()
        return [content[key] if key in content else content[key.encode()] for key in keys]
    except Exception as error:  # a damaged file can raise nearly anything
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"The CIFAR file {path} is missing, cut short or foreign ({reason}). Fetch it again."
        ) from error


class _Record:
    """Takes the place of a numpy array or dtype in a pickle, and keeps what it would be built from."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_numpy(self) -> np.ndarray:
        if self.state:
            _, shape, dtype, is_column_major, content = self.state
            order, axes = "F" if is_column_major else "C", []
        else:  # protocol 5, which lists the axes of a transposed array
            content, dtype, shape, order, *axes = self.arguments
        if dtype.arguments[0] not in ("u1", b"u1"):
            raise ValueError("its pixels are not uint8")
        array = np.frombuffer(content, np.uint8).reshape(shape, order="F" if order == "F" else "C")
        return array.transpose(*axes) if any(axes) else array


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Record
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
