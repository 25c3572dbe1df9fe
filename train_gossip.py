"""Train an image classifier by gossip, in which each rank mixes its weights with
a few peers: Stochastic Gradient Push (Assran, Loizou, Ballas and Rabbat,
ICML 2019). Repeat a command to continue it.

    torchrun --nnodes=32 ... train_gossip.py --data DIR --dali --overlap
    torchrun --nproc_per_node=4 train_gossip.py --test
"""

import argparse
import math
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from common import cli
from common.base.distributed import World
from common.base.hardware import prefer_network
from common.cli import BOOL, WARMUP_EPOCHS, Recipe
from common.data import ImageData, Loader
from common.models.classifiers import initialise_like_goyal, is_built_in
from common.optim import Precision, Preconditioner, set_lr, warmup_fraction
from common.run import Run, RunSettings, Step, start_run, validate
from common.run.gossip_csv import AgentCsv
from common.sync import Sync
from common.tasks import score_models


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

    add = parser.group("model").add_argument
    add("-a", "--arch", default="resnet50", metavar="NAME", help="a built-in model, timm/NAME or FILE.py:NAME")

    add = parser.group("the sgp recipe", rare=True).add_argument
    add("--warmup", **BOOL, default=False,
        help=f"raise the rate from --lr to the scaled rate in {WARMUP_EPOCHS} epochs")
    add("--schedule", type=cli.non_negative_float, nargs="+", default=[30, 0.1, 60, 0.1, 80, 0.1], metavar="X",
        help="pairs of an epoch and a factor for the rate")
    add("--all-reduce", **BOOL, action=cli.Spelling, means=lambda on: {"sync": "allreduce"} if on else {},
        help="the same as --sync allreduce, and it sends fp32")
    add("--mixing-strategy", type=int, choices=(-1, 0), default=0,
        help="0 mixes with uniform weights; -1 goes with --all-reduce")
    add("--num-iterations-per-training-epoch", type=batch_limit, metavar="N",
        help="end each epoch after N batches; -1 is all")
    add("--start-epoch", type=cli.non_negative_int, default=0, metavar="N", help="the epoch at which the run starts")
    add("--tag", default="", help="prefix of the names of CSV files and checkpoints")

    # SGD at 0.1 for a batch of 256, momentum 0.9, and decay 1e-4 on all parameters.
    cli.add_shared_flags(parser, papers=["sgp"])
    parser.set_defaults(sync="gossip", seed=47, warmup_epochs=0)
    parser.alias("--checkpoint-dir", "--output-dir")

    add = parser.group("more flags of SGP", may_change=True, rare=True).add_argument
    add("-p", "--print-freq", type=cli.positive_int, default=10, metavar="N", help="log every N steps")
    add("--fp16", "--amp", **BOOL, action=cli.Spelling, means=lambda on: {"precision": "fp16"} if on else {},
        help="the same as --precision fp16")
    add("--train-fast", **BOOL, default=False, help="validate only after the last epoch")
    add("--checkpoint-all", **BOOL, default=True,
        help="save each rank's state; False saves only the averaged model and rank 0's optimizer")
    add("--overwrite-checkpoints", **BOOL, action=cli.Spelling,
        means=lambda on: {} if on else {"keep_checkpoints": True}, help="False is the same as --keep-checkpoints")
    add("--verbose", **BOOL, default=True, help="print each rank's own accuracy")
    add("--num-itr-ignore", type=cli.non_negative_int, default=10, metavar="N",
        help="steps left out of the CSV's timings")
    add("--backend", choices=("nccl", "gloo", "mpi"), help="backend of torch.distributed (default: nccl on GPUs)")
    add("--master-port", type=cli.positive_int, default=40100, metavar="N",
        help="port on which the ranks meet under srun and mpirun")
    add("--network-interface-type", choices=("infiniband", "ethernet"),
        help="kind of network to use (default: torch's choice)")
    add("--bilat", type=refuse_ad_psgd, nargs="?", const="True", default=False, metavar="BOOL",
        help="must be False, since AD-PSGD is not implemented")
    parser.ignore("--apex-ddp", because="torch's own DDP serves")
    parser.ignore("--no-cuda-streams", because="mixing uses the main stream, and NCCL always has its own")
    return parser
# fmt: on


def batch_limit(text: str) -> int | None:
    return None if text == "-1" else cli.positive_int(text)


def refuse_ad_psgd(text: str) -> bool:
    """As the flag's type, so that this is said before any of AD-PSGD's other flags is called unknown."""
    if cli.boolean(text):
        nearest = "--push-sum False --graph-type 1 --synch-freq 3"
        raise argparse.ArgumentTypeError(f"AD-PSGD is not implemented. The nearest is {nearest}")
    return False


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv)
    if "all_reduce" in parser.given and "sync" not in parser.given:
        parser.drop_if_given(["comm_dtype"], "with --all-reduce, unlike with --sync allreduce")
        args.comm_dtype = "fp32"
    if args.sync == "allreduce":
        parser.drop_if_given(["overlap", "synch_freq"], "with all-reduce")
        parser.given -= {*cli.GOSSIP_FLAGS}  # the original's commands give them anyway
    elif args.mixing_strategy == -1:
        parser.error("a --mixing-strategy of -1 goes only with --all-reduce True")
    if not cli.follows_papers_schedule(args):
        where = "with --recipe standard or --lr-schedule cosine"
        parser.refuse_if_given(["warmup", "schedule"], where, "use --warmup-epochs, --lr-schedule")
    elif args.warmup and args.warmup_epochs:
        parser.error("--warmup and --warmup-epochs would warm up twice over: give one")
    if len(args.schedule) % 2:
        parser.error("--schedule takes pairs of an epoch and a factor, such as 30 0.1 60 0.1")
    if "/" in args.tag:
        parser.error("--tag is part of file names, so it cannot hold a slash: use --output-dir")
    if re.search(r"--resume[ =]false( |$)", " ".join(parser.command).lower()) and not args.fresh:
        parser.warnings.append("--resume False has no effect: a run in the folder continues. --fresh starts anew.")
    saving = replace(cli.save_policy(args), prefix=args.tag)
    changes = {"start_epoch": args.start_epoch, "backend": args.backend, "port": args.master_port}
    return args, cli.checked_settings(parser, args, args.arch, saving=saving, **changes)


def pairs_reached(pairs: Sequence[float], epoch: int) -> list[float]:
    return [value for start, value in zip(pairs[::2], pairs[1::2], strict=True) if epoch >= start]


def learning_rate(args: argparse.Namespace, target: float, step: Step) -> float:
    start = min(args.lr, target) if args.warmup else target
    lr = start + (target - start) * warmup_fraction(step.epoch, step.index, step.per_epoch, WARMUP_EPOCHS)
    return lr * math.prod(pairs_reached(args.schedule, step.epoch))


def build_model(args: argparse.Namespace, run: Run, data: ImageData) -> nn.Module:
    """On the device, at its first weights. Change its layers here: the sync and the optimizer come afterwards."""
    like_goyal = args.recipe == "sgp" and is_built_in(args.arch)  # another model brings its own initialisation
    return cli.build_model(args, run, data, args.arch, initialise_like_goyal if like_goyal else None)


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


def validate_agents(
    run: Run, data: ImageData, model: nn.Module, precision: Precision, sync: Sync, recipe: Recipe
) -> tuple[dict[str, float], float]:
    """The averaged model's metrics, and the top-1 of this rank's own model on the whole set."""

    def score(each: nn.Module) -> dict[str, float]:
        return validate(each, run.stoppable(data.val), run.world, precision)

    metrics = score_models(score, model, sync, recipe.ema)
    if sync.is_replicated:
        return metrics | {"consensus": 0.0}, metrics["top1"]
    own = validate(model, run.stoppable(data.loaders["whole_val"]), World(device=run.world.device), precision)
    return metrics, own["top1"]


def train(args: argparse.Namespace, run: Run, data: ImageData, model: nn.Module, precision: Precision) -> None:
    world, recipe = run.world, cli.build_recipe(args, model, cli.head_size(args, data))
    global_batch = data.train.sampler.global_batch * recipe.accum_steps
    peak_lr = cli.scaled_rate(args, run, data.train)  # --lr x global batch / 256
    schedule = cli.build_schedule(args, recipe, peak_lr, partial(learning_rate, args, peak_lr))
    sync = cli.build_sync(args, model, run, data.train)
    optimizer, kfac = cli.build_optimizers(args, model, sync.group, precision)
    csv = AgentCsv(run.folder.path, args.tag, world, args.print_freq, args.num_itr_ignore)
    # What is registered is saved in every checkpoint, and restored here if the run resumes. Add your own state.
    state: dict[str, Any] = {"optimizer": optimizer, "precision": precision, "kfac": kfac}
    cli.register_training(run, model, sync, recipe.ema, keep_each_rank=args.checkpoint_all, **state)
    run.register(csv=csv)
    run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=peak_lr)
    csv.open(args.workers, args.batch_size)

    for epoch in run.epochs():
        data.begin_epoch(epoch)
        sync.begin_epoch(epoch)
        cli.schedule_kfac(args, kfac, epoch)
        train_one_epoch(run, data.train, sync.module, optimizer, precision, schedule, csv, recipe, sync, kfac)
        metrics = None
        if not args.train_fast or epoch + 1 == args.epochs:
            metrics, own_top1 = validate_agents(run, data, model, precision, sync, recipe)
            csv.add_validation(epoch, own_top1)
            if args.verbose and not sync.is_replicated:
                run.say(f"Top-1 of each rank's own model: {' '.join(f'{top1:.2f}' for top1 in world.gather(own_top1))}")
        run.end_epoch(metrics)
    if args.test and run.progress.last_val:
        cli.finish_test(args, run, run.progress.last_val["top1"], len(data.classes), sync, optimizer, kfac)


def main(argv: Sequence[str] | None = None) -> None:
    args, settings = parse_args(argv)
    prefer_network(args.network_interface_type)
    loading: dict[str, Any] = {"whole_val": not (args.sync in ("allreduce", "powersgd") or args.evaluate)}
    if args.num_iterations_per_training_epoch:
        loading["max_steps_per_epoch"] = args.num_iterations_per_training_epoch
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run)
        data = stack.enter_context(cli.open_data(args, run, args.arch, precision, **loading))
        model = build_model(args, run, data)
        if args.evaluate:
            cli.evaluate(args, run, data, model, precision)
        else:
            train(args, run, data, model, precision)


if __name__ == "__main__":
    main()
