"""The rare flags of MG-WFBP's and mL-BFGS's trainers, which trainer_multi.py accepts, and its defaults for --test."""

import argparse
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.cli.optimizers import chosen_optimizer
from common.cli.parser import Parser, Spelling, non_negative_int, path, positive_int
from common.cli.phases import Phases, parse_phases
from common.cli.recipe import SEQUENCE_DATASETS, TEST_BATCH, defaults_under_test, flags_of_other_datasets
from common.cli.shared import checked_settings
from common.cli.sync import obstacle_to_plans
from common.models.classifiers import check_model_fits, is_own_model
from common.run.settings import RunSettings

_UNDER_TEST: dict[str, dict[str, Any]] = {
    "mnist": {"arch": "lenet", "lr": 0.03, "clip_grad_norm": 1.0},
    "cifar10": {"arch": "tiny", "lr": 0.1},
    "cifar100": {"arch": "tiny", "lr": 0.1},
    "imagenet": {"arch": "tiny", "lr": 0.1, "image_size": 32},
    "text": {"hidden_size": 32, "hidden_layers": 1, "head_size": 16, "num_steps": 16},
    "ptb": {"hidden_size": 32, "num_steps": 10, "lr": 2.0, "momentum": 0.9},
    "an4": {"hidden_size": 32, "hidden_layers": 1, "lr": 0.03, "clip_grad_norm": 2.0},
}


# fmt: off
def add_flags(parser: Parser) -> None:
    parser.defaults.insert(0, partial(_adamw_for_text, parser))
    add = parser.group("flags of the originals", rare=True).add_argument
    add("--start-epoch", type=non_negative_int, default=0, metavar="N", help="the epoch at which the run starts")
    add("--fp16", action=Spelling, nargs=0, means=lambda _: {"precision": "fp16"},
        help="the same as --precision fp16")

    add = parser.group("more flags of the originals", may_change=True, rare=True).add_argument
    add("--logdir", action=Spelling, type=path, metavar="DIR",
        means=lambda folder: {"output_dir": folder} | ({"tensorboard": True} if find_spec("tensorboard") else {}),
        help="the same as --output-dir, with --tensorboard if that is installed")
    add("--dist-backend", choices=("nccl", "gloo"), help="backend of torch.distributed (default: nccl on GPUs)")
    add("--nworkers", type=positive_int, metavar="N",
        help="number of ranks, which must match; implies --buckets auto")

    parser.alias("--pretrain", "--init-from")
    parser.ignore("--distributed", "--dist-url", "--nwpernode", because="torchrun starts and connects the ranks")
    parser.ignore("--saved-dir", because="--output-dir names the run folder")
    parser.ignore("--threshold", because="see --buckets")
    parser.ignore("--compressor", only=["none"], because="--sync powersgd and --comm-dtype compress gradients")
    parser.ignore("--density", only=["1", "1.0"], because="--sync powersgd and --comm-dtype compress gradients")
    parser.ignore("--coallocate-layer-factors", because="one rank always decomposes both factors of a layer")
# fmt: on


def _adamw_for_text(parser: Parser, given: argparse.Namespace) -> dict[str, str]:
    if (given.dataset, given.optimizer) == ("text", "sgd") and "optimizer" not in parser.given:
        given.optimizer = "adamw"  # for the defaults that follow from the optimizer
    return {"optimizer": given.optimizer}


def preset_for_test(given: argparse.Namespace, dataset: str) -> dict[str, Any]:
    chosen = {"epochs": 4, "warmup_epochs": 1, **_UNDER_TEST[dataset]}
    chosen |= defaults_under_test(given, 16 if dataset in ("text", "an4") else TEST_BATCH)
    if (dataset, given.optimizer) == ("an4", "kfac"):
        chosen["skip_layers"] = ["Conv2d"]  # slow to decompose
    if given.optimizer == "slimblock":
        chosen["lr"] = 0.1
    return chosen | ({"lr": 0.01} if chosen_optimizer(given.optimizer).lr else {})


def parse(parser: Parser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, Phases, RunSettings]:
    args = parser.parse(argv)
    if args.recipe == "standard":
        own = ["phases", "nsteps_update", "lr_decay", "decay_steps", "decay_period"]
        parser.refuse_if_given(own, "with --recipe standard", "use --train-sizes, --accum-steps, --lr-schedule")
        if args.dataset in SEQUENCE_DATASETS:
            parser.error(f"--recipe standard is for images: leave it out with --dataset {args.dataset}")
    if args.nsteps_update > 1:
        parser.refuse_if_given(["accum_steps"], "with --nsteps-update", "one averages and the other sums")
    if args.phases:
        parser.refuse_if_given(["train_sizes"], "with --phases", "give the sizes there")
    try:
        check_model_fits(args.arch, args.dataset)
        phases = parse_phases(args.phases)
        if args.nworkers and args.nworkers != (ranks := detect_launch().size):
            parser.error(f"--nworkers is {args.nworkers}, but {ranks} rank(s) run: start that many with torchrun")
    except UserError as error:
        parser.error(str(error))
    if args.lr_schedule == "phases" and not phases.ramps:
        parser.error("--lr-schedule phases needs entries with 'lr' in --phases")
    if phases.stages and args.dataset in SEQUENCE_DATASETS:
        parser.error(f"the sizes in --phases are for images: leave them out, and give {args.dataset} a --batch-size")
    if {"logdir", "output_dir"} <= parser.given:
        parser.error("--logdir and --output-dir both name the run folder: give one")
    _drop_unused_flags(parser, args, phases)
    _warn_of_other_experiments(parser, args)
    changes = {"start_epoch": args.start_epoch, "backend": args.dist_backend, "accumulates": args.nsteps_update > 1}
    if args.dataset == "text":
        _check_gpt_flags(parser, args)
        changes["faster_loading"] = "Try a copy of the data on a local disk."
    else:
        parser.refuse_if_given(["factorize"], f"with --dataset {args.dataset}", "images have train_lowrank.py")
    return args, phases, checked_settings(parser, args, args.arch, **changes)


def _check_gpt_flags(parser: Parser, args: argparse.Namespace) -> None:
    if is_own_model(args.arch):
        parser.drop_if_given(["hidden_size", "hidden_layers", "head_size"], "on your own model", "size it in its file")
    elif args.head_size % 8 or args.hidden_size % args.head_size:
        parser.error(
            f"--head-size is {args.head_size}: give a multiple of 8 that divides --hidden-size {args.hidden_size}"
        )
    if args.epoch_tokens and (rest := args.epoch_tokens % args.num_steps):
        nearest = args.epoch_tokens - rest or args.num_steps
        parser.error(f"--epoch-tokens must be a multiple of --num-steps {args.num_steps}, such as {nearest}")


def _drop_unused_flags(parser: Parser, args: argparse.Namespace, phases: Phases) -> None:
    of_others = flags_of_other_datasets(args.dataset, SEQUENCE_DATASETS)
    parser.drop_if_given(of_others, f"on {args.dataset}", "leave it out, or give the --dataset that it is for")
    if not vars(args).get("factorize"):
        parser.drop_if_given(["rank_factor"], "in a run that factorises nothing", "add --factorize PATTERN")
    fix = None if args.recipe == "mlbfgs" else "leave it out"  # its published commands give such flags
    if args.lr_schedule != "step":
        parser.drop_if_given(["lr_decay", "decay_steps", "decay_period"], "without --lr-schedule step", fix)
    if first := next((stage for stage in phases.stages if stage.epoch == 0), None):
        sizes = ["image_size"] * bool(first.size) + ["batch_size", "global_batch"] * bool(first.batch_size)
        parser.drop_if_given(sizes, "where --phases sets that size", fix)
    if phases.ramps and args.lr_schedule != "phases":
        problem = f"The rates in --phases need --lr-schedule phases; this run's is {args.lr_schedule}."
        (parser.objections if fix else parser.warnings).append(problem)
        parser.dropped.append("the rates in --phases")
    if args.compile and args.dataset == "an4":
        parser.warnings.append("--compile starts over for each length of audio, so it is unlikely to pay.")


def _warn_of_other_experiments(parser: Parser, args: argparse.Namespace) -> None:
    """Where a paper's own command would not run here what it ran there."""
    warn, trains_like_mlbfgs = parser.warnings.append, args.recipe == "mlbfgs" and not args.evaluate
    if (args.nworkers or 0) > 1 and "buckets" not in parser.given:
        if args.sync != "allreduce" or args.deterministic or obstacle_to_plans(args):
            warn("--nworkers keeps DDP's own buckets here. --buckets auto asks for merged ones, or says why not.")
        else:
            args.buckets = "auto"
    if trains_like_mlbfgs and args.arch == "deit" and not args.init_from:
        warn("deit starts from random weights. mL-BFGS fine-tunes DeiT-tiny's released ones: give them to --init-from.")
    if trains_like_mlbfgs and (args.arch, args.optimizer) == ("resnet18", "slimblock") and not args.blocks:
        warn("resnet18 has four blocks here. For mL-BFGS's single one, add --blocks layer1+layer2+layer3+layer4.")
