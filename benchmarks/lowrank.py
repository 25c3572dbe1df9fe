"""The step of hybrid_resnet50 against that of resnet50: on two links, beside compression, and in one process."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import multiprocessing

import torch

from benchmarks.harness import interleaved_medians, memory_mb, print_hardware, print_ratios, scratch_run
from benchmarks.steps import Stepper, answer, ask_nodes, is_a_node
from common.checkpoint.pacing import SavePolicy
from common.models.classifiers import build_classifier
from common.models.lowrank import factorize, plan_factorization
from common.models.lowrank_models import NAMED_ARCHITECTURES
from common.run.loop import Run

FULL, LOW = "resnet50", "hybrid_resnet50"
ALONE = {"full": (FULL, ""), "low": (LOW, "")}
LINKED = ALONE | {
    "full_fp16": (FULL, "--comm-dtype fp16"),
    "low_fp16": (LOW, "--comm-dtype fp16"),
    "full_powersgd": (FULL, "--sync powersgd --powersgd-start 2"),
}
COMPRESSED = {name: case for name, case in LINKED.items() if name not in ALONE}


def stepper(name: str, flags: str, run: Run, args: argparse.Namespace) -> Stepper:
    model = build_classifier(FULL, 1000, args.image_size)
    images = torch.randn(args.batch_size, 3, args.image_size, args.image_size)
    if name in NAMED_ARCHITECTURES:
        plan, _ = plan_factorization(model, NAMED_ARCHITECTURES[name].factorized, 4, images[:1])
        factorize(model, plan, decompose=False)
    return Stepper(flags, model, images, run, args.steps)


def step_times(cases: dict[str, tuple[str, str]], run: Run, args: argparse.Namespace) -> dict[str, float]:
    return interleaved_medians({name: stepper(*case, run, args) for name, case in cases.items()}, args.rounds)


def peak_memory_mb(name: str, args: argparse.Namespace) -> float:
    """Above what the imports take. It runs in a new process."""
    before = memory_mb()
    with scratch_run(device="cpu", saving=SavePolicy(every=0)) as run:
        stepper(name, "", run, args)()
    return memory_mb("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="500mbit", help="of the link, as tc spells it")
    parser.add_argument("--slow-rate", default="30mbit", help="of a second one, on which the all-reduce dominates")
    parser.add_argument("--only-compressed", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--batch-size", type=int, default=8, help="on each node")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=1, help="in one measurement")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if is_a_node():
        with scratch_run(device="cpu", saving=SavePolicy(every=0)) as run:
            answer(run, step_times(COMPRESSED if args.only_compressed else LINKED, run, args))
        return

    print_hardware(torch.device("cpu"))
    torch.set_num_threads(1)
    linked, slow = ask_nodes(__file__, 2, args.rate), ask_nodes(__file__, 2, args.slow_rate, ["--only-compressed"])
    with scratch_run(device="cpu", saving=SavePolicy(every=0)) as run:
        alone = step_times(ALONE, run, args)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = {name: pool.apply(peak_memory_mb, (model, args)) for name, (model, _) in ALONE.items()}
    for name, took in linked.items():
        own = f", one process {alone[name]:.3f} s, peak {memory[name]:.0f} MB" if name in alone else ""
        own += f", on the slow link {slow[name]:.3f} s" if name in slow else ""
        print(f"{name:14} two nodes {took:.3f} s{own}")
    print_ratios(
        speedup=linked["full"] / linked["low"],
        **{f"{name}_speedup": linked["full"] / linked[name] for name in COMPRESSED},
        fp16_speedup=linked["full_fp16"] / linked["low_fp16"],
        fp16_speedup_slow_link=slow["full_fp16"] / slow["low_fp16"],
        powersgd_speedup_slow_link=slow["full_fp16"] / slow["full_powersgd"],
        one_process_speedup=alone["full"] / alone["low"],
        memory_vs_full=memory["low"] / memory["full"],
    )


if __name__ == "__main__":
    main()
