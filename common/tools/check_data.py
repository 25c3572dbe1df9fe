"""Report a data set's classes, counts, mismatches and bad files. It changes nothing in the data.

    python -m common.tools.check_data DIR

The exit status is 1 if training would stop, pass over a file, or warn of the layout.
"""

import argparse
import io
import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
from PIL import Image

from common.base.console import Throttle, printable, printable_lines
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.signals import running_tool
from common.cli.parser import path, positive_int
from common.data.image_data import Validation
from common.data.loader import map_ahead
from common.data.pipeline.encoded import decode_with_pillow, orientation
from common.data.pipeline.feeder import reason_of
from common.data.sources.folders import ImageFolder
from common.data.sources.index import load_index
from common.data.sources.layout import find_splits
from common.data.sources.splits import open_splits

_CLASSES_SHOWN = 50
_ROTATED = "rotated"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m common.tools.check_data", description=__doc__.splitlines()[0])
    parser.add_argument("data", type=path, nargs="+", metavar="DIR", help="as for --data")
    parser.add_argument("--val-labels", "--val_labels", type=path, metavar="FILE", help="as for training")
    parser.add_argument("--train-labels", "--train_labels", type=path, metavar="FILE", help="as for training")
    parser.add_argument("--label-key", "--label_key", metavar="KEY", help="as for training")
    parser.add_argument("--file-key", "--file_key", metavar="KEY", help="as for training")
    parser.add_argument("-j", "--workers", type=positive_int, default=os.cpu_count(), metavar="N", help="threads")
    parser.add_argument("--all-classes", action="store_true", help=f"list them even if there are over {_CLASSES_SHOWN}")
    args = parser.parse_args(argv)
    how = Validation(args.val_labels, train_labels=args.train_labels, label_key=args.label_key, file_key=args.file_key)
    with running_tool():
        folders, problems = open_to_check(args.data, how)
        print_classes(folders, args.all_classes)
        for folder in folders.values():
            problems += check_images(folder, args.workers)
    print(*map(printable_lines, problems), f"{len(problems):,} problem(s)." if problems else "No problems.", sep="\n")
    raise SystemExit(bool(problems))


def open_to_check(data: Sequence[Path], how: Validation) -> tuple[dict[str, ImageFolder], list[str]]:
    """The splits, and what training would refuse or warn of. Refused ones still have their files checked."""
    said, logger, problems = BufferingHandler(capacity=1000), logging.getLogger("common.data"), []
    level = logger.level
    logger.addHandler(said)
    logger.setLevel(logging.INFO)
    try:
        _, train, val = open_splits(data, how, World(), train=None, val=None)
    except UserError as error:
        places = find_splits(data, how, World())[:2]
        train, val = ((place and place.has_images and (place.samples or place.images())) or None for place in places)
        if how.train_labels or not (train or val):
            raise
        problems.append(str(error))
    finally:
        logger.removeHandler(said)
        logger.setLevel(level)
    for message, record in {record.getMessage(): record for record in said.buffer}.items():
        # The index warns only of its cache, which is no fault of the data.
        if record.levelno >= logging.WARNING and record.name != load_index.__module__:
            problems.append(message)
        else:
            print(printable_lines(message))
    if not train:
        print("There are no training images, so the data serves only --evaluate.")
    if not (val or problems):
        print("There are no validation images: hold out a share when you train, as with --val-split 0.1.")
    return {split: one for split, one in {"train": train, "val": val}.items() if isinstance(one, ImageFolder)}, problems


def print_classes(folders: dict[str, ImageFolder], show_all: bool) -> None:
    counts = {
        split: Counter(dict(zip(folder.index.classes, np.bincount(folder.labels + 1)[1:].tolist(), strict=False)))
        for split, folder in folders.items()
    }
    classes = list(dict.fromkeys(name for folder in folders.values() for name in folder.index.classes))
    if show_all or len(classes) <= _CLASSES_SHOWN:
        print(*(f"{split:>9}" for split in counts), " class")
        for name in classes:
            print(*(f"{count[name]:9,}" for count in counts.values()), f" {printable(name)}")
    for split, folder in folders.items():
        sizes = [counts[split][name] for name in classes]
        each = f"{min(sizes):,}" + (f" to {max(sizes):,}" if max(sizes) > min(sizes) else "")
        print(f"{printable(folder.root)}: {sum(sizes):,} images in {len(classes):,} classes, {each} each")
        if empty := [name for name in classes if not counts[split][name]]:
            print(f"  Classes without images here: {first_few(empty, 20)}")


def check_images(folder: ImageFolder, workers: int) -> list[str]:
    count, findings, progress = len(folder.labels), [], Throttle()
    root = printable(folder.root)
    with ThreadPoolExecutor(workers) as pool:
        for done, finding in enumerate(map_ahead(pool, partial(_look_at, folder), range(count), 4 * workers), 1):
            findings += [finding] if finding else []
            if done == count or progress.is_due():
                end = "\r" if sys.stderr.isatty() and done < count else "\n"
                print(f"{root}: decoded {done:,} of {count:,}", end=end, file=sys.stderr, flush=True)
    if rotated := findings.count(_ROTATED):
        print(f"{root}: {rotated:,} image(s) are stored on their side. --exif-rotate turns them upright.")
    return [finding for finding in findings if finding != _ROTATED]


def _look_at(folder: ImageFolder, sample: int) -> str | None:
    try:
        content = folder.read(sample)
        decode_with_pillow(content)
        return _ROTATED if orientation(Image.open(io.BytesIO(content))) > 1 else None
    except Exception as error:  # Pillow raises many kinds
        return f"Bad file: {printable(folder.path(sample))} ({reason_of(error)})"


if __name__ == "__main__":
    main()
