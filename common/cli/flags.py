"""The flags that every script takes, and the values that they stand for."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from common.base.distributed import PEER_TIMEOUT
from common.base.errors import UserError
from common.base.hardware import has_bf16
from common.checkpoint.checkfreq import SavePolicy
from common.cli.parser import (
    BOOL,
    Parser,
    fraction,
    non_negative_float,
    non_negative_int,
    path,
    positive_float,
    positive_int,
    probability,
)
from common.data.image_data import MAX_BAD_SHARE, LoaderOptions, Validation
from common.data.pipeline.crops import Preprocessing
from common.optim.precision import DTYPES, Precision
from common.run.loop import Run
from common.run.settings import RunSettings

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# These may change while a run is unfinished. A finished one has no result for other values of them.
_RESULT_FLAGS = (
    *("batch_size", "global_batch", "buckets", "val_labels", "noeval", "dali", "dali_cpu", "compile", "tf32"),
    *("deterministic", "chk_freq", "chk_overhead", "chk_min_seconds", "checkfreq", "chk_mode_baseline"),
)


# fmt: off
def add_common_flags(parser: Parser) -> None:
    """The script itself adds --data, --epochs, --batch-size, --workers and --print-freq."""
    add = parser.group("start of the run", rare=True).add_argument
    add("-t", "--test", action="store_true", help="check the set-up on a small generated data set")
    add("--seed", type=int, default=0, metavar="N", help="seed of weights, order and crops")
    add("--init-from", type=path, metavar="FILE", help="start from the weights in this file or run folder")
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

    add = parser.group("evaluation and speed", may_change=True, rare=True).add_argument
    add("-e", "--evaluate", action="store_true", help="validate the model, and do not train")
    add("--dali", action="store_true", help="load images with DALI, on the GPU if there is one")
    add("--dali-cpu", action="store_true", help="load images with DALI, decoding on the CPU")
    add("--compile", action="store_true", help="compile the model with torch.compile")
    add("--channels-last", **BOOL, help="use the channels-last memory format (default: on CUDA)")
    _add_launch_flags(parser)


def add_run_flags(parser: Parser, *, epochs: int, batch_size: int) -> None:
    """All that `run_settings` needs, in place of `add_common_flags`, for a script that does not classify images."""
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seed of weights, order and crops")
    add = parser.group("length and loading", may_change=True, rare=True).add_argument
    add("--epochs", type=positive_int, default=epochs, metavar="N", help="passes over the training set")
    add("-b", "--batch-size", type=positive_int, default=batch_size, metavar="N", help="samples a step on each rank")
    add("-j", "--workers", type=non_negative_int, default=2, metavar="N", help="loader workers for each rank")
    add("-p", "--print-freq", type=positive_int, default=10, metavar="N", help="log every N steps")
    _add_launch_flags(parser)


def _add_launch_flags(parser: Parser) -> None:
    add = parser.group("run folder and checkpoints", may_change=True, rare=True).add_argument
    add("--output-dir", type=path, metavar="DIR", help="the run folder (default: runs/SCRIPT/MODEL-HASH)")
    add("--resume", type=_resume_path, nargs="?", metavar="PATH",
        help="continue from this checkpoint or run; a run continues in its own folder anyway")
    add("--fresh", action="store_true", help="move the earlier run aside, and start over")
    add("--allow-edits", action="store_true", help="go on although your code, or a file that a flag names, has changed")
    add("--max-steps", type=positive_int, metavar="N", help="save and stop after N steps of this launch")
    add("--chk-freq", type=non_negative_int, metavar="N",
        help="save every N steps, or with 0 at epoch ends only (default: a measured interval)")
    add("--chk-overhead", type=fraction, default=SavePolicy.overhead, metavar="P",
        help="share of the training time that checkpoints may cost")
    add("--chk-min-seconds", type=non_negative_float, default=SavePolicy.min_seconds, metavar="S",
        help="least time between checkpoints at the measured interval")
    add("--checkfreq", action="store_true", help="save as often as --chk-overhead allows, without --chk-min-seconds")
    add("--tensorboard", action="store_true", help="also write the figures as TensorBoard events")

    add = parser.group("hardware", may_change=True, rare=True).add_argument
    add("--device", choices=("auto", "cpu", "cuda"), default="auto",
        help="where to train; auto takes a GPU if there is one")
    add("--deterministic", action="store_true", help="make equal commands give bit-equal weights")
    add("--peer-timeout", type=positive_float, default=PEER_TIMEOUT, metavar="S",
        help="end the job when a rank gives no sign of life for S seconds")
    add("--local-rank", type=int, help=argparse.SUPPRESS)  # old launchers pass it, and set the variable too


def add_speed_flags(parser: Parser) -> None:
    add = parser.group("GPU kernels", may_change=True, rare=True).add_argument
    add("--tf32", **BOOL,
        help="TF32 in fp32 matmuls and convolutions (default: on, but off for matmuls under K-FAC and mL-BFGS)")
    add("--compile-mode", choices=COMPILE_MODES, metavar="MODE",
        help=f"use torch.compile in this mode: {', '.join(COMPILE_MODES)}")
# fmt: on


def build_precision(args: argparse.Namespace, run: Run, loss_scale: float | None = None) -> Precision:
    """Under `--precision auto` a run keeps the type that it began with, also on other hardware."""
    name, device = args.precision, run.world.device
    if name == "auto":
        all_have_bf16 = all(run.world.gather(has_bf16(device)))
        # Weights from elsewhere are scored in fp32, as their published figures are.
        name = run.settle("precision", "bf16" if all_have_bf16 and not args.evaluate else "fp32")
        if args.evaluate and not all_have_bf16:
            name = "fp32"
        elif name == "bf16" and device.type == "cuda" and not all_have_bf16:
            raise UserError(
                "This run began in bf16, which not all of these GPUs have. Continue it on GPUs that do, or start a "
                "new run from its weights with --init-from."
            )
        run.say(f"--precision auto: this {'evaluation' if args.evaluate else 'run'} is in {name}.")
    run.record(precision=name)
    return Precision(name, device, loss_scale)


def run_settings(parser: Parser, args: argparse.Namespace, model_name: str, **changes: Any) -> RunSettings:
    """`changes` set the fields that only some scripts have flags for."""
    warnings = list(parser.warnings)
    if args.checkfreq and args.chk_freq is not None:
        warnings.append("--chk-freq fixes the interval, so --checkfreq has no effect.")
    flags = parser.resolved_flags(args)
    weight_flags = tuple(name for name in ("init_from", "pretrained") if flags.get(name))
    if len(weight_flags) > 1:
        parser.error("--pretrained and --init-from both set the first weights: give one")
    if flags.get("val_split") and flags.get("val_labels"):
        parser.error("--val-split and --val-labels both choose the validation images: give one")
    settings = replace(
        parser.settings(args, model_name),
        warnings=tuple(dict.fromkeys(warnings)),
        output_dir=args.output_dir,
        resume=args.resume,
        fresh=args.fresh,
        allow_edits=args.allow_edits,
        test=flags.get("test", False),
        evaluate=flags.get("evaluate", False),
        weight_flags=weight_flags,
        result_flags=_RESULT_FLAGS,
        evaluated=parser.evaluated,
        seed=args.seed,
        deterministic=args.deterministic,
        device=args.device,
        peer_timeout=args.peer_timeout,
        max_steps=args.max_steps,
        print_freq=args.print_freq,
        tensorboard=args.tensorboard,
        faster_loading=faster_loading(args),
        saving=save_policy(args),
    )
    return replace(settings, **changes)


def save_policy(args: argparse.Namespace) -> SavePolicy:
    return SavePolicy(args.chk_freq, args.chk_overhead, 0 if args.checkfreq else args.chk_min_seconds)


def preprocessing(args: argparse.Namespace, size: int, *, like_inception: bool) -> Preprocessing:
    val_resize = args.val_resize or (320 if like_inception and size == 299 else size * 256 // 224)
    return Preprocessing(size, val_resize, tuple(args.crop_area), tuple(args.crop_ratio))


def uses_channels_last(args: argparse.Namespace, device: torch.device) -> bool:
    return device.type == "cuda" if args.channels_last is None else args.channels_last


def loader_options(args: argparse.Namespace, run: Run, **changes: Any) -> LoaderOptions:
    """`changes` set the fields that only some scripts have flags for."""
    class_order = args.class_order or ("number" if args.pretrained else "ask")
    validation = Validation(
        args.val_labels,
        args.val_split,
        args.split_seed,
        by_position=bool(args.val_split) and not run.settle("val_split_by_name", True),
        train_labels=args.train_labels,
        label_key=args.label_key,
        file_key=args.file_key,
        class_order=class_order if args.evaluate else None,
        as_released="lenient readers" in run.former_rules,
        run_folder=run.folder.path.resolve(),
    )
    keeps_classes = args.evaluate or (validation.as_released and args.train_labels)  # as its table was read then
    options = LoaderOptions(
        args.batch_size,
        args.workers,
        args.dali,
        args.dali_cpu,
        uses_channels_last(args, run.world.device),
        train=not args.evaluate,
        validation=validation,
        max_bad_share=args.max_bad_share,
        last_epoch=args.epochs - 1,
        detects_rotation=not (args.exif_rotate or args.no_exif_rotate or run.earlier or run.is_resumed),
        classes=run.earlier.get("classes") if keeps_classes else None,
    )
    return replace(options, **changes)


def faster_loading(args: argparse.Namespace, *more: str, has_dali: bool = True) -> str:
    """What to try when the run waits for data. `more` are the script's own flags that would help."""
    if not hasattr(args, "dali"):
        return f"Try more --workers than {args.workers}."
    dali = ["--dali in place of --dali-cpu"] if args.dali_cpu else [] if args.dali or not has_dali else ["--dali"]
    flags = ", ".join([f"more --workers than {args.workers}", *dali, *more])
    return "" if args.test else f"Try {flags}, or a copy of the data on a local disk."


def _resume_path(text: str) -> Path | None:
    """Some of the originals take True or False here."""
    return None if text.lower() in ("true", "false", "") else path(text)
