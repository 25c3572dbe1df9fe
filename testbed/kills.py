"""Kill a job at random moments, and compare what it ends with to an unbroken run."""

import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from common.run.metrics_file import read_metrics
from testbed.jobs import Job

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
