"""--buckets auto against DDP's own buckets, fixed sizes and MG-WFBP's greedy rule, each beside its prediction.

By default the link is one on which sending takes as long as the backward pass, which is the case that the paper is for.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks.harness import interleaved_medians, print_hardware, print_ratios, scratch_run
from benchmarks.steps import Stepper, answer, ask_nodes, is_a_node
from common.checkpoint.pacing import SavePolicy
from common.models.classifiers import build_image_model
from common.sync.mgwfbp import MIB, Link, add_plan, capped_groups
from tests.testbed.network import UNSHAPED

NODES = 2
# Data set, classes, image size, batch, and the fixed sizes in MiB that do best.
CASES: dict[str, tuple[str, int, int, int, list[float]]] = {
    "resnet110": ("cifar10", 10, 32, 16, [0.5, 1, 2]),
    "resnet50": ("imagenet", 1000, 224, 4, [2, 5, 10]),
}


def greedy_groups(ready: Sequence[float], sizes: Sequence[int], link: Link) -> list[int]:
    """The paper's: the next tensor joins if it is ready less than the latency after the group could start."""
    groups, end, count, waiting = [], 0.0, 0, 0
    for place, (at, size) in enumerate(zip(ready, sizes, strict=True)):
        count, waiting, start = count + 1, waiting + size, max(end, at)
        if place + 1 == len(ready) or ready[place + 1] - start >= link.latency:
            groups.append(count)
            end, count, waiting = start + link.seconds(waiting), 0, 0
    return groups


def on_a_node(args: argparse.Namespace) -> None:
    dataset, classes, size, batch_size, caps = CASES[args.models[0]]
    with scratch_run(device="cpu", saving=SavePolicy(every=0)) as run:

        def stepper(buckets: object) -> Any:
            model = build_image_model(args.models[0], dataset, classes, size)
            return Stepper(f"--buckets {buckets}", model, torch.randn(batch_size, 3, size, size), run, args.steps)

        steppers = {"auto": stepper("auto")}
        steppers["auto"]()
        plan = steppers["auto"].sync.plan
        if args.calibrate:  # each of two nodes sends as many bytes as the gradients have
            answer(run, f"{8e-6 * sum(plan.sizes.values()) / max(plan.ready_s.values()):.0f}mbit")
            return
        groups = {"auto": plan.groups, "default": None, "greedy": greedy_groups(*plan.problem)}
        run.world.from_main(lambda: add_plan(run.folder.path / "greedy.json", replace(plan, groups=groups["greedy"])))
        steppers |= {"default": stepper("default"), "greedy": stepper(run.folder.path / "greedy.json")}
        for cap in caps if args.caps is None else args.caps:
            name = f"{cap:g}_mib"
            groups[name], steppers[name] = capped_groups(plan.problem[1], cap * MIB, cap * MIB), stepper(cap)
        times = interleaved_medians(steppers, args.rounds)
        rows = {
            name: [len(each or plan.default_groups), plan.compute_s + plan.exposed(each), times[name]]
            for name, each in groups.items()
        }
        answer(run, {"link": [plan.latency_s, plan.seconds_per_byte], "compute": plan.compute_s, "rows": rows})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--rate", help="of the link, as tc spells it (default: by the backward pass)")
    parser.add_argument("--caps", type=float, nargs="*", metavar="MIB", help="fixed sizes (default: by the model)")
    parser.add_argument("--steps", type=int, default=1, help="in one measurement")
    parser.add_argument("--rounds", type=int, default=35, help="many short ones, since a machine's speed drifts")
    parser.add_argument("--calibrate", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if is_a_node():
        on_a_node(args)
        return

    print_hardware(torch.device("cpu"))
    ratios = {}
    for model in args.models:
        rate = args.rate or ask_nodes(__file__, NODES, UNSHAPED, ["--models", model, "--calibrate"])
        result = ask_nodes(__file__, NODES, rate, ["--models", model])
        (latency, per_byte), rows = result["link"], result["rows"]
        print(
            f"{model} at {rate}: {1e3 * latency:.2f} ms + {1e9 * per_byte:.1f} ns/B; passes {result['compute']:.3f} s"
        )
        for name, (buckets, predicted, took) in rows.items():
            speeds = f"{rows['default'][2] / took:.2f} of DDP's speed, predicted {rows['default'][1] / predicted:.2f}"
            print(f"  {name:9} {buckets:3} buckets: {1e3 * took:5.0f} ms, predicted {1e3 * predicted:5.0f}; {speeds}")
        suffix = "" if model == args.models[0] else f"_{model}"
        ratios[f"auto_vs_default{suffix}"] = rows["default"][2] / rows["auto"][2]
        ratios[f"predicted_auto_vs_default{suffix}"] = rows["default"][1] / rows["auto"][1]
        ratios[f"greedy_vs_default{suffix}"] = rows["default"][2] / rows["greedy"][2]
        if capped := [took for name, (_, _, took) in rows.items() if name.endswith("mib")]:
            ratios[f"auto_vs_best_cap{suffix}"] = min(capped) / rows["auto"][2]
    print_ratios(**ratios)


if __name__ == "__main__":
    main()
