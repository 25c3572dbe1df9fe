"""Kill a job at random moments, and compare what it ends with to an unbroken run."""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from common.run.meters import read_metrics
from tests.testbed.jobs import Job

RANKS = 3


class Variant(NamedTuple):
    script: str
    flags: str
    dataset: str = "imagenet"
    ranks: int = RANKS


_TINY = "-a tiny --image-size 32"
VARIANTS = {
    "native": Variant("train_imagenet.py", f"{_TINY} --lr 0.5"),
    "low rank": Variant("train_lowrank.py", f"{_TINY} -j 0 --lr 0.05 -b 75 --factorize 3 6 --fr-warmup-epoch 1"),
    "overlap": Variant("train_gossip.py", f"{_TINY} -j 0 --lr 0.2 --overlap --comm-dtype bf16"),
    "K-FAC": Variant(
        "trainer_multi.py", f"{_TINY} -j 0 --optimizer kfac --damping 0.1 --kfac-cov-update-freq 2 --kfac-update-freq 5"
    ),
    "text": Variant("trainer_multi.py", "--hidden-size 32 --num-steps 35 --lr 2 --momentum 0.9", "ptb"),
    "dali": Variant("train_imagenet.py", f"{_TINY} --lr 0.5 --dali"),
    "groups": Variant("train_gossip.py", f"{_TINY} -j 0 --lr 0.2 --overlap --nprocs-per-node 2", ranks=4),
    "mL-BFGS": Variant("trainer_multi.py", f"{_TINY} -j 0 --optimizer slimblock --update-freq 3 --hist-sz 2"),
    "PowerSGD": Variant(
        "train_lowrank.py", f"{_TINY} -j 0 --lr 0.05 -b 75 --factorize 3 6 --fr-warmup-epoch 1 --sync powersgd"
    ),
    "SlowMo": Variant("train_gossip.py", f"{_TINY} -j 0 --lr 0.2 --sync slowmo --local-steps 5 --overlap"),
    "native fp16": Variant("train_imagenet.py", f"{_TINY} --lr 0.5 --precision fp16"),
    "dali fp16": Variant("train_imagenet.py", f"{_TINY} --lr 0.5 --dali --precision fp16"),
}


def flags(data: Path, variant: str, epochs: int) -> list[object]:
    # 640 samples in batches of 3 x 25 end in a short batch that the ranks share unequally.
    sizes = ["--dataset", VARIANTS[variant].dataset, "-b", 25, "-j", 1, "--epochs", epochs, "--chk-freq", 2, "-p", 1]
    return ["--data", data, "--device", "cpu", "--deterministic", *sizes, *VARIANTS[variant].flags.split()]


def kill_once(job: Job, folder: Path, dice: random.Random) -> str | None:
    """Returns what the kill hit, or None if the job finished first."""
    moment = dice.choice(["start-up", "any", "any", "write", "write"])
    # Counting steps, not seconds, spreads the kills over a run alike on any machine.
    steps, ends_with_epoch, started = dice.randint(1, 6), dice.random() < 0.5, time.monotonic()
    delay = dice.uniform(0, 1.0 if moment == "start-up" else 0.04)

    def is_time() -> bool:
        output = job.output
        if moment == "start-up":
            return "Epoch " in output or time.monotonic() > started + delay
        # After a validation come best.pt, the epoch's checkpoint, and perhaps the switch to low rank.
        return output.count("Epoch ") >= steps or (ends_with_epoch and "Validation " in output)

    job.wait_until(is_time)
    time.sleep(0 if moment == "start-up" else delay)

    def unfinished_files() -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in folder.glob("checkpoints/*.tmp")}

    def is_writing() -> bool:
        try:
            return any(written > launched for _, written in unfinished_files())
        except FileNotFoundError:
            return False

    launched = time.time_ns() - 10**8
    while moment == "write" and job.is_running and not is_writing():
        os.sched_yield()  # a write takes about a millisecond, which a sleep could miss
    if not job.is_running:
        return None
    # The survivors of a single kill must end by themselves. Before they have met, only a launcher can end them.
    job.send(signal.SIGKILL, dice.randrange(len(job.processes)) if moment == "any" and dice.random() < 0.3 else None)
    if -signal.SIGKILL not in job.wait():
        return None
    if is_writing():
        return "mid-write"
    last_step, last_validation = (job.output.rfind(words) for words in ("Epoch ", "Validation "))
    return "between epochs" if last_validation > last_step else "start-up" if last_step < 0 else "training"


def run_with_kills(
    script: str, arguments: Sequence[object], folder: Path, dice: random.Random, most: int, ranks: int = RANKS
) -> Counter[str]:
    kills: Counter[str] = Counter()
    while True:
        job = Job(script, [*arguments, "--output-dir", folder], ranks)
        hit = kill_once(job, folder, dice) if kills.total() < most else None
        if hit is None:
            job.succeed()
            return kills
        kills[hit] += 1


def differences(folder: Path, unbroken: Path) -> list[str]:
    """Empty if the weights are bit-equal and metrics.jsonl has the same steps, epochs and switch, with equal losses."""

    def history(run: Path) -> list[tuple[object, ...]]:
        lines = [line for line in read_metrics(run / "metrics.jsonl") if line["event"] in ("train", "val", "switch")]
        return [(line["event"], line["epoch"], line["global_step"], line.get("loss")) for line in lines]

    found = [] if history(folder) == history(unbroken) else ["metrics.jsonl"]
    for name in ("weights.pt", "best.pt"):
        ours, theirs = torch.load(folder / name), torch.load(unbroken / name)
        found += [f"{name}: {key}" for key in theirs if not torch.equal(ours[key], theirs[key])]
    return found
