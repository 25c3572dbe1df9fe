"""Report a data set's classes, counts, mismatches and bad files. It changes nothing in the data.

    python -m common.tools.check_data DIR

The exit status is 1 if training would stop or pass over a file.
"""

import argparse
import io
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
from PIL import Image

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.cli.parser import path, positive_int
from common.data.loader import map_ahead
from common.data.pipeline.feeder import reason_of
from common.data.sources.encoded import decode_with_pillow, orientation
from common.data.sources.folders import ImageFolder, find_splits, has_bare_classes, open_train_folder, open_val_folder
from common.data.sources.index import EXTENSIONS, class_names

_CLASSES_SHOWN = 50
_ROTATED = "rotated"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m common.tools.check_data", description=__doc__.splitlines()[0])
    parser.add_argument("data", type=path, nargs="+", metavar="DIR", help="as for --data")
    parser.add_argument("--val-labels", "--val_labels", type=path, metavar="FILE", help="as for training")
    parser.add_argument("-j", "--workers", type=positive_int, default=os.cpu_count(), metavar="N", help="threads")
    parser.add_argument("--all-classes", action="store_true", help=f"list them even if there are over {_CLASSES_SHOWN}")
    args = parser.parse_args(argv)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names need not be valid UTF-8
    warnings = BufferingHandler(capacity=1000)  # what training would warn of, such as images outside the classes
    logging.getLogger("common").addHandler(warnings)
    try:
        folders, problems = open_folders(args.data, args.val_labels)
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        logging.getLogger("common").removeHandler(warnings)
    problems += [record.getMessage() for record in warnings.buffer if record.name == ImageFolder.__module__]
    print_classes(folders, args.all_classes)
    for folder in folders.values():
        print_ignored_files(folder.root)
        problems += check_images(folder, args.workers)
    print(*problems, f"{len(problems):,} problem(s)." if problems else "No problems.", sep="\n")
    raise SystemExit(bool(problems))


def open_folders(data: Sequence[Path], labels_file: Path | None) -> tuple[dict[str, ImageFolder], list[str]]:
    train_root, val_root = find_splits(data)
    if has_bare_classes(data) and not os.path.isdir(val_root):
        train_root = data[0]
    folders = {"train": open_train_folder(train_root, World())}
    problems: list[str] = []
    if not os.path.isdir(val_root) and len(data) == 1:
        print("There is no validation folder: train with --val-split 0.1.")
        return folders, problems
    try:
        folders["val"] = open_val_folder(val_root, folders["train"].index.classes, World(), labels_file)
    except UserError as error:
        problems.append(str(error))
        if os.path.isdir(val_root) and class_names(val_root):  # its files can be checked all the same
            folders["val"] = open_train_folder(val_root, World())
    return folders, problems


def print_classes(folders: dict[str, ImageFolder], show_all: bool) -> None:
    counts = {
        split: Counter(dict(zip(folder.index.classes, np.bincount(folder.labels).tolist(), strict=False)))
        for split, folder in folders.items()
    }
    classes = list(dict.fromkeys(name for folder in folders.values() for name in folder.index.classes))
    if show_all or len(classes) <= _CLASSES_SHOWN:
        print(*(f"{split:>9}" for split in counts), " class")
        for name in classes:
            print(*(f"{count[name]:9,}" for count in counts.values()), f" {name}")
    for split, folder in folders.items():
        sizes = [counts[split][name] for name in classes]
        print(
            f"{folder.root}: {sum(sizes):,} images in {len(classes):,} classes, {min(sizes):,} to {max(sizes):,} each"
        )
        if empty := [name for name in classes if not counts[split][name]]:
            print(f"  Classes without images here: {first_few(empty, 20)}")


def print_ignored_files(root: Path) -> None:
    """Such as a phone's HEIC photos, which would otherwise go missing unnoticed."""
    ignored: Counter[str] = Counter()
    for _, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name[0] != "." and name != "__MACOSX"]
        names = (name.lower() for name in files if name[0] != "." and name.lower() != "thumbs.db")
        ignored.update(Path(name).suffix or "without extension" for name in names if not name.endswith(EXTENSIONS))
    if ignored:
        print(
            f"{root}: ignored, as not images: {first_few(f'{count:,} {kind}' for kind, count in ignored.most_common())}"
        )


def check_images(folder: ImageFolder, workers: int) -> list[str]:
    count, findings, last_shown = len(folder.labels), [], time.monotonic()
    with ThreadPoolExecutor(workers) as pool:
        for done, finding in enumerate(map_ahead(pool, partial(_look_at, folder), range(count), 4 * workers), 1):
            findings += [finding] if finding else []
            if done == count or time.monotonic() - last_shown > (0.2 if sys.stderr.isatty() else 10):
                end = "\r" if sys.stderr.isatty() and done < count else "\n"
                print(f"{folder.root}: decoded {done:,} of {count:,}", end=end, file=sys.stderr, flush=True)
                last_shown = time.monotonic()
    if rotated := findings.count(_ROTATED):
        print(f"{folder.root}: {rotated:,} image(s) are stored on their side. --exif-rotate turns them upright.")
    return [finding for finding in findings if finding != _ROTATED]


def _look_at(folder: ImageFolder, sample: int) -> str | None:
    try:
        content = folder.read(sample)
        decode_with_pillow(content)
        return _ROTATED if orientation(Image.open(io.BytesIO(content))) > 1 else None
    except Exception as error:  # Pillow raises many kinds
        return f"Bad file: {folder.path(sample)} ({reason_of(error)})"


if __name__ == "__main__":
    main()
