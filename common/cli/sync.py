"""--sync: its flags, building it, and registering the state that goes with it."""

import argparse
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.base.distributed import World, data_parallel
from common.checkpoint.state import Stateful
from common.cli.parser import BOOL, Parser, non_negative_int, positive_int
from common.models.classifiers import synchronise_batch_norm
from common.optim.precision import DTYPES
from common.run.loop import Run
from common.sync.all_reduce import AllReduce
from common.sync.protocol import Sync

GOSSIP_FLAGS = (
    "push_sum",
    "overlap",
    "synch_freq",
    "graph_type",
    "peers_per_itr_schedule",
    "nprocs_per_node",
    "comm_dtype",
)


# fmt: off
def add_sync_flags(parser: Parser) -> None:
    add = parser.group("how the ranks agree").add_argument
    add("--sync", choices=("allreduce", "gossip"), default="allreduce",
        help="average the gradients with DDP, or mix the weights with a few peers")
    add("--sync-bn", action="store_true", help="BatchNorm over the global batch")
    add("--push-sum", **BOOL, default=True, help="gossip by Stochastic Gradient Push; False is D-PSGD")
    add("--overlap", **BOOL, default=False, help="let gossip's messages travel during the next step")
    add("--synch-freq", type=non_negative_int, default=0, metavar="N", help="gossip on for N steps without a message")
    add("--graph-type", type=int, choices=range(-1, 6), default=5, metavar="G",
        help="gossip's graph: 0 directed exponential, 1 bipartite exponential, 2 directed linear, "
        "3 bipartite linear, 4 ring, 5 n-peer exponential")
    add("--peers-per-itr-schedule", type=non_negative_int, nargs="+", default=[0, 1], metavar="N",
        help="pairs of an epoch and the number of gossip's peers from then on")
    add("--nprocs-per-node", type=positive_int, default=1, metavar="N", help="N ranks all-reduce and gossip as one")
    add("--comm-dtype", choices=("fp32", "bf16"), default="fp32", help="type of gossip's messages")
# fmt: on


def check_sync_flags(parser: Parser, args: argparse.Namespace) -> None:
    peer_epochs = args.peers_per_itr_schedule[::2]
    if len(args.peers_per_itr_schedule) % 2 or peer_epochs[0] != 0 or peer_epochs != sorted(set(peer_epochs)):
        parser.error("--peers-per-itr-schedule takes pairs of a rising epoch, from 0, and a number of peers: 0 1 30 2")
    if args.sync != "gossip":
        parser.refuse_if_given(GOSSIP_FLAGS, f"with --sync {args.sync}", "add --sync gossip")
        return
    parser.refuse_if_given(["sync_bn"], "with --sync gossip", "it would all-reduce in every layer")
    if args.graph_type == -1:
        parser.error("a --graph-type of -1 goes only with all-reduce: choose one from 0 to 5")
    if args.deterministic and args.synch_freq:
        parser.warnings.append("With --synch-freq the weights depend on timing, even under --deterministic.")


def build_sync(args: argparse.Namespace, model: nn.Module, world: World) -> Sync:
    """After the model's layers are final, and before the optimizer."""
    wrapping = {"deterministic": args.deterministic, "compile": args.compile, "compile_mode": args.compile_mode}
    if args.sync == "allreduce":
        model = synchronise_batch_norm(model, world) if args.sync_bn else model
        return AllReduce(model, data_parallel(model, world, **wrapping))
    gossip = build_gossip(args, model)
    gossip.module = data_parallel(model, replace(world, size=args.nprocs_per_node), group=gossip.group, **wrapping)
    return gossip


def build_gossip(args: argparse.Namespace, model: nn.Module) -> Any:
    from common.sync.gossip import Gossip
    from common.sync.topologies import Graph

    return Gossip(
        model,
        Graph(args.graph_type),
        overlap=args.overlap,
        staleness=args.synch_freq,
        push_sum=args.push_sum,
        peers=args.peers_per_itr_schedule[1::2],
        peer_epochs=args.peers_per_itr_schedule[::2],
        group_size=args.nprocs_per_node,
        message_dtype=DTYPES[args.comm_dtype],
        timeout=args.peer_timeout + 5,  # so that the heartbeats, which know better who is silent, speak first
    )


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
    if sync is None or sync.is_replicated:
        run.register(model=model, **({"ema": ema} if ema else {}), **objects)
        return
    from common.sync.averaging import AveragedState, MeanOverRanks

    run.register(model=AveragedState(sync, model), **({"ema": MeanOverRanks(ema)} if ema else {}))
    if run.is_resumed and not run.steps_this_launch and not (keep_each_rank and run.has_rank_state):
        run.say("All agents start from the checkpoint's averaged model.")
    if keep_each_rank:
        run.register_per_rank(gossip=sync, **({"own_ema": ema} if ema else {}), **objects)
    else:
        run.register(**objects)
