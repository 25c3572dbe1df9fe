"""The step under each --sync against DDP, torch's best hook and no communication, on four nodes with slow links."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import random
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness import ResidentLoader, interleaved_medians, print_hardware, print_ratios, scratch_run, seconds
from benchmarks.steps import NONE, Stepper, answer, ask_nodes, is_a_node
from common.checkpoint.pacing import SavePolicy
from common.run.loop import Run
from tests.testbed.network import UNSHAPED

NODES = 4
WIDTH = 500  # four layers of it have a million parameters
ALL_REDUCE_OVER_COMPUTE = 1.25
STALL_CHANCE, STALL_STEPS = 0.5, 2  # in half of the steps one rank, drawn at random, sleeps for two steps' compute
MODES = {
    "none": NONE,
    "ddp": "--sync allreduce",
    "ddp_fp16": "--comm-dtype fp16",
    "ddp_bf16": "--comm-dtype bf16",
    "powersgd": "--sync powersgd --powersgd-start 2",
    "push": "--sync gossip",
    "overlap": "--sync gossip --overlap",
    "overlap_bf16": "--sync gossip --overlap --comm-dtype bf16",
    "local": "--sync local",
    "slowmo": "--sync slowmo --overlap --comm-dtype bf16",
    "diloco": "--sync diloco --local-steps 20",
}
HOOKS = ("ddp_fp16", "ddp_bf16", "powersgd")  # torch's own
STALLED_MODES = {name: MODES[name] for name in ("ddp", "overlap")} | {"stale": "--sync gossip --synch-freq 3"}


class StallingLoader(ResidentLoader):
    stall_seconds = 0.0

    def before_step(self) -> None:
        dice = random.Random(len(self.starts))  # the same stalls for every mode
        if dice.random() < STALL_CHANCE and dice.randrange(NODES) == self.sampler.rank:
            time.sleep(self.stall_seconds)


def stepper(flags: str, run: Run, batch_size: int, steps: int) -> Stepper:
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
    return Stepper(flags, model, torch.randn(batch_size, WIDTH), run, steps, StallingLoader)


def calibrate(run: Run) -> tuple[int, float]:
    """The batch size at which an all-reduce takes a little longer than the compute, and the all-reduce's seconds."""
    gradients = torch.zeros(4 * WIDTH * (WIDTH + 1))
    all_reduce = interleaved_medians({"": partial(seconds, partial(dist.all_reduce, gradients))}, 3)[""]
    batch_size = 1024
    for _ in range(2):  # the compute is not quite proportional to the batch
        compute = interleaved_medians({"": stepper(NONE, run, batch_size, 6)}, 2)[""]
        batch_size = run.world.gather(round(batch_size * all_reduce / ALL_REDUCE_OVER_COMPUTE / compute))[0]
    return batch_size, all_reduce


def on_a_node(args: argparse.Namespace) -> None:
    with scratch_run(device="cpu", saving=SavePolicy(every=0)) as run:
        batch_size, all_reduce = (args.batch_size, 0.0) if args.batch_size else calibrate(run)
        measure = partial(stepper, run=run, batch_size=batch_size, steps=args.steps)
        times = interleaved_medians({mode: measure(MODES[mode]) for mode in args.modes}, args.rounds)
        if args.stalls:
            StallingLoader.stall_seconds = STALL_STEPS * times["none"]
            times |= interleaved_medians(
                {f"stalled_{mode}": measure(flags) for mode, flags in STALLED_MODES.items()}, 3
            )
        answer(run, {"batch_size": batch_size, "all_reduce": all_reduce, "times": times})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="200mbit", help=f"of the links, as tc spells it, or {UNSHAPED}")
    parser.add_argument("--batch-size", type=int, help="sets the compute (default: a little less than an all-reduce)")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=[*MODES])
    parser.add_argument("--stalls", action="store_true", help="also measure with ranks that sleep at random")
    parser.add_argument("--steps", type=int, default=12, help="in one measurement, rounded up to whole rounds")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.modes = list(dict.fromkeys(["none", "ddp", *args.modes]))
    if is_a_node():
        on_a_node(args)
        return

    print_hardware(torch.device("cpu"))
    result = ask_nodes(__file__, NODES, args.rate)
    times, ratios = result["times"], {}
    print(f"Batch {result['batch_size']}; an all-reduce alone takes {1e3 * result['all_reduce']:.0f} ms.")
    best_hook = min((times[mode] for mode in HOOKS if mode in times), default=None)
    for mode, took in times.items():
        print(f"{mode:16} {1e3 * took:4.0f} ms")
        if mode.startswith("stalled"):
            ratios[f"{mode}_vs_ddp"] = times["stalled_ddp"] / took
        elif mode != "none":
            ratios |= {f"{mode}_vs_ddp": times["ddp"] / took, f"{mode}_time_vs_none": took / times["none"]}
            ratios |= {f"{mode}_vs_best_hook": best_hook / took} if best_hook else {}
    print_ratios(**ratios)


if __name__ == "__main__":
    main()
