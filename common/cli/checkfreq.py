"""The rare flags of CheckFreq's own script, which train_imagenet.py accepts. The method is checkpoint/checkfreq.py."""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from common.cli.flags import faster_loading
from common.cli.own import own_data
from common.cli.parser import Parser, Spelling, non_negative_int, positive_float
from common.cli.shared import checked_settings
from common.run.loop import Run
from common.run.settings import RunSettings

PROFILED_STEPS = 10


# fmt: off
def add_flags(parser: Parser) -> None:
    parser.alias("--chk-prefix", "--output-dir")
    parser.alias("--steps-per-run", "--max-steps")
    parser.alias("--cf-iterator", "--checkfreq")

    add = parser.group("where the schedule starts", rare=True).add_argument
    add("--start-epoch", type=non_negative_int, default=0, metavar="N", help="the epoch at which the run starts")
    add = parser.group("more flags of CheckFreq", may_change=True, rare=True).add_argument
    add("--chk-mode-baseline", "--synchronous", action="store_true",
        help="block training during saves, which come by --chk-freq or --checkfreq, or else at epoch ends")
    add("--mint", action="store_true", help="keep the first --cache-size files that are read in memory")
    add("--cache-size", type=non_negative_int, metavar="N", help="number of files that --mint keeps on each node")
    add("--noeval", action="store_true", help="do not validate")
    add("--nopin", action="store_true", help="do not pin the native loader's batches")
    add("--barrier", action="store_true", help="make the ranks wait for each other after each step")
    add("--prof", action="store_true", help=f"take {PROFILED_STEPS} steps and write a torch.profiler trace")
    add("--amp", "--fp16", action=Spelling, nargs=0, means=lambda _: {"precision": "fp16"},
        help="the same as --precision fp16")
    add("--opt-level", action=Spelling, choices=("O0", "O1", "O2", "O3"),
        means=lambda level: {"precision": "fp32" if level == "O0" else "fp16"},
        help="apex's levels: O0 is fp32, and the others fp16")
    add("--loss-scale", "--static-loss-scale", type=_loss_scale, metavar="S",
        help="a fixed loss scale for fp16 (default: dynamic)")
    add("--dynamic-loss-scale", action="store_true", help="use a dynamic loss scale, whatever --loss-scale says")

    parser.ignore("--persist", "--overwrite", "--rename", because="every save is synced, renamed and pruned")
    parser.ignore("--dynamic", because="the tuned interval always adapts")
    parser.ignore("--keep-batchnorm-fp32", because="torch.amp always keeps it so")
    parser.ignore("--tic-tac", "--tic-tac-len", because="the newest two checkpoints are always kept")
    parser.ignore("--nnodes", "--node-rank", because="give it to torchrun, before the script's name")
    parser.ignore("--node-ip-list", "--node-port-list", nargs="*", because="torchrun connects the nodes")
# fmt: on


def parse(parser: Parser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, RunSettings]:
    args = parser.parse(argv)
    if args.mint != bool(args.cache_size):
        parser.error("--mint and --cache-size N go together, with N the number of files to keep in memory")
    if args.evaluate and args.noeval:
        parser.error("--evaluate and --noeval leave nothing to do: give one")
    if args.dataset != "imagenet":
        parser.warn_if_given(["mint", "cache_size", "nopin"], f"on {args.dataset}, which is held on the device")

    settings = checked_settings(parser, args, args.arch, start_epoch=args.start_epoch, barrier=args.barrier)
    if args.dataset == "imagenet" and not (args.mint or own_data(args.data)):
        settings = replace(settings, faster_loading=faster_loading(args, "--mint --cache-size N"))
    if args.chk_mode_baseline:
        every = args.chk_freq if args.checkfreq else args.chk_freq or 0
        settings = replace(settings, saving=replace(settings.saving, blocking=True, every=every))
    if args.prof:
        settings = replace(settings, profile=True, max_steps=args.max_steps or PROFILED_STEPS)
    args.loss_scale = None if args.dynamic_loss_scale else args.loss_scale
    return args, settings


def loading(args: argparse.Namespace) -> dict[str, Any]:
    """For `open_data`."""
    return {"pin_memory": not args.nopin, "cached_files": args.cache_size or 0, "val": args.test or not args.noeval}


def say_result(run: Run, metrics: Mapping[str, float] | None) -> None:
    """The line that CheckFreq's own tools look for."""
    top1, top5 = ((metrics or {}).get(name, math.nan) for name in ("top1", "top5"))
    run.say(f"##Top-1 {top1:.3f} ##Top-5 {top5:.3f} ##Perf {run.progress.samples_per_s:.1f}")


def _loss_scale(text: str) -> float | None:
    return None if text == "dynamic" else positive_float(text)
