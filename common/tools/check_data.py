"""Report a data set's classes, counts, mismatches and bad files. It changes nothing in the data.

    python -m common.tools.check_data DIR

The exit status is 1 if training would stop, pass over a file, or warn of the layout.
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

from common.base.console import printable, printable_lines
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.cli.parser import path, positive_int
from common.data.image_data import Validation
from common.data.loader import map_ahead
from common.data.pipeline.feeder import reason_of
from common.data.sources.archives import holds_tars
from common.data.sources.classes import check_classes, numbered_classes_warning
from common.data.sources.encoded import decode_with_pillow, orientation
from common.data.sources.folders import ImageFolder, find_splits, has_bare_classes, open_train_folder, open_val_folder
from common.data.sources.index import EXTENSIONS, class_names
from common.data.sources.splits import require_apart
from common.tools.present_splits import open_present_splits

_CLASSES_SHOWN = 50
_ROTATED = "rotated"
_HOLD_OUT = "hold out a share when you train, as with --val-split 0.1."


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m common.tools.check_data", description=__doc__.splitlines()[0])
    parser.add_argument("data", type=path, nargs="+", metavar="DIR", help="as for --data")
    parser.add_argument("--val-labels", "--val_labels", type=path, metavar="FILE", help="as for training")
    parser.add_argument("--train-labels", "--train_labels", type=path, metavar="FILE", help="as for training")
    parser.add_argument("--label-key", "--label_key", metavar="KEY", help="as for training")
    parser.add_argument("-j", "--workers", type=positive_int, default=os.cpu_count(), metavar="N", help="threads")
    parser.add_argument("--all-classes", action="store_true", help=f"list them even if there are over {_CLASSES_SHOWN}")
    args = parser.parse_args(argv)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names need not be valid UTF-8
    warnings = BufferingHandler(capacity=1000)  # what training would warn of, such as images outside the classes
    logging.getLogger("common").addHandler(warnings)
    labels = Validation(args.val_labels, train_labels=args.train_labels, label_key=args.label_key)
    is_listed = bool(args.train_labels or args.label_key) or holds_tars(args.data, labels)
    try:
        folders, problems = (
            (_open_listed(args.data, labels), []) if is_listed else open_folders(args.data, args.val_labels)
        )
    except UserError as error:
        raise SystemExit(f"error: {printable_lines(error)}") from None
    finally:
        logging.getLogger("common").removeHandler(warnings)
    # The index warns only of its cache, which is no fault of the data.
    problems += [
        record.getMessage()
        for record in warnings.buffer
        if record.levelno >= logging.WARNING and record.name != class_names.__module__
    ]
    print_classes(folders, args.all_classes)
    for folder in folders.values():
        if not is_listed:
            print_ignored_files(folder.root)
        problems += check_images(folder, args.workers)
    print(*map(printable_lines, problems), f"{len(problems):,} problem(s)." if problems else "No problems.", sep="\n")
    raise SystemExit(bool(problems))


def open_folders(data: Sequence[Path], labels_file: Path | None) -> tuple[dict[str, ImageFolder], list[str]]:
    train_root, val_root = find_splits(data)
    split = "train"
    is_bare = has_bare_classes(data) and not (
        os.path.isdir(val_root) and class_names(val_root)
    )  # `valid` may be a class
    if is_bare:
        train_root = data[0]
    elif not os.path.isdir(train_root) and os.path.isdir(val_root):
        split, train_root = "val", val_root
    folders = {split: open_train_folder(train_root, World())}
    problems: list[str] = []
    try:
        check_classes(train_root, folders[split].classes_with_images)
    except UserError as error:
        problems.append(str(error))
    if split == "val":
        print("There is no training folder, so the data serves only --evaluate.")
        return folders, problems
    if is_bare or (not os.path.isdir(val_root) and len(data) == 1):
        print("There is no validation folder" + ("." if problems else f": {_HOLD_OUT}"))
        return folders, problems
    try:
        folders["val"] = open_val_folder(val_root, folders["train"].index.classes, World(), labels_file)
        require_apart(folders["train"], folders["val"])
    except UserError as error:
        problems.append(str(error))
        if os.path.isdir(val_root) and class_names(val_root):  # its files can be checked all the same
            folders["val"] = open_train_folder(val_root, World())
    return folders, problems


def _open_listed(data: Sequence[Path], labels: Validation) -> dict[str, ImageFolder]:
    """Tar files, or the images that a table lists."""
    _, train, val = open_present_splits(data, labels)
    if not train:
        print("There are no training images, so the data serves only --evaluate.")
    if not val:
        print(f"There are no validation images: {_HOLD_OUT}")
    return {split: images for split, images in {"train": train, "val": val}.items() if isinstance(images, ImageFolder)}


def print_classes(folders: dict[str, ImageFolder], show_all: bool) -> None:
    counts = {
        split: Counter(dict(zip(folder.index.classes, np.bincount(folder.labels).tolist(), strict=False)))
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
    if note := numbered_classes_warning(classes):
        print(f"For weights from elsewhere: {note}")


def print_ignored_files(root: Path) -> None:
    """Such as a phone's HEIC photos, which would otherwise go missing unnoticed."""
    ignored: Counter[str] = Counter()
    for _, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name[0] != "." and name != "__MACOSX"]
        names = (name.lower() for name in files if name[0] != "." and name.lower() != "thumbs.db")
        ignored.update(Path(name).suffix or "without extension" for name in names if not name.endswith(EXTENSIONS))
    if ignored:
        counts = first_few(f"{count:,} {kind}" for kind, count in ignored.most_common())
        print(f"{printable(root)}: ignored, as not images: {counts}")


def check_images(folder: ImageFolder, workers: int) -> list[str]:
    count, findings, last_shown = len(folder.labels), [], time.monotonic()
    root = printable(folder.root)
    with ThreadPoolExecutor(workers) as pool:
        for done, finding in enumerate(map_ahead(pool, partial(_look_at, folder), range(count), 4 * workers), 1):
            findings += [finding] if finding else []
            if done == count or time.monotonic() - last_shown > (0.2 if sys.stderr.isatty() else 10):
                end = "\r" if sys.stderr.isatty() and done < count else "\n"
                print(f"{root}: decoded {done:,} of {count:,}", end=end, file=sys.stderr, flush=True)
                last_shown = time.monotonic()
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
