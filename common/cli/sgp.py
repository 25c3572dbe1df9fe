"""The rare flags of SGP's own script, which train_gossip.py accepts. The method is sync/gossip.py."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from common.base.hardware import prefer_network
from common.cli.flags import save_policy
from common.cli.parser import BOOL, Parser, Spelling, boolean, non_negative_int, positive_int
from common.cli.recipe import follows_papers_schedule
from common.cli.shared import checked_settings
from common.cli.sync import SYNCS
from common.run.settings import RunSettings


# fmt: off
def add_flags(parser: Parser) -> None:
    parser.alias("--checkpoint-dir", "--output-dir")
    add = parser.group("flags of SGP", rare=True).add_argument
    add("--all-reduce", **BOOL, action=Spelling, means=lambda on: {"sync": "allreduce"} if on else {},
        help="the same as --sync allreduce, and it sends fp32")
    add("--mixing-strategy", type=int, choices=(-1, 0), default=0,
        help="0 mixes with uniform weights; -1 goes with --all-reduce")
    add("--num-iterations-per-training-epoch", type=_batch_limit, metavar="N",
        help="end each epoch after N batches; -1 is all")
    add("--start-epoch", type=non_negative_int, default=0, metavar="N", help="the epoch at which the run starts")
    add("--tag", default="", help="prefix of the names of CSV files and checkpoints")

    add = parser.group("more flags of SGP", may_change=True, rare=True).add_argument
    add("--fp16", "--amp", **BOOL, action=Spelling, means=lambda on: {"precision": "fp16"} if on else {},
        help="the same as --precision fp16")
    add("--train-fast", **BOOL, default=False, help="validate only after the last epoch")
    add("--checkpoint-all", **BOOL, default=True,
        help="save each rank's state; False saves only the averaged model and rank 0's optimizer")
    add("--overwrite-checkpoints", **BOOL, action=Spelling,
        means=lambda on: {} if on else {"keep_checkpoints": True}, help="False is the same as --keep-checkpoints")
    add("--verbose", **BOOL, default=True, help="print each rank's own accuracy")
    add("--num-itr-ignore", type=non_negative_int, default=10, metavar="N",
        help="steps left out of the CSV's timings")
    add("--backend", choices=("nccl", "gloo", "mpi"), help="backend of torch.distributed (default: nccl on GPUs)")
    add("--master-port", type=positive_int, default=40100, metavar="N",
        help="port on which the ranks meet under srun and mpirun")
    add("--network-interface-type", choices=("infiniband", "ethernet"),
        help="kind of network to use (default: torch's choice)")
    add("--bilat", type=_refuse_ad_psgd, nargs="?", const="True", default=False, metavar="BOOL",
        help="must be False, since AD-PSGD is not implemented")
    parser.ignore("--apex-ddp", because="torch's own DDP serves")
    parser.ignore("--no-cuda-streams", because="mixing uses the main stream, and NCCL always has its own")
# fmt: on


def parse(parser: Parser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, RunSettings]:
    args = parser.parse(argv)
    if "all_reduce" in parser.given and "sync" not in parser.given:
        parser.drop_if_given(["comm_dtype"], "with --all-reduce, unlike with --sync allreduce")
        args.comm_dtype = "fp32"
    if args.sync == "allreduce":
        parser.drop_if_given(["overlap", "synch_freq"], "with all-reduce")
        parser.given -= {*SYNCS["gossip"].flags}  # the original's commands give them anyway
    elif args.mixing_strategy == -1:
        parser.error("a --mixing-strategy of -1 goes only with --all-reduce True")
    if not follows_papers_schedule(args):
        where = "with --recipe standard or another --lr-schedule than step"
        parser.refuse_if_given(["warmup", "schedule"], where, "use --warmup-epochs, --lr-schedule")
    elif args.warmup and args.warmup_epochs:
        parser.error("--warmup and --warmup-epochs would warm up twice over: give one")
    if len(args.schedule) % 2:
        parser.error("--schedule takes pairs of an epoch and a factor, such as 30 0.1 60 0.1")
    if "/" in args.tag:
        parser.error("--tag is part of file names, so it cannot hold a slash: use --output-dir")
    if re.search(r"--resume[ =]false( |$)", " ".join(parser.command).lower()) and not args.fresh:
        parser.warnings.append("--resume False has no effect: a run in the folder continues. --fresh starts anew.")
    prefer_network(args.network_interface_type)
    saving = replace(save_policy(args), prefix=args.tag)
    changes = {"start_epoch": args.start_epoch, "backend": args.backend, "port": args.master_port}
    return args, checked_settings(parser, args, args.arch, saving=saving, **changes)


def loading(args: argparse.Namespace) -> dict[str, Any]:
    """For `open_data`. Where the ranks' models differ, each is scored on all validation images too."""
    steps = {"max_steps_per_epoch": args.num_iterations_per_training_epoch}
    whole_val = args.sync not in ("allreduce", "powersgd") and not args.evaluate
    return {"whole_val": whole_val} | (steps if args.num_iterations_per_training_epoch else {})


def _batch_limit(text: str) -> int | None:
    return None if text == "-1" else positive_int(text)


def _refuse_ad_psgd(text: str) -> bool:
    """As the flag's type, so that this is said before any of AD-PSGD's other flags is called unknown."""
    if boolean(text):
        nearest = "--push-sum False --graph-type 1 --synch-freq 3"
        raise argparse.ArgumentTypeError(f"AD-PSGD is not implemented. The nearest is {nearest}")
    return False
