"""--sync: its flags, its table, and the state that goes with it. A new one needs a builder, and a row of `SYNCS`."""

import argparse
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from common.base.distributed import data_parallel
from common.base.errors import UserError
from common.checkpoint.state import Stateful
from common.cli.idle import as_typed, check_built, idle_methods
from common.cli.own_methods import KEYWORDS, attributes_of_optimizer, build_own_sync, check_choice, is_own
from common.cli.parser import BOOL, Parser, non_negative_int, positive_float, positive_int, probability
from common.data.loader import Loader
from common.optim.basic import MovingAverage
from common.optim.precision import DTYPES, Precision
from common.run.loop import Run
from common.sync.all_reduce import AllReduce, compression_hook
from common.sync.base import AveragedState, MeanOverRanks, Sync
from common.sync.batch_norm import synchronise_batch_norm

if TYPE_CHECKING:
    from common.sync.gossip import Gossip
    from common.sync.mgwfbp import BucketPlan

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_MIXING = ("push_sum", "overlap", "synch_freq", "graph_type", "peers_per_itr_schedule")
_ROUNDS, _OUTER = ("nprocs_per_node", "comm_dtype", "local_steps"), ("outer_lr", "outer_momentum")


class SyncChoice(NamedTuple):
    title: str  # in the report
    build: Callable[[argparse.Namespace, nn.Module, Run, int], Sync]  # the number is that of an epoch's updates
    flags: tuple[str, ...] = ()  # those of its flags that some other sync has no use for
    defaults: Mapping[str, float] = {}  # of flags that the parser leaves at None


def _wrapper(args: argparse.Namespace, run: Run) -> Callable[..., Any]:
    compiling = {"compile": args.compile, "compile_mode": args.compile_mode}
    return partial(data_parallel, world=run.world, deterministic=args.deterministic, **compiling)


def _all_reduce(args: argparse.Namespace, model: nn.Module, run: Run, updates: int) -> Sync:
    wrap, dtype = _wrapper(args, run), DTYPES[args.comm_dtype]
    if run.world.size == 1 or not _plans_buckets(args):
        cap = args.buckets if isinstance(args.buckets, float) else None
        return AllReduce(model, wrap(model, buckets=cap, hook=compression_hook(dtype)), dtype)
    from common.sync.mgwfbp import MergedAllReduce, gradient_sizes, read_plans

    given = None
    if args.buckets != "auto":
        plans = run.world.from_main(lambda: read_plans(Path(args.buckets).expanduser()))
        if not (given := next((plan for plan in plans if plan.sizes == gradient_sizes(model)), None)):
            raise UserError(
                f"{args.buckets} has no plan for tensors of this model's names and sizes. Give the file of a run "
                "of the same model, or --buckets auto. A run may change --buckets when it continues."
            )
    options: dict[str, Any] = {"deterministic": args.deterministic, "dtype": dtype, "given": given}
    return MergedAllReduce(model, wrap, run.world, announce=partial(_announce, run), **options)


def _powersgd(args: argparse.Namespace, model: nn.Module, run: Run, updates: int) -> Sync:
    from common.sync.powersgd import PowerSGD

    wrap = _wrapper(args, run)
    if run.world.size == 1:
        return AllReduce(model, wrap(model))
    if run.world.device.type == "cpu" and torch.cuda.is_available():
        raise UserError("torch's PowerSGD fails on the CPU while a GPU is visible. Set CUDA_VISIBLE_DEVICES=''.")
    is_wsd = vars(args).get("lr_schedule") == "wsd"
    warmup = args.wsd[0] * args.epochs if is_wsd else vars(args).get("warmup_epochs", 0)
    usual = max(2, math.ceil(updates * max(args.epochs / 10, warmup if warmup < args.epochs else 0)))
    start = args.powersgd_start or run.settle("powersgd_start", usual)
    run.say(f"PowerSGD of rank {args.powersgd_rank} compresses from step {start:,} of {updates * args.epochs:,} on.")
    return PowerSGD(model, wrap, rank=args.powersgd_rank, start=start, seed=args.seed, step=run.progress.global_step)


def _gossip(args: argparse.Namespace, model: nn.Module, run: Run, updates: int) -> Sync:
    from common.sync.gossip import Gossip, Graph

    return _in_groups(Gossip(model, Graph(args.graph_type), **_gossip_options(args)), args, run)


def _local_steps(args: argparse.Namespace, model: nn.Module, run: Run, updates: int) -> Sync:
    from common.sync.gossip import Graph
    from common.sync.local import LocalSteps

    if run.world.size > 1 and (steps := updates * args.epochs) >= args.local_steps:
        run.say(f"--sync {args.sync} averages the ranks' models every {args.local_steps} of the run's {steps:,} steps.")
    graph = Graph(args.graph_type) if args.sync == "slowmo" and args.graph_type != -1 else None
    outer = args.outer_lr, args.outer_momentum
    return _in_groups(LocalSteps(model, args.sync, args.local_steps, *outer, graph, **_gossip_options(args)), args, run)


def _own(args: argparse.Namespace, model: nn.Module, run: Run, updates: int) -> Sync:
    return build_own_sync(args, model, run, _wrapper(args, run))


# The numbers are FairScale's for local SGD and SlowMo, and torchft's and torchtitan's for DiLoCo.
# fmt: off
SYNCS = {
    "allreduce": SyncChoice("all-reduce", _all_reduce, ("sync_bn", "comm_dtype", "buckets")),
    "powersgd": SyncChoice("PowerSGD", _powersgd, ("sync_bn", "powersgd_rank", "powersgd_start")),
    "gossip": SyncChoice("gossip", _gossip, (*_MIXING, "nprocs_per_node", "comm_dtype")),
    "local": SyncChoice("local SGD", _local_steps, _ROUNDS, {"local_steps": 3}),
    "slowmo": SyncChoice("SlowMo", _local_steps, (*_MIXING, *_ROUNDS, *_OUTER),
        {"local_steps": 48, "outer_lr": 1.0, "outer_momentum": 0.5}),
    "diloco": SyncChoice("DiLoCo", _local_steps, (*_ROUNDS, *_OUTER),
        {"local_steps": 20, "outer_lr": 0.7, "outer_momentum": 0.9}),
}
# DiLoCo's are for AdamW. On top of SGD's own momentum, 0.9 overshoots, and the ranks drift far apart in 20 steps.
_DILOCO_AROUND_SGD = {"local_steps": 10, "outer_momentum": 0.5}


def add_sync_flags(parser: Parser) -> None:
    """All that `build_sync` needs, beside `add_run_flags`."""
    parser.checks.append(_check_flags)
    add = parser.group("how the ranks agree", rare=True).add_argument
    add("--sync", default="allreduce", metavar="METHOD",
        help=f"how the ranks share what they learn: {', '.join(SYNCS)}, or your own as FILE.py:NAME")
    add("--sync-args", **KEYWORDS, help="keywords for your own sync, such as share=0.01")
    add("--sync-bn", action="store_true", help="take BatchNorm's statistics over the global batch")
    add("--push-sum", **BOOL, default=True, help="gossip by Stochastic Gradient Push; False is D-PSGD")
    add("--overlap", **BOOL, default=False, help="with --sync gossip, send during the next step")
    add("--synch-freq", type=non_negative_int, default=0, metavar="N",
        help="let gossip take N steps without waiting for a message")
    add("--graph-type", type=int, choices=range(-1, 6), default=5, metavar="G",
        help="gossip's graph: 0 directed exponential, 1 bipartite exponential, 2 directed linear, "
        "3 bipartite linear, 4 ring, 5 n-peer exponential")
    add("--peers-per-itr-schedule", type=non_negative_int, nargs="+", default=[0, 1], metavar="N",
        help="pairs of an epoch and the number of gossip's peers from then on")
    add("--nprocs-per-node", type=positive_int, default=1, metavar="N", help="N ranks all-reduce and gossip as one")
    add("--comm-dtype", choices=DTYPES, default="fp32", help="number format of what the ranks send")
    add("--powersgd-rank", type=positive_int, default=2, metavar="R", help="rank of PowerSGD's two factors")
    add("--powersgd-start", type=positive_int, metavar="N",
        help="steps before PowerSGD compresses (default: the warm-up, and at least a tenth of all)")
    add("--local-steps", type=positive_int, metavar="H",
        help="local steps between two averagings (local: 3, slowmo: 48, diloco: 20, or 10 with SGD)")
    add("--outer-lr", type=positive_float, metavar="F",
        help="rate of the update after local steps (slowmo: 1, diloco: 0.7)")
    add("--outer-momentum", type=probability, metavar="F",
        help="momentum of the update after local steps (slowmo: 0.5, diloco: 0.9, or 0.5 with SGD)")
    add = parser.group("buckets and compiling", may_change=True, rare=True).add_argument
    add("--buckets", type=_buckets, default="default", metavar="HOW",
        help="DDP's buckets: default, auto to plan them from measurements, a size in MiB, or a run's buckets.json")
    add("--compile", action="store_true", help="compile the model with torch.compile")
    add("--compile-mode", choices=COMPILE_MODES, metavar="MODE", help="use torch.compile in this mode: %(choices)s")
# fmt: on


def chosen_sync(name: str) -> SyncChoice | None:
    """It imports nothing. None for a --sync that a script builds by itself."""
    return SyncChoice(name.rpartition(":")[2], _own, ("sync_bn",)) if is_own(name) else SYNCS.get(name)


def flags_of_other_syncs(sync: str) -> set[str]:
    every = {name for choice in SYNCS.values() for name in choice.flags}
    return every.difference(choice.flags) if (choice := chosen_sync(sync)) else set()


def build_sync(
    args: argparse.Namespace, model: nn.Module, run: Run, loader: Loader, batches_per_update: int | None = None
) -> Sync:
    """After the model's layers are final, and before the optimizer. `loader` is the training data's."""
    if not (choice := chosen_sync(args.sync)):
        raise UserError(f"There is no sync {args.sync!r}. Give it as FILE.py:NAME.")
    updates = math.ceil(loader.sampler.steps_per_epoch / (batches_per_update or vars(args).get("accum_steps", 1)))
    if not run.steps_this_launch:
        for name, reason in idle_methods(vars(args), run.world.size, updates * args.epochs).items():
            run.warn(f"{as_typed(name, vars(args))} never acts in this run: {reason}. The report says so.")
    if args.sync_bn:
        synchronise_batch_norm(model, run.world)
    return choice.build(args, model, run, updates)


def register_training(
    run: Run,
    model: nn.Module,
    sync: Sync | None = None,
    ema: AveragedModel | None = None,
    *,
    keep_each_rank: bool = True,
    **followers: Stateful | None,
) -> None:
    """Register the model, and the objects that differ between ranks if its weights do, such as the optimizer.

    Ranks that differ first get the averaged model, and then their own state, where the checkpoint has that.
    """
    objects = {name: owner for name, owner in followers.items() if owner is not None}
    if isinstance(ema, MovingAverage) and "plain average" in run.former_rules:
        ema.warms_up = False
    check_built(run, objects)
    flags = run.settings.flags
    if is_own(str(flags.get("optimizer"))) and isinstance(optimizer := objects.get("optimizer"), torch.optim.Optimizer):
        objects |= attributes_of_optimizer(flags["optimizer"], optimizer, run.world)
    if sync is None or sync.is_replicated:
        run.register(model=model, **({"ema": ema} if ema else {}), **objects)
    else:
        run.register(model=AveragedState(sync, model), **({"ema": MeanOverRanks(ema)} if ema else {}))
        if run.is_resumed and not run.steps_this_launch and not (keep_each_rank and run.has_rank_state):
            run.say("All agents start from the checkpoint's averaged model.")
        if keep_each_rank:
            run.register_per_rank(**({"own_ema": ema} if ema else {}), **objects)
        else:
            run.register(**objects)
    if sync is not None:
        run.log_bytes_of(sync, may_not_count=is_own(str(flags.get("sync"))))
        run.register(**sync.shared_state)
        run.register_per_rank(**(sync.rank_state if keep_each_rank else {}))
        scalers = (owner.scaler if isinstance(owner, Precision) else owner for owner in objects.values())
        sync.loss_scaler = next((s for s in scalers if isinstance(s, torch.amp.GradScaler) and s.is_enabled()), None)


def obstacle_to_plans(args: argparse.Namespace) -> str | None:
    if args.compile or args.compile_mode:
        return "--compile, which cuts its graph by one size of bucket"
    takes_lists = "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel).parameters
    return None if takes_lists else "this torch, whose DDP takes only one size of bucket"


def _check_flags(parser: Parser, args: argparse.Namespace) -> None:
    """Also fills in the defaults that depend on others."""
    check_choice(parser, args, "sync", SYNCS)
    args.compile = args.compile or args.compile_mode is not None
    defaults = dict(SYNCS[args.sync].defaults) if args.sync in SYNCS else {}
    if args.sync == "diloco" and vars(args).get("optimizer") == "sgd":
        defaults |= _DILOCO_AROUND_SGD
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    peer_epochs = args.peers_per_itr_schedule[::2]
    if len(args.peers_per_itr_schedule) % 2 or peer_epochs[0] != 0 or peer_epochs != sorted(set(peer_epochs)):
        parser.error("--peers-per-itr-schedule takes pairs of a rising epoch, from 0, and a number of peers: 0 1 30 2")
    for name in sorted(flags_of_other_syncs(args.sync)):
        owners = " or ".join(sync for sync, choice in SYNCS.items() if name in choice.flags)
        own = ", and your own takes --sync-args" * is_own(args.sync)
        parser.refuse_if_given([name], f"with --sync {args.sync}", f"it is for --sync {owners}{own}")
    if args.sync == "gossip" and args.graph_type == -1:
        parser.error("a --graph-type of -1 goes only with all-reduce and SlowMo: choose one from 0 to 5")
    if args.sync == "slowmo" and args.graph_type == -1:
        parser.refuse_if_given({*_MIXING} - {"graph_type"}, "with --graph-type -1", "that turns gossip off")
    if args.deterministic and args.synch_freq and args.sync != "allreduce":
        parser.warnings.append("With --synch-freq the weights depend on timing, even under --deterministic.")
    if args.sync == "powersgd" and vars(args).get("precision") == "fp16":
        parser.error("--sync powersgd cannot be used with fp16, whose overflows would stay in its errors: use bf16")
    if args.powersgd_start == 1:
        parser.error("--powersgd-start is at least 2, as torch's hook requires")
    if _plans_buckets(args) and (obstacle := obstacle_to_plans(args)):
        parser.error(f"--buckets {args.buckets} cannot be used with {obstacle}: try --buckets 2")
    if args.buckets == "auto" and args.deterministic:
        parser.warnings.append(
            "With three or more ranks the buckets decide the order of summation, and --buckets auto follows timings. "
            "To repeat this run bit for bit, give --buckets its buckets.json."
        )


def _buckets(text: str) -> str | float:
    with suppress(ValueError):
        return positive_float(str(float(text)))
    return text


def _plans_buckets(args: argparse.Namespace) -> bool:
    return args.buckets != "default" and not isinstance(args.buckets, float)


def _gossip_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "overlap": args.overlap,
        "staleness": args.synch_freq,
        "push_sum": args.push_sum,
        "peers": args.peers_per_itr_schedule[1::2],
        "peer_epochs": args.peers_per_itr_schedule[::2],
        "group_size": args.nprocs_per_node,
        "message_dtype": DTYPES[args.comm_dtype],
        "timeout": args.peer_timeout + 5,  # so that the heartbeats, which know better who is silent, speak first
    }


def _in_groups(agents: "Gossip", args: argparse.Namespace, run: Run) -> Sync:
    """The ranks of one agent share their gradients by DDP."""
    group = replace(run.world, size=args.nprocs_per_node)
    agents.module = _wrapper(args, run)(agents.module, world=group, group=agents.group)
    return agents


def _announce(run: Run, plan: "BucketPlan", is_new: bool) -> None:
    from common.sync.mgwfbp import add_plan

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
