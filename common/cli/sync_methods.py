"""Checking and building each way of syncing but plain DDP. A run imports this only if it uses one."""

import argparse
import inspect
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common.base.errors import UserError
from common.cli.parser import Parser
from common.optim.precision import DTYPES
from common.run.loop import Run
from common.sync.all_reduce import AllReduce
from common.sync.gossip import Gossip, Graph
from common.sync.local import LocalSteps
from common.sync.mgwfbp import BucketPlan, MergedAllReduce, add_plan, gradient_sizes, read_plans

# FairScale's for local SGD and SlowMo; torchft's and torchtitan's for DiLoCo.
ROUND_DEFAULTS: dict[str, dict[str, float]] = {
    "local": {"local_steps": 3},
    "slowmo": {"local_steps": 48, "outer_lr": 1.0, "outer_momentum": 0.5},
    "diloco": {"local_steps": 20, "outer_lr": 0.7, "outer_momentum": 0.9},
}


def check_method_flags(parser: Parser, args: argparse.Namespace) -> None:
    """Also fills in the defaults that depend on --sync."""
    for name, value in ROUND_DEFAULTS.get(args.sync, {}).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    if args.sync == "gossip" and args.graph_type == -1:
        parser.error("a --graph-type of -1 goes only with all-reduce and SlowMo: choose one from 0 to 5")
    if args.sync == "slowmo" and args.graph_type == -1:
        mixing = ["push_sum", "overlap", "synch_freq", "peers_per_itr_schedule"]
        parser.refuse_if_given(mixing, "with --graph-type -1", "that turns gossip off")
    if args.deterministic and args.synch_freq:
        parser.warnings.append("With --synch-freq the weights depend on timing, even under --deterministic.")
    if args.sync == "powersgd" and args.precision == "fp16":
        parser.error("--sync powersgd cannot be used with fp16, whose overflows would stay in its errors: use bf16")
    if args.powersgd_start == 1:
        parser.error("--powersgd-start is at least 2, as torch's hook requires")
    if args.sync == "allreduce" and (obstacle := obstacle_to_plans(args)):
        parser.error(f"--buckets {args.buckets} cannot be used with {obstacle}: try --buckets 2")
    if args.sync == "allreduce" and args.buckets == "auto" and args.deterministic:
        parser.warnings.append(
            "On over two ranks the buckets decide the order of summation, and --buckets auto follows timings. "
            "To repeat this run bit for bit, give --buckets its buckets.json."
        )


def obstacle_to_plans(args: argparse.Namespace) -> str | None:
    if args.compile or args.compile_mode:
        return "--compile, which cuts its graph by one size of bucket"
    takes_lists = "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel).parameters
    return None if takes_lists else "this torch, whose DDP takes only one size of bucket"


def build_agents(args: argparse.Namespace, model: nn.Module) -> Gossip:
    """Gossip, or local steps with or without it."""
    options = {
        "overlap": args.overlap,
        "staleness": args.synch_freq,
        "push_sum": args.push_sum,
        "peers": args.peers_per_itr_schedule[1::2],
        "peer_epochs": args.peers_per_itr_schedule[::2],
        "group_size": args.nprocs_per_node,
        "message_dtype": DTYPES[args.comm_dtype],
        "timeout": args.peer_timeout + 5,  # so that the heartbeats, which know better who is silent, speak first
    }
    if not args.local_steps:
        return Gossip(model, Graph(args.graph_type), **options)
    graph = Graph(args.graph_type) if args.sync == "slowmo" and args.graph_type != -1 else None
    return LocalSteps(model, args.sync, args.local_steps, args.outer_lr, args.outer_momentum, graph, **options)


def build_powersgd(
    args: argparse.Namespace,
    model: nn.Module,
    wrap: Callable[..., Any],
    run: Run,
    updates_per_epoch: int,
) -> AllReduce:
    from common.sync.powersgd import PowerSGD

    if run.world.device.type == "cpu" and torch.cuda.is_available():
        raise UserError("torch's PowerSGD fails on the CPU while a GPU is visible. Set CUDA_VISIBLE_DEVICES=''.")
    warmup = args.warmup_epochs if args.warmup_epochs < args.epochs else 0
    usual = max(2, math.ceil(updates_per_epoch * max(args.epochs / 10, warmup)))
    start = args.powersgd_start or run.settle("powersgd_start", usual)
    steps = updates_per_epoch * args.epochs
    run.say(f"PowerSGD of rank {args.powersgd_rank} compresses from step {start:,} of {steps:,} on.")
    return PowerSGD(model, wrap, rank=args.powersgd_rank, start=start, seed=args.seed, step=run.progress.global_step)


def build_merged(args: argparse.Namespace, model: nn.Module, wrap: Callable[..., Any], run: Run) -> AllReduce:
    given = None
    if args.buckets != "auto":
        plans = run.world.from_main(lambda: read_plans(Path(args.buckets).expanduser()))
        if not (given := next((plan for plan in plans if plan.sizes == gradient_sizes(model)), None)):
            raise UserError(
                f"{args.buckets} has no plan for tensors of this model's names and sizes. Give the file of a run "
                "of the same model, or --buckets auto. A run may change --buckets when it continues."
            )
    options: dict[str, Any] = {"deterministic": args.deterministic, "dtype": DTYPES[args.comm_dtype]}
    return MergedAllReduce(model, wrap, run.world, given=given, announce=partial(_announce, run), **options)


def _announce(run: Run, plan: BucketPlan, is_new: bool) -> None:
    run.world.from_main(lambda: add_plan(run.folder.buckets, plan))
    if not is_new:
        return
    figures = {"latency_s": plan.latency_s, "seconds_per_byte": plan.seconds_per_byte, "compute_s": plan.compute_s}
    figures |= {"exposed_s": plan.exposed(plan.groups), "default_exposed_s": plan.exposed(None)}
    sizes = {f"bytes_{number}": size for number, size in enumerate(plan.bucket_bytes)}
    default = plan.compute_s + plan.exposed(None)
    words = (
        f"{len(sizes)} in place of DDP's {len(plan.default_groups)}, for a step of "
        f"{1e3 * (plan.compute_s + plan.exposed(plan.groups)):.1f} ms in place of {1e3 * default:.1f}, by prediction"
        if plan.groups
        else "DDP's own, since no others are predicted to gain 2%"
    )
    run.log("buckets", figures | {"buckets": len(sizes)} | sizes, f"Buckets: {words}. The plan is {run.folder.buckets}")
