"""Each method of a plan trains on nodes with slow links: its loss, its bytes and its seconds, against the first one's.

These are whole runs of the plan's script, at the centre of each axis. The seconds are the run's own, from its first
step to the end of its last validation. The nodes are network namespaces, which need root.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import tempfile
from itertools import dropwhile
from statistics import median

import torch

from benchmarks.harness import print_hardware, print_ratios
from common.base.signals import running_tool
from common.tools.plan import Method, Plan, read_plan
from common.tools.runs import RunRecord, read_runs
from tests.testbed.network import run_on_nodes

BURST = "8kb"  # so that the small messages of a compressor take their time too


def train(options: argparse.Namespace, plan: Plan, method: Method, seed: int) -> RunRecord:
    words = [*plan.run, *method.words_at((0,) * len(method.axes))]
    if not (command := list(dropwhile(lambda word: not word.endswith(".py"), words))):
        raise SystemExit(f"error: the line `run` of {options.plan} names no script. Give one, as a file FILE.py.")
    script, *flags = command
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--seed", str(seed), "--device", "cpu", "--output-dir", folder]
        run_on_nodes(script, flags, options.nodes, options.rate, BURST)
        (run,) = read_runs([Path(folder)])
    if not run.events("val"):
        raise SystemExit(f"error: {method.name} has no score to compare. Give its run validation data.")
    print(f"{method.name}, seed {seed}: {run.metric} {run.last_score:.4g} after {seconds_of(run):.1f} s", flush=True)
    return run


def seconds_of(run: RunRecord) -> float:
    return run.events("val")[-1]["elapsed"]


def compare(runs: dict[str, list[RunRecord]]) -> dict[str, float]:
    """Only a method whose median score is as good as the first one's has a ratio."""
    scores = {name: median(run.last_score for run in seeds) for name, seeds in runs.items()}
    times = {name: median(map(seconds_of, seeds)) for name, seeds in runs.items()}
    baseline, ratios = next(iter(runs)), {}
    for name, (run, *_) in runs.items():
        has_reached = run.sign * scores[name] >= run.sign * scores[baseline]
        if has_reached and name != baseline:
            ratios[f"{name}_seconds_vs_{baseline}"] = times[name] / times[baseline]
        print(
            f"{name:16} {run.events('val')[-1]['global_step']:5} steps, {run.metric} {scores[name]:.4g}, "
            f"{run.bytes_sent / 1e6:6.1f} MB, {times[name]:6.1f} s{'' if has_reached else f', short of {baseline}'}"
        )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--plan", type=Path, default=Path("examples/syncs.plan"), help="its first method is the baseline")
    add("--nodes", type=int, default=4, help="with one rank each, in place of the plan's launcher")
    add("--rate", default="20mbit", help="of the links, as tc spells it")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3], help="a list; each is one round of all methods")
    options = parser.parse_args()
    print_hardware(torch.device("cpu"))
    with running_tool():
        plan = read_plan(options.plan)
        runs: dict[str, list[RunRecord]] = {method.name: [] for method in plan.methods}
        for number, seed in enumerate(options.seeds):
            for method in plan.methods[:: -1 if number % 2 else 1]:
                runs[method.name].append(train(options, plan, method, seed))
        print_ratios(**compare(runs))


if __name__ == "__main__":
    main()
