"""Distil a finished run's model into a student (Hinton, Vinyals and Dean, 2015), on two views of each image.

    torchrun --nproc_per_node=2 examples/distill.py --data DIR --teacher RUN -a resnet18

It keeps each training image's loss in each epoch, and ends by naming the images that stayed hardest.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # a copy that lies beside common/ needs no such line

import argparse
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

from common import cli
from common.checkpoint import Values
from common.data import ImageData
from common.models.trained import load_model
from common.optim import Precision, set_lr
from common.run import Run, start_run, validate
from common.tasks import score_models


def build_parser() -> cli.Parser:
    parser = cli.Parser("distill", __doc__, defaults=cli.dependent_defaults)
    add = parser.group("distillation").add_argument
    add("--teacher", type=cli.path, required=True, metavar="RUN", help="a run folder, or its best.pt")
    add("--temperature", type=cli.positive_float, default=4.0, metavar="T", help="softens both models' outputs")
    add("--alpha", type=cli.probability, default=0.5, metavar="A", help="the teacher's share of the loss")
    add("-a", "--arch", default="resnet18", metavar="NAME", help="the student")
    add = parser.group("data and length", may_change=True).add_argument
    add("--data", type=cli.path, nargs="+", metavar="DIR", help="holds train/ and val/")
    add("--epochs", type=cli.positive_int, default=3, metavar="N", help="passes over the training set")
    add("-b", "--batch-size", type=cli.positive_int, default=256, metavar="N", help="images a step on each rank")
    add("-j", "--workers", type=cli.non_negative_int, default=4, metavar="N", help="loader workers for each rank")
    add("-p", "--print-freq", type=cli.positive_int, default=10, metavar="N", help="log every N steps")
    cli.add_shared_flags(parser)
    return parser


def load_teacher(args: argparse.Namespace, run: Run, data: ImageData) -> nn.Module:
    teacher = load_model(args.teacher)
    if teacher.classes != data.classes:
        raise cli.UserError(f"{args.teacher} was trained on other classes. Give the data that it was trained on.")
    theirs, ours = teacher.preprocessing, data.preprocessing
    if theirs and (theirs.size, theirs.mean, theirs.std) != (ours.size, ours.mean, ours.std):
        raise cli.UserError(
            f"Both models see the same pixels, so give the teacher's: --image-size {theirs.size} "
            f"--mean {' '.join(map(str, theirs.mean))} --std {' '.join(map(str, theirs.std))}"
        )
    return teacher.model.requires_grad_(False).to(run.world.device)


def train(args: argparse.Namespace, run: Run, data: ImageData, model: nn.Module, precision: Precision) -> None:
    teacher, recipe = load_teacher(args, run, data), cli.build_recipe(args, model, len(data.classes))
    peak_lr, sync = cli.scaled_rate(args, run, data.train), cli.build_sync(args, model, run, data.train)
    optimizer, _ = cli.build_optimizers(args, model, sync.group, precision)
    cli.register_training(run, model, sync, optimizer=optimizer, precision=precision)
    # A row for each epoch and a column for each image. A rank fills in the images that it sees, and leaves -1.
    history = Values(losses=torch.zeros(0, data.train_size, device=run.world.device))
    run.register_per_rank(history=history)
    history.losses = nn.functional.pad(history.losses, (0, 0, 0, args.epochs - len(history.losses)), value=-1)
    run.begin(data.describe(), data=data.fingerprint)

    for epoch in run.epochs():
        data.begin_epoch(epoch)
        sync.begin_epoch(epoch)
        for step, (first, second, labels, indices) in run.steps(data.train, recipe.accum_steps):
            set_lr(optimizer, lr := cli.learning_rate(peak_lr, step, recipe))
            images = torch.cat([first, second])
            with sync.backward(step.updates):
                with precision.autocast():
                    logits, targets = sync.module(images).float(), teacher(images).float()
                hard = cross_entropy(logits, labels.repeat(2), reduction="none", label_smoothing=recipe.label_smoothing)
                student, taught = ((each / args.temperature).log_softmax(1) for each in (logits, targets))
                soft = kl_div(student, taught, reduction="batchmean", log_target=True) * args.temperature**2
                loss = (1 - args.alpha) * hard.mean() + args.alpha * soft
                precision.backward(loss, step.weight)
            history.losses[epoch, indices] = hard.detach().view(2, -1).mean(0)
            if step.updates:
                precision.unscale(optimizer, recipe.max_grad_norm)
                run.wait_for_snapshot()  # a checkpoint may still be reading the weights
                sync.before_update()
                precision.update(optimizer)
                sync.after_update(run.progress.global_step, lr)
            run.end_step(loss, lr, {"distillation": soft})  # a tensor is averaged like the loss
        run.end_epoch(
            score_models(lambda each: validate(each, run.stoppable(data.val), run.world, precision), model, sync)
        )

    losses = torch.stack(run.world.gather(history.losses.cpu()))
    losses = losses.where(losses >= 0, torch.nan).nanmean(0)
    if run.world.is_main:
        torch.save(losses, run.folder.path / "loss_history.pt")
    hardest = losses.nanmean(0).nan_to_num().topk(3).indices
    run.say(f"The hardest training images: {', '.join(map(data.train_path, hardest))}")


def main() -> None:
    parser = build_parser()
    args = parser.parse()
    parser.refuse_if_given(["mixup_alpha", "cutmix_alpha", "ema_decay"], "here", "add it to this script's step")
    if cli.is_second_order(args):
        parser.error(f"this script's step has no place for {args.optimizer}: use sgd, adamw, muon or soap")
    with start_run(cli.checked_settings(parser, args, args.arch)) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run)
        data = stack.enter_context(cli.open_data(args, run, args.arch, precision, views=2, indices=True))
        model = cli.build_model(args, run, data, args.arch)
        if args.evaluate:
            cli.evaluate(args, run, data, model, precision)
        else:
            train(args, run, data, model, precision)


if __name__ == "__main__":
    main()
