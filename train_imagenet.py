"""Train an image classifier, with checkpoints after CheckFreq (Mohan,
Phanishayee and Chidambaram, FAST 2021). Repeat a command to continue it.

    torchrun --nproc_per_node=8 train_imagenet.py --dali --data DIR -a resnet50
    torchrun --nproc_per_node=2 train_imagenet.py --dali --test
"""

import argparse
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from common import cli
from common.cli import Recipe, build_recipe, learning_rate
from common.data import ImageData, Loader
from common.optim import Precision, Preconditioner, set_lr
from common.run import Run, RunSettings, start_run, validate
from common.sync import Sync
from common.tasks import score_models

PROFILED_STEPS = 10


# fmt: off
def build_parser() -> cli.Parser:
    parser = cli.Parser("train_imagenet", __doc__, defaults=cli.dependent_defaults)

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", type=cli.path, nargs="+", metavar="DIR",
        help="a folder with train/ and val/, tar files, or FILE.py:NAME for your own Datasets (default: .)")
    add("--epochs", type=cli.positive_int, default=3, metavar="N", help="passes over the training set")
    add("-b", "--batch-size", type=cli.positive_int, default=256, metavar="N", help="samples a step on each rank")
    add("-j", "--workers", type=cli.non_negative_int, default=4, metavar="N", help="loader workers on each rank")

    add = parser.group("model").add_argument
    add("-a", "--arch", default="resnet18", metavar="NAME", help="a built-in model, timm/NAME or FILE.py:NAME")

    # The recipe, the optimizer and the sync: SGD at 0.1 for a batch of 256, momentum 0.9, decay 1e-4, and DDP.
    cli.add_shared_flags(parser)
    parser.alias("--chk-prefix", "--output-dir")
    parser.alias("--steps-per-run", "--max-steps")
    parser.alias("--cf-iterator", "--checkfreq")

    add = parser.group("where the schedule starts", rare=True).add_argument
    add("--start-epoch", type=cli.non_negative_int, default=0, metavar="N", help="the epoch at which the run starts")
    add = parser.group("more flags of CheckFreq", may_change=True, rare=True).add_argument
    add("-p", "--print-freq", type=cli.positive_int, default=10, metavar="N", help="log every N steps")
    add("--chk-mode-baseline", "--synchronous", action="store_true",
        help="block training during saves, which come by --chk-freq or --checkfreq, or else at epoch ends")
    add("--mint", action="store_true", help="keep the first --cache-size files that are read in memory")
    add("--cache-size", type=cli.non_negative_int, metavar="N", help="number of files that --mint keeps on each node")
    add("--noeval", action="store_true", help="do not validate")
    add("--nopin", action="store_true", help="do not pin the native loader's batches")
    add("--barrier", action="store_true", help="make the ranks wait for each other after each step")
    add("--prof", action="store_true", help=f"take {PROFILED_STEPS} steps and write a torch.profiler trace")
    add("--amp", "--fp16", action=cli.Spelling, nargs=0, means=lambda _: {"precision": "fp16"},
        help="the same as --precision fp16")
    add("--opt-level", action=cli.Spelling, choices=("O0", "O1", "O2", "O3"),
        means=lambda level: {"precision": "fp32" if level == "O0" else "fp16"},
        help="apex's levels: O0 is fp32, and the others fp16")
    add("--loss-scale", "--static-loss-scale", type=loss_scale, metavar="S",
        help="a fixed loss scale for fp16 (default: dynamic)")
    add("--dynamic-loss-scale", action="store_true", help="use a dynamic loss scale, whatever --loss-scale says")

    parser.ignore("--persist", "--overwrite", "--rename", because="every save is synced, renamed and pruned")
    parser.ignore("--dynamic", because="the tuned interval always adapts")
    parser.ignore("--keep-batchnorm-fp32", because="torch.amp always keeps it so")
    parser.ignore("--tic-tac", "--tic-tac-len", because="the newest two checkpoints are always kept")
    parser.ignore("--nnodes", "--node-rank", because="give it to torchrun, before the script's name")
    parser.ignore("--node-ip-list", "--node-port-list", nargs="*", because="torchrun connects the nodes")
    return parser
# fmt: on


def loss_scale(text: str) -> float | None:
    return None if text == "dynamic" else cli.positive_float(text)


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv)
    if args.mint != bool(args.cache_size):
        parser.error("--mint and --cache-size N go together, with N the number of files to keep in memory")
    if args.evaluate and args.noeval:
        parser.error("--evaluate and --noeval leave nothing to do: give one")
    if args.dataset != "imagenet":
        parser.warn_if_given(["mint", "cache_size", "nopin"], f"on {args.dataset}, which is held on the device")

    settings = cli.checked_settings(parser, args, args.arch, start_epoch=args.start_epoch)
    if args.dataset == "imagenet" and not (args.mint or cli.own_data(args.data)):
        settings = replace(settings, faster_loading=cli.faster_loading(args, "--mint --cache-size N"))
    if args.chk_mode_baseline:
        every = args.chk_freq if args.checkfreq else args.chk_freq or 0
        settings = replace(settings, saving=replace(settings.saving, blocking=True, every=every))
    if args.prof:
        settings = replace(settings, profile=True, max_steps=args.max_steps or PROFILED_STEPS)
    return args, settings


def build_model(args: argparse.Namespace, run: Run, data: ImageData) -> nn.Module:
    """On the device, at its first weights. Change its layers here: the sync and the optimizer come afterwards."""
    return cli.build_model(args, run, data, args.arch)


def train_one_epoch(
    run: Run,
    loader: Loader,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    peak_lr: float,
    barrier: bool,
    recipe: Recipe,
    sync: Sync,
    kfac: Preconditioner | None,
) -> None:
    """`model` is the one to call, which is `sync.module`."""
    # After a resume this starts in the middle of the epoch. It seeds torch, numpy and `random` for each update.
    for step, (images, labels) in run.steps(loader, recipe.accum_steps):
        lr = learning_rate(peak_lr, step, recipe)  # a function of the position, so there is no scheduler to save
        set_lr(optimizer, lr)
        if recipe.mix:
            images, labels = recipe.mix(images, labels)
        if kfac:
            kfac.loss_weight = step.weight
        with sync.backward(step.updates):  # the ranks exchange nothing while gradients accumulate
            with precision.autocast():
                loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=recipe.label_smoothing)
            precision.backward(loss, step.weight)  # corrects for accumulation, and for a short last batch
        if step.updates:
            if recipe.max_grad_norm or kfac:  # from here on, the gradients are free of fp16's loss scale
                precision.unscale(optimizer, recipe.max_grad_norm)
            if kfac:
                kfac.step(lr)
            run.wait_for_snapshot()  # a checkpoint may still be reading the weights: change them only after this
            sync.before_update()
            precision.update(optimizer)  # steps, unless fp16 overflowed, and clears the gradients
            sync.after_update(run.progress.global_step, lr)  # gossip and local SGD exchange their weights here
            if recipe.ema and run.progress.global_step % recipe.ema_steps == 0:
                recipe.ema.update_parameters(model)
        if barrier:
            run.world.barrier()
        run.end_step(loss, lr)  # logs, and saves or stops when it is time


def validate_models(
    run: Run, loader: Loader, model: nn.Module, precision: Precision, recipe: Recipe, sync: Sync
) -> dict[str, float]:
    """`model` is the bare one, without DDP."""
    return score_models(
        lambda each: validate(each, run.stoppable(loader), run.world, precision), model, sync, recipe.ema
    )


def train(
    args: argparse.Namespace,
    run: Run,
    data: ImageData,
    model: nn.Module,
    precision: Precision,
    recipe: Recipe,
) -> None:
    global_batch = data.train.sampler.global_batch * recipe.accum_steps
    peak_lr = cli.scaled_rate(args, run, data.train)  # --lr x global batch / 256
    sync = cli.build_sync(args, model, run, data.train)
    optimizer, kfac = cli.build_optimizers(args, model, sync.group, precision)
    # What is registered is saved in every checkpoint, and restored here if the run resumes. Add your own state.
    cli.register_training(run, model, sync, recipe.ema, optimizer=optimizer, precision=precision, kfac=kfac)
    run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)

    for epoch in run.epochs():
        data.begin_epoch(epoch)
        sync.begin_epoch(epoch)
        cli.schedule_kfac(args, kfac, epoch)
        train_one_epoch(run, data.train, sync.module, optimizer, precision, peak_lr, args.barrier, recipe, sync, kfac)
        run.end_epoch(None if args.noeval else validate_models(run, data.val, model, precision, recipe, sync))
    if args.test:
        top1 = validate_models(run, data.val, model, precision, recipe, sync)["top1"]
        cli.finish_test(args, run, top1, len(data.classes), sync, optimizer, kfac)


def main(argv: Sequence[str] | None = None) -> None:
    args, settings = parse_args(argv)
    loading: dict[str, Any] = {"pin_memory": not args.nopin, "cached_files": args.cache_size or 0}
    loading["val"] = args.test or not args.noeval
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run, None if args.dynamic_loss_scale else args.loss_scale)
        data = stack.enter_context(cli.open_data(args, run, args.arch, precision, **loading))
        model = build_model(args, run, data)
        if args.evaluate:
            metrics = cli.evaluate(args, run, data, model, precision)
        else:
            train(args, run, data, model, precision, build_recipe(args, model, cli.head_size(args, data)))
            metrics = run.progress.last_val or {"top1": math.nan, "top5": math.nan}
        run.say(f"##Top-1 {metrics['top1']:.3f} ##Top-5 {metrics['top5']:.3f} ##Perf {run.progress.samples_per_s:.1f}")


if __name__ == "__main__":
    main()
