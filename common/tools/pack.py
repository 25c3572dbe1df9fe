"""Write a data set as WebDataset shards, and optionally shrink its pictures. It changes nothing in the data.

    python -m common.tools.pack DATA OUT --short-side 256

After an interruption, the same command goes on where it stopped.
"""

import argparse
import fcntl
import io
import json
import logging
import multiprocessing
import os
import signal
import tarfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from common.base.console import PROGRESS, Throttle, format_duration, open_console
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.files import TEMPORARY_SUFFIX, durable_file, sync
from common.base.seeding import Stream, derive, random_bits
from common.base.signals import running_tool
from common.cli.parser import fraction, path, positive_int
from common.data.image_data import Validation
from common.data.loader import die_with_parent
from common.data.pipeline.encoded import decode_with_pillow, orientation
from common.data.pipeline.feeder import reason_of
from common.data.sources.index import PACK_INFO, UNFINISHED_PACK_INFO, ImageSource, visible_names
from common.data.sources.layout import find_splits
from common.data.sources.splits import open_splits
from common.data.sources.tar_index import Tar, list_tar
from common.data.trained_images import ORIGIN, ORIGINS, origin
from common.tools.parquet import find_parquet, open_parquet

log = logging.getLogger("common.tools.pack")  # also when this file is __main__

SHARD_SAMPLES = 1250  # as in timm's ImageNet
_SPLIT_NAMES = {"train": "train", "val": "validation"}  # timm's
_sources: Mapping[str, ImageSource] = {}  # in a worker


class Shard(NamedTuple):
    file: Path
    split: str
    samples: np.ndarray
    first_row: int  # in the pack's `ORIGINS`
    short_side: int | None  # None copies the pictures
    quality: int | None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m common.tools.pack", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=path, nargs="+", metavar="DATA", help="as for --data, or Hugging Face's parquet files")
    add("out", type=path, metavar="OUT", help="a new folder")
    add("--short-side", type=positive_int, metavar="N", help="shrink larger training pictures to this shorter side")
    add("--quality", type=positive_int, metavar="Q", help="JPEG quality of the shrunk pictures, to 100 (default: 90)")
    add("--resize-val", action="store_true", help="shrink the validation pictures too, which changes their metrics")
    add("--shard-samples", type=positive_int, default=SHARD_SAMPLES, metavar="N", help="(default: %(default)s)")
    add("-j", "--workers", type=positive_int, default=_cores(), metavar="N", help="processes (default: one a core)")
    add = parser.add_argument_group("as for training").add_argument
    add("--train-labels", "--train_labels", type=path, metavar="FILE")
    add("--val-labels", "--val_labels", type=path, metavar="FILE")
    add("--label-key", "--label_key", metavar="KEY", help="also the label's column in parquet files")
    add("--file-key", "--file_key", metavar="KEY", help="also the image's column in parquet files")
    add("--val-split", "--val_split", type=fraction, metavar="P", help="write these images as the validation split")
    add("--split-seed", "--split_seed", type=int, default=0, metavar="N")
    args = parser.parse_args(argv)
    if not args.short_side and (args.quality or args.resize_val):
        parser.error("without --short-side the pictures are copied, so --quality and --resize-val do nothing")
    if (args.quality or 0) > 100:
        parser.error("--quality is at most 100")
    if args.val_split and args.val_labels:
        parser.error("--val-split and --val-labels both choose the validation images: give one")
    with running_tool(), open_console(is_main=True):
        try:
            _pack(args)
        except KeyboardInterrupt:
            log.info("Stopped. Run the command again to go on.")
            raise


def _pack(args: argparse.Namespace) -> None:
    out = args.out
    if inside := next((data for data in args.data if data.resolve() in (out.resolve(), *out.resolve().parents)), None):
        raise UserError(f"{out} lies in the data, {inside}, which is never written to. Choose a folder outside it.")
    classes, sources = _open_sources(args)
    quality = (args.quality or 90) if args.short_side else None
    shards: list[Shard] = []
    splits = {}
    for split, source in sources.items():
        name, order = _SPLIT_NAMES[split], _shuffled(source)
        parts = np.split(order, range(args.shard_samples, len(order), args.shard_samples))
        files = [f"{name}-{number:0{max(4, len(str(len(parts))))}}.tar" for number in range(len(parts))]
        short_side = args.short_side if split == "train" or args.resize_val else None
        for file, part in zip(files, parts, strict=True):
            first_row = shards[-1].first_row + len(shards[-1].samples) if shards else 0
            shards.append(Shard(out / file, split, part, first_row, short_side, quality))
        splits[name] = {
            "name": name,
            "num_samples": len(order),
            "filenames": files,
            "shard_lengths": [*map(len, parts)],
        }
        if split == "val" and (left_out := getattr(source, "left_out", 0)):  # a score on the pack lacks them too
            splits[name]["left_out"] = left_out
    # Copying a pack does not make its pictures larger again.
    earlier = (getattr(sources.get("train"), "pack", None) or {}).get("short_side")
    settings = {
        "short_side": min(filter(None, (args.short_side, earlier)), default=None),
        "quality": quality,
        "resize_val": args.resize_val,
        "sources": {split: source.fingerprint() for split, source in sources.items()},
    }
    with _pack_folder(out, {"splits": splits, "classes": classes, "pack": settings}):
        bad = _write_shards(shards, sources, args.workers)
    if bad:
        log.warning(f"{len(bad):,} bad file(s) stay bad in the pack, and training passes over them: {first_few(bad)}.")
    counts = " and ".join(f"{split['num_samples']:,} {name}" for name, split in splits.items())
    size = sum(shard.file.stat().st_size for shard in shards) / 1e6
    log.info(f"{out} holds {counts} images of {len(classes):,} classes, in {len(shards):,} shard(s) of {size:,.1f} MB.")


def _open_sources(args: argparse.Namespace) -> tuple[list[str], Mapping[str, ImageSource]]:
    keys = {"label_key": args.label_key, "file_key": args.file_key}
    validation = Validation(args.val_labels, args.val_split, args.split_seed, train_labels=args.train_labels, **keys)
    if files := find_parquet(layout := find_splits(args.data, validation, World())):
        if validation.is_chosen or validation.train_labels:
            raise UserError(
                "Parquet files bring their own labels and splits. Leave out --train-labels, --val-labels and "
                "--val-split; training can hold images out of the pack."
            )
        return open_parquet(files, **keys)
    classes, train, val = open_splits(args.data, validation, World(), train=None, val=None, layout=layout)
    return classes, {split: source for split, source in {"train": train, "val": val}.items() if source}


def _shuffled(source: ImageSource) -> np.ndarray:
    """For readers that stream, and shuffle only within a buffer. A parquet row group stays together."""
    samples = np.arange(len(source.labels))
    groups = getattr(source, "row_groups", samples)
    return np.lexsort([random_bits(derive(Stream.ORDER, level), keys) for level, keys in enumerate((samples, groups))])


@contextmanager
def _pack_folder(out: Path, info: dict[str, Any]) -> Iterator[None]:
    """`info` lies there under another name from the start, and gets its real one when all shards are whole."""
    unfinished, finished = out / UNFINISHED_PACK_INFO, out / PACK_INFO
    lock = None
    try:
        out.mkdir(parents=True, exist_ok=True)
        _lock(lock := os.open(out, os.O_RDONLY), out)
        if record := next(filter(os.path.exists, (finished, unfinished)), None):
            _require_same(record, info)
        elif others := [name for name in visible_names(out) if name != unfinished.name + TEMPORARY_SUFFIX]:
            raise UserError(
                f"{out} holds other files: {first_few(others)}. Give the pack a new folder, as the last path."
            )
        else:
            with whole_file(unfinished) as file:
                file.write(json.dumps(info, indent=1).encode())
        yield
        if record != finished:
            unfinished.replace(finished)
            sync(out)
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror or error}. Free some space or choose a writable folder, and run "
            "the command again. Finished shards are kept."
        ) from error
    finally:
        if lock is not None:
            os.close(lock)


def _lock(folder: int, out: Path) -> None:
    deadline = time.monotonic() + 2  # the workers of a killed pack take a moment to end
    while True:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(f"Another pack is writing to {out}. Wait for it, or choose another folder.") from None
            time.sleep(0.05)
        except OSError:  # many cluster disks have no locks
            return None


def _require_same(record: Path, info: dict[str, Any]) -> None:
    try:
        old = json.loads(record.read_bytes())
        changed = [name for name, value in info["pack"].items() if old["pack"][name] != value]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{record} is not of a pack. Give the pack a new folder, as the last path.") from None
    if old != info:
        flags = [
            f"--{name.replace('_', '-')} was {old['pack'][name] or 'unset'}" for name in changed if name != "sources"
        ]
        how = f"other settings ({', '.join(flags)})" if flags else "other data, labels or --shard-samples"
        raise UserError(f"{record.parent} holds a pack with {how}. Remove it, or choose another folder.")


def _write_shards(shards: list[Shard], sources: Mapping[str, ImageSource], workers: int) -> list[str]:
    log.info(f"Writing {len(shards):,} shard(s) with {(workers := min(workers, len(shards)))} process(es).")
    bad: list[str] = []
    kept, progress = 0, Throttle()
    others = set(multiprocessing.active_children())
    for source in sources.values():
        origin(source, 0, b"", "")  # which hashes all names, once for all workers
    # Forked, so that all share one copy of the index.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (sources,)) as pool:
        try:
            with _interrupt_deferred():
                futures = [pool.submit(_write, shard) for shard in shards]
            for done, future in enumerate(as_completed(futures), 1):
                if (found := future.result()) is None:
                    kept += 1
                else:
                    bad += found
                if progress.is_due():
                    left = format_duration(progress.elapsed / done * (len(shards) - done))
                    log.info(f"{done:,} of {len(shards):,} shards, {left} left", extra=PROGRESS)
        except BaseException as error:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()  # or the pool would first write all the other shards
            if isinstance(error, BrokenProcessPool | MemoryError):
                raise UserError(
                    "A worker has died, most likely for lack of memory. Run it again with a lower -j."
                ) from None
            raise
    if kept:
        log.info(f"{kept:,} of {len(shards):,} shards were finished already.")
    return sorted(bad)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Python's handlers around a fork would swallow a Ctrl-C."""
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)


def _start_worker(sources: Mapping[str, ImageSource]) -> None:
    global _sources
    _sources = sources
    die_with_parent(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C


def _write(shard: Shard) -> list[str] | None:
    """The bad files, or None if the shard is there already."""
    source = _sources[shard.split]
    return None if is_current(shard, source) else write_shard(shard, source)


def _cores() -> int:
    """Those that a scheduler has given to this job."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """`durable_file`, but a failure to write stays an `OSError`: its message speaks of runs and checkpoints."""
    try:
        with durable_file(path) as file:
            yield file
    except UserError as error:
        raise (error.__cause__ if isinstance(error.__cause__, OSError) else error) from None


def is_current(shard: Shard, source: ImageSource) -> bool:
    """Whether it is whole, and made of the pictures as they are now. One with a bad file is always written again."""
    with suppress(OSError, UserError):
        rows = np.fromfile(shard.file.with_name(ORIGINS), ORIGIN, len(shard.samples), offset=_offset(shard))
        if len(rows) == len(list_tar(Tar(0, shard.file), None).labels) == len(shard.samples):
            pairs = zip(shard.samples.tolist(), rows.tolist(), strict=True)
            return all(origin(source, one, _read(source, one)[0], "")[1:] == row[1:] for one, row in pairs)
    return False


def write_shard(shard: Shard, source: ImageSource) -> list[str]:
    """Returns the bad files that it met. They keep their places, so that the samples keep their numbers."""
    bad, rows, width = [], [], len(str(len(source.labels)))  # keys of one width sort as their numbers do
    shard.file.unlink(missing_ok=True)  # or after a kill, the new origins could vouch for it
    with whole_file(shard.file) as file, tarfile.open(fileobj=file, mode="w:", format=tarfile.USTAR_FORMAT) as tar:
        for sample in shard.samples.tolist():
            original, fault = _read(source, sample)
            content, fault = (original, fault) if fault else _picture(shard, original)
            bad += [f"{source.path(sample)} ({fault})"] if fault else []
            names = [f"{sample:0{width}}.{suffix}" for suffix in ("cls", _suffix(content, source.path(sample)))]
            for name, data in zip(names, (b"%d" % source.labels[sample], content), strict=True):
                header = tarfile.TarInfo(name)  # its time and owner are 0
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
            row = origin(source, sample, original, f"{shard.file.name.rpartition('-')[0]}/{names[1]}")
            rows.append((0, 0, 0) if fault else row)
        with open(os.open(shard.file.with_name(ORIGINS), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as origins:
            origins.seek(_offset(shard))
            origins.write(np.array(rows, ORIGIN).tobytes())
    return bad


def _offset(shard: Shard) -> int:
    return shard.first_row * ORIGIN.itemsize


def _read(source: ImageSource, sample: int) -> tuple[bytes, str]:
    try:
        return source.read(sample), ""
    except ValueError as error:  # a broken link, or a file over the limit
        return b"", reason_of(error)
    except OSError as error:
        raise UserError(
            f"Cannot read the image {source.path(sample)}: {reason_of(error)}. Mend that, and run the command again."
        ) from None


def _picture(shard: Shard, content: bytes) -> tuple[bytes, str]:
    if not (shard.short_side and shard.quality):
        return content, ""
    try:
        return shrunk(content, shard.short_side, shard.quality) or content, ""
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many kinds
        return content, reason_of(error)


def _suffix(content: bytes, path: object) -> str:
    """timm looks for these three, and Pillow goes by the content. ImageNet's one PNG is named .JPEG, and stays so."""
    if str(path).lower().endswith((".jpg", ".jpeg")):
        return "jpg"
    return "png" if content.startswith(b"\x89PNG") else "webp" if content[8:12] == b"WEBP" else "jpg"


def shrunk(content: bytes, short_side: int, quality: int) -> bytes | None:
    """A JPEG file, or None if the picture is no larger than that. A bad file raises whatever Pillow does."""
    original = Image.open(io.BytesIO(content))
    if (shorter := min(original.size)) <= short_side:
        return None
    # Rounded and filtered as in validation, which at this size then has nothing left to resize.
    width, height = (side * short_side // shorter for side in original.size)
    image = decode_with_pillow(content, at_least=(height, width)).resize((width, height), Image.Resampling.BILINEAR)
    if original.format == "PNG":
        original.load()  # its EXIF may follow the pixels
    exif = Image.Exif()
    if (turn := orientation(original)) > 1:
        exif[ExifTags.Base.Orientation] = turn
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, exif=exif.tobytes() if turn > 1 else b"", comment=b"")
    return file.getvalue()


if __name__ == "__main__":
    main()
