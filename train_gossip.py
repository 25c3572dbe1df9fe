"""Train an image classifier without all-reduce: in each step, a rank mixes its weights with a few peers.

    torchrun --nnodes=32 ... train_gossip.py --data DIR --dali --overlap --warmup --nesterov
    torchrun --nproc_per_node=4 train_gossip.py --test

Run a command again to continue it from where it stopped. The method is Stochastic Gradient Push
(Assran, Loizou, Ballas and Rabbat, ICML 2019).
"""

import argparse
import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from common import cli
from common.base.distributed import World, data_parallel, prefer_network
from common.checkpoint.weights import head_of
from common.cli.parser import Parser, boolean, non_negative_float, non_negative_int, path, positive_int
from common.data.images import ImageData
from common.data.loader import Loader
from common.models.classifiers import build_classifier, load_initial_weights, place, zero_residual_branches
from common.optim.basic import sgd
from common.optim.precision import DTYPES, Precision
from common.optim.schedules import scale_to_batch, set_lr, warmup_fraction
from common.run.accuracy import validate
from common.run.gossip_csv import AgentCsv
from common.run.loop import Run
from common.run.progress import Step
from common.run.settings import RunSettings
from common.run.startup import start_run
from common.sync.gossip import AveragedState, Gossip
from common.sync.topologies import Graph
from common.tasks import selftest

WARMUP_EPOCHS = 5
AGREE_EVERY = 8  # steps between the ranks' votes on saving and stopping, which would otherwise keep them in step
BOOL: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}


# fmt: off
def build_parser() -> Parser:
    preset = selftest.image_preset() | {"arch": "tiny", "lr": 0.2, "epochs": 4}
    parser = Parser("train_gossip", __doc__, test_preset=preset)

    add = parser.group("data and length", may_change=True).add_argument
    add("--data", "--dataset-dir", type=path, nargs="+", metavar="DIR", help="holds train/ and val/, or is those two")
    add("--epochs", "--num-epochs", type=positive_int, default=90, metavar="N", help="in all")
    add("-b", "--batch-size", type=positive_int, default=32, metavar="N", help="for each rank")
    add("-j", "--workers", "--num-dataloader-workers", type=non_negative_int, default=10, metavar="N",
        help="loader workers for each rank")
    add("-p", "--print-freq", type=positive_int, default=10, metavar="N", help="log every N steps")

    add = parser.group("gossip").add_argument
    add("--all-reduce", **BOOL, default=False, help="no gossip, but DDP: the baseline")
    add("--push-sum", **BOOL, default=True, help="False is D-PSGD")
    add("--overlap", **BOOL, default=False, help="let a message travel during the next step")
    add("--synch-freq", type=non_negative_int, default=0, metavar="N", help="go on for N more steps without a message")
    add("--graph-type", type=int, choices=range(-1, 6), default=5, metavar="G",
        help=", ".join(f"{graph.value} {graph.name.lower().replace('_', ' ')}" for graph in Graph))
    add("--mixing-strategy", type=int, choices=(-1, 0), default=0, help="0 is uniform; -1 goes with --all-reduce")
    add("--peers-per-itr-schedule", type=non_negative_int, nargs="+", default=[0, 1], metavar="N",
        help="pairs of an epoch and the number of peers from then on")
    add("--nprocs-per-node", type=positive_int, default=1, metavar="N", help="N ranks all-reduce and gossip as one")
    add("--comm-dtype", choices=("fp32", "bf16"), default="fp32", help="of the messages")

    add = parser.group("model and optimizer").add_argument
    add("-a", "--arch", default="resnet50", metavar="NAME", help="any torchvision classifier")
    add("--lr", type=non_negative_float, default=0.1, help="rate at a global batch of 256")
    add("--warmup", **BOOL, default=False, help=f"rise from --lr to the scaled rate in {WARMUP_EPOCHS} epochs")
    add("--schedule", type=non_negative_float, nargs="+", default=[30, 0.1, 60, 0.1, 80, 0.1], metavar="X",
        help="pairs of an epoch and a factor for the rate")
    add("--momentum", type=non_negative_float, default=0.9, metavar="M", help="of SGD")
    add("--nesterov", **BOOL, default=False, help="Nesterov's momentum")
    add("--weight-decay", type=non_negative_float, default=1e-4, metavar="W", help="on all parameters")
    add("--num-iterations-per-training-epoch", type=positive_int, metavar="N", help="end each epoch after N steps")
    add("--tag", default="", help="prefix of the names of CSV files and checkpoints")

    cli.add_common_flags(parser, seed=47)
    cli.add_speed_flags(parser)
    parser.alias("--checkpoint-dir", "--output-dir")

    add = parser.group("more flags of SGP", may_change=True).add_argument
    add("--fp16", "--amp", **BOOL, default=False, help="--precision fp16")
    add("--train-fast", **BOOL, default=False, help="validate only after the last epoch")
    add("--checkpoint-all", **BOOL, default=True, help="False: save only the averaged model and rank 0's optimizer")
    add("--overwrite-checkpoints", **BOOL, default=True, help="False: keep one for each epoch")
    add("--verbose", **BOOL, default=True, help="print each rank's own accuracy")
    add("--num-itr-ignore", type=non_negative_int, default=10, metavar="N", help="steps left out of the CSV's timings")
    add("--backend", choices=("nccl", "gloo", "mpi"), help="(default: nccl on GPUs)")
    add("--master-port", type=positive_int, default=40100, metavar="N", help="under srun and mpirun")
    add("--network-interface-type", choices=("infiniband", "ethernet"), help="(default: torch's choice)")
    parser.ignore("--apex-ddp", because="torch's own DDP serves")
    parser.ignore("--no-cuda-streams", because="mixing uses the main stream, and NCCL always has its own")
    return parser
# fmt: on


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, RunSettings]:
    parser = build_parser()
    args = parser.parse(argv)
    peer_epochs = args.peers_per_itr_schedule[::2]
    if len(args.schedule) % 2:
        parser.error("--schedule takes pairs of an epoch and a factor, such as 30 0.1 60 0.1")
    if len(args.peers_per_itr_schedule) % 2 or peer_epochs[0] != 0 or peer_epochs != sorted(set(peer_epochs)):
        parser.error("--peers-per-itr-schedule takes pairs of a rising epoch, from 0, and a number of peers: 0 1 30 2")
    if not args.all_reduce and -1 in (args.graph_type, args.mixing_strategy):
        parser.error("a --graph-type or --mixing-strategy of -1 goes only with --all-reduce True")
    if args.nesterov and not args.momentum:
        parser.error("--nesterov needs a --momentum above 0")
    if "/" in args.tag:
        parser.error("--tag is part of file names, so it cannot hold a slash: use --output-dir")
    if args.all_reduce and (args.overlap or args.synch_freq or args.comm_dtype != "fp32"):
        parser.warnings.append("--overlap, --synch-freq and --comm-dtype have no effect with --all-reduce.")
    elif args.deterministic and args.synch_freq:
        parser.warnings.append("With --synch-freq the weights depend on timing, even under --deterministic.")
    if args.fp16 and args.precision == "fp32":
        args.precision = "fp16"
    saving = replace(
        cli.save_policy(args),
        prefix=args.tag,
        keep_epochs=not args.overwrite_checkpoints,
        agree_every=1 if args.all_reduce else max(AGREE_EVERY, args.synch_freq + 1),
    )
    speed = cli.speed_settings(parser, args, accumulates=False, second_order=False)
    return args, cli.run_settings(
        parser, args, args.arch, saving=saving, backend=args.backend, port=args.master_port, **speed
    )


def pairs_reached(pairs: Sequence[float], epoch: int) -> list[float]:
    return [value for start, value in zip(pairs[::2], pairs[1::2], strict=True) if epoch >= start]


def learning_rate(args: argparse.Namespace, target: float, step: Step) -> float:
    start = min(args.lr, target) if args.warmup else target
    lr = start + (target - start) * warmup_fraction(step.epoch, step.index, step.per_epoch, WARMUP_EPOCHS)
    return lr * math.prod(pairs_reached(args.schedule, step.epoch))


def build_model(args: argparse.Namespace, run: Run, data: ImageData) -> nn.Module:
    model = build_classifier(args.arch, len(data.classes), data.preprocessing.size)
    zero_residual_branches(model)
    nn.init.normal_(model.get_parameter(f"{head_of(model)}.weight"), std=0.01)
    model = place(model, run.world.device, cli.uses_channels_last(args, run.world.device))
    if not run.is_resumed:
        load_initial_weights(model, run.world, args.init_from, pretrained=None)
    return model


def build_gossip(args: argparse.Namespace, model: nn.Module) -> Gossip:
    return Gossip(
        model,
        Graph(args.graph_type),
        overlap=args.overlap,
        staleness=args.synch_freq,
        push_sum=args.push_sum,
        peers=args.peers_per_itr_schedule[1::2],
        group_size=args.nprocs_per_node,
        message_dtype=DTYPES[args.comm_dtype],
        timeout=args.peer_timeout + 5,  # so that the heartbeats, which know better who is silent, speak first
    )


def train_one_epoch(
    run: Run,
    loader: Loader,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    precision: Precision,
    schedule: Callable[[Step], float],
    csv: AgentCsv,
    gossip: Gossip | None,
    peers: int,
) -> None:
    for step, (images, labels) in run.steps(loader):
        started = time.perf_counter()
        lr = schedule(step)
        set_lr(optimizer, lr)
        with precision.autocast():
            logits = model(images)
            loss = nn.functional.cross_entropy(logits, labels)
        precision.backward(loss, step.weight)
        computed = time.perf_counter()
        run.wait_for_snapshot()
        if gossip:
            gossip.before_update()
        precision.update(optimizer)
        if gossip:
            gossip.mix(run.progress.global_step, peers)
        csv.add_step(step, loss, logits, labels, seconds=(time.perf_counter() - started, computed - started))
        run.end_step(loss, lr)


def validate_agents(
    run: Run, data: ImageData, model: nn.Module, precision: Precision, gossip: Gossip | None
) -> tuple[dict[str, float], float]:
    """The averaged model's figures, and the top-1 of this rank's own model on the whole set."""
    if gossip is None:
        figures = validate(model, run.stoppable(data.val), run.world, precision)
        return figures | {"consensus": 0.0}, figures["top1"]
    averaged = copy.deepcopy(model)
    averaged.load_state_dict(gossip.average())
    figures = validate(averaged, run.stoppable(data.val), run.world, precision)
    own = validate(model, run.stoppable(data.loaders["whole_val"]), World(device=run.world.device), precision)
    return figures | {"consensus": gossip.consensus_distance()}, own["top1"]


def train(args: argparse.Namespace, run: Run, data: ImageData, model: nn.Module, precision: Precision) -> None:
    world, global_batch = run.world, data.train.sampler.global_batch
    target_lr = scale_to_batch(args.lr, global_batch)
    gossip = None if args.all_reduce else build_gossip(args, model)
    optimizer = sgd(model, target_lr, args.momentum, args.weight_decay, nesterov=args.nesterov)
    csv = AgentCsv(run.folder.path, args.tag, world, args.print_freq, args.num_itr_ignore)

    # Every agent first gets the averaged model, and then its own state, where the checkpoint has that.
    run.register(model=AveragedState(gossip, model) if gossip else model, csv=csv)
    if gossip and run.is_resumed and not (args.checkpoint_all and run.has_rank_state):
        run.say("All agents start from the checkpoint's averaged model.")
    if gossip and args.checkpoint_all:
        run.register_per_rank(gossip=gossip, optimizer=optimizer, precision=precision)
    else:
        run.register(optimizer=optimizer, precision=precision)
    run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=target_lr)
    csv.open(args.workers, args.batch_size)

    averaging, group = (replace(world, size=args.nprocs_per_node), gossip.group) if gossip else (world, None)
    wrapped = data_parallel(
        model,
        averaging,
        group=group,
        deterministic=args.deterministic,
        compile=args.compile,
        compile_mode=args.compile_mode,
    )
    schedule = partial(learning_rate, args, target_lr)
    for epoch in run.epochs():
        peers = int(pairs_reached(args.peers_per_itr_schedule, epoch)[-1])
        train_one_epoch(run, data.train, wrapped, optimizer, precision, schedule, csv, gossip, peers)
        figures = None
        if not args.train_fast or epoch + 1 == args.epochs:
            figures, own_top1 = validate_agents(run, data, model, precision, gossip)
            csv.add_validation(epoch, own_top1)
            if args.verbose and gossip:
                run.say(f"Top-1 of each rank's own model: {' '.join(f'{top1:.2f}' for top1 in world.gather(own_top1))}")
        run.end_epoch(figures)


def main(argv: Sequence[str] | None = None) -> None:
    args, settings = parse_args(argv)
    prefer_network(args.network_interface_type)
    loading = {"max_steps_per_epoch": args.num_iterations_per_training_epoch, "whole_val": not args.all_reduce}
    with start_run(settings) as run, ExitStack() as stack:
        precision = cli.build_precision(args, run)
        dtype = cli.batch_dtype(precision, args.arch)
        data = stack.enter_context(cli.open_images(args, run, args.arch, dtype=dtype, **loading))
        model = build_model(args, run, data)
        if args.evaluate:
            run.register(model=model)
            run.begin(data.describe())
            run.log_validation(validate(model, run.stoppable(data.val), run.world, precision))
            return
        train(args, run, data, model, precision)
        if args.test and run.progress.last_val:
            run.say(selftest.verdict(run.progress.last_val["top1"], len(data.classes)))


if __name__ == "__main__":
    main()
