"""Kill train_imagenet.py at random moments, rerun it until it ends, and compare with an unbroken run."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from itertools import cycle

import torch

from benchmarks.harness import print_ratios
from benchmarks.jobs import Job
from common.data.synthetic import write_image_folders
from common.metrics import read_metrics

RANKS = 3
VARIANTS = {
    "native": [],
    "dali": ["--dali"],
    "native fp16": ["--precision", "fp16"],
    "dali fp16": ["--dali", "--precision", "fp16"],
}


def flags(data: Path, variant: str, epochs: int) -> list[object]:
    # 640 samples in batches of 3 x 25 end in a short batch that the ranks share unequally.
    sizes = ["-a", "tiny", "--image-size", 32, "-b", 25, "-j", 1, "--epochs", epochs, "--lr", 0.5]
    return ["--data", data, "--device", "cpu", "--deterministic", *sizes, "--chk-freq", 2, "-p", 1, *VARIANTS[variant]]


def kill_once(job: Job, folder: Path, dice: random.Random) -> str | None:
    """Returns what the kill hit, or None if the job finished first."""
    moment = dice.choice(["start-up", "any", "any", "write", "write"])
    if moment != "start-up":
        job.wait_until(lambda: "Epoch " in job.output)
    time.sleep(dice.uniform(0, 1.0 if moment == "start-up" else 0.5))

    def unfinished_files() -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in folder.glob("checkpoints/*.tmp")}

    def is_writing() -> bool:
        try:
            return any(written > launched for _, written in unfinished_files())
        except FileNotFoundError:
            return False

    launched = time.time_ns() - 10**8
    while moment == "write" and job.is_running and not is_writing():
        pass  # a write takes about a millisecond
    if not job.is_running:
        return None
    # The survivors of a single kill must end by themselves. Before they have met, only a launcher can end them.
    job.send(signal.SIGKILL, dice.randrange(RANKS) if moment == "any" and dice.random() < 0.3 else None)
    if -signal.SIGKILL not in job.wait():
        return None
    return "mid-write" if is_writing() else "start-up" if "Epoch " not in job.output else "training"


def run_with_kills(
    script: str, arguments: Sequence[object], folder: Path, dice: random.Random, most: int
) -> Counter[str]:
    kills: Counter[str] = Counter()
    while True:
        job = Job(script, [*arguments, "--output-dir", folder], RANKS)
        hit = kill_once(job, folder, dice) if kills.total() < most else None
        if hit is None:
            job.succeed()
            return kills
        kills[hit] += 1


def differences(folder: Path, unbroken: Path) -> list[str]:
    """Empty if the weights are bit-equal and metrics.jsonl has the same steps and epochs with the same losses."""

    def history(run: Path) -> list[tuple[object, ...]]:
        lines = [line for line in read_metrics(run / "metrics.jsonl") if line["event"] in ("train", "val")]
        return [(line["event"], line["epoch"], line["global_step"], line["loss"]) for line in lines]

    found = [] if history(folder) == history(unbroken) else ["metrics.jsonl"]
    for name in ("weights.pt", "best.pt"):
        ours, theirs = torch.load(folder / name), torch.load(unbroken / name)
        found += [f"{name}: {key}" for key in theirs if not torch.equal(ours[key], theirs[key])]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, kills = random.Random(args.seed), Counter[str]()
    outcomes: list[list[str]] = []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        write_image_folders(data)
        for variant in cycle(VARIANTS):
            if kills.total() >= args.kills:
                break
            arguments, unbroken = flags(data, variant, args.epochs), Path(scratch, variant)
            if not unbroken.exists():
                Job("train_imagenet.py", [*arguments, "--output-dir", unbroken], RANKS).succeed()
            folder = Path(scratch, f"run{len(outcomes)}")
            hits = run_with_kills("train_imagenet.py", arguments, folder, dice, args.kills - kills.total())
            kills += hits
            outcomes.append(differences(folder, unbroken))
            print(f"{variant:12} {hits.total():2} kills: {', '.join(outcomes[-1]) or 'bit-equal'}", flush=True)
    print(f"{kills.total()} kills in {len(outcomes)} runs: {dict(kills)}")
    print_ratios(bit_equal_runs=outcomes.count([]) / len(outcomes), kills=kills.total())
    sys.exit(any(outcomes))


if __name__ == "__main__":
    main()
