"""Time and memory of the index of tar files, for `index.py --tars`. The images in them are empty."""

import json
import os
import tarfile
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.harness import memory_mb, print_ratios
from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.data.image_data import Validation
from common.data.sampler import Sampler
from common.data.sources.splits import open_splits
from tests.testbed.jobs import Job

LAYOUTS = ("tar-of-tars", "folders", "pack")
_STEP = 7919  # a prime, whose multiples shuffle the names as they are shuffled in real files


def measure_tars(layout: str, classes: int, per_class: int, quarters: Sequence[int], ranks: int) -> None:
    results = {}
    for quarter in quarters:
        with tempfile.TemporaryDirectory() as scratch:
            count = classes * quarter // 4
            _write(Path(scratch, "data"), layout, count, per_class)
            time.sleep(2.1)  # a file that has only just changed is not cached
            os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
            for launch in ("listed", "cached"):
                Job(_open, [Path(scratch)], ranks).succeed(timeout=1800)
                readings = [json.loads(file.read_text()) for file in Path(scratch).glob("rank*.json")]
                took, memory = results[launch, quarter] = [*map(max, zip(*readings, strict=True))]
                print(
                    f"{count * per_class:9,} samples, {launch}: {took:6.2f} s, peak memory {memory:4.0f} MB", flush=True
                )
    (first_s, first_mb), (last_s, last_mb) = (results["listed", quarter] for quarter in (min(quarters), max(quarters)))
    growth = max(quarters) // min(quarters)
    print_ratios(
        **{f"time_at_{growth}x_samples": last_s / first_s, f"memory_at_{growth}x_samples": last_mb / first_mb},
        cached_vs_listed=results["cached", max(quarters)][0] / last_s,
        peak_mb=max(memory for _, memory in results.values()),
    )


def _open(scratch: Path) -> None:
    """Listing, and one epoch's order."""
    with join_world(detect_launch(), torch.device("cpu")) as world:
        Path("/proc/self/clear_refs").write_text("5")  # restarts this process's peak
        before, started = memory_mb(), time.perf_counter()
        train = open_splits([scratch / "data"], Validation(), world, val=False).train
        took = time.perf_counter() - started
        assert train
        Sampler(len(train.labels), 256).order(0)
        (scratch / f"rank{world.rank}.json").write_text(json.dumps([took, memory_mb("VmHWM") - before]))


def _write(folder: Path, layout: str, classes: int, per_class: int) -> None:
    folder.mkdir()
    if layout == "pack":
        files = [f"train-{number:04}.tar" for number in range(classes)]
        for number, file in enumerate(files):
            keys = [(number * per_class + place) * _STEP % (classes * per_class) for place in range(per_class)]
            members = (_member(f"{key:07}.cls", b"%d" % (key // per_class)) + _member(f"{key:07}.jpg") for key in keys)
            (folder / file).write_bytes(b"".join(members) + bytes(1024))
        info = {"splits": {"train": {"filenames": files}}, "pack": {"short_side": None}}
        (folder / "_info.json").write_text(json.dumps(info))
        return
    with (folder / "train.tar").open("wb") as tar:
        for label in range(classes):
            name = f"n{label * _STEP % classes:08}"
            prefix = f"train/{name}/" if layout == "folders" else ""
            images = b"".join(_member(f"{prefix}{name}_{place * _STEP % per_class}.JPEG") for place in range(per_class))
            tar.write(images if layout == "folders" else _member(f"{name}.tar", images + bytes(1024)))
        tar.write(bytes(1024))


def _member(name: str, content: bytes = b"") -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)
