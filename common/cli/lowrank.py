"""Low rank from flags: Pufferfish's own, which layers, from which weights, and what the switch reports."""

import argparse
import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn
from urllib.parse import urlsplit

import torch
from torch import nn

from common.base.code import calling_script
from common.base.errors import UserError, first_few
from common.base.launchers import DEFAULT_PORT, LOOPBACK, detect_launch, exit_before_joining
from common.checkpoint.weights import Weights
from common.cli.images import transforms_input
from common.cli.inherited import load_first_weights
from common.cli.parser import Parser, Spelling, boolean, non_negative_int, path
from common.cli.recipe import follows_papers_schedule
from common.cli.shared import checked_settings
from common.data.image_data import ImageData
from common.models.lowrank import Plan, factorized_names, matching_layers, plan_factorization, stable_rank
from common.models.lowrank_models import NAMED_ARCHITECTURES, Architecture, from_original_names
from common.models.size import count_flops, count_parameters
from common.run.loop import Run
from common.run.settings import RunSettings

_NAMES = ", ".join(NAMED_ARCHITECTURES)
# Pufferfish's other models, which are not built in, and flags for a similar one.
_NEAREST = {
    "lowrank_resnet50": "-a resnet50 --factorize 'layer*.conv*'",
    "lowrank_resnet50_conv1x1": "-a resnet50 --factorize 'layer*.conv*'",
    "lowrank_resresnet50": "-a resnet50 --factorize 'layer*.conv*'",
    "lowrank_wide_resnet50_2": "-a wide_resnet50_2 --factorize 'layer*.conv*'",
    "lowrank_vgg11": "-a vgg11 --factorize features",
}


# fmt: off
def add_flags(parser: Parser) -> None:
    """The rare ones of Pufferfish's own script."""
    parser.alias("--model-save-dir", "--output-dir")
    add = parser.group("stages of Pufferfish", rare=True).add_argument
    add("--start-epoch", type=non_negative_int, default=0, metavar="N", help="the epoch at which the run starts")
    add("--vanilla-arch", metavar="NAME", help=f"the full-rank model, which follows from these --arch: {_NAMES}")
    add("--mode", choices=("vanilla", "lowrank"),
        help="vanilla trains at full rank (default: lowrank if --arch or --factorize picks layers)")
    add("--full-rank-warmup", type=boolean, default=True, metavar="BOOL",
        help="begin at full rank; False: low rank from the first step")
    add("--re-warmup", type=boolean, default=False, metavar="BOOL",
        help="begin at full rank even from given full-rank weights")

    add = parser.group("more flags of Pufferfish", may_change=True, rare=True).add_argument
    add("dir", action=Spelling, nargs="?", means=lambda text: {"data": [path(text)]}, metavar="DIR",
        help="the same as --data")
    add("--end-epoch-validation", type=boolean, default=True, metavar="BOOL",
        help="validate after every epoch; False: only after the last")
    add("--est-rank", type=boolean, default=False, metavar="BOOL", help="log the layers' stable ranks every epoch")

    add = parser.group("starting ranks without torchrun", may_change=True, rare=True).add_argument
    add("--multiprocessing-distributed", action="store_true", help="start one rank for each GPU of this node")
    add("--world-size", type=int, default=-1, metavar="N", help="number of nodes")
    add("--rank", type=int, default=-1, metavar="N", help="rank of this node")
    add("--dist-url", metavar="URL", help="tcp://HOST:PORT of the first node (default: loopback)")
    add("--dist-backend", choices=("nccl", "gloo"), help="backend of torch.distributed (default: nccl on GPUs)")
    add("--gpu", type=non_negative_int, metavar="N", help="the GPU that a single process uses")
# fmt: on


def parse(parser: Parser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, Architecture, RunSettings]:
    args = parser.parse(argv)
    architecture = _choose_architecture(parser, args)
    if architecture.fp16 and args.precision in ("fp32", "auto"):
        args.precision = "fp16"
    if {"dir", "data"} <= parser.given:
        parser.error("the data is given twice: as a folder by itself, and with --data")
    if not follows_papers_schedule(args):
        own = ["lr_warmup", "warmup_epoch", "multiplier", "lr_decay_period", "lr_decay_factor"]
        parser.refuse_if_given(
            own, "with --recipe standard or another --lr-schedule than step", "use --warmup-epochs, --lr-schedule"
        )
    elif not args.lr_warmup:
        parser.drop_if_given(["warmup_epoch", "multiplier"], "without --lr-warmup True")
    elif args.warmup_epochs:
        parser.error("--lr-warmup and --warmup-epochs would warm up twice over: give one")
    _spawn_if_asked(parser, args)
    changes = {"start_epoch": args.start_epoch, "backend": args.dist_backend, "gpu": args.gpu}
    return args, architecture, checked_settings(parser, args, args.arch, **changes)


def _choose_architecture(parser: Parser, args: argparse.Namespace) -> Architecture:
    if args.arch in _NEAREST:
        parser.error(f"Pufferfish's {args.arch} is not built in. Pick the layers by name, as in {_NEAREST[args.arch]}")
    architecture = NAMED_ARCHITECTURES.get(args.arch, Architecture(args.arch))
    patterns = args.factorize or architecture.factorized or (["*"] if args.test else [])
    if args.mode == "lowrank" and not patterns:
        parser.error(f"--mode lowrank needs to know which layers of {args.arch} to split: add --factorize PATTERN")
    if args.mode == "vanilla" and args.factorize:
        parser.error("--mode vanilla factorises nothing: leave out that or --factorize")
    if not patterns or args.mode == "vanilla":
        own = ["rank_factor", "fr_warmup_epoch", "full_rank_warmup", "re_warmup"]
        fix = None if args.mode else "add --factorize PATTERN, or --mode vanilla for a baseline"
        parser.drop_if_given(own, "in a run that factorises nothing", fix)
    elif not args.full_rank_warmup:
        parser.drop_if_given(["fr_warmup_epoch", "re_warmup"], "with --full-rank-warmup False")
    vanilla = NAMED_ARCHITECTURES.get(args.vanilla_arch, Architecture(args.vanilla_arch or architecture.base))
    if vanilla.base != architecture.base or vanilla.factorized:
        parser.error(f"{args.arch} is made from {architecture.base}, not {args.vanilla_arch}: leave out --vanilla-arch")
    return replace(architecture, factorized=() if args.mode == "vanilla" else tuple(patterns))


def batch_for_rank(args: argparse.Namespace, run: Run) -> int:
    """Under Pufferfish's recipe, -b is the batch of a node."""
    if args.recipe == "standard" or args.global_batch:
        return args.batch_size
    ranks = run.world.from_main(lambda: detect_launch().local_size)
    batch = max(1, args.batch_size // ranks)
    if batch * ranks != args.batch_size:
        problem = f"{ranks} ranks cannot share a batch of {args.batch_size} evenly"
        run.say(f"{problem}, so a node's batch is {batch * ranks}.")
    return batch


def switch_epoch(args: argparse.Namespace, run: Run, has_weights: bool) -> int:
    """The first epoch at low rank. A new run from full-rank weights starts there, unless it is to warm up again."""
    if not args.full_rank_warmup:
        return run.progress.epoch
    if args.fr_warmup_epoch >= args.epochs:
        raise UserError(
            f"The switch to low rank comes after {args.fr_warmup_epoch} epochs, and the run has {args.epochs}. "
            "Lower --fr-warmup-epoch, raise --epochs, or use --mode vanilla."
        )
    if has_weights and not args.re_warmup:
        run.progress.epoch = max(run.progress.epoch, args.fr_warmup_epoch)
        run.say(f"The weights stand in for the {args.fr_warmup_epoch} epochs at full rank.")
    return args.fr_warmup_epoch


def make_plan(
    run: Run, model: nn.Module, architecture: Architecture, rank_factor: float, example: torch.Tensor
) -> Plan:
    plan, left = plan_factorization(model, architecture.factorized, rank_factor, example, architecture.batch_norm)
    for reason in dict.fromkeys(left.values()):
        run.say(f"Left at full rank ({reason}): {', '.join(name for name in left if left[name] == reason)}")
    if left and not plan:
        raise UserError(f"None of {first_few(left)} can be factorised. Raise --rank-factor, or pick other layers.")
    return plan


def load_weights(
    args: argparse.Namespace, run: Run, data: ImageData, model: nn.Module, base: str, split_layers: Callable[[], object]
) -> bool:
    """Whether a new run has first weights. Calls `split_layers` on all ranks if they are of low rank."""

    def prepare(weights: Weights) -> Weights:
        weights = from_original_names(weights)
        if run.world.from_main(lambda: bool(factorized_names(weights))):
            split_layers()
        return weights

    return not run.is_resumed and load_first_weights(args, run.world, model, base, data, prepare)


def describe(args: argparse.Namespace, run: Run, data: ImageData, base: str, plan: Plan) -> dict[str, Any]:
    """For config.json, from which `load_model` builds the model."""
    model = {"base": base, "for_pretrained": transforms_input(args, run, base), "dataset": args.dataset}
    layers = {name: factors._asdict() for name, factors in plan.items()}
    return data.describe() | {"lowrank": {**model, "outputs": args.classes, "layers": layers}}


def stable_ranks(model: nn.Module, plan: Plan) -> dict[str, float]:
    return {name: stable_rank(model.get_submodule(name)) for name in plan or matching_layers(model, ["*"])}


def size_of(model: nn.Module, data: ImageData, run: Run) -> dict[str, float]:
    return {"parameters": count_parameters(model), "flops": count_flops(model, data.example(run.world.device))}


def free_the_full_model() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def log_switch(
    run: Run,
    plan: Plan,
    energies: Mapping[str, float],
    seconds: float,
    before: Mapping[str, float],
    after: Mapping[str, float],
) -> None:
    for name, energy in energies.items():
        run.say(f"  Layer {name}: rank {plan[name].rank}, {energy:.1%} of the energy")
    sides = {"before": before, "after": after}
    run.log("switch", {"seconds": seconds} | {f"{name}_{when}": sides[when][name] for name in before for when in sides})


def _spawn_if_asked(parser: Parser, args: argparse.Namespace) -> None:
    """For commands with --multiprocessing-distributed, which start from plain `python`."""
    if detect_launch().launcher == "python" and (args.multiprocessing_distributed or args.world_size > 1):
        gpus = torch.cuda.device_count() if args.multiprocessing_distributed and args.device != "cpu" else 0
        nodes = max(1, args.world_size)
        node_rank = max(0, args.rank) if nodes == 1 else args.rank
        script = calling_script()["__file__"]
        _spawn_ranks(
            script, parser.command[1:], ranks=max(1, gpus), nodes=nodes, node_rank=node_rank, url=args.dist_url
        )


def _spawn_ranks(
    script: str, argv: Sequence[str], *, ranks: int, nodes: int, node_rank: int, url: str | None
) -> NoReturn:
    """Become torchrun, and have it run `script` again in each rank."""
    if not 0 <= node_rank < nodes:
        exit_before_joining(f"With --world-size {nodes} (nodes), give each node a --rank from 0 to {nodes - 1}.")
    if url in (None, "env://"):
        url = f"tcp://{os.environ.get('MASTER_ADDR', LOOPBACK)}:{os.environ.get('MASTER_PORT', DEFAULT_PORT)}"
    try:
        meeting = urlsplit(url)
        if meeting.scheme != "tcp" or not meeting.hostname or not meeting.port:
            raise ValueError(url)
    except ValueError:
        exit_before_joining(f"--dist-url is {url}. Give tcp://HOST:PORT of the first node, or env://.")
    options = {
        "nproc-per-node": ranks,
        "nnodes": nodes,
        "node-rank": node_rank,
        "master-addr": meeting.hostname,
        "master-port": meeting.port,
        "signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    }
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    os.execv(sys.executable, [*torchrun, "--", script, *argv])
