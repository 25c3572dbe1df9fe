"""The step of train_gossip.py in each mode against DDP, on four nodes with slow and with unshaped links."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import json
import os
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from benchmarks.harness import ResidentLoader, interleaved_medians, print_hardware, print_ratios, scratch_run, seconds
from common.base.distributed import data_parallel
from common.checkpoint.pacer import SavePolicy
from common.optim.basic import sgd
from common.optim.precision import Precision
from common.run.gossip_csv import AgentCsv
from common.run.loop import Run
from common.sync.gossip import Gossip
from testbed.network import UNSHAPED, run_on_nodes
from train_gossip import train_one_epoch

NODES = 4
WIDTH = 500  # four layers of it have a million parameters
ALL_REDUCE_OVER_COMPUTE = 1.25
STALL_CHANCE, STALL_STEPS = 0.5, 2  # in half of the steps one rank, drawn at random, sleeps for two steps' compute
GOSSIP_MODES: dict[str, dict[str, Any]] = {
    "push": {},
    "overlap": {"overlap": True},
    "overlap_bf16": {"overlap": True, "message_dtype": torch.bfloat16},
    "stale": {"staleness": 3},
}


class StallingLoader(ResidentLoader):
    stall_seconds = 0.0

    def before_step(self) -> None:
        dice = random.Random(len(self.starts))  # the same stalls for every mode
        if dice.random() < STALL_CHANCE and dice.randrange(NODES) == self.sampler.rank:
            time.sleep(self.stall_seconds)


def stepper(mode: str, run: Run, batch_size: int, steps: int, stall_seconds: float = 0) -> Callable[[], float]:
    """A function that takes the script's steps, and returns the seconds for one, without the first and the last."""
    world = run.world
    model: Any = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
    gossip = Gossip(model, **GOSSIP_MODES[mode]) if mode in GOSSIP_MODES else None
    optimizer = sgd(model, 0, 0.9, 1e-4)
    if mode.startswith("ddp"):
        model = data_parallel(model, world)
    if mode == "ddp_fp16":
        model.register_comm_hook(None, fp16_compress_hook)
    loader = StallingLoader(torch.randn(batch_size, WIDTH), steps, world)
    loader.stall_seconds = stall_seconds
    csv = AgentCsv(run.folder.path, mode, world, print_freq=10, untimed_steps=0)
    precision = Precision("fp32", world.device)

    def measure() -> float:
        run.progress.position = 0
        world.barrier()
        train_one_epoch(run, loader, model, optimizer, precision, lambda _: 0.0, csv, gossip)
        if gossip:
            gossip.wait()
        return max(world.gather((loader.starts[-1] - loader.starts[1]) / (steps - 2)))

    return measure


def calibrate(run: Run) -> tuple[int, float]:
    """The batch size at which an all-reduce takes a little longer than the compute, and the all-reduce's seconds."""
    gradients = torch.zeros(4 * WIDTH * (WIDTH + 1))
    all_reduce = interleaved_medians({"": partial(seconds, partial(dist.all_reduce, gradients))}, 3)[""]
    batch_size = 1024
    for _ in range(2):  # the compute is not quite proportional to the batch
        compute = interleaved_medians({"": stepper("none", run, batch_size, 8)}, 2)[""]
        batch_size = run.world.gather(round(batch_size * all_reduce / ALL_REDUCE_OVER_COMPUTE / compute))[0]
    return batch_size, all_reduce


def on_a_node(args: argparse.Namespace) -> None:
    # Nodes would have cores of their own. Left to the scheduler, three can end up on one core while another idles.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(os.environ["RANK"]) % len(cores) :: NODES])
    with scratch_run(device="cpu", saving=SavePolicy(every=0)) as run:
        batch_size, all_reduce = (args.batch_size, 0.0) if args.batch_size else calibrate(run)
        modes = ["ddp", "overlap", "overlap_bf16"] + ["none", "ddp_fp16", "push"] * (args.rate != UNSHAPED)
        times = interleaved_medians({mode: stepper(mode, run, batch_size, args.steps) for mode in modes}, args.rounds)
        if args.rate != UNSHAPED:
            stall = STALL_STEPS * times["none"]
            stalled = {mode: stepper(mode, run, batch_size, args.steps, stall) for mode in ("ddp", "overlap", "stale")}
            times |= {f"stalled_{mode}": took for mode, took in interleaved_medians(stalled, 3).items()}
        if run.world.is_main:
            print(json.dumps({"batch_size": batch_size, "all_reduce": all_reduce, "times": times}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="200mbit", help="of the links, as tc spells it")
    parser.add_argument("--batch-size", type=int, help="sets the compute (default: a little less than an all-reduce)")
    parser.add_argument("--steps", type=int, default=16, help="in one measurement")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if "RANK" in os.environ:
        on_a_node(args)
        return

    print_hardware(torch.device("cpu"))
    result = json.loads(run_on_nodes(__file__, sys.argv[1:], NODES, args.rate))
    unshaped_flags = [*sys.argv[1:], "--rate", UNSHAPED, "--batch-size", result["batch_size"]]
    slow, fast = result["times"], json.loads(run_on_nodes(__file__, unshaped_flags, NODES, UNSHAPED))["times"]
    print(f"Batch {result['batch_size']}; an all-reduce alone takes {1e3 * result['all_reduce']:.0f} ms.")
    for link, times in ((args.rate, slow), (UNSHAPED, fast)):
        print(f"{link}: " + ", ".join(f"{mode} {1e3 * took:.0f} ms" for mode, took in times.items()))
    print_ratios(
        **{f"{mode}_vs_ddp": slow["ddp"] / slow[mode] for mode in ("ddp_fp16", "push", "overlap", "overlap_bf16")},
        overlap_bf16_time_vs_none=slow["overlap_bf16"] / slow["none"],
        **{f"unshaped_{mode}_vs_ddp": fast["ddp"] / fast[mode] for mode in ("overlap", "overlap_bf16")},
        **{f"stalled_{mode}_vs_ddp": slow["stalled_ddp"] / slow[f"stalled_{mode}"] for mode in ("overlap", "stale")},
    )


if __name__ == "__main__":
    main()
