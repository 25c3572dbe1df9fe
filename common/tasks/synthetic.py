"""The small, learnable data sets of --test, in the formats of the real ones."""

import colorsys
import gzip
import pickle
import shutil
import struct
import tempfile
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from common.base.distributed import World
from common.base.errors import writing

CLASSES = 8
RATE = 16_000  # of the audio
IMAGES_PER_CLASS = {"train": 80, "val": 10}
_USED_CLASSES = 10


def generated(root: Path, world: World, write: Callable[[Path], None]) -> Path:
    """Write a data set to `root` on each node, unless it is there already."""
    if world.node_leader() == world.rank and not root.exists():
        with writing(root):
            root.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=root.parent))
            write(draft)
            try:
                draft.rename(root)
            except OSError:  # a node that shares this disk was faster
                shutil.rmtree(draft)
    world.barrier()
    return root


def write_image_folders(root: Path) -> None:
    """JPEGs of many sizes. A class is a hue under noise and stripes, so that it survives any crop."""
    random = np.random.RandomState(0)
    for split, count in IMAGES_PER_CLASS.items():
        for label in range(CLASSES):
            folder = root / split / f"hue{label}"
            folder.mkdir(parents=True)
            for number in range(count):
                height, width = random.randint(40, 72, size=2)
                colour = colorsys.hsv_to_rgb(label / CLASSES, *random.uniform(0.6, 0.9, size=2))
                stripes = 25 * np.sin(np.arange(width) * random.uniform(0.2, 1))[:, None]
                pixels = 255 * np.array(colour) + stripes + random.normal(0, 20, (height, width, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number:03}.jpg")


def write_mnist(root: Path) -> None:
    """A class is a bright row under noise."""
    from common.data.resident import IDX_FILES

    random = np.random.RandomState(0)
    for names, count in zip(IDX_FILES.values(), (1280, 200), strict=True):
        labels = random.permutation(count) % _USED_CLASSES
        pixels = random.randint(0, 64, (count, 28, 28)) + 190 * (np.arange(28) // 2 - 2 == labels[:, None])[:, :, None]
        for name, values in zip(names, (pixels, labels), strict=True):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            (root / f"{name}.gz").write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes(), 1))


def write_cifar(name: str, root: Path) -> None:
    """A class is a colour under noise. Of CIFAR-100's, ten are used."""
    from common.data.resident import CIFAR

    kind, random = CIFAR[name], np.random.RandomState(0)
    folder = root / kind.base_folder
    folder.mkdir()
    colours = 40 + 85 * np.array(np.unravel_index(8 * np.arange(_USED_CLASSES) % 27, (3, 3, 3))).T
    for files, count in ((kind.train_list, 640 // len(kind.train_list)), (kind.test_list, 100)):
        for file, _ in files:
            labels = random.permutation(count) % _USED_CLASSES
            pixels = (colours[labels][:, :, None] + random.randint(-40, 40, (count, 3, 1024))).astype(np.uint8)
            batch = {
                "data": pixels.reshape(count, -1),
                "labels" if name == "cifar10" else "fine_labels": labels.tolist(),
            }
            (folder / file).write_bytes(pickle.dumps(batch))
    names = [f"class{label}" for label in range(int(name.removeprefix("cifar")))]
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: names}))


def write_text(root: Path) -> None:
    """A line repeats one letter with spaces between, so only attention can tell what follows a space."""
    random = np.random.RandomState(0)
    for split, count in (("train", 160), ("valid", 24), ("test", 24)):
        lines = (" ".join("abcdefgh"[letter] * 24) for letter in random.permutation(count) % 8)
        (root / f"{split}.txt").write_text("".join(f"{line}\n" for line in lines))


def write_ptb(root: Path) -> None:
    """Sentences that count up from a random word."""
    random = np.random.RandomState(0)
    for split, count in (("train", 3000), ("valid", 100), ("test", 100)):
        lines = (" ".join(f"w{word}" for word in range(first, 20)) for first in random.randint(0, 16, count))
        (root / f"ptb.{split}.txt").write_text("".join(f" {line} \n" for line in lines))


def write_an4(root: Path) -> None:
    """Each of four letters is a tone."""
    random, times = np.random.RandomState(0), np.arange(RATE // 20) / RATE
    for split, count in (("train", 160), ("val", 16)):
        (root / split).mkdir()
        for number in range(count):
            letters = random.permutation(4)[: random.randint(2, 4)]
            signal = np.concatenate([8000 * np.sin(2 * np.pi * (800 + 1700 * letter) * times) for letter in letters])
            write_wav(root / f"{split}/{number}.wav", signal + random.normal(0, 30, len(signal)))
            (root / f"{split}/{number}.txt").write_text("".join("ABCD"[letter] for letter in letters) + "\n")
        rows = (f"{split}/{number}.wav,{split}/{number}.txt\n" for number in range(count))
        (root / f"an4_{split}_manifest.csv").write_text("".join(rows))


def write_wav(path: Path, signal: np.ndarray, rate: int = RATE) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((signal.size // len(signal), 2, rate, 0, "NONE", ""))
        file.writeframes(signal.astype("<i2").tobytes())


WRITERS: dict[str, Callable[[Path], None]] = {
    "mnist": write_mnist,
    "cifar10": partial(write_cifar, "cifar10"),
    "cifar100": partial(write_cifar, "cifar100"),
    "imagenet": write_image_folders,
    "text": write_text,
    "ptb": write_ptb,
    "an4": write_an4,
}
