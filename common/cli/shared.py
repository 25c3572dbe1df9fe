"""The flags of all four scripts together: adding them, and refusing what does not combine."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.cli.flags import (
    add_launch_flags,
    faster_loading,
    run_settings,
)
from common.cli.inherited import evaluated_run
from common.cli.optimizers import add_optimizer_flags, is_second_order
from common.cli.own import check_own_flags, own_data
from common.cli.parser import (
    BOOL,
    Parser,
    fraction,
    non_negative_float,
    path,
    positive_float,
    positive_int,
    probability,
)
from common.cli.recipe import IMAGE_DATASETS, add_recipe_flags, check_recipe_flags, flags_of_other_datasets
from common.cli.sync import add_sync_flags
from common.data.image_data import MAX_BAD_SHARE, ImageData
from common.data.pipeline.crops import INTERPOLATIONS, Preprocessing
from common.optim.precision import DTYPES, Precision
from common.run.loop import Run
from common.run.settings import RunSettings
from common.tasks.selftest import check_methods, verdict
from common.tasks.task import validate_models

_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_HARMLESS = {"dali", "dali_cpu", "channels_last", "max_bad_share", "exif_rotate", "no_exif_rotate"}


def add_shared_flags(
    parser: Parser,
    *,
    papers: Sequence[str] = (),
    datasets: Sequence[str] = IMAGE_DATASETS,
    schedules: Sequence[str] = (),
) -> None:
    """With train_imagenet.py's defaults, which `parser.set_defaults` changes afterwards.

    The script itself adds --data, --arch, --epochs, --batch-size, --workers and --print-freq.
    """
    parser.inherit = evaluated_run
    add_recipe_flags(parser, papers, datasets, schedules)
    add_optimizer_flags(parser)
    add_sync_flags(parser)
    add_launch_flags(parser)
    _add_image_flags(parser)
    if papers:
        parser.describe_default("--precision", "fp32; auto in the standard recipe" + " or text" * ("text" in datasets))
    else:
        parser.set_defaults(precision="auto")


# fmt: off
def _add_image_flags(parser: Parser) -> None:
    add = parser.group("start of the run", rare=True).add_argument
    add("-t", "--test", action="store_true", help="check the set-up on a small generated data set")
    add("--seed", type=int, default=0, metavar="N", help="seed of weights, order and crops")
    add("--init-from", type=path, metavar="FILE", help="start from the weights in this file or run folder")
    add("--freeze", nargs="+", metavar="PATTERN",
        help="do not train these modules, nor update their BatchNorm statistics; * and ? work in a name")
    add("--precision", choices=(*DTYPES, "auto"), default="fp32", metavar="TYPE",
        help="fp32, bf16, fp16, or auto: bf16 if the GPU has it")

    add = parser.group("images", rare=True).add_argument
    add("--image-size", type=positive_int, metavar="N", help="side of the image crop (default: the model's)")
    add("--val-resize", type=positive_int, metavar="N",
        help="validation resizes the shorter side to N pixels (default: 8/7 of the crop)")
    add("--crop-area", type=float, nargs=2, default=Preprocessing.crop_area, metavar=("MIN", "MAX"),
        help="the share of an image that a training crop takes")
    add("--crop-ratio", type=float, nargs=2, default=Preprocessing.crop_ratio, metavar=("MIN", "MAX"),
        help="a training crop's width over its height")
    add("--exif-rotate", action="store_true",
        help="turn photos upright by their EXIF tag (default: if a sample of them shows the need)")
    add("--no-exif-rotate", action="store_true", help="never turn photos upright, also in predict")
    add("--val-split", type=fraction, metavar="P", help="hold out this share of the images for validation")
    add("--split-seed", type=int, default=0, metavar="N", help="seed of --val-split, which --seed leaves alone")

    add = parser.group("reading images", may_change=True, rare=True).add_argument
    add("--val-labels", type=path, metavar="FILE", help="rows of file and class, for a val/ without class folders")
    add("--max-bad-share", type=probability, default=MAX_BAD_SHARE, metavar="P",
        help="pass over unreadable images, up to this share of them")

    add = parser.group("evaluation, speed and storage", may_change=True, rare=True).add_argument
    add("-e", "--evaluate", action="store_true", help="validate the model, and do not train")
    add("--dali", action="store_true", help="load images with DALI, on the GPU if there is one")
    add("--dali-cpu", action="store_true", help="load images with DALI, decoding on the CPU")
    add("--channels-last", **BOOL, help="use the channels-last memory format (default: on CUDA)")
    add("--tf32", **BOOL,
        help="TF32 in fp32 matmuls and convolutions (default: on, but off for matmuls under K-FAC and mL-BFGS)")
    add("--global-batch", type=positive_int, metavar="N", help="give each rank a batch of N / ranks, in place of -b")
    add("--keep-checkpoints", action="store_true", help="keep the checkpoint of every epoch, not only the newest two")

    add = parser.group("pixels; by default as the first weights or the data set have them", rare=True).add_argument
    add("--mean", type=non_negative_float, nargs="+", metavar="M",
        help="mean of each channel, from 0 to 1, to subtract")
    add("--std", type=positive_float, nargs="+", metavar="S", help="deviation of each channel, to divide by")
    add("--interpolation", choices=INTERPOLATIONS, help="how images are resized")

    add = parser.group("labels from a table or from WebDataset shards", rare=True).add_argument
    add("--train-labels", type=path, metavar="FILE", help="rows of file and class that list the training images")
    add("--label-key", metavar="KEY", help="the column of classes in a table, or the label's field in a shard's JSON")
    add("--file-key", metavar="KEY", help="the column of files in a table")
    add("--class-order", choices=("number", "text"), help="how --init-from's weights count folders like 0, 1, 10, 2")
# fmt: on


def checked_settings(
    parser: Parser, args: argparse.Namespace, model_name: str, *, accumulates: bool = False, **changes: Any
) -> RunSettings:
    """Check the shared flags. `accumulates` is for a script's own way of that, and `changes` go to the settings."""
    _drop_unused_flags(parser, args)
    check_recipe_flags(parser, args)
    _check_pixel_flags(parser, args)
    if args.init_from and args.pretrained:
        parser.error("--pretrained and --init-from both set the first weights: give one")
    if args.val_split and args.val_labels:
        parser.error("--val-split and --val-labels both choose the validation images: give one")
    if args.compile_mode in _WITHOUT_CUDA_GRAPHS:
        _check_cuda_graphs(parser, args, accumulates=accumulates or args.accum_steps > 1)
    tf32 = True if args.tf32 is None and not is_second_order(args) else args.tf32  # too few digits for curvature
    advice = faster_loading(args, has_dali=args.dataset == "imagenet" and not own_data(args.data))
    check_own_flags(parser, args, model_name)
    settings = run_settings(parser, args, model_name, **{"tf32": tf32, "faster_loading": advice} | changes)
    if parser.fitted:
        note = f"A new run of this length warms up for {args.warmup_epochs} epoch(s), so that its cosine falls."
        settings = replace(settings, notes=(note,))
    if args.global_batch:  # only now, so that the run's flags do not change with its ranks
        settings = replace(settings, notes=(*settings.notes, _share_global_batch(parser, args)))
    return replace(settings, saving=replace(settings.saving, keep_epochs=True)) if args.keep_checkpoints else settings


def finish_test(
    args: argparse.Namespace, run: Run, data: ImageData, model: nn.Module, precision: Precision, *methods: Any
) -> None:
    """Fail unless the run has learnt, and its `methods` (the sync, the optimizer and K-FAC) did something."""
    top1 = validate_models(run, data.val, model, precision, methods[0])["top1"]
    check_methods(run, *methods)
    run.say(verdict(top1, len(data.classes), is_generated=not args.data))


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
    unused = {*flags_of_other_datasets(args.dataset, IMAGE_DATASETS)}
    parser.drop_if_given(unused & _HARMLESS, f"on {args.dataset}")
    parser.drop_if_given(unused - _HARMLESS, f"on {args.dataset}", "leave it out, or give the --dataset that it is for")
    if not args.evaluate:
        parser.drop_if_given(["class_order"], "without --evaluate", "leave it out")
    if args.global_batch:
        parser.drop_if_given(["batch_size"], "with --global-batch")
    if not (args.val_split or own_data(args.data)):
        parser.drop_if_given(["split_seed"], "without --val-split", "add that, or give --seed for another run")


def _check_pixel_flags(parser: Parser, args: argparse.Namespace) -> None:
    for name in ("mean", "std"):
        values = getattr(args, name) or [0]
        if len(values) not in ((1,) if args.dataset == "mnist" else (1, 3)):
            parser.error(f"--{name} takes one number for all channels, or one for each")
        if max(values) > 1:
            parser.error(f"--{name} is on a scale of 0 to 1: divide it by 255")
