"""The small, learnable data set of --test, in the layout of a real one."""

import colorsys
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from common.base.distributed import World
from common.base.errors import writing

CLASSES = 8
IMAGES_PER_CLASS = {"train": 80, "val": 10}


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
