"""Kill each of the four scripts at random moments, rerun it until it ends, and compare with an unbroken run."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import math
import random
import tempfile
from collections import Counter
from itertools import cycle

from benchmarks.harness import print_ratios
from common.tasks.synthetic import WRITERS
from tests.testbed.jobs import Job
from tests.testbed.kills import VARIANTS, differences, flags, run_with_kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    args = parser.parse_args()
    dice, kills, by_script = random.Random(args.seed), Counter[str](), Counter[str]()
    share = math.ceil(args.kills / len(args.variants))  # so that few kills still reach every script
    outcomes: list[list[str]] = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in cycle(args.variants):
            if kills.total() >= args.kills:
                break
            script, _, dataset, ranks = VARIANTS[name]
            data, unbroken, folder = (Path(scratch, part) for part in (dataset, name, f"run{len(outcomes)}"))
            if not data.exists():
                data.mkdir()
                WRITERS[dataset](data)
            arguments = flags(data, name, args.epochs)
            if not unbroken.exists():
                Job(script, [*arguments, "--output-dir", unbroken], ranks).succeed()
            hits = run_with_kills(script, arguments, folder, dice, min(share, args.kills - kills.total()), ranks)
            kills += hits
            by_script[script] += hits.total()
            outcomes.append(differences(folder, unbroken))
            print(f"{script:18} {name:12} {hits.total():2} kills: {', '.join(outcomes[-1]) or 'bit-equal'}", flush=True)
    print(f"{kills.total()} kills in {len(outcomes)} runs: {dict(kills)}, {dict(by_script)}")
    print_ratios(bit_equal_runs=outcomes.count([]) / len(outcomes), kills=kills.total())
    sys.exit(any(outcomes))


if __name__ == "__main__":
    main()
