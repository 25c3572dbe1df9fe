"""Train a classifier at full rank for some epochs, then split chosen layers into two thin ones and train on.

    torchrun --nproc_per_node=8 train_lowrank.py DIR --dali -a hybrid_resnet50
    torchrun --nproc_per_node=8 train_lowrank.py DIR --dali -a vit_b_16 --factorize 'encoder.*.mlp'
    torchrun --nproc_per_node=2 train_lowrank.py --test

Run a command again to continue it from where it stopped. The method is Pufferfish
(Wang, Agarwal and Papailiopoulos, MLSys 2021).
"""

import argparse
import gc
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import nn

from common import cli
from common.base.distributed import data_parallel
from common.base.errors import UserError, first_few
from common.base.launchers import detect_launch
from common.checkpoint.state import Values
from common.checkpoint.weights import load_weights, read_weights
from common.cli.parser import Parser, boolean, non_negative_float, non_negative_int, path, positive_float, positive_int
from common.cli.spawn import spawn_ranks
from common.data.images import ImageData
from common.data.loader import Loader
from common.models.classifiers import build_classifier, place, pretrained_weights
from common.models.lowrank import Plan, factorize, factorized_names, matching_layers, plan_factorization, stable_rank
from common.models.lowrank_models import NAMED_ARCHITECTURES, Architecture, describe_model, from_original_names
from common.models.size import count_flops, count_parameters
from common.optim.basic import sgd
from common.optim.precision import Precision
from common.optim.schedules import set_lr, step_decay
from common.run.accuracy import validate
from common.run.loop import Run
from common.run.settings import RunSettings
from common.run.startup import start_run
from common.tasks import selftest

SMOOTHING = 0.1  # in total, on the classes other than the label


# fmt: off
def build_parser() -> Parser:
    preset = selftest.image_preset() | {"arch": "tiny", "batch_size": 64, "lr": 0.05, "epochs": 4, "fr_warmup_epoch": 2}
    parser = Parser("train_lowrank", __doc__, test_preset=preset)

    add = parser.group("data and length", may_change=True).add_argument
    add("dir", type=path, nargs="?", metavar="DIR", help="the same as --data")
    add("--data", type=path, nargs="+", metavar="DIR", help="holds train/ and val/, or is those two (default: .)")
    add("--epochs", type=positive_int, default=90, metavar="N", help="of both stages together")
    add("--start-epoch", type=non_negative_int, default=0, metavar="N", help="where a new run starts")
    add("-b", "--batch-size", type=positive_int, default=256, metavar="N", help="for each node")
    add("-j", "--workers", type=non_negative_int, default=4, metavar="N", help="loader workers for each rank")
    add("-p", "--print-freq", type=positive_int, default=10, metavar="N", help="log every N steps")
    add("--end-epoch-validation", type=boolean, default=True, metavar="BOOL", help="False: only after the last epoch")
    add("--est-rank", type=boolean, default=False, metavar="BOOL", help="log the layers' stable ranks every epoch")

    add = parser.group("model").add_argument
    add("-a", "--arch", default="resnet18", metavar="NAME", help=f"torchvision's, or {', '.join(NAMED_ARCHITECTURES)}")
    add("--vanilla-arch", metavar="NAME", help="the full-rank model; it follows from --arch")
    add("--mode", choices=("vanilla", "lowrank"), help="(default: lowrank if --arch or --factorize picks layers)")
    add("--factorize", nargs="+", metavar="PATTERN", help="layers or blocks by name, with * and ?")
    add("-rf", "--rank-factor", type=positive_float, default=4, metavar="F", help="a layer keeps 1/F of its rank")
    add("--pretrained", action="store_true", help="start from torchvision's ImageNet weights")
    add("--full-rank-warmup", type=boolean, default=True, metavar="BOOL", help="False: low rank from the first step")
    add("--fr-warmup-epoch", type=non_negative_int, default=15, metavar="N", help="epochs at full rank")
    add("--re-warmup", type=boolean, default=False, metavar="BOOL", help="warm up even from full-rank weights")

    add = parser.group("optimizer").add_argument
    add("--lr", "--learning-rate", type=non_negative_float, default=0.1, help="not scaled by the batch size")
    add("--momentum", type=non_negative_float, default=0.9, metavar="M", help="of SGD")
    add("--weight-decay", "--wd", type=non_negative_float, default=1e-4, metavar="W", help="not on norms and biases")
    add("--lr-warmup", type=boolean, default=False, metavar="BOOL", help="raise the rate to --lr x --multiplier")
    add("-we", "--warmup-epoch", type=non_negative_int, default=5, metavar="N", help="over this many epochs")
    add("-mpl", "--multiplier", type=positive_float, default=16, metavar="M", help="see --lr-warmup")
    add("--lr-decay-period", type=non_negative_int, nargs="+", default=[30, 60, 80], metavar="N", help="epochs")
    add("-ldf", "--lr-decay-factor", type=positive_float, default=0.1, metavar="F", help="at each of those")

    cli.add_common_flags(parser)
    cli.add_speed_flags(parser)
    parser.alias("--model-save-dir", "--output-dir")

    add = parser.group("starting ranks without torchrun", may_change=True).add_argument
    add("--multiprocessing-distributed", action="store_true", help="start one rank for each GPU of this node")
    add("--world-size", type=int, default=-1, metavar="N", help="nodes")
    add("--rank", type=int, default=-1, metavar="N", help="of this node")
    add("--dist-url", metavar="URL", help="tcp://HOST:PORT of the first node (default: loopback)")
    add("--dist-backend", choices=("nccl", "gloo"), help="(default: nccl on GPUs)")
    add("--gpu", type=non_negative_int, metavar="N", help="the GPU of a single process")
    return parser
# fmt: on


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Architecture, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv)
    architecture = NAMED_ARCHITECTURES.get(args.arch, Architecture(args.arch))
    patterns = args.factorize or architecture.factorized or (["*"] if args.test else [])
    if args.mode == "lowrank" and not patterns:
        parser.error(f"--mode lowrank needs to know which layers of {args.arch} to split: add --factorize PATTERN")
    if args.mode == "vanilla" and args.factorize:
        parser.error("--mode vanilla factorises nothing: leave out that or --factorize")
    if args.vanilla_arch not in (None, architecture.base):
        parser.error(f"{args.arch} is made from {architecture.base}, not {args.vanilla_arch}: leave out --vanilla-arch")
    architecture = replace(architecture, factorized=() if args.mode == "vanilla" else tuple(patterns))
    if architecture.fp16 and args.precision == "fp32":
        args.precision = "fp16"
    if args.dir and args.data:
        parser.error(f"the data is given twice: as {args.dir}, and with --data")
    args.data = [args.dir] if args.dir else args.data

    launcher = detect_launch().launcher
    if launcher == "python" and (args.multiprocessing_distributed or args.world_size > 1):
        gpus = torch.cuda.device_count() if args.multiprocessing_distributed and args.device != "cpu" else 0
        nodes = max(1, args.world_size)
        node_rank = max(0, args.rank) if nodes == 1 else args.rank
        spawn_ranks(
            __file__, parser.command[1:], ranks=max(1, gpus), nodes=nodes, node_rank=node_rank, url=args.dist_url
        )
    changes = {"start_epoch": args.start_epoch, "backend": args.dist_backend, "gpu": args.gpu}
    changes |= cli.speed_settings(parser, args, accumulates=False, second_order=False)
    return args, architecture, cli.run_settings(parser, args, args.arch, **changes)


def batch_for_rank(run: Run, node_batch: int) -> int:
    ranks = run.world.from_main(lambda: detect_launch().local_size)
    batch = max(1, node_batch // ranks)
    if batch * ranks != node_batch:
        run.warn(f"{ranks} ranks cannot share a batch of {node_batch} evenly, so a node's batch is {batch * ranks}.")
    return batch


def learning_rate(args: argparse.Namespace, epoch: int) -> float:
    warmed = min(1, epoch / args.warmup_epoch) if args.warmup_epoch else 1
    warmup = 1 + (args.multiplier - 1) * warmed if args.lr_warmup else 1
    return args.lr * warmup * step_decay(epoch, args.lr_decay_period, args.lr_decay_factor)


def smoothed_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    classes = logits.shape[1]  # torch spreads its smoothing over the label too
    return nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING * classes / max(1, classes - 1))


def train_one_epoch(
    run: Run, loader: Loader, model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision, lr: float
) -> None:
    set_lr(optimizer, lr)
    for step, (images, labels) in run.steps(loader):
        with precision.autocast():
            loss = smoothed_cross_entropy(model(images), labels)
        precision.backward(loss, step.weight)
        run.wait_for_snapshot()
        precision.update(optimizer)
        run.end_step(loss, lr)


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

    def validate(self) -> dict[str, float]:
        return validate(self.model, self.run.stoppable(self.data.val), self.run.world, self.precision)

    def new_optimizer(self) -> torch.optim.Optimizer:
        optimizer = sgd(self.model, self.args.lr, self.args.momentum, self.args.weight_decay, decay_1d=False)
        self.run.register(optimizer=optimizer)
        return optimizer

    def train(self, optimizer: torch.optim.Optimizer, until: int) -> None:
        args, run = self.args, self.run
        wrapped = data_parallel(
            self.model,
            run.world,
            deterministic=args.deterministic,
            compile=args.compile,
            compile_mode=args.compile_mode,
        )
        for epoch in run.epochs(until):
            train_one_epoch(run, self.data.train, wrapped, optimizer, self.precision, learning_rate(args, epoch))
            if args.est_rank and run.world.is_main:
                names = self.plan or matching_layers(self.model, ["*"])
                run.log("stable_rank", {name: stable_rank(self.model.get_submodule(name)) for name in names})
            run.end_epoch(self.validate() if args.end_epoch_validation or epoch + 1 == args.epochs else None)

    def split_layers(self, *, decompose: bool) -> dict[str, float]:
        self.run.wait_for_snapshot()
        energies = factorize(self.model, self.plan, decompose=decompose)
        place(self.model, self.run.world.device, cli.uses_channels_last(self.args, self.run.world.device))
        self.stage.is_low_rank = True
        return energies

    def switch(self) -> torch.optim.Optimizer:
        run, model, example = self.run, self.model, self.data.example(self.run.world.device)
        before = {
            "top1": self.validate()["top1"],
            "parameters": count_parameters(model),
            "flops": count_flops(model, example),
        }
        started = time.perf_counter()
        run.reseed()
        energies = self.split_layers(decompose=run.world.is_main)
        run.world.copy_from_main(model.state_dict().values())
        optimizer = self.new_optimizer()
        run.progress.best_val = None
        # Nothing may keep the full model alive, and the old DDP wrapper must let go of the layers that stay.
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        seconds = time.perf_counter() - started

        for name, energy in energies.items():
            run.say(f"  {name}: rank {self.plan[name].rank}, {energy:.1%} of the energy")
        after = {
            "top1": self.validate()["top1"],
            "parameters": count_parameters(model),
            "flops": count_flops(model, example),
        }
        run.log(
            "switch",
            {"seconds": seconds}
            | {
                f"{name}_{when}": figures[name]
                for name in before
                for when, figures in (("before", before), ("after", after))
            },
        )
        return optimizer


def load_first_weights(training: Training, base: str) -> bool:
    """Rank 0 reads them. Returns whether there are any."""
    args, world, model = training.args, training.run.world, training.model
    if not (args.init_from or args.pretrained):
        return False
    weights = {}
    if world.is_main:
        weights = from_original_names(read_weights(args.init_from)) if args.init_from else pretrained_weights(base)
    if world.from_main(lambda: bool(factorized_names(weights))):
        training.split_layers(decompose=False)
    if world.is_main:
        load_weights(model, weights, args.init_from or f"torchvision's {base}")
    world.copy_from_main(model.state_dict().values())
    return True


def make_plan(
    run: Run, model: nn.Module, architecture: Architecture, rank_factor: float, example: torch.Tensor
) -> Plan:
    plan, left = plan_factorization(model, architecture.factorized, rank_factor, example, architecture.batch_norm)
    for reason in dict.fromkeys(left.values()):
        run.say(f"Left at full rank ({reason}): {', '.join(name for name in left if left[name] == reason)}")
    if left and not plan:
        raise UserError(f"None of {first_few(left)} can be factorised. Raise --rank-factor, or pick other layers.")
    return plan


def switch_epoch(training: Training, has_weights: bool) -> int:
    """The first epoch at low rank. A new run from full-rank weights starts there, unless it is to warm up again."""
    args, progress = training.args, training.run.progress
    if not args.full_rank_warmup:
        return progress.epoch
    if args.fr_warmup_epoch >= args.epochs:
        raise UserError(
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
        loading = {"batch_size": batch_for_rank(run, args.batch_size), "dtype": cli.batch_dtype(precision, base)}
        data = stack.enter_context(cli.open_images(args, run, base, **loading))
        device = run.world.device
        model = build_classifier(base, len(data.classes), data.preprocessing.size, for_pretrained=args.pretrained)
        model = place(model, device, cli.uses_channels_last(args, device))
        plan = make_plan(run, model, architecture, args.rank_factor, data.example(device))
        stage = Values(is_low_rank=False)
        training = Training(args, run, data, model, precision, plan, stage)

        run.register(stage=stage, precision=training.precision)
        if stage.is_low_rank:  # the checkpoint is from after the switch
            training.split_layers(decompose=False)
        has_weights = not run.is_resumed and load_first_weights(training, base)
        run.register(model=model)
        details = data.describe() | describe_model(base, plan, for_pretrained=args.pretrained)
        if args.evaluate:
            run.begin(details)
            run.log_validation(training.validate())
            return

        switch = switch_epoch(training, has_weights) if plan and not stage.is_low_rank else None
        optimizer = training.new_optimizer()
        peak_lr = max(learning_rate(args, epoch) for epoch in range(args.epochs))
        run.begin(details, data=data.fingerprint, global_batch=data.train.sampler.global_batch, peak_lr=peak_lr)
        if switch is not None:
            training.train(optimizer, until=switch)
            del optimizer
            optimizer = training.switch()
        training.train(optimizer, until=args.epochs)
        if args.test:
            run.say(selftest.verdict(training.validate()["top1"], len(data.classes)))


if __name__ == "__main__":
    main()
