"""The system calls that an epoch makes on the data's files, which is what a network disk charges for. Needs strace."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter

import torch

from benchmarks.harness import print_ratios
from benchmarks.loader import exhaust, write_sources
from benchmarks.stock import stock_loader
from common.base.distributed import World
from common.data.image_data import Validation
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import Feeder
from common.data.pipeline.native import NativeLoader
from common.data.sampler import Sampler
from common.data.sources.splits import open_splits

SIZE, BATCH, WORKERS = 32, 64, 2
MARK = "/now-counting/"


def traced_epochs(scratch: Path) -> None:
    """The first epoch of each loader, after a call that marks its start in the trace."""
    cpu = torch.device("cpu")
    stock = stock_loader(scratch / "folder/train", SIZE, BATCH, WORKERS, cpu)
    loaders = {}
    for name in ("folder", "shards"):
        if source := open_splits([scratch / name], Validation(), World(), val=False).train:
            loaders[name] = NativeLoader(
                Feeder(source, Sampler(len(source.labels), BATCH), Preprocessing(SIZE)), cpu, WORKERS
            )
    os.access(f"{MARK}stock", os.F_OK)
    exhaust(stock)
    for name, loader in loaders.items():
        os.access(f"{MARK}{name}", os.F_OK)
        exhaust(loader.epoch(0))
        loader.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with photos")
    parser.add_argument("--images", type=int, default=1280, help="in the epoch")
    parser.add_argument("--traced", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.traced:
        return traced_epochs(args.data)
    if not shutil.which("strace"):
        raise SystemExit("error: this benchmark needs strace. Install it.")
    calls: dict[str, Counter[str]] = {}
    with tempfile.TemporaryDirectory() as scratch, tempfile.NamedTemporaryFile("r") as trace:
        write_sources(args.data, Path(scratch), args.images)
        strace = ["strace", "-f", "-y", "--seccomp-bpf", "-e", "trace=%file,%desc", "-o", trace.name]
        subprocess.run([*strace, sys.executable, __file__, "--traced", "--data", scratch], check=True)
        counter: Counter[str] = Counter()
        for line in trace:
            if mark := re.search(rf"{MARK}(\w+)", line):
                counter = calls[mark[1]] = Counter()
            elif scratch in line and (call := re.match(r"\d+ +(\w+)\(", line)):
                counter[call[1]] += 1
    for name, counter in calls.items():
        print(f"{name:7} {counter.total():7,} calls:", ", ".join(f"{n:,} {call}" for call, n in counter.most_common()))
    return print_ratios(**{f"{name}_calls_per_image": counter.total() / args.images for name, counter in calls.items()})


if __name__ == "__main__":
    main()
