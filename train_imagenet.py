"""Train an image classifier, with checkpoints after CheckFreq (Mohan,
Phanishayee and Chidambaram, FAST 2021). Repeat a command to continue it.

    torchrun --nproc_per_node=8 train_imagenet.py --dali --data DIR -a resnet50
    torchrun --nproc_per_node=2 train_imagenet.py --dali --test
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn

from common import cli
from common.cli import Recipe, checkfreq
from common.data import Loader
from common.optim import Precision, Preconditioner, cosine, set_lr, step_decay, warmup_fraction
from common.run import Run, Step, start_run
from common.sync import Sync
from common.tasks import validate_models


# fmt: off
def build_parser() -> cli.Parser:
    parser = cli.Parser("train_imagenet", __doc__, defaults=cli.dependent_defaults)

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", type=cli.path, nargs="+", metavar="DIR",
        help="a folder with train/ and val/, tar files, or FILE.py:NAME for your own Datasets (default: .)")
    add("--epochs", type=cli.positive_int, default=3, metavar="N", help="passes over the training set")
    add("-b", "--batch-size", type=cli.positive_int, default=256, metavar="N", help="samples a step on each rank")
    add("-j", "--workers", type=cli.non_negative_int, default=4, metavar="N", help="loader workers on each rank")
    add("-p", "--print-freq", type=cli.positive_int, default=10, metavar="N", help="log every N steps")

    add = parser.group("model").add_argument
    add("-a", "--arch", default="resnet18", metavar="NAME", help="a built-in model, timm/NAME or FILE.py:NAME")

    # The recipe, the optimizer and the sync: SGD at 0.1 for a batch of 256, momentum 0.9, decay 1e-4, and DDP.
    cli.add_shared_flags(parser, schedules=["wsd"])
    checkfreq.add_flags(parser)
    return parser
# fmt: on


def learning_rate(peak_lr: float, step: Step, recipe: Recipe) -> float:
    """A warm-up, and then a tenth at epochs 30, 60, 80, 90, 120 and so on, or else a cosine to 0."""
    if recipe.wsd:  # warmup-stable-decay, in place of both
        return peak_lr * recipe.wsd(step)
    warmup = warmup_fraction(step.epoch, step.index, step.per_epoch, recipe.warmup_epochs)
    if recipe.cosine_epochs is None:
        return peak_lr * warmup * step_decay(step.epoch, [80, *range(30, step.epoch + 1, 30)])
    since_warmup = step.epoch + step.index / step.per_epoch - recipe.warmup_epochs
    return warmup * cosine(peak_lr, 0, since_warmup / max(1, recipe.cosine_epochs - recipe.warmup_epochs))


def train_one_epoch(
    run: Run,
    loader: Loader,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    peak_lr: float,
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
        run.end_step(loss, lr)  # logs, and saves or stops when it is time


def main(argv: Sequence[str] | None = None) -> None:
    args, settings = checkfreq.parse(build_parser(), argv)

    # Join the other ranks, open the run folder, and find its newest checkpoint.
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run, args.loss_scale)
        data = stack.enter_context(cli.open_data(args, run, args.arch, precision, **checkfreq.loading(args)))

        # The model, on the device and at its first weights. Change its layers here, before the sync sees them.
        model = cli.build_model(args, run, data, args.arch)
        if args.evaluate:
            checkfreq.say_result(run, cli.evaluate(args, run, data, model, precision))
            return

        # How it learns, and how the ranks agree.
        recipe = cli.build_recipe(args, model, cli.head_size(args, data))
        global_batch = data.train.sampler.global_batch * recipe.accum_steps
        peak_lr = cli.scaled_rate(args, run, data.train)  # --lr x global batch / 256
        sync = cli.build_sync(args, model, run, data.train)
        optimizer, kfac = cli.build_optimizers(args, model, sync.group, precision)

        # What is registered is saved in every checkpoint, and restored here if the run resumes. Add your own state.
        cli.register_training(run, model, sync, recipe.ema, optimizer=optimizer, precision=precision, kfac=kfac)
        run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)

        # The epochs that are left.
        for epoch in run.epochs():
            data.begin_epoch(epoch)
            sync.begin_epoch(epoch)
            cli.schedule_kfac(args, kfac, epoch)
            train_one_epoch(run, data.train, sync.module, optimizer, precision, peak_lr, recipe, sync, kfac)
            run.end_epoch(None if args.noeval else validate_models(run, data.val, model, precision, sync, recipe.ema))

        if args.test:
            cli.finish_test(args, run, data, model, precision, sync, optimizer, kfac)
        checkfreq.say_result(run, run.progress.last_val)


if __name__ == "__main__":
    main()
