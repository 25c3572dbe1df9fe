"""--sync: its flags, building it, and registering the state that goes with it."""

import argparse
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.base.distributed import data_parallel
from common.base.errors import UserError, first_few
from common.checkpoint.state import Stateful
from common.cli.idle import as_typed, idle_methods
from common.cli.parser import BOOL, Parser, non_negative_int, positive_float, positive_int, probability
from common.data.loader import Loader
from common.optim.precision import DTYPES
from common.run.loop import Run
from common.sync.all_reduce import AllReduce, Sync, compression_hook
from common.sync.batch_norm import synchronise_batch_norm

_MIXING = ("push_sum", "overlap", "synch_freq", "graph_type", "peers_per_itr_schedule")
_ROUNDS = ("nprocs_per_node", "comm_dtype", "local_steps")
GOSSIP_FLAGS = (*_MIXING, "nprocs_per_node", "comm_dtype")
FLAGS_BY_SYNC = {
    "allreduce": ("sync_bn", "comm_dtype", "buckets"),
    "powersgd": ("sync_bn", "powersgd_rank", "powersgd_start"),
    "gossip": GOSSIP_FLAGS,
    "local": _ROUNDS,
    "slowmo": (*_MIXING, *_ROUNDS, "outer_lr", "outer_momentum"),
    "diloco": (*_ROUNDS, "outer_lr", "outer_momentum"),
}


# fmt: off
def add_sync_flags(parser: Parser) -> None:
    add = parser.group("how the ranks agree", rare=True).add_argument
    add("--sync", choices=FLAGS_BY_SYNC, default="allreduce", metavar="METHOD",
        help="how the ranks share what they learn: %(choices)s")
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
        help="local steps between two averagings (local: 3, slowmo: 48, diloco: 20)")
    add("--outer-lr", type=positive_float, metavar="F",
        help="rate of the update after local steps (slowmo: 1, diloco: 0.7)")
    add("--outer-momentum", type=probability, metavar="F",
        help="momentum of the update after local steps (slowmo: 0.5, diloco: 0.9)")
    add = parser.group("ranks and links", may_change=True, rare=True).add_argument
    add("--buckets", type=_buckets, default="default", metavar="HOW",
        help="DDP's buckets: default, auto to plan them from measurements, a size in MiB, or a run's buckets.json")
    add("--global-batch", type=positive_int, metavar="N", help="give each rank a batch of N / ranks, in place of -b")
# fmt: on


def _buckets(text: str) -> str | float:
    with suppress(ValueError):
        return positive_float(str(float(text)))
    return text


def flags_of_other_syncs(sync: str) -> list[str]:
    return [name for names in FLAGS_BY_SYNC.values() for name in names if name not in FLAGS_BY_SYNC.get(sync, names)]


def check_sync_flags(parser: Parser, args: argparse.Namespace) -> None:
    peer_epochs = args.peers_per_itr_schedule[::2]
    if len(args.peers_per_itr_schedule) % 2 or peer_epochs[0] != 0 or peer_epochs != sorted(set(peer_epochs)):
        parser.error("--peers-per-itr-schedule takes pairs of a rising epoch, from 0, and a number of peers: 0 1 30 2")
    for name in flags_of_other_syncs(args.sync):
        owners = " or ".join(sync for sync, names in FLAGS_BY_SYNC.items() if name in names)
        parser.refuse_if_given([name], f"with --sync {args.sync}", f"it is for --sync {owners}")
    if not _is_plain_ddp(args):
        from common.cli.sync_methods import check_method_flags

        check_method_flags(parser, args)


def build_sync(
    args: argparse.Namespace, model: nn.Module, run: Run, loader: Loader, batches_per_update: int | None = None
) -> Sync:
    """After the model's layers are final, and before the optimizer. `loader` is the training data's."""
    world, dtype = run.world, DTYPES[args.comm_dtype]
    wrapping = {"deterministic": args.deterministic, "compile": args.compile, "compile_mode": args.compile_mode}
    wrap: Any = partial(data_parallel, world=world, **wrapping)
    updates_per_epoch = math.ceil(loader.sampler.steps_per_epoch / (batches_per_update or args.accum_steps))
    steps = updates_per_epoch * args.epochs
    for name, reason in idle_methods(vars(args), world.size, steps).items() if not run.steps_this_launch else ():
        run.warn(f"{as_typed(name, vars(args))} never acts in this run: {reason}. The report says so.")
    if args.sync_bn:
        synchronise_batch_norm(model, world)
    if _is_plain_ddp(args):
        cap = None if args.buckets == "default" else args.buckets
        return AllReduce(model, wrap(model, buckets=cap, hook=compression_hook(dtype)), dtype)
    from common.cli import sync_methods

    if args.sync not in ("allreduce", "powersgd"):
        agents = sync_methods.build_agents(args, model)
        if args.local_steps and world.size > 1 and steps >= args.local_steps:
            run.say(
                f"--sync {args.sync} averages the ranks' models every {args.local_steps} of the run's {steps:,} steps."
            )
        agents.module = wrap(model, world=replace(world, size=args.nprocs_per_node), group=agents.group)
        return agents
    if world.size == 1:
        return AllReduce(model, wrap(model))
    if args.sync == "powersgd":
        return sync_methods.build_powersgd(args, model, wrap, run, updates_per_epoch)
    return sync_methods.build_merged(args, model, wrap, run)


def _is_plain_ddp(args: argparse.Namespace) -> bool:
    return args.sync == "allreduce" and (args.buckets == "default" or isinstance(args.buckets, float))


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
    _check_methods(run, ema, objects)
    if sync is not None:
        run.log_bytes_of(sync)
        run.register(**sync.shared_state)
        run.register_per_rank(**(sync.rank_state if keep_each_rank else {}))
    if sync is None or sync.is_replicated:
        run.register(model=model, **({"ema": ema} if ema else {}), **objects)
        return
    from common.sync.all_reduce import AveragedState, MeanOverRanks

    run.register(model=AveragedState(sync, model), **({"ema": MeanOverRanks(ema)} if ema else {}))
    if run.is_resumed and not run.steps_this_launch and not (keep_each_rank and run.has_rank_state):
        run.say("All agents start from the checkpoint's averaged model.")
    if keep_each_rank:
        run.register_per_rank(gossip=sync, **({"own_ema": ema} if ema else {}), **objects)
    else:
        run.register(**objects)


def _check_methods(run: Run, ema: Any, objects: dict[str, Any]) -> None:
    """What only the built objects can tell of a run."""
    if ema and "plain average" in run.former_rules:
        ema.warms_up = False
    groups = getattr(objects.get("optimizer"), "param_groups", ())
    is_slowed = run.settings.flags.get("backbone_lr_factor") not in (None, 1)
    if is_slowed and {group.get("lr_factor") for group in groups} == {1}:
        run.record(has_backbone=False)
        run.warn("--backbone-lr-factor never acts in this run: all that learns is the head. The report says so.")
    if {group.get("muon") for group in groups} == {False}:
        run.record(has_hidden_layers=False)
        run.warn("Muon never acts in this run: the model has no hidden layer, so it is AdamW's. The report says so.")
    unknown = [name for name in getattr(objects.get("kfac"), "unknown_skips", ()) if not name.endswith((".u", ".v"))]
    if unknown and not (run.is_resumed or run.steps_this_launch):
        raise UserError(f"--skip-layers {first_few(unknown)} names no layer of the model. Give a layer's name or type.")
