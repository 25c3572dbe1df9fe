"""Train an image classifier by gossip, in which each rank mixes its weights with
a few peers: Stochastic Gradient Push (Assran, Loizou, Ballas and Rabbat,
ICML 2019). Repeat a command to continue it.

    torchrun --nproc_per_node=8 train_gossip.py --data DIR --dali --overlap
    torchrun --nproc_per_node=4 train_gossip.py --test
"""

import argparse
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from common import cli
from common.base.distributed import World
from common.cli import Recipe, sgp
from common.data import Loader
from common.models.classifiers import initialise_like_goyal, is_built_in
from common.optim import Precision, Preconditioner, set_lr, warmup_fraction
from common.run import Run, Step, start_run, validate
from common.run.gossip_csv import AgentCsv
from common.sync import Sync
from common.tasks import validate_models

WARMUP_EPOCHS = 5  # of --warmup


# fmt: off
def build_parser() -> cli.Parser:
    parser = cli.Parser("train_gossip", __doc__, defaults=partial(cli.dependent_defaults, papers_test_rate=0.2))

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", "--dataset-dir", type=cli.path, nargs="+", metavar="DIR",
        help="a folder with train/ and val/, tar files, or FILE.py:NAME for your own Datasets")
    add("--epochs", "--num-epochs", type=cli.positive_int, default=90, metavar="N", help="passes over the training set")
    add("-b", "--batch-size", type=cli.positive_int, default=32, metavar="N", help="samples a step on each rank")
    add("-j", "--workers", "--num-dataloader-workers", type=cli.non_negative_int, default=10, metavar="N",
        help="loader workers on each rank")
    add("-p", "--print-freq", type=cli.positive_int, default=10, metavar="N", help="log every N steps")

    add = parser.group("model").add_argument
    add("-a", "--arch", default="resnet50", metavar="NAME", help="a built-in model, timm/NAME or FILE.py:NAME")

    add = parser.group("the sgp recipe", rare=True).add_argument
    add("--warmup", **cli.BOOL, default=False,
        help=f"raise the rate from --lr to the scaled rate in {WARMUP_EPOCHS} epochs")
    add("--schedule", type=cli.non_negative_float, nargs="+", default=[30, 0.1, 60, 0.1, 80, 0.1], metavar="X",
        help="pairs of an epoch and a factor for the rate")

    # SGD at 0.1 for a batch of 256, momentum 0.9, and decay 1e-4 on all parameters.
    cli.add_shared_flags(parser, papers=["sgp"], schedules=["wsd"])
    parser.set_defaults(sync="gossip", seed=47, warmup_epochs=0)
    sgp.add_flags(parser)
    return parser
# fmt: on


def learning_rate(args: argparse.Namespace, recipe: Recipe, peak_lr: float, step: Step) -> float:
    if not cli.follows_papers_schedule(args):
        return cli.learning_rate(peak_lr, step, recipe)  # the standard recipe's
    first_lr = min(args.lr, peak_lr) if args.warmup else peak_lr
    lr = first_lr + (peak_lr - first_lr) * warmup_fraction(step.epoch, step.index, step.per_epoch, WARMUP_EPOCHS)
    milestones = zip(args.schedule[::2], args.schedule[1::2], strict=True)
    lr *= math.prod(factor for epoch, factor in milestones if step.epoch >= epoch)
    return lr * warmup_fraction(step.epoch, step.index, step.per_epoch, recipe.warmup_epochs)


def train_one_epoch(
    run: Run,
    loader: Loader,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    schedule: cli.Schedule,
    csv: AgentCsv,
    recipe: Recipe,
    sync: Sync,
    kfac: Preconditioner | None,
) -> None:
    """`model` is the one to call, which is `sync.module`."""
    # After a resume this starts in the middle of the epoch. It seeds torch, numpy and `random` for each update.
    for step, (images, labels) in run.steps(loader, recipe.accum_steps):
        started = time.perf_counter()
        lr = schedule(step)  # a function of the position, so there is no scheduler to save
        set_lr(optimizer, lr)
        images, targets = recipe.mix(images, labels) if recipe.mix else (images, labels)
        if kfac:
            kfac.loss_weight = step.weight
        with sync.backward(step.updates):  # the ranks exchange nothing while gradients accumulate
            with precision.autocast():
                logits = model(images)
                loss = nn.functional.cross_entropy(logits, targets, label_smoothing=recipe.label_smoothing)
            precision.backward(loss, step.weight)  # corrects for accumulation, and for a short last batch
        computed = time.perf_counter()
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
        csv.add_step(step, loss, logits, labels, seconds=(time.perf_counter() - started, computed - started))
        run.end_step(loss, lr)  # logs, and saves or stops when it is time


def main(argv: Sequence[str] | None = None) -> None:
    args, settings = sgp.parse(build_parser(), argv)

    # Join the other ranks, open the run folder, and find its newest checkpoint.
    with start_run(settings) as run, ExitStack() as stack:
        world, precision = run.world, cli.build_precision(args, run)
        data = stack.enter_context(cli.open_data(args, run, args.arch, precision, **sgp.loading(args)))

        # The model, on the device and at its first weights. Change its layers here, before the sync sees them.
        like_goyal = args.recipe == "sgp" and is_built_in(args.arch)  # another model brings its own initialisation
        model = cli.build_model(args, run, data, args.arch, initialise_like_goyal if like_goyal else None)
        if args.evaluate:
            cli.evaluate(args, run, data, model, precision)
            return

        # How it learns, and how the ranks agree.
        recipe = cli.build_recipe(args, model, cli.head_size(args, data))
        global_batch = data.train.sampler.global_batch * recipe.accum_steps
        peak_lr = cli.scaled_rate(args, run, data.train)  # --lr x global batch / 256
        schedule = partial(learning_rate, args, recipe, peak_lr)
        sync = cli.build_sync(args, model, run, data.train)
        optimizer, kfac = cli.build_optimizers(args, model, sync.group, precision)
        csv = AgentCsv(run.folder.path, args.tag, world, args.print_freq, args.num_itr_ignore)

        # What is registered is saved in every checkpoint, and restored here if the run resumes. Add your own state.
        state: dict[str, Any] = {"optimizer": optimizer, "precision": precision, "kfac": kfac}
        cli.register_training(run, model, sync, recipe.ema, keep_each_rank=args.checkpoint_all, **state)
        run.register(csv=csv)
        run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)
        csv.open(args.workers, args.batch_size)

        # The epochs that are left.
        for epoch in run.epochs():
            data.begin_epoch(epoch)
            sync.begin_epoch(epoch)
            cli.schedule_kfac(args, kfac, epoch)
            train_one_epoch(run, data.train, sync.module, optimizer, precision, schedule, csv, recipe, sync, kfac)
            if args.train_fast and epoch + 1 < args.epochs:
                run.end_epoch()
                continue

            # Score the average of the ranks' models, and each rank's own.
            metrics = own = validate_models(run, data.val, model, precision, sync, recipe.ema)
            if not sync.is_replicated:
                own = validate(model, run.stoppable(data.loaders["whole_val"]), World(device=world.device), precision)
                if args.verbose:
                    scores = " ".join(f"{top1:.2f}" for top1 in world.gather(own["top1"]))
                    run.say(f"Top-1 of each rank's own model: {scores}")
            csv.add_validation(epoch, own["top1"])
            run.end_epoch(metrics | {"consensus": metrics.get("consensus", 0.0)})

        if args.test:
            cli.finish_test(args, run, data, model, precision, sync, optimizer, kfac)


if __name__ == "__main__":
    main()
