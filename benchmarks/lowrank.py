"""The step of hybrid_resnet50 against that of resnet50: under DDP on a slow link, and in one process."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import (
    ResidentLoader,
    interleaved_medians,
    memory_mb,
    print_hardware,
    print_ratios,
    scratch_run,
    seconds,
)
from common.base.distributed import data_parallel
from common.models.classifiers import build_classifier
from common.models.lowrank import factorize, plan_factorization
from common.models.lowrank_models import NAMED_ARCHITECTURES
from common.optim.basic import sgd
from common.optim.precision import Precision
from common.run.loop import Run
from testbed.network import run_on_nodes
from train_lowrank import train_one_epoch

MODELS = ("resnet50", "hybrid_resnet50")


def stepper(name: str, run: Run, args: argparse.Namespace) -> Callable[[], float]:
    """A function that takes a few of the script's steps, and returns the seconds for one."""
    model = build_classifier("resnet50", 1000, args.image_size)
    images = torch.randn(args.batch_size, 3, args.image_size, args.image_size)
    if name in NAMED_ARCHITECTURES:
        plan, _ = plan_factorization(model, NAMED_ARCHITECTURES[name].factorized, 4, images[:1])
        factorize(model, plan, decompose=False)
    optimizer = sgd(model, 0, 0.9, 1e-4, decay_1d=False)
    loader, wrapped = ResidentLoader(images, args.steps, run.world), data_parallel(model, run.world)
    epoch = partial(train_one_epoch, run, loader, wrapped, optimizer, Precision("fp32", run.world.device), 0.0)

    def measure() -> float:
        run.progress.position = 0
        run.world.barrier()
        return seconds(epoch) / args.steps

    return measure


def step_times(args: argparse.Namespace) -> dict[str, float]:
    with scratch_run(device="cpu") as run:
        return interleaved_medians({name: stepper(name, run, args) for name in MODELS}, args.rounds)


def peak_memory_mb(name: str, args: argparse.Namespace) -> float:
    """Above what the imports take. It runs in a new process."""
    before = memory_mb()
    with scratch_run(device="cpu") as run:
        stepper(name, run, args)()
    return memory_mb("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="500mbit", help="of the link, as tc spells it")
    parser.add_argument("--batch-size", type=int, default=4, help="on each node")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2, help="in one measurement")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if "RANK" in os.environ:
        times = step_times(args)
        if os.environ["RANK"] == "0":
            print(json.dumps(times))
        return

    print_hardware(torch.device("cpu"))
    torch.set_num_threads(1)
    linked = json.loads(run_on_nodes(__file__, sys.argv[1:], 2, args.rate))
    alone = step_times(args)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = {name: pool.apply(peak_memory_mb, (name, args)) for name in MODELS}
    for name in MODELS:
        print(f"{name:16} two nodes {linked[name]:.3f} s, one process {alone[name]:.3f} s, peak {memory[name]:.0f} MB")
    full, low = MODELS
    print_ratios(
        speedup=linked[full] / linked[low],
        one_process_speedup=alone[full] / alone[low],
        memory_vs_full=memory[low] / memory[full],
    )


if __name__ == "__main__":
    main()
