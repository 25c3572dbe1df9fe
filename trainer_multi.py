"""Train on images, text or speech, by the recipes of MG-WFBP (Shi, Chu and Li,
INFOCOM 2019) and mL-BFGS (Niu, Fabian, Lee, Soltanolkotabi and Avestimehr,
TMLR 2023), or train a GPT. Repeat a command to continue it.

    python trainer_multi.py --dataset text --data DIR --optimizer muon
    python trainer_multi.py --dataset ptb --data DIR --lr 22 -b 20
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from common import cli
from common.cli import Recipe, multi
from common.cli.optimizers import chosen_optimizer, diagnostics, gradient_norm
from common.cli.phases import Phases
from common.cli.tasks import Task, evaluate_task, open_task
from common.models.classifiers import MODELS
from common.models.size import count_flops, count_parameters
from common.optim import Precision, Preconditioner, cosine, set_lr, step_decay, warmup_fraction
from common.run import Run, Step, start_run
from common.sync import Sync
from common.tasks import score_models, selftest

COSINE_FLOOR = 1e-4
MLBFGS_LOSS_SCALE = 1024.0

# fmt: off
# A data set's row changes the parser's defaults, and the mlbfgs row then changes those.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mnist":    {"warmup_epochs": 5, "decay_steps": [81, 122, 155], "arch": "lenet", "lr": 0.02},
    "cifar10":  {"warmup_epochs": 5, "decay_steps": [81, 122, 155]},
    "cifar100": {"warmup_epochs": 5, "decay_steps": [81, 122, 155]},
    "imagenet": {"warmup_epochs": 5, "decay_steps": [30, 60, 80], "momentum": 0.875, "weight_decay": 2**-14},
    "text":     {"lr_schedule": "wsd", "weight_decay": 0.1, "clip_grad_norm": 1.0, "lr": 0.003, "epochs": 1,
                 "arch": "gpt", "hidden_size": 768, "hidden_layers": 12, "num_steps": 1024, "batch_size": 8,
                 "precision": "auto"},  # with AdamW
    "ptb":      {"decay_steps": [24, 60, 80], "momentum": 0.0, "weight_decay": 0.0, "clip_grad_norm": 0.25,
                 "lr": 22.0, "arch": "lstm", "hidden_size": 1500, "hidden_layers": 2},
    "an4":      {"decay_period": 1, "lr_decay": 1 / 1.01, "clip_grad_norm": 400.0,
                 "lr": 0.0002, "arch": "lstman4", "hidden_size": 800, "hidden_layers": 5},
    "mlbfgs":   {"epochs": 100, "momentum": 0.9, "weight_decay": 1e-4, "lr_schedule": "cosine", "warmup_epochs": 0},
}


def build_parser() -> cli.Parser:
    parser = cli.Parser("trainer_multi", __doc__, defaults=choose_defaults)

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", "--data-dir", type=cli.path, nargs="+", metavar="DIR",
        help="the data set's folder, or FILE.py:NAME for your own Datasets (default: ./data)")
    add("--epochs", "--max-epochs", "--max-epoch", type=cli.positive_int, default=200, metavar="N",
        help="passes, or times --epoch-tokens (default: %(default)s under mgwfbp; 1 on text)")
    add("-b", "--batch-size", type=cli.positive_int, default=32, metavar="N",
        help="samples or windows a step on each rank (default: %(default)s; 8 on text)")
    add("-j", "--workers", type=cli.non_negative_int, default=4, metavar="N", help="loader workers on each rank")
    add("-p", "--print-freq", type=cli.positive_int, default=20, metavar="N", help="log every N steps")

    add = parser.group("model").add_argument
    add("-a", "--arch", "--dnn", "--model", default="resnet50", metavar="NAME",
        help="a built-in model, timm/NAME or FILE.py:NAME (default: by --dataset)")
    add("--hidden-size", type=cli.positive_int, metavar="N", help="width of the text or speech model")
    add("--hidden-layers", type=cli.positive_int, metavar="N", help="layers of the text or speech model")

    add = parser.group("the GPT of --dataset text", rare=True).add_argument
    add("--num-steps", type=cli.positive_int, default=35, metavar="T",
        help="tokens in a window (default: 1024; %(default)s on ptb)")
    add("--head-size", type=cli.positive_int, default=128, metavar="N", help="width of an attention head")
    add("--tokens", choices=("bytes", "words"), default="bytes", help="how .txt files are read")
    add("--vocab-size", type=cli.positive_int, metavar="N", help="vocabulary of .bin files (default: 50304)")
    add("--epoch-tokens", type=cli.positive_int, metavar="N", help="tokens between validations (default: one pass)")
    add("--val-tokens", type=cli.positive_int, default=10_485_760, metavar="N", help="validate on the first N tokens")
    add("--factorize", nargs="+", metavar="PATTERN", help="split these layers at the start, such as 'blocks.*'")
    add("--rank-factor", type=cli.positive_float, default=4, metavar="F", help="a split layer keeps 1/F of its rank")

    add = parser.group("the mgwfbp and mlbfgs recipes; the script's DEFAULTS change some", rare=True).add_argument
    add("--init-bn0", action="store_true", help="start each ResNet block's last BatchNorm scale at 0")
    add("--phases", metavar="LIST", help="image size, batch size and rate by epoch, as Python or JSON")
    add("--nsteps-update", type=cli.positive_int, default=1, metavar="N", help="sum the gradients of N batches")
    add("--lr-decay", type=cli.positive_float, default=0.1, metavar="F",
        help="factor by which the step schedule lowers the rate")
    add("--decay-steps", type=cli.non_negative_int, nargs="+", metavar="N",
        help="epochs at which the step schedule lowers the rate")
    add("--decay-period", type=cli.positive_int, metavar="N",
        help="lower the rate every N epochs, in place of --decay-steps")
    add("--loss-scale", type=cli.positive_float, metavar="S",
        help="a fixed loss scale for fp16 (default: dynamic; mlbfgs: 1024)")

    datasets, papers = [*MODELS], ["mgwfbp", "mlbfgs"]
    cli.add_shared_flags(parser, papers=papers, datasets=datasets, schedules=["wsd", "phases"])
    parser.set_defaults(recipe=None, dataset=None, warmup_epochs=0, clip_grad_norm=0.0, damping=0.001)
    parser.describe_default("--recipe", "mgwfbp; mlbfgs with --phases")
    parser.describe_default("--optimizer", "sgd; adamw on text")
    parser.describe_default("--betas", "0.9 0.95 for AdamW and Muon on text")
    parser.describe_default("--kl-clip", "0.001; 1 on ptb")
    parser.describe_default("--dataset", "imagenet; cifar10 under mlbfgs")
    for flag in ("--lr", "--warmup-epochs", "--momentum", "--weight-decay", "--clip-grad-norm", "--lr-schedule"):
        parser.describe_default(flag, "by --dataset")
    multi.add_flags(parser)
    return parser
# fmt: on


def choose_defaults(given: argparse.Namespace) -> dict[str, Any]:
    if given.recipe == "standard":
        return cli.dependent_defaults(given)
    recipe = given.recipe or ("mgwfbp" if given.phases is None else "mlbfgs")
    dataset = given.dataset or ("cifar10" if recipe == "mlbfgs" else "imagenet")
    chosen = {"recipe": recipe, "dataset": dataset, **DEFAULTS[dataset], **DEFAULTS.get(recipe, {})}
    if given.decay_period:
        chosen["decay_steps"] = None
    if dataset == "ptb" and (recipe == "mlbfgs" or given.optimizer.startswith("slim")):
        chosen["lr"] = 2.0  # momentum or curvature lengthens the step
    if dataset == "ptb" and given.optimizer == "kfac":
        chosen["kl_clip"] = 1.0  # the bound that suits images would stall the text's large rate
    if dataset == "text" and given.optimizer in ("adamw", "muon"):
        chosen["betas"] = [0.9, 0.95]
    elif rate := chosen_optimizer(given.optimizer).lr:
        chosen["lr"] = rate
    elif dataset == "text":
        chosen |= {"lr": 0.1, "weight_decay": 0.0}  # SGD's decay is part of the gradient, where 0.1 would drown it
    if recipe == "mlbfgs":
        chosen["normalize_grad"] = given.optimizer == "sgd"
        chosen["loss_scale"] = MLBFGS_LOSS_SCALE if given.precision == "fp16" else None
    return chosen | (multi.preset_for_test(given, dataset) if given.test else {})


def learning_rate(args: argparse.Namespace, phases: Phases, step: Step, *, by_step: bool = False) -> float:
    if args.lr_schedule == "phases":
        return phases.rate(step.epoch + step.index / step.per_epoch, before_first=args.lr)
    if args.lr_schedule == "wsd":
        return args.lr * cli.wsd_fraction(args, step)
    warmup = warmup_fraction(step.epoch, step.index, step.per_epoch, args.warmup_epochs)
    if args.lr_schedule == "cosine":
        epochs_done = step.epoch + by_step * step.index / step.per_epoch
        return warmup * cosine(args.lr, min(args.lr, COSINE_FLOOR), epochs_done / args.epochs)
    periodic = range(args.decay_period, step.epoch + 1, args.decay_period) if args.decay_period else ()
    return warmup * args.lr * step_decay(step.epoch, args.decay_steps or periodic, args.lr_decay)


def train_one_epoch(
    run: Run,
    task: Task,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    schedule: cli.Schedule,
    recipe: Recipe,
    sync: Sync,
    kfac: Preconditioner | None,
    *,
    batches_per_update: int,
    diagnose: bool,
    unscale: bool,
) -> None:
    """`model` is the one to call, which is `sync.module`. `batches_per_update` are summed, the recipe's averaged."""
    # After a resume this starts in the middle of the epoch. It seeds torch, numpy and `random` for each update.
    for step, batch in run.steps(task.train, batches_per_update * recipe.accum_steps):
        lr, metrics = schedule(step), {}  # a function of the position, so there is no scheduler to save
        weight = step.weight / step.part if batches_per_update > 1 else step.weight
        if recipe.mix:
            batch = recipe.mix(*batch)
        if kfac:
            kfac.loss_weight = weight
        with sync.backward(step.updates):  # the ranks exchange nothing while gradients accumulate
            with precision.autocast():
                loss = task.loss(model, batch)
            precision.backward(loss, weight)  # corrects for accumulation, and for a short last batch
        if step.updates:
            set_lr(optimizer, lr)
            if unscale or recipe.max_grad_norm or kfac or diagnose:  # the gradients lose the loss scale
                precision.unscale(optimizer, recipe.max_grad_norm)
            if diagnose and step.is_logged:
                metrics["grad_norm"] = gradient_norm(model)
            if kfac:
                kfac.step(lr)
            run.wait_for_snapshot()  # a checkpoint may still be reading the weights: change them only after this
            sync.before_update()
            precision.step(optimizer)  # unless fp16 overflowed
            sync.after_update(run.progress.global_step, lr)  # gossip and local SGD exchange their weights here
            if metrics:
                metrics |= diagnostics(model, optimizer)
            optimizer.zero_grad()
            if recipe.ema and run.progress.global_step % recipe.ema_steps == 0:
                recipe.ema.update_parameters(model)
        run.end_step(loss, lr, metrics)  # logs, and saves or stops when it is time


def main(argv: Sequence[str] | None = None) -> None:
    args, phases, settings = multi.parse(build_parser(), argv)
    is_standard, is_mlbfgs = args.recipe == "standard", args.recipe == "mlbfgs"

    # Join the other ranks, open the run folder, and find its newest checkpoint.
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run, args.loss_scale)

        # The task brings the data, the loss, and the model at its first weights.
        task = stack.enter_context(open_task(args, run, phases.stages, precision))
        if args.evaluate:
            evaluate_task(args, run, task, precision)
            return
        model = task.model
        flops = f" and {count_flops(model, *task.example):,} FLOPs an image" if is_mlbfgs and task.example else ""
        run.say(f"{args.arch} has {count_parameters(model):,} parameters{flops}.")

        # How it learns, and how the ranks agree.
        recipe = cli.build_recipe(args, model, args.classes or len(task.details.get("classes", ())))
        sync = cli.build_sync(args, model, run, task.train, args.nsteps_update * args.accum_steps)
        optimizer, kfac = cli.build_optimizers(args, model, sync.group, precision, decay_1d=args.recipe != "mgwfbp")

        # What is registered is saved in every checkpoint, and restored here if the run resumes. Add your own state.
        cli.register_training(run, model, sync, recipe.ema, optimizer=optimizer, precision=precision, kfac=kfac)
        task.register(run)
        task.begin_epoch(run.progress.epoch)
        global_batch = task.train.sampler.global_batch * args.nsteps_update * recipe.accum_steps
        peak_lr = cli.scaled_rate(args, run, task.train) if is_standard else args.lr
        run.record(has_test="test" in task.held_out)  # the run is unfinished until it has logged that score
        run.begin(task.details, data=task.fingerprint, global_batch=global_batch, peak_lr=peak_lr)

        def validate(split: str = "val") -> dict[str, float]:
            return score_models(partial(task.evaluate, run, precision, split), model, sync, recipe.ema)

        if is_mlbfgs and run.progress.global_step == 0:
            run.keep_copy(__file__)
            run.log("initial_val", validate())
        # The papers' cosine moves once an epoch, and so would hardly fall in a very short run.
        # A run that an earlier release began keeps its schedule.
        by_step = (args.epochs <= 3 or args.dataset == "text") and "cosine by epoch" not in run.former_rules
        papers = partial(learning_rate, args, phases, by_step=by_step)
        schedule = partial(cli.learning_rate, peak_lr, recipe=recipe) if is_standard else papers
        diagnose = is_mlbfgs or cli.is_second_order(args)
        options = {"batches_per_update": args.nsteps_update, "diagnose": diagnose, "unscale": not is_standard}

        # The epochs that are left.
        for epoch in run.epochs():
            task.begin_epoch(epoch)
            sync.begin_epoch(epoch)
            cli.schedule_kfac(args, kfac, epoch)
            train_one_epoch(run, task, sync.module, optimizer, precision, schedule, recipe, sync, kfac, **options)
            run.end_epoch(validate())

        if "test" in task.held_out:
            run.log("test", validate("test"))
        if args.test and run.progress.last_val:
            selftest.check_methods(run, sync, optimizer, kfac)
            run.say(task.verdict(run.progress.last_val))


if __name__ == "__main__":
    main()
