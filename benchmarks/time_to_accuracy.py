"""ResNet-20 on CIFAR-10 with four ranks under each --sync: accuracy, bytes, and the time to a common accuracy.

Accuracy comes from real runs on loopback, and a step's time from nodes with slow links.
Finished runs in --out are reused.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
from statistics import fmean, stdev
from typing import Any

import torch

from benchmarks.harness import interleaved_medians, print_hardware, print_ratios, scratch_run
from benchmarks.steps import NONE, Stepper, answer, ask_nodes, is_a_node
from common.checkpoint.pacing import SavePolicy
from common.models.classifiers import build_image_model
from common.models.lowrank import factorize, plan_factorization
from common.run.meters import read_metrics
from tests.testbed.jobs import Job

RANKS, BATCH = 4, 32
RECIPE = f"--recipe standard --dataset cifar10 -a resnet20 -b {BATCH} --lr 0.2 --wd 5e-4 --lr-schedule cosine"
WARMUP_EPOCHS, FULL_RANK_EPOCHS, FACTORIZED = 1, 2, "layer3"
GOSSIP = "--sync gossip --overlap --comm-dtype bf16"
METHODS = {
    "allreduce": "--sync allreduce",
    "bf16": "--comm-dtype bf16",
    "powersgd": "--sync powersgd",
    "gossip": GOSSIP,
    "local": "--sync local",
    "slowmo": "--sync slowmo --overlap --comm-dtype bf16",
    "diloco": "--sync diloco",
    "lowrank_gossip": GOSSIP,
}
FIRST_STAGES = {"powersgd": "allreduce", "lowrank_gossip": "gossip"}  # until they compress, they step as these do


def train(args: argparse.Namespace, method: str, seed: int) -> list[dict[str, Any]]:
    script, folder = "train_imagenet.py", args.out / f"{method}-{seed}"
    flags = f"{RECIPE} {METHODS[method]} --seed {seed} --epochs {args.epochs} --warmup-epochs {WARMUP_EPOCHS} -p 1"
    flags += f" --image-size {args.image_size} --channels-last --device cpu"
    if method.startswith("lowrank"):
        script, flags = "train_lowrank.py", f"{flags} --factorize {FACTORIZED} --fr-warmup-epoch {FULL_RANK_EPOCHS}"
    if not (folder / "weights.pt").exists():
        Job(script, [*flags.split(), "--data", args.data, "--output-dir", folder], RANKS).succeed(timeout=10**5)
    return read_metrics(folder / "metrics.jsonl")


def time_steps(args: argparse.Namespace) -> None:
    with scratch_run(device="cpu", saving=SavePolicy(every=0)) as run:
        images = torch.randn(BATCH, 3, args.image_size, args.image_size).contiguous(memory_format=torch.channels_last)
        steppers = {}
        for method, flags in {**METHODS, "powersgd": "--sync powersgd --powersgd-start 2", NONE: NONE}.items():
            model: Any = build_image_model("resnet20", "cifar10", 10, args.image_size)
            if method.startswith("lowrank"):
                factorize(model, plan_factorization(model, [FACTORIZED], 4, images[:1])[0], decompose=False)
            steppers[method] = Stepper(flags, model.to(memory_format=torch.channels_last), images, run, steps=6)
        answer(run, interleaved_medians(steppers, args.rounds))


def clock(method: str, lines: list[dict[str, Any]], step_seconds: dict[str, float]) -> list[float]:
    """The seconds of training on the slow link before each validation."""
    first_bytes = next(line["bytes_sent"] for line in lines if line["event"] == "train")
    times, seconds = [], 0.0
    for line in lines:
        if line["event"] == "train":
            seconds += step_seconds[FIRST_STAGES.get(method, method) if line["bytes_sent"] == first_bytes else method]
        elif line["event"] == "val":
            times.append(seconds)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-10, as for --dataset cifar10")
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_accuracy"))
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rate", default="20mbit", help="of the links, as tc spells it")
    parser.add_argument("--rounds", type=int, default=3, help="for the step times")
    args = parser.parse_args()
    if is_a_node():
        time_steps(args)
        return

    print_hardware(torch.device("cpu"))
    runs: dict[str, list[list[dict[str, Any]]]] = {method: [] for method in METHODS}
    for seed in args.seeds:
        for method in METHODS:
            runs[method].append(train(args, method, seed))
    step_seconds = ask_nodes(__file__, RANKS, args.rate)
    top1 = {
        method: [[line["top1"] for line in lines if line["event"] == "val"] for lines in seeds]
        for method, seeds in runs.items()
    }
    goal = fmean(curve[-1] for curve in top1["allreduce"]) - 1
    print(f"Goal: {goal:.1f}, a point below all-reduce. A step without communication: {step_seconds[NONE]:.3f} s.")
    to_goal, ratios = {}, {}
    for method, curves in top1.items():
        finals, times = [curve[-1] for curve in curves], clock(method, runs[method][0], step_seconds)
        reached = [at for at, *scores in zip(times, *curves, strict=True) if fmean(scores) >= goal]
        to_goal[method], sent = min(reached, default=None), sum(line.get("bytes_sent", 0) for line in runs[method][0])
        print(
            f"{method:15} top-1 {fmean(finals):.1f} ± {stdev(finals) if len(finals) > 1 else 0:.1f}, "
            f"{sent / 1e6:6.1f} MB, step {step_seconds[method]:.3f} s, all {times[-1]:4.0f} s, "
            f"to the goal {to_goal[method] or float('inf'):4.0f} s"
        )
        ratios[f"{method}_top1_vs_allreduce"] = fmean(finals) - goal - 1
        if (own := to_goal[method]) and (baseline := to_goal["allreduce"]):
            ratios[f"{method}_time_vs_allreduce"] = own / baseline
    print_ratios(**ratios)


if __name__ == "__main__":
    main()
