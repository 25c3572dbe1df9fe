"""The flags of all four scripts together: adding them, and refusing what does not combine."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.cli.flags import add_common_flags, add_speed_flags, faster_loading, run_settings
from common.cli.images import flags_of_other_datasets
from common.cli.optimizers import add_optimizer_flags, check_optimizer_flags, flags_of_other_optimizers, is_second_order
from common.cli.own import add_finetuning_flags, check_own_flags, own_data
from common.cli.parser import Parser, path
from common.cli.pixels import add_pixel_flags, check_pixel_flags
from common.cli.recipe import IMAGE_DATASETS, add_recipe_flags, check_recipe_flags
from common.cli.sync import add_sync_flags, check_sync_flags
from common.run.settings import RunSettings

_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_HARMLESS = {"dali", "dali_cpu", "channels_last", "max_bad_share", "exif_rotate", "no_exif_rotate"}


def add_shared_flags(
    parser: Parser,
    *,
    papers: Sequence[str] = (),
    datasets: Sequence[str] = IMAGE_DATASETS,
    schedules: Sequence[str] = (),
) -> None:
    """With train_imagenet.py's defaults, which `parser.set_defaults` changes afterwards."""
    add_recipe_flags(parser, papers, datasets, schedules)
    add_optimizer_flags(parser)
    add_finetuning_flags(parser)
    add_sync_flags(parser)
    add_common_flags(parser)
    if papers:
        parser.describe_default("--precision", "fp32; auto under --recipe standard")
    else:
        parser.set_defaults(precision="auto")
    add_pixel_flags(parser)
    add = parser.group("labels from a table or from WebDataset shards", rare=True).add_argument
    add("--train-labels", type=path, metavar="FILE", help="rows of file and class that list the training images")
    add("--label-key", metavar="KEY", help="the column of classes in a table, or the label's field in a shard's JSON")
    add("--file-key", metavar="KEY", help="the column of files in a table")
    add("--class-order", choices=("number", "text"), help="how --init-from's weights count folders like 0, 1, 10, 2")
    add = parser.group("old checkpoints", may_change=True, rare=True).add_argument
    add("--keep-checkpoints", action="store_true", help="keep the checkpoint of every epoch, not only the newest two")
    add_speed_flags(parser)


def checked_settings(
    parser: Parser, args: argparse.Namespace, model_name: str, *, accumulates: bool = False, **changes: Any
) -> RunSettings:
    """Check the shared flags. `accumulates` is for a script's own way of that, and `changes` go to the settings."""
    _drop_unused_flags(parser, args)
    check_recipe_flags(parser, args)
    check_pixel_flags(parser, args)
    check_optimizer_flags(parser, args)
    check_sync_flags(parser, args)
    if args.compile_mode in _WITHOUT_CUDA_GRAPHS:
        _check_cuda_graphs(parser, args, accumulates=accumulates or args.accum_steps > 1)
    args.compile = args.compile or args.compile_mode is not None
    tf32 = True if args.tf32 is None and not is_second_order(args) else args.tf32  # too few digits for curvature
    advice = faster_loading(args, has_dali=args.dataset == "imagenet" and not own_data(args.data))
    changes |= {"named_modules": check_own_flags(parser, args, model_name)}
    settings = run_settings(parser, args, model_name, **{"tf32": tf32, "faster_loading": advice} | changes)
    if parser.fitted:
        note = f"A new run of this length warms up for {args.warmup_epochs} epoch(s), so that its cosine falls."
        settings = replace(settings, notes=(note,))
    if args.global_batch:  # only now, so that the run's flags do not change with its ranks
        settings = replace(settings, notes=(*settings.notes, _share_global_batch(parser, args)))
    return replace(settings, saving=replace(settings.saving, keep_epochs=True)) if args.keep_checkpoints else settings


def _check_cuda_graphs(parser: Parser, args: argparse.Namespace, *, accumulates: bool) -> None:
    mode, other = f"--compile-mode {args.compile_mode}", f"--compile-mode {_WITHOUT_CUDA_GRAPHS[args.compile_mode]}"
    if accumulates:
        parser.error(
            f"{mode} replays CUDA graphs, which overwrite accumulating gradients: use {other}, or one batch an update"
        )
    trains_on_gpu = not args.evaluate and (
        torch.cuda.is_available() if args.device == "auto" else args.device == "cuda"
    )
    # DALI synchronises the whole device when it frees a batch, which breaks a capture on any thread.
    if trains_on_gpu and args.dali and not args.dali_cpu and args.dataset == "imagenet":
        parser.error(
            f"{mode} records CUDA graphs, which DALI's decoding on the GPU would break: use {other}, or --dali-cpu"
        )


def _share_global_batch(parser: Parser, args: argparse.Namespace) -> str:
    try:
        ranks = detect_launch().size
    except UserError as error:
        parser.error(str(error))
    args.batch_size = each = max(1, round(args.global_batch / ranks))
    return f"--global-batch {args.global_batch}: {ranks} rank(s) take {each} each, or {ranks * each} in all."


def _drop_unused_flags(parser: Parser, args: argparse.Namespace) -> None:
    unused = {*flags_of_other_datasets(args.dataset)}
    parser.drop_if_given(unused & _HARMLESS, f"on {args.dataset}")
    parser.drop_if_given(unused - _HARMLESS, f"on {args.dataset}", "leave it out, or give the --dataset that it is for")
    # mL-BFGS's published commands give any optimizer the flags of the others, and many give AdamW the usual momentum.
    unused = {*flags_of_other_optimizers(args.optimizer)}
    harmless = unused if args.recipe == "mlbfgs" else unused & ({"momentum"} if args.momentum == 0.9 else set())
    parser.drop_if_given(harmless, f"under {args.optimizer}")
    parser.drop_if_given(
        unused - harmless, f"under {args.optimizer}", "leave it out, or give the --optimizer that it is for"
    )
    if not args.evaluate:
        parser.drop_if_given(["class_order"], "without --evaluate", "leave it out")
    if args.global_batch:
        parser.drop_if_given(["batch_size"], "with --global-batch")
    if not (args.val_split or own_data(args.data)):
        parser.drop_if_given(["split_seed"], "without --val-split", "add that, or give --seed for another run")
