"""Train an image classifier on folders of images, with checkpoints that are cheap enough to take often.

    torchrun --nproc_per_node=8 train_imagenet.py --dali --data DIR -a resnet50 --epochs 90
    torchrun --nproc_per_node=2 train_imagenet.py --dali --test

Run a command again to continue it from where it stopped. The checkpoints follow CheckFreq
(Mohan, Phanishayee and Chidambaram, FAST 2021).
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from common import cli, selftest
from common.accuracy import validate
from common.data.images import ImageData
from common.data.loader import Loader
from common.distributed import data_parallel
from common.errors import UserError
from common.models.classifiers import build_classifier, load_initial_weights, place, synchronise_batch_norm
from common.optim import sgd
from common.parser import Parser, non_negative_float, non_negative_int, path, positive_float, positive_int
from common.precision import Precision
from common.progress import Step
from common.run import Run
from common.schedules import scale_to_batch, set_lr, step_decay, warmup_fraction
from common.settings import RunSettings
from common.startup import start_run

WARMUP_EPOCHS = 5
PROFILED_STEPS = 10


# fmt: off
def build_parser() -> Parser:
    preset = selftest.image_preset() | {"arch": "tiny", "lr": 1.0, "epochs": 4}
    parser = Parser("train_imagenet", __doc__, test_preset=preset)

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", type=path, nargs="+", metavar="DIR", help="holds train/ and val/, or is those two (default: .)")
    add("--epochs", type=positive_int, default=3, metavar="N", help="the classic recipe has 90")
    add("--start-epoch", type=non_negative_int, default=0, metavar="N", help="where a new run starts")
    add("-b", "--batch-size", type=positive_int, default=256, metavar="N", help="for each rank")
    add("-j", "--workers", type=non_negative_int, default=4, metavar="N", help="loader workers for each rank")
    add("-p", "--print-freq", type=positive_int, default=10, metavar="N", help="log every N steps")

    add = parser.group("model and optimizer").add_argument
    add("-a", "--arch", default="resnet18", metavar="NAME", help="any torchvision classifier")
    add("--classes", type=positive_int, metavar="N", help="outputs of the head (default: one for each class folder)")
    add("--pretrained", action="store_true", help="start from torchvision's ImageNet weights")
    add("--lr", "--learning-rate", type=non_negative_float, default=0.1, help="peak rate at a global batch of 256")
    add("--momentum", type=non_negative_float, default=0.9, metavar="M", help="of SGD")
    add("--weight-decay", "--wd", type=non_negative_float, default=1e-4, metavar="W", help="on all parameters")
    add("--sync-bn", action="store_true", help="BatchNorm over the global batch")
    add("--iters", type=int, default=-1, metavar="N", help="end each epoch after N steps; -1 is all")

    cli.add_common_flags(parser)
    parser.alias("--chk-prefix", "--output-dir")
    parser.alias("--steps-per-run", "--max-steps")
    parser.alias("--cf-iterator", "--checkfreq")

    add = parser.group("more flags of CheckFreq", may_change=True).add_argument
    add("--chk-mode-baseline", "--synchronous", action="store_true", help="blocking saves, every --chk-freq steps")
    add("--mint", action="store_true", help="keep the first --cache-size files that are read in memory")
    add("--cache-size", type=non_negative_int, metavar="N", help="files on each node")
    add("--noeval", action="store_true", help="do not validate")
    add("--nopin", action="store_true", help="do not pin the native loader's batches")
    add("--barrier", action="store_true", help="make the ranks wait for each other after each step")
    add("--prof", action="store_true", help=f"take {PROFILED_STEPS} steps and write a torch.profiler trace")
    add("--amp", "--fp16", action="store_true", help="--precision fp16")
    add("--opt-level", choices=("O0", "O1", "O2", "O3"), help="apex's levels: O0 is fp32, and the others fp16")
    add("--loss-scale", "--static-loss-scale", type=loss_scale, metavar="S", help="for fp16 (default: dynamic)")
    add("--dynamic-loss-scale", action="store_true", help="overrides --loss-scale")

    parser.ignore("--persist", "--overwrite", "--rename", because="every save is synced, renamed and pruned")
    parser.ignore("--dynamic", because="the tuned interval always adapts")
    parser.ignore("--keep-batchnorm-fp32", because="torch.amp always keeps it so")
    parser.ignore("--tic-tac", "--tic-tac-len", because="the newest two checkpoints are always kept")
    parser.ignore("--nnodes", "--node-rank", because="give it to torchrun, before the script's name")
    parser.ignore("--node-ip-list", "--node-port-list", nargs="*", because="torchrun connects the nodes")
    return parser
# fmt: on


def loss_scale(text: str) -> float | None:
    return None if text == "dynamic" else positive_float(text)


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv)
    if args.mint != bool(args.cache_size):
        parser.error("--mint and --cache-size N go together, with N the number of files to keep in memory")
    if args.evaluate and args.noeval:
        parser.error("--evaluate and --noeval leave nothing to do: give one")
    if args.precision == "fp32" and (args.amp or args.opt_level) and args.opt_level != "O0":
        args.precision = "fp16"

    settings = cli.run_settings(parser, args, args.arch, start_epoch=args.start_epoch)
    if args.chk_mode_baseline:
        settings = replace(settings, saving=replace(settings.saving, blocking=True, every=args.chk_freq or 0))
    if args.prof:
        settings = replace(settings, profile=True, max_steps=args.max_steps or PROFILED_STEPS)
    return args, settings


def learning_rate(peak_lr: float, step: Step) -> float:
    warmup = warmup_fraction(step.epoch, step.index, step.per_epoch, WARMUP_EPOCHS)
    return peak_lr * warmup * step_decay(step.epoch, [80, *range(30, step.epoch + 1, 30)])


def build_model(args: argparse.Namespace, run: Run, data: ImageData) -> nn.Module:
    classes = args.classes or len(data.classes)
    if classes < len(data.classes):
        raise UserError(f"--classes is {classes}, but the data has {len(data.classes)}. Leave the flag out.")
    model = build_classifier(args.arch, classes, data.preprocessing.size, for_pretrained=args.pretrained)
    model = place(model, run.world.device, cli.uses_channels_last(args, run.world.device))
    if not run.is_resumed:
        load_initial_weights(model, run.world, args.init_from, args.arch if args.pretrained else None)
    return synchronise_batch_norm(model, run.world) if args.sync_bn else model


def train_one_epoch(
    run: Run,
    loader: Loader,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    peak_lr: float,
    barrier: bool = False,
) -> None:
    for step, (images, labels) in run.steps(loader):
        lr = learning_rate(peak_lr, step)
        set_lr(optimizer, lr)
        with precision.autocast():
            loss = nn.functional.cross_entropy(model(images), labels)
        precision.backward(loss * step.weight)
        run.wait_for_snapshot()
        precision.update(optimizer)
        if barrier:
            run.world.barrier()
        run.end_step(loss, lr)


def train(args: argparse.Namespace, run: Run, data: ImageData, model: nn.Module, precision: Precision) -> None:
    global_batch = data.train.sampler.global_batch
    peak_lr = scale_to_batch(args.lr, global_batch)
    optimizer = sgd(model, peak_lr, args.momentum, args.weight_decay)
    run.register(optimizer=optimizer, precision=precision)
    run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)

    # The bare model is what gets validated and saved.
    wrapped = data_parallel(model, run.world, deterministic=args.deterministic, compile=args.compile)
    for _ in run.epochs():
        train_one_epoch(run, data.train, wrapped, optimizer, precision, peak_lr, args.barrier)
        run.end_epoch(None if args.noeval else validate(model, run.stoppable(data.val), run.world, precision))


def main(argv: Sequence[str] | None = None) -> None:
    args, settings = parse_args(argv)
    loading = {
        "pin_memory": not args.nopin,
        "cached_files": args.cache_size or 0,
        "max_steps_per_epoch": args.iters if args.iters > 0 else None,
        "val": args.test or not args.noeval,
    }
    with start_run(settings) as run, cli.open_images(args, run, args.arch, **loading) as data:
        precision = Precision(args.precision, run.world.device, None if args.dynamic_loss_scale else args.loss_scale)
        model = build_model(args, run, data)
        run.register(model=model)
        if args.evaluate:
            run.begin(data.describe())
            figures = validate(model, run.stoppable(data.val), run.world, precision)
            run.log_validation(figures)
        else:
            train(args, run, data, model, precision)
            figures = run.progress.last_val or {"top1": math.nan, "top5": math.nan}
            if args.test:
                top1 = validate(model, run.stoppable(data.val), run.world, precision)["top1"]
                run.say(selftest.verdict(top1, len(data.classes)))
        run.say(f"##Top-1 {figures['top1']:.3f} ##Top-5 {figures['top5']:.3f} ##Perf {run.progress.samples_per_s:.1f}")


if __name__ == "__main__":
    main()
