"""Time and memory of the index of a folder or of tar files, up to ImageNet's 1.28 million files."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import partial

from benchmarks.harness import interleaved_medians, memory_mb, print_ratios, seconds
from benchmarks.tar_index import LAYOUTS, measure_tars
from common.data.sampler import Sampler
from common.data.sources.index import load_index

FILES_PER_CLASS = 1281
QUARTERS = (1, 2, 4)


def write_classes(folder: Path, count: int) -> None:
    for label in range(count):
        name = f"n{label:08}"
        (folder / name).mkdir(parents=True)
        first = folder / name / f"{name}_0.JPEG"
        first.touch()
        for number in range(1, FILES_PER_CLASS):
            os.link(first, folder / name / f"{name}_{number}.JPEG")


def peak_growth_mb(folder: Path) -> float:
    """Scanning, and one epoch's order. It runs in a new process, which has no freed memory to reuse."""
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's peak
    before = memory_mb()
    index = load_index(folder)
    Sampler(len(index), 256).order(0)
    return memory_mb("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--tars", choices=LAYOUTS, help="measure tar files of this layout, and not a folder")
    parser.add_argument("--quarters", type=int, nargs="+", default=QUARTERS, help="the sizes to measure with --tars")
    parser.add_argument("--ranks", type=int, default=1, help="that list the tar files together")
    args = parser.parse_args()
    if args.tars:
        measure_tars(args.tars, args.classes, FILES_PER_CLASS, args.quarters, args.ranks)
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_classes(Path(scratch, "all"), args.classes)
        classes = sorted(Path(scratch, "all").iterdir())
        folders = {quarters: Path(scratch, f"{quarters}-quarters") for quarters in QUARTERS}
        for quarters, folder in folders.items():
            folder.mkdir()
            for target in classes[: args.classes * quarters // 4]:
                (folder / target.name).symlink_to(target)
        time.sleep(2.1)  # a folder that has only just changed is not cached

        def load(folder: Path, *, cached: bool) -> float:
            os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache" if cached else tempfile.mkdtemp(dir=scratch)
            return seconds(lambda: load_index(folder))

        candidates = {str(quarters): partial(load, folder, cached=False) for quarters, folder in folders.items()}
        times = interleaved_medians({**candidates, "cached": partial(load, folders[4], cached=True)}, rounds=3)
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=scratch)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            memory = dict(zip(QUARTERS, pool.map(peak_growth_mb, folders.values(), chunksize=1), strict=True))

    for quarters in QUARTERS:
        files = args.classes * quarters // 4 * FILES_PER_CLASS
        print(f"{files:9,} files: scan {times[str(quarters)]:5.2f} s, peak memory {memory[quarters]:4.0f} MB")
    print(f"From the cache: {times['cached']:.3f} s")
    print_ratios(
        time_at_4x_files=times["4"] / times["1"],
        memory_at_4x_files=memory[4] / memory[1],
        cached_vs_scan=times["cached"] / times["4"],
        peak_mb=memory[4],
    )


if __name__ == "__main__":
    main()
