"""Train at full rank, then split chosen layers into two thin ones and train on:
Pufferfish (Wang, Agarwal and Papailiopoulos, MLSys 2021).

    torchrun --nproc_per_node=8 train_lowrank.py --data DIR -a hybrid_resnet50
"""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from common import cli
from common.checkpoint import Values
from common.checkpoint.state import non_finite_tensors, require_finite
from common.cli import Recipe, lowrank
from common.data import Loader
from common.models.lowrank import factorize
from common.optim import Precision, Preconditioner, set_lr, step_decay, warmup_fraction
from common.run import Run, Step, start_run
from common.sync import Sync
from common.tasks import selftest, validate_models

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
    add("-p", "--print-freq", type=cli.positive_int, default=10, metavar="N", help="log every N steps")

    add = parser.group("model").add_argument
    add("-a", "--arch", default="resnet18", metavar="NAME",
        help="a built-in model such as hybrid_resnet50, timm/NAME or FILE.py:NAME")
    add("--factorize", nargs="+", metavar="PATTERN", help="layers or blocks to split, such as layer4 or 'layer3.*'")
    add("-rf", "--rank-factor", type=cli.positive_float, default=4, metavar="F", help="a layer keeps 1/F of its rank")
    add("--fr-warmup-epoch", type=cli.non_negative_int, default=15, metavar="N", help="epochs before the split")

    add = parser.group("the schedule of Pufferfish", rare=True).add_argument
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
    cli.add_shared_flags(parser, papers=["pufferfish"], schedules=["wsd"])
    parser.set_defaults(no_norm_bias_decay=True, label_smoothing=None, warmup_epochs=0)
    lowrank.add_flags(parser)
    return parser
# fmt: on


def papers_rate(args: argparse.Namespace, epoch: int) -> float:
    warmed = min(1, epoch / args.warmup_epoch) if args.warmup_epoch else 1
    warmup = 1 + (args.multiplier - 1) * warmed if args.lr_warmup else 1
    return args.lr * warmup * step_decay(epoch, args.lr_decay_period, args.lr_decay_factor)


def learning_rate(args: argparse.Namespace, recipe: Recipe, peak_lr: float, step: Step) -> float:
    if not cli.follows_papers_schedule(args):
        return cli.learning_rate(peak_lr, step, recipe)  # the standard recipe's
    return warmup_fraction(step.epoch, step.index, step.per_epoch, recipe.warmup_epochs) * papers_rate(args, step.epoch)


def cross_entropy(smoothing: float | None, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if smoothing is None:  # Pufferfish's own. torch spreads its smoothing over the label too.
        smoothing = SMOOTHING * logits.shape[1] / max(1, logits.shape[1] - 1)
    return nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)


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


def main(argv: Sequence[str] | None = None) -> None:
    args, architecture, settings = lowrank.parse(build_parser(), argv)

    # Join the other ranks, open the run folder, and find its newest checkpoint.
    with start_run(settings) as run, ExitStack() as stack:
        base, precision = architecture.base, cli.build_precision(args, run)
        batch_size = lowrank.batch_for_rank(args, run)
        data = stack.enter_context(cli.open_data(args, run, base, precision, batch_size=batch_size))

        # The model at full rank, and the plan of which layers to split. It is changed in place.
        model = cli.new_model(args, run, data, base)
        plan = lowrank.make_plan(run, model, architecture, args.rank_factor, data.example(run.world.device))
        run.register(stage=(stage := Values(is_low_rank=False)))

        def split_layers(*, decompose: bool = False) -> dict[str, float]:
            energies, stage.is_low_rank = factorize(model, plan, decompose=decompose), True
            cli.place_model(args, run, data, model, args.arch)
            return energies

        if stage.is_low_rank:  # the checkpoint is from after the switch
            split_layers()
        has_weights = lowrank.load_weights(args, run, data, model, base, split_layers)
        details = lowrank.describe(args, run, data, base, plan) | lowrank.size_of(model, data, run)
        if args.evaluate:
            cli.evaluate(args, run, data, model, precision, details)
            return
        switch_epoch = lowrank.switch_epoch(args, run, has_weights) if plan and not stage.is_low_rank else args.epochs

        # All that follows from the model's layers, and so is built again after the switch.
        def build_stage() -> tuple[Recipe, Sync, torch.optim.Optimizer, Preconditioner | None]:
            recipe = cli.build_recipe(args, model, cli.head_size(args, data))
            sync = cli.build_sync(args, model, run, data.train)
            optimizer, kfac = cli.build_optimizers(args, model, sync.group, precision)
            # What is registered is saved in every checkpoint, and restored here if the run resumes.
            cli.register_training(run, model, sync, recipe.ema, optimizer=optimizer, precision=precision, kfac=kfac)
            return recipe, sync, optimizer, kfac

        def validate() -> dict[str, float]:
            return validate_models(run, data.val, model, precision, sync, recipe.ema)

        recipe, sync, optimizer, kfac = build_stage()
        peak_lr = cli.scaled_rate(args, run, data.train) if args.recipe == "standard" else args.lr
        if cli.follows_papers_schedule(args):
            peak_lr = max(papers_rate(args, epoch) for epoch in range(args.epochs))
        criterion = partial(cross_entropy, args.label_smoothing)
        global_batch = data.train.sampler.global_batch * args.accum_steps
        run.begin(details, data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)

        # The epochs that are left.
        for epoch in run.epochs():
            # The switch: rank 0 splits the layers by the SVD, and all go on from its weights with a new optimizer.
            if epoch >= switch_epoch and not stage.is_low_rank:
                before = {"top1": validate()["top1"], **lowrank.size_of(model, data, run)}
                started = time.perf_counter()
                run.reseed()
                run.wait_for_snapshot()
                model.load_state_dict(sync.average())  # under gossip, no one rank's weights are the model
                if kfac:
                    kfac.close()
                require_finite(non_finite_tensors(model.state_dict()))  # the SVD would fail, and not say why
                energies = split_layers(decompose=run.world.is_main)
                run.world.copy_from_main(model.state_dict().values())
                recipe, sync, optimizer, kfac = build_stage()
                run.progress.best_val = None
                lowrank.free_the_full_model()  # and the old DDP, which must let go of the layers that stay
                seconds = time.perf_counter() - started
                after = {"top1": validate()["top1"], **lowrank.size_of(model, data, run)}
                lowrank.log_switch(run, plan, energies, seconds, before, after)

            data.begin_epoch(epoch)
            sync.begin_epoch(epoch)
            cli.schedule_kfac(args, kfac, epoch)
            schedule = partial(learning_rate, args, recipe, peak_lr)
            train_one_epoch(run, data.train, sync.module, optimizer, precision, schedule, recipe, sync, kfac, criterion)
            if args.est_rank and run.world.is_main:
                run.log("stable_rank", lowrank.stable_ranks(model, plan))
            run.end_epoch(validate() if args.end_epoch_validation or epoch + 1 == args.epochs else None)

        if args.test:
            selftest.check_factorized(model, plan, optimizer)
            cli.finish_test(args, run, data, model, precision, sync, optimizer, kfac)


if __name__ == "__main__":
    main()
