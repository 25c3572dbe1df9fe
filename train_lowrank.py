"""Train at full rank, then split chosen layers into two thin ones and train on:
Pufferfish (Wang, Agarwal and Papailiopoulos, MLSys 2021).

    torchrun --nproc_per_node=8 train_lowrank.py --data DIR -a hybrid_resnet50
"""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from common import cli
from common.checkpoint import Values
from common.cli import Recipe, lowrank, spawn
from common.data import ImageData, Loader
from common.models.lowrank import Plan, factorize
from common.optim import Precision, Preconditioner, set_lr, step_decay
from common.run import Run, RunSettings, start_run, validate
from common.sync import Sync
from common.tasks import score_models, selftest

SMOOTHING = 0.1  # in total, on the classes other than the label


def choose_defaults(given: argparse.Namespace) -> dict[str, object]:
    preset = {"fr_warmup_epoch": 2} | ({} if given.recipe == "standard" else {"batch_size": 64})
    return cli.dependent_defaults(given, papers_test_rate=0.05) | (preset if given.test else {})


# fmt: off
def build_parser() -> cli.Parser:
    parser = cli.Parser("train_lowrank", __doc__, defaults=choose_defaults)

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", type=cli.path, nargs="+", metavar="DIR",
        help="a folder with train/ and val/, tar files, or FILE.py:NAME for your own Datasets (default: .)")
    add("--epochs", type=cli.positive_int, default=90, metavar="N", help="epochs, at full and low rank together")
    add("-b", "--batch-size", type=cli.positive_int, default=256, metavar="N",
        help="samples a step on each node; on each rank with --recipe standard")
    add("-j", "--workers", type=cli.non_negative_int, default=4, metavar="N", help="loader workers on each rank")

    add = parser.group("model").add_argument
    add("-a", "--arch", default="resnet18", metavar="NAME",
        help="a built-in model such as hybrid_resnet50, timm/NAME or FILE.py:NAME")
    add("--factorize", nargs="+", metavar="PATTERN", help="layers or blocks to split, such as layer4 or 'layer3.*'")
    add("-rf", "--rank-factor", type=cli.positive_float, default=4, metavar="F", help="a layer keeps 1/F of its rank")
    add("--fr-warmup-epoch", type=cli.non_negative_int, default=15, metavar="N", help="epochs before the split")

    add = parser.group("more flags of Pufferfish", may_change=True, rare=True).add_argument
    add("dir", action=cli.Spelling, nargs="?", means=lambda text: {"data": [cli.path(text)]}, metavar="DIR",
        help="the same as --data")
    add("-p", "--print-freq", type=cli.positive_int, default=10, metavar="N", help="log every N steps")
    add("--end-epoch-validation", type=cli.boolean, default=True, metavar="BOOL",
        help="validate after every epoch; False: only after the last")
    add("--est-rank", type=cli.boolean, default=False, metavar="BOOL", help="log the layers' stable ranks every epoch")

    add = parser.group("stages and schedule of Pufferfish", rare=True).add_argument
    add("--start-epoch", type=cli.non_negative_int, default=0, metavar="N", help="the epoch at which the run starts")
    add("--vanilla-arch", metavar="NAME", help=f"the full-rank model, which follows from these --arch: {lowrank.NAMES}")
    add("--mode", choices=("vanilla", "lowrank"),
        help="vanilla trains at full rank (default: lowrank if --arch or --factorize picks layers)")
    add("--full-rank-warmup", type=cli.boolean, default=True, metavar="BOOL",
        help="begin at full rank; False: low rank from the first step")
    add("--re-warmup", type=cli.boolean, default=False, metavar="BOOL",
        help="begin at full rank even from given full-rank weights")
    add("--lr-warmup", type=cli.boolean, default=False, metavar="BOOL", help="raise the rate to --lr x --multiplier")
    add("-we", "--warmup-epoch", type=cli.non_negative_int, default=5, metavar="N",
        help="epochs that --lr-warmup takes")
    add("-mpl", "--multiplier", type=cli.positive_float, default=16, metavar="M",
        help="factor by which --lr-warmup raises the rate")
    add("--lr-decay-period", type=cli.non_negative_int, nargs="+", default=[30, 60, 80], metavar="N",
        help="epochs at which the rate falls")
    add("-ldf", "--lr-decay-factor", type=cli.positive_float, default=0.1, metavar="F",
        help="factor for the rate at each epoch of --lr-decay-period")

    # SGD at 0.1 whatever the batch, momentum 0.9, decay 1e-4 but not on norms and biases, and the smoothing above.
    cli.add_shared_flags(parser, papers=["pufferfish"])
    parser.set_defaults(no_norm_bias_decay=True, label_smoothing=None, warmup_epochs=0)
    parser.alias("--model-save-dir", "--output-dir")
    spawn.add_spawn_flags(parser)
    return parser
# fmt: on


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, lowrank.Architecture, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv)
    architecture = lowrank.choose_architecture(parser, args)
    if architecture.fp16 and args.precision in ("fp32", "auto"):
        args.precision = "fp16"
    if {"dir", "data"} <= parser.given:
        parser.error("the data is given twice: as a folder by itself, and with --data")
    if not cli.follows_papers_schedule(args):
        own = ["lr_warmup", "warmup_epoch", "multiplier", "lr_decay_period", "lr_decay_factor"]
        parser.refuse_if_given(
            own, "with --recipe standard or --lr-schedule cosine", "use --warmup-epochs, --lr-schedule"
        )
    elif not args.lr_warmup:
        parser.drop_if_given(["warmup_epoch", "multiplier"], "without --lr-warmup True")
    elif args.warmup_epochs:
        parser.error("--lr-warmup and --warmup-epochs would warm up twice over: give one")
    spawn.spawn_if_asked(__file__, parser, args)
    changes = {"start_epoch": args.start_epoch, "backend": args.dist_backend, "gpu": args.gpu}
    return args, architecture, cli.checked_settings(parser, args, args.arch, **changes)


def learning_rate(args: argparse.Namespace, epoch: int) -> float:
    warmed = min(1, epoch / args.warmup_epoch) if args.warmup_epoch else 1
    warmup = 1 + (args.multiplier - 1) * warmed if args.lr_warmup else 1
    return args.lr * warmup * step_decay(epoch, args.lr_decay_period, args.lr_decay_factor)


def smoothed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    classes = logits.shape[1]  # torch spreads its smoothing over the label too
    return nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING * classes / max(1, classes - 1))


def train_one_epoch(
    run: Run,
    loader: Loader,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    schedule: cli.Schedule,
    recipe: Recipe,
    sync: Sync,
    kfac: Preconditioner | None,
    criterion: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """`model` is the one to call, which is `sync.module`."""
    # After a resume this starts in the middle of the epoch. It seeds torch, numpy and `random` for each update.
    for step, (images, labels) in run.steps(loader, recipe.accum_steps):
        lr = schedule(step)  # a function of the position, so there is no scheduler to save
        set_lr(optimizer, lr)
        if recipe.mix:
            images, labels = recipe.mix(images, labels)
        if kfac:
            kfac.loss_weight = step.weight
        with sync.backward(step.updates):  # the ranks exchange nothing while gradients accumulate
            with precision.autocast():
                loss = criterion(model(images), labels)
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
        run.end_step(loss, lr)  # logs, and saves or stops when it is time


@dataclass
class Training:
    """The two stages and the switch between them. `model` is changed in place."""

    args: argparse.Namespace
    run: Run
    data: ImageData
    model: nn.Module
    precision: Precision
    plan: Plan
    stage: Values
    # These belong to a stage, as the optimizer does.
    recipe: Recipe = field(default_factory=Recipe)
    sync: Sync | None = None
    kfac: Any = None

    @cached_property
    def peak_lr(self) -> float:
        return cli.scaled_rate(self.args, self.run, self.data.train) if self.args.recipe == "standard" else self.args.lr

    def validate(self) -> dict[str, float]:
        def score(each: nn.Module) -> dict[str, float]:
            return validate(each, self.run.stoppable(self.data.val), self.run.world, self.precision)

        return score_models(score, self.model, self.sync, self.recipe.ema)

    def new_optimizer(self) -> torch.optim.Optimizer:
        """With all else that follows from the model's layers."""
        args, model = self.args, self.model
        self.recipe = cli.build_recipe(args, model, cli.head_size(args, self.data))
        self.sync = cli.build_sync(args, model, self.run, self.data.train)
        optimizer, self.kfac = cli.build_optimizers(args, model, self.sync.group, self.precision)
        # What is registered is saved in every checkpoint, and restored here if the run resumes.
        state = {"optimizer": optimizer, "precision": self.precision, "kfac": self.kfac}
        cli.register_training(self.run, model, self.sync, self.recipe.ema, **state)
        return optimizer

    def train(self, optimizer: torch.optim.Optimizer, until: int) -> None:
        args, run, recipe, sync, kfac = self.args, self.run, self.recipe, self.sync, self.kfac
        assert sync
        schedule = cli.build_schedule(args, recipe, self.peak_lr, lambda step: learning_rate(args, step.epoch))
        criterion: Any = nn.CrossEntropyLoss(label_smoothing=recipe.label_smoothing)
        criterion = smoothed_cross_entropy if args.label_smoothing is None else criterion
        for epoch in run.epochs(until):
            self.data.begin_epoch(epoch)
            sync.begin_epoch(epoch)
            cli.schedule_kfac(args, kfac, epoch)
            loader, precision = self.data.train, self.precision
            train_one_epoch(run, loader, sync.module, optimizer, precision, schedule, recipe, sync, kfac, criterion)
            if args.est_rank and run.world.is_main:
                run.log("stable_rank", lowrank.stable_ranks(self.model, self.plan))
            run.end_epoch(self.validate() if args.end_epoch_validation or epoch + 1 == args.epochs else None)

    def split_layers(self, *, decompose: bool) -> dict[str, float]:
        self.run.wait_for_snapshot()
        energies = factorize(self.model, self.plan, decompose=decompose)
        cli.place_model(self.args, self.run, self.data, self.model, self.args.arch)
        self.stage.is_low_rank = True
        return energies

    def switch(self) -> torch.optim.Optimizer:
        run, model = self.run, self.model
        before = {"top1": self.validate()["top1"], **lowrank.size_of(model, self.data, run)}
        started = time.perf_counter()
        run.reseed()
        run.wait_for_snapshot()
        if self.sync:
            model.load_state_dict(self.sync.average())  # under gossip, no one rank's weights are the model
        if self.kfac:
            self.kfac.close()
        lowrank.require_finite_weights(model)
        energies = self.split_layers(decompose=run.world.is_main)
        run.world.copy_from_main(model.state_dict().values())
        optimizer = self.new_optimizer()
        run.progress.best_val = None
        lowrank.free_the_full_model()  # and the old DDP, which must let go of the layers that stay
        seconds = time.perf_counter() - started
        after = {"top1": self.validate()["top1"], **lowrank.size_of(model, self.data, run)}
        lowrank.log_switch(run, self.plan, energies, seconds, before, after)
        return optimizer


def load_first_weights(training: Training, base: str) -> bool:
    """Returns whether there are any. Low-rank ones start the second stage."""
    split = partial(training.split_layers, decompose=False)
    prepare = partial(lowrank.prepare_weights, training.run.world, split)
    return cli.load_first_weights(training.args, training.run.world, training.model, base, training.data, prepare)


def switch_epoch(training: Training, has_weights: bool) -> int:
    """The first epoch at low rank. A new run from full-rank weights starts there, unless it is to warm up again."""
    args, progress = training.args, training.run.progress
    if not args.full_rank_warmup:
        return progress.epoch
    if args.fr_warmup_epoch >= args.epochs:
        raise cli.UserError(
            f"The switch to low rank comes after {args.fr_warmup_epoch} epochs, and the run has {args.epochs}. "
            "Lower --fr-warmup-epoch, raise --epochs, or use --mode vanilla."
        )
    if has_weights and not args.re_warmup:
        progress.epoch = max(progress.epoch, args.fr_warmup_epoch)
        training.run.say(f"The weights stand in for the {args.fr_warmup_epoch} epochs at full rank.")
    return args.fr_warmup_epoch


def main(argv: Sequence[str] | None = None) -> None:
    args, architecture, settings = parse_args(argv)
    base = architecture.base
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run)
        is_for_rank = args.recipe == "standard" or args.global_batch
        batch_size = args.batch_size if is_for_rank else lowrank.batch_for_rank(run, args.batch_size)
        data = stack.enter_context(cli.open_data(args, run, base, precision, batch_size=batch_size))
        model = cli.new_model(args, run, data, base)
        plan = lowrank.make_plan(run, model, architecture, args.rank_factor, data.example(run.world.device))
        stage = Values(is_low_rank=False)
        training = Training(args, run, data, model, precision, plan, stage)

        run.register(stage=stage)
        if stage.is_low_rank:  # the checkpoint is from after the switch
            training.split_layers(decompose=False)
        has_weights = not run.is_resumed and load_first_weights(training, base)
        details = data.describe() | lowrank.describe(args, run, base, plan) | lowrank.size_of(model, data, run)
        if args.evaluate:
            cli.evaluate(args, run, data, model, precision, details)
            return

        switch = switch_epoch(training, has_weights) if plan and not stage.is_low_rank else None
        optimizer = training.new_optimizer()
        rates = [learning_rate(args, epoch) for epoch in range(args.epochs)]
        peak_lr = max(rates) if cli.follows_papers_schedule(args) else training.peak_lr
        global_batch = data.train.sampler.global_batch * args.accum_steps
        run.begin(details, data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)
        if switch is not None:
            training.train(optimizer, until=switch)
            del optimizer  # and with it the full model's momentum
            optimizer = training.switch()
        training.train(optimizer, until=args.epochs)
        if args.test and training.sync:
            top1 = training.validate()["top1"]
            selftest.check_factorized(model, plan, optimizer)
            cli.finish_test(args, run, top1, len(data.classes), training.sync, optimizer, training.kfac)


if __name__ == "__main__":
    main()
