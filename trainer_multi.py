"""Train on images, text or speech, with SGD, AdamW, mL-BFGS or K-FAC.

    python trainer_multi.py --dataset mnist --data-dir DIR --dnn lenet --max-epochs 10
    torchrun --nproc_per_node=4 trainer_multi.py --dataset ptb --data-dir DIR --lr 22 --batch-size 20
    torchrun --nproc_per_node=2 trainer_multi.py --test --dataset cifar10 --optimizer KFAC

Run a command again to continue it from where it stopped. The recipes are those of MG-WFBP (Shi, Chu and Li,
INFOCOM 2019) and of mL-BFGS (Niu, Fabian, Lee, Soltanolkotabi and Avestimehr, TMLR 2023).
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from common import cli
from common.base.distributed import averaging_gradients, data_parallel
from common.base.errors import UserError
from common.cli.optimizers import (
    build_kfac,
    build_optimizer,
    diagnostics,
    flags_of_other_optimizers,
    gradient_norm,
    schedule_kfac,
)
from common.cli.parser import (
    Parser,
    boolean,
    non_negative_float,
    non_negative_int,
    path,
    positive_float,
    positive_int,
    probability,
)
from common.cli.phases import Phases, parse_phases
from common.cli.tasks import flags_of_other_datasets, open_task
from common.models.by_dataset import MODELS, check_model_fits
from common.models.size import count_flops, count_parameters
from common.optim.kfac import KFAC
from common.optim.precision import Precision
from common.optim.schedules import cosine, set_lr, step_decay, warmup_fraction
from common.run.loop import Run
from common.run.progress import Step
from common.run.settings import RunSettings
from common.run.startup import start_run
from common.tasks import selftest
from common.tasks.task import Task

COSINE_FLOOR = 1e-4
MLBFGS_LOSS_SCALE = 1024.0

# fmt: off
# A data set's row changes the parser's defaults, and the mlbfgs row then changes those.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mnist":    {"warmup_epochs": 5, "decay_steps": [81, 122, 155], "dnn": "lenet"},
    "cifar10":  {"warmup_epochs": 5, "decay_steps": [81, 122, 155]},
    "cifar100": {"warmup_epochs": 5, "decay_steps": [81, 122, 155]},
    "imagenet": {"warmup_epochs": 5, "decay_steps": [30, 60, 80], "momentum": 0.875, "weight_decay": 2**-14},
    "ptb":      {"decay_steps": [24, 60, 80], "momentum": 0.0, "weight_decay": 0.0, "clip_grad_norm": 0.25,
                 "dnn": "lstm", "hidden_size": 1500, "hidden_layers": 2},
    "an4":      {"decay_period": 1, "lr_decay": 1 / 1.01, "clip_grad_norm": 400.0,
                 "dnn": "lstman4", "hidden_size": 800, "hidden_layers": 5},
    "mlbfgs":   {"epochs": 100, "momentum": 0.9, "weight_decay": 1e-4, "lr_schedule": "cosine", "warmup_epochs": 0},
}


def build_parser() -> Parser:
    parser = Parser("trainer_multi", __doc__, test_preset={})

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", "--data-dir", type=path, nargs="+", metavar="DIR", help="the data set's folder (default: ./data)")
    add("--epochs", "--max-epochs", "--max-epoch", type=positive_int, default=200, metavar="N", help="mlbfgs: 100")
    add("--start-epoch", type=non_negative_int, default=0, metavar="N", help="where a new run starts")
    add("-b", "--batch-size", type=positive_int, default=32, metavar="N", help="for each rank")
    add("-j", "--workers", type=non_negative_int, default=4, metavar="N", help="for each rank, on imagenet and an4")
    add("-p", "--print-freq", type=positive_int, default=20, metavar="N", help="log every N steps")
    add("--logdir", type=path, metavar="DIR", help="--output-dir, with --tensorboard if that is installed")
    add("--dist-backend", choices=("nccl", "gloo"), help="(default: nccl on GPUs)")

    add = parser.group("task; the data set and the recipe change some defaults, by the script's DEFAULTS").add_argument
    add("--recipe", choices=("mgwfbp", "mlbfgs"), help="(default: mlbfgs if --phases is given)")
    add("--dataset", choices=MODELS, help="(default: imagenet; mlbfgs: cifar10)")
    add("--dnn", "--model", default="resnet50", metavar="NAME", help="a wrong name lists those that fit")
    add("--hidden-size", type=positive_int, metavar="N", help="of lstm and lstman4")
    add("--hidden-layers", type=positive_int, metavar="N", help="of lstm and lstman4")
    add("--num-steps", type=positive_int, default=35, metavar="N", help="tokens in a window of ptb")
    add("--init-bn0", action="store_true", help="start each ResNet block's last BatchNorm scale at 0")
    add("--phases", metavar="LIST", help="image size, batch size and rate by epoch; a Python literal or JSON")

    add = parser.group("optimizer and rate").add_argument
    add("--optimizer", type=str.upper, choices=("SGD", "ADAM", "SLIM", "SLIMBLOCK", "KFAC"), default="SGD",
        help="ADAM is AdamW")
    add("--lr", type=non_negative_float, default=0.1, help="not scaled by the batch size")
    add("--momentum", type=non_negative_float, default=0.9, metavar="M", help="not for ADAM")
    add("--weight-decay", "--wd", type=non_negative_float, default=1e-4, metavar="W", help="mgwfbp: not on 1-D ones")
    add("--no-bn-wd", action="store_true", help="no weight decay on norms")
    add("--normalize-grad", type=boolean, default=False, metavar="BOOL", help="SGD's has norm 1 (default: in mlbfgs)")
    add("--clip-grad-norm", type=non_negative_float, default=0.0, metavar="MAX", help="0 is off")
    add("--nsteps-update", type=positive_int, default=1, metavar="N", help="sum the gradients of N batches")
    add("--lr-schedule", choices=("step", "cosine", "phases"), default="step", help="mlbfgs: cosine")
    add("--warmup-epochs", type=non_negative_int, default=0, metavar="N", help="mgwfbp on images: 5")
    add("--lr-decay", type=positive_float, default=0.1, metavar="F", help="the factor of the step schedule")
    add("--decay-steps", type=non_negative_int, nargs="+", metavar="N", help="the epochs at which it applies")
    add("--decay-period", type=positive_int, metavar="N", help="or apply it every N epochs")
    add("--fp16", action="store_true", help="--precision fp16")
    add("--loss-scale", type=positive_float, metavar="S", help="for fp16 (default: dynamic; mlbfgs: 1024)")

    add = parser.group("mL-BFGS: SLIM and SLIMBLOCK").add_argument
    add("--update-freq", type=positive_int, default=200, metavar="N", help="steps between curvature pairs")
    add("--hist-sz", type=positive_int, default=20, metavar="N", help="pairs kept")
    add("--mm-p", type=probability, default=0.9, metavar="M", help="decay of the parameters' running mean")
    add("--mm-g", type=probability, default=0.9, metavar="M", help="decay of the gradients' running mean")
    add("--lbfgs-damping", type=probability, default=0.2, metavar="D", help="the least share of s in y")
    add("--grad-clip", type=positive_float, default=0.05, metavar="C", help="SLIM: bounds a step's product with g")
    add("--mmm", type=probability, default=0.8, metavar="M", help="SLIMBLOCK: the last pair's share in a new one")
    add("--blocks", nargs="+", metavar="PATTERN", help="SLIMBLOCK: modules by name (default: ResNet stages, or all)")

    add = parser.group("K-FAC").add_argument
    add("--kfac-cov-update-freq", type=positive_int, default=10, metavar="N", help="steps between statistics")
    add("--stat-decay", type=probability, default=0.95, metavar="M", help="of their running means")
    add("--kfac-update-freq", type=non_negative_int, default=100, metavar="N", help="steps a decomposition; 0 is off")
    add("--kfac-update-freq-alpha", type=positive_float, default=10, metavar="F", help="multiplies that ...")
    add("--kfac-update-freq-decay", type=non_negative_int, nargs="+", default=[], metavar="N", help="... at epochs")
    add("--damping", type=positive_float, default=0.001, metavar="D", help="added to the curvature")
    add("--damping-alpha", type=positive_float, default=0.5, metavar="F", help="multiplies that ...")
    add("--damping-decay", type=non_negative_int, nargs="+", default=[], metavar="N", help="... at epochs")
    add("--kl-clip", type=positive_float, default=0.001, metavar="C", help="bounds how far a step moves the outputs")
    add("--use-inv-kfac", action="store_true", help="two damped inverses, not eigendecompositions")
    add("--skip-layers", nargs="+", default=[], metavar="NAME", help="types or names, with * and ?")
    add = parser.group("K-FAC's ranks", may_change=True).add_argument
    add("--kfac-comm-method", choices=("comm-opt", "mem-opt", "hybrid-opt"), default="comm-opt",
        help="a layer's decomposition is held by all ranks, by one, or by a fraction")
    add("--kfac-grad-worker-fraction", type=probability, default=0.25, metavar="P", help="that fraction")

    cli.add_common_flags(parser)
    cli.add_speed_flags(parser)
    parser.alias("--pretrain", "--init-from")
    parser.ignore("--distributed", "--dist-url", because="torchrun starts and connects the ranks")
    parser.ignore("--coallocate-layer-factors", because="one rank always decomposes both factors of a layer")
    return parser
# fmt: on


def choose_defaults(given: argparse.Namespace) -> dict[str, Any]:
    recipe = given.recipe or ("mgwfbp" if given.phases is None else "mlbfgs")
    dataset = given.dataset or ("cifar10" if recipe == "mlbfgs" else "imagenet")
    chosen = {"recipe": recipe, "dataset": dataset, **DEFAULTS[dataset], **DEFAULTS.get(recipe, {})}
    if given.decay_period:
        chosen["decay_steps"] = None
    if recipe == "mlbfgs":
        chosen["normalize_grad"] = given.optimizer == "SGD"
        chosen["loss_scale"] = MLBFGS_LOSS_SCALE if given.fp16 or given.precision == "fp16" else None
    return chosen | (selftest.multi_preset(dataset, given.optimizer) if given.test else {})


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Phases, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv, choose_defaults)
    try:
        check_model_fits(args.dnn, args.dataset)
        phases = parse_phases(args.phases)
    except UserError as error:
        parser.error(str(error))
    if args.lr_schedule == "phases" and not phases.ramps:
        parser.error("--lr-schedule phases needs entries with 'lr' in --phases")
    if phases.stages and args.dataset in ("ptb", "an4"):
        parser.error(f"the sizes in --phases are for images: leave them out, and give {args.dataset} a --batch-size")
    if args.normalize_grad and args.optimizer not in ("SGD", "KFAC"):
        parser.error(f"--normalize-grad is for SGD, not for {args.optimizer}: leave it out")
    if args.logdir and args.output_dir:
        parser.error("--logdir and --output-dir both name the run folder: give one")
    warn_of_unused_flags(parser, args, phases)
    if args.fp16 and args.precision == "fp32":
        args.precision = "fp16"
    if args.logdir:
        args.output_dir, args.tensorboard = args.logdir, args.tensorboard or find_spec("tensorboard") is not None
    changes = {"start_epoch": args.start_epoch, "backend": args.dist_backend}
    second_order = args.optimizer not in ("SGD", "ADAM")
    changes |= cli.speed_settings(parser, args, accumulates=args.nsteps_update > 1, second_order=second_order)
    return args, phases, cli.run_settings(parser, args, args.dnn, **changes)


def warn_of_unused_flags(parser: Parser, args: argparse.Namespace, phases: Phases) -> None:
    parser.warn_if_given(flags_of_other_datasets(args.dataset), f"on {args.dataset}")
    parser.warn_if_given(flags_of_other_optimizers(args.optimizer), f"under {args.optimizer}")
    if args.lr_schedule != "step":
        parser.warn_if_given(["lr_decay", "decay_steps", "decay_period"], "without --lr-schedule step")
    if phases.stages:
        parser.warn_if_given(["image_size", "batch_size"], "where --phases sets that size")
    if phases.ramps and args.lr_schedule != "phases":
        parser.warnings.append(f"The rates in --phases need --lr-schedule phases; this run's is {args.lr_schedule}.")
    if args.compile and args.dataset == "an4":
        parser.warnings.append("--compile starts over for each length of audio, so it is unlikely to pay.")


def learning_rate(args: argparse.Namespace, phases: Phases, step: Step) -> float:
    if args.lr_schedule == "phases":
        return phases.rate(step.epoch + step.index / step.per_epoch, before_first=args.lr)
    warmup = warmup_fraction(step.epoch, step.index, step.per_epoch, args.warmup_epochs)
    if args.lr_schedule == "cosine":
        return warmup * cosine(args.lr, min(args.lr, COSINE_FLOOR), step.epoch / args.epochs)
    milestones = args.decay_steps or range(args.decay_period, step.epoch + 1, args.decay_period)
    return warmup * args.lr * step_decay(step.epoch, milestones, args.lr_decay)


def train_one_epoch(
    run: Run,
    task: Task,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    schedule: Callable[[Step], float],
    kfac: KFAC | None = None,
    *,
    batches_per_update: int = 1,
    max_grad_norm: float = 0.0,
    diagnose: bool = False,
) -> None:
    for step, batch in run.steps(task.train, batches_per_update):
        lr, figures = schedule(step), {}
        weight = step.weight / step.part  # an update's batches are summed, not averaged
        if kfac:
            kfac.loss_weight = weight
        with averaging_gradients(model, now=step.updates):
            with precision.autocast():
                loss = task.loss(model, batch)
            precision.backward(loss, weight)
        if step.updates:
            set_lr(optimizer, lr)
            precision.unscale(optimizer, max_grad_norm)
            if diagnose and step.is_logged:
                figures["grad_norm"] = gradient_norm(model)
            if kfac:
                kfac.step(lr)
            run.wait_for_snapshot()
            precision.step(optimizer)
            if figures:
                figures |= diagnostics(model, optimizer)
            optimizer.zero_grad()
        run.end_step(loss, lr, figures)


def train(args: argparse.Namespace, phases: Phases, run: Run, task: Task, precision: Precision) -> None:
    model, is_mlbfgs_recipe = task.model, args.recipe == "mlbfgs"
    flops = f" and {count_flops(model, *task.example):,} FLOPs an image" if is_mlbfgs_recipe and task.example else ""
    run.say(f"{args.dnn} has {count_parameters(model):,} parameters{flops}.")
    optimizer, kfac = build_optimizer(args, model), build_kfac(args, model, precision)
    run.register(optimizer=optimizer, precision=precision, **({"kfac": kfac} if kfac else {}))
    task.register(run)
    task.begin_epoch(run.progress.epoch)
    global_batch = task.train.sampler.global_batch * args.nsteps_update
    run.begin(task.details, data=task.fingerprint, global_batch=global_batch, peak_lr=args.lr)
    if is_mlbfgs_recipe and run.progress.global_step == 0:
        run.keep_copy(__file__)
        run.log("initial_val", task.evaluate(run, precision))

    wrapped = data_parallel(
        model, run.world, deterministic=args.deterministic, compile=args.compile, compile_mode=args.compile_mode
    )
    for epoch in run.epochs():
        task.begin_epoch(epoch)
        if kfac:
            schedule_kfac(args, kfac, epoch)
        train_one_epoch(
            run,
            task,
            wrapped,
            optimizer,
            precision,
            partial(learning_rate, args, phases),
            kfac,
            batches_per_update=args.nsteps_update,
            max_grad_norm=args.clip_grad_norm,
            diagnose=is_mlbfgs_recipe or args.optimizer not in ("SGD", "ADAM"),
        )
        run.end_epoch(task.evaluate(run, precision))


def main(argv: Sequence[str] | None = None) -> None:
    args, phases, settings = parse_args(argv)
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run, args.loss_scale)
        dtype = cli.batch_dtype(precision, args.dnn, is_read_by_model_alone=args.optimizer != "KFAC")
        task = stack.enter_context(open_task(args, run, phases.stages, dtype))
        run.register(model=task.model)
        if args.evaluate:
            run.begin(task.details)
            run.log_validation(task.evaluate(run, precision))
        else:
            train(args, phases, run, task, precision)
        if "test" in task.held_out:
            run.log("test", task.evaluate(run, precision, "test"))
        if args.test and not args.evaluate and run.progress.last_val:
            run.say(task.verdict(run.progress.last_val))


if __name__ == "__main__":
    main()
