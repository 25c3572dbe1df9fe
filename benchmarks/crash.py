"""Kill train_imagenet.py at random moments, rerun it until it ends, and compare with an unbroken run."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import random
import tempfile
from collections import Counter
from itertools import cycle

from benchmarks.harness import print_ratios
from common.data.sources.synthetic import write_image_folders
from testbed.jobs import Job
from testbed.kills import RANKS, VARIANTS, differences, flags, run_with_kills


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
