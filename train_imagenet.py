"""Train an image classifier on folders of images, with checkpoints that are cheap enough to take often.

    torchrun --nproc_per_node=8 train_imagenet.py --dali --data DIR -a resnet50 --epochs 90
    torchrun --nproc_per_node=8 train_imagenet.py --dali --data DIR @recipes/modern.args
    torchrun --nproc_per_node=2 train_imagenet.py --dali --test

Run a command again to continue it from where it stopped. The checkpoints follow CheckFreq
(Mohan, Phanishayee and Chidambaram, FAST 2021).
"""

import argparse
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchvision.transforms import v2

from common import cli
from common.base.distributed import averaging_gradients, data_parallel
from common.base.errors import UserError
from common.cli.parser import (
    Parser,
    fraction,
    non_negative_float,
    non_negative_int,
    path,
    positive_float,
    positive_int,
    probability,
)
from common.data.images import ImageData
from common.data.loader import Loader
from common.data.pipeline.augment import Augmentation
from common.data.pipeline.stages import Stage
from common.models.classifiers import (
    build_classifier,
    load_initial_weights,
    place,
    require_image_sizes,
    synchronise_batch_norm,
)
from common.optim.basic import adamw, parameter_groups, sgd
from common.optim.ema import MovingAverage
from common.optim.precision import Precision
from common.optim.schedules import cosine, scale_to_batch, set_lr, step_decay, warmup_fraction
from common.run.accuracy import validate
from common.run.loop import Run
from common.run.progress import Step
from common.run.settings import RunSettings
from common.run.startup import start_run
from common.tasks import selftest

WARMUP_EPOCHS = 5
ADAMW_LR = 0.001
PROFILED_STEPS = 10


@dataclass(frozen=True)
class Recipe:
    """What a step does beyond the classic recipe, which these defaults give."""

    warmup_epochs: int = WARMUP_EPOCHS
    cosine_epochs: int | None = None
    label_smoothing: float = 0.0
    mix: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None
    max_grad_norm: float | None = None
    accum_steps: int = 1
    ema: AveragedModel | None = None
    ema_steps: int = 1


CLASSIC = Recipe()


# fmt: off
def build_parser() -> Parser:
    preset = selftest.image_preset() | {"arch": "tiny", "epochs": 4}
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
    add("--optimizer", type=str.lower, choices=("sgd", "adamw"), default="sgd", help="both fused")
    add("--lr", "--learning-rate", type=non_negative_float, default=0.1,
        help=f"peak rate at a global batch of 256; {ADAMW_LR} for AdamW")
    add("--momentum", type=non_negative_float, default=0.9, metavar="M", help="of SGD")
    add("--weight-decay", "--wd", type=non_negative_float, default=1e-4, metavar="W", help="on all parameters")
    add("--sync-bn", action="store_true", help="BatchNorm over the global batch")
    add("--iters", type=int, default=-1, metavar="N", help="end each epoch after N steps; -1 is all")

    add = parser.group("recipe; @recipes/NAME.args holds a whole one").add_argument
    add("--lr-schedule", choices=("step", "cosine"), default="step", help="step: x 0.1 at epochs 30, 60, 80, 90, ...")
    add("--warmup-epochs", type=non_negative_int, default=WARMUP_EPOCHS, metavar="N", help="in which the rate rises")
    add("--label-smoothing", type=probability, default=0.0, metavar="P", help="spread over all classes")
    add("--no-norm-bias-decay", action="store_true", help="no weight decay on norms and biases")
    add("--clip-grad-norm", type=positive_float, metavar="MAX", help="of all gradients together")
    add("--accum-steps", type=positive_int, default=1, metavar="N", help="batches in one update")
    add("--mixup-alpha", type=non_negative_float, default=0.0, metavar="A", help="0 is off")
    add("--cutmix-alpha", type=non_negative_float, default=0.0, metavar="A", help="with both, a batch gets one of them")
    add("--trivial-augment", action="store_true", help="one random operation of TrivialAugment on each image")
    add("--random-erase", type=probability, default=0.0, metavar="P", help="the chance that an image loses a box")
    add("--ema-decay", type=fraction, metavar="D", help="keep a moving average of the model, and validate it too")
    add("--ema-steps", type=positive_int, default=1, metavar="N", help="update that average every N steps")
    add("--train-sizes", type=non_negative_int, nargs="+", default=[], metavar="N",
        help="pairs of an epoch and the side of the training crops from then on; validation keeps --image-size")

    cli.add_common_flags(parser)
    cli.add_speed_flags(parser)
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


def default_rate(args: argparse.Namespace) -> dict[str, float]:
    if args.optimizer == "adamw":
        return {"lr": 0.1 if args.test else ADAMW_LR}
    return {"lr": 1.0} if args.test else {}


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv, default_rate)
    size_epochs, sizes = args.train_sizes[::2], args.train_sizes[1::2]
    if len(size_epochs) != len(sizes) or size_epochs != sorted(set(size_epochs)) or 0 in sizes:
        parser.error("--train-sizes takes pairs of a rising epoch and a size, such as 0 128 30 176 80 224")
    if args.ema_steps > 1 and not args.ema_decay:
        parser.error("--ema-steps needs --ema-decay, such as 0.999")
    if args.mint != bool(args.cache_size):
        parser.error("--mint and --cache-size N go together, with N the number of files to keep in memory")
    if args.evaluate and args.noeval:
        parser.error("--evaluate and --noeval leave nothing to do: give one")
    if args.precision == "fp32" and (args.amp or args.opt_level) and args.opt_level != "O0":
        args.precision = "fp16"

    speed = cli.speed_settings(parser, args, accumulates=args.accum_steps > 1, second_order=False)
    settings = cli.run_settings(parser, args, args.arch, start_epoch=args.start_epoch, **speed)
    if args.chk_mode_baseline:
        settings = replace(settings, saving=replace(settings.saving, blocking=True, every=args.chk_freq or 0))
    if args.prof:
        settings = replace(settings, profile=True, max_steps=args.max_steps or PROFILED_STEPS)
    return args, settings


def learning_rate(peak_lr: float, step: Step, recipe: Recipe = CLASSIC) -> float:
    warmup = warmup_fraction(step.epoch, step.index, step.per_epoch, recipe.warmup_epochs)
    if recipe.cosine_epochs is None:
        return peak_lr * warmup * step_decay(step.epoch, [80, *range(30, step.epoch + 1, 30)])
    since_warmup = step.epoch + step.index / step.per_epoch - recipe.warmup_epochs
    return warmup * cosine(peak_lr, 0, since_warmup / max(1, recipe.cosine_epochs - recipe.warmup_epochs))


def build_model(args: argparse.Namespace, run: Run, data: ImageData) -> nn.Module:
    classes = args.classes or len(data.classes)
    if classes < len(data.classes):
        raise UserError(f"--classes is {classes}, but the data has {len(data.classes)}. Leave the flag out.")
    model = build_classifier(args.arch, classes, data.preprocessing.size, for_pretrained=args.pretrained)
    require_image_sizes(model, args.arch, args.train_sizes[1::2], "--train-sizes")
    model = place(model, run.world.device, cli.uses_channels_last(args, run.world.device))
    if not run.is_resumed:
        load_initial_weights(model, run.world, args.init_from, args.arch if args.pretrained else None)
    return synchronise_batch_norm(model, run.world) if args.sync_bn else model


def build_recipe(args: argparse.Namespace, model: nn.Module, classes: int) -> Recipe:
    alphas = {v2.MixUp: args.mixup_alpha, v2.CutMix: args.cutmix_alpha}
    mixes = [kind(alpha=alpha, num_classes=classes) for kind, alpha in alphas.items() if alpha]
    return Recipe(
        warmup_epochs=args.warmup_epochs,
        cosine_epochs=args.epochs if args.lr_schedule == "cosine" else None,
        label_smoothing=args.label_smoothing,
        mix=v2.RandomChoice(mixes) if mixes else None,
        max_grad_norm=args.clip_grad_norm,
        accum_steps=args.accum_steps,
        ema=MovingAverage(model, args.ema_decay) if args.ema_decay else None,
        ema_steps=args.ema_steps,
    )


def train_one_epoch(
    run: Run,
    loader: Loader,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    peak_lr: float,
    barrier: bool = False,
    recipe: Recipe = CLASSIC,
) -> None:
    for step, (images, labels) in run.steps(loader, recipe.accum_steps):
        lr = learning_rate(peak_lr, step, recipe)
        set_lr(optimizer, lr)
        if recipe.mix:
            images, labels = recipe.mix(images, labels)
        with averaging_gradients(model, now=step.updates):
            with precision.autocast():
                loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=recipe.label_smoothing)
            precision.backward(loss, step.weight)
        if step.updates:
            run.wait_for_snapshot()
            if recipe.max_grad_norm:
                precision.unscale(optimizer, recipe.max_grad_norm)
            precision.update(optimizer)
            if recipe.ema and run.progress.global_step % recipe.ema_steps == 0:
                recipe.ema.update_parameters(model)
        if barrier:
            run.world.barrier()
        run.end_step(loss, lr)


def validate_models(
    run: Run, loader: Loader, model: nn.Module, precision: Precision, recipe: Recipe
) -> dict[str, float]:
    figures = validate(model, run.stoppable(loader), run.world, precision)
    if recipe.ema:
        averaged = validate(recipe.ema.module, run.stoppable(loader), run.world, precision)
        figures |= {f"ema_{name}": averaged[name] for name in ("loss", "top1", "top5")}
    return figures


def train(
    args: argparse.Namespace,
    run: Run,
    data: ImageData,
    model: nn.Module,
    precision: Precision,
    recipe: Recipe = CLASSIC,
) -> None:
    global_batch = data.train.sampler.global_batch * recipe.accum_steps
    peak_lr, decay_1d = scale_to_batch(args.lr, global_batch), not args.no_norm_bias_decay
    optimizer: torch.optim.Optimizer
    if args.optimizer == "adamw":
        optimizer = adamw(parameter_groups(model, decay_1d=decay_1d), peak_lr, args.weight_decay)
    else:
        optimizer = sgd(model, peak_lr, args.momentum, args.weight_decay, decay_1d=decay_1d)
    run.register(optimizer=optimizer, precision=precision)
    run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)

    # The bare model is what gets validated and saved.
    wrapped = data_parallel(
        model, run.world, deterministic=args.deterministic, compile=args.compile, compile_mode=args.compile_mode
    )
    for epoch in run.epochs():
        data.begin_epoch(epoch)
        train_one_epoch(run, data.train, wrapped, optimizer, precision, peak_lr, args.barrier, recipe)
        run.end_epoch(None if args.noeval else validate_models(run, data.val, model, precision, recipe))


def main(argv: Sequence[str] | None = None) -> None:
    args, settings = parse_args(argv)
    loading = {
        "pin_memory": not args.nopin,
        "cached_files": args.cache_size or 0,
        "max_steps_per_epoch": args.iters * args.accum_steps if args.iters > 0 else None,
        "val": args.test or not args.noeval,
        "augmentation": Augmentation(args.trivial_augment, args.random_erase),
        "stages": tuple(map(Stage, args.train_sizes[::2], args.train_sizes[1::2])),
    }
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run, None if args.dynamic_loss_scale else args.loss_scale)
        dtype = cli.batch_dtype(
            precision, args.arch, is_read_by_model_alone=not (args.mixup_alpha or args.cutmix_alpha)
        )
        data = stack.enter_context(cli.open_images(args, run, args.arch, dtype=dtype, **loading))
        model = build_model(args, run, data)
        run.register(model=model)
        recipe = build_recipe(args, model, args.classes or len(data.classes))
        if recipe.ema:
            run.register(ema=recipe.ema)
        if args.evaluate:
            run.begin(data.describe())
            figures = validate_models(run, data.val, model, precision, recipe)
            run.log_validation(figures)
        else:
            train(args, run, data, model, precision, recipe)
            figures = run.progress.last_val or {"top1": math.nan, "top5": math.nan}
            if args.test:
                top1 = validate(model, run.stoppable(data.val), run.world, precision)["top1"]
                run.say(selftest.verdict(top1, len(data.classes)))
        run.say(f"##Top-1 {figures['top1']:.3f} ##Top-5 {figures['top5']:.3f} ##Perf {run.progress.samples_per_s:.1f}")


if __name__ == "__main__":
    main()
