"""CIFAR-10 in minutes, by the recipe of airbench (Jordan, 2024, arXiv 2404.00498) in its later form with Muon.

    python examples/fast_cifar.py --data DIR --width 128 -b 250 --lr 0.085

DIR holds torchvision's batches, or train/ and val/ with class folders. If it is empty, CIFAR-10 is downloaded.
The defaults are airbench's own, for one GPU.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # a copy that lies beside common/ needs no such line

import argparse
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.sgd import sgd

from common import cli
from common.base.seeding import sample_draws
from common.data import ImageData, Loader
from common.data.image_data import LoaderOptions
from common.data.pipeline.crops import Preprocessing
from common.data.resident import CIFAR_SIZE, CIFAR_STATISTICS, open_small_images
from common.models.size import model_size
from common.optim import Precision, set_lr
from common.optim.muon import Group, Muon
from common.run import Run, start_run, validate
from common.sync import data_parallel

log = logging.getLogger("common")

MUON_RATE, BIAS_RATE, HEAD_RATE = 0.24, 0.053, 0.67  # the last two for each sample of a batch
DECAY = 2e-6  # of biases and head in a step at the full rate, likewise
FIRST_BIAS_EPOCHS, SMOOTHING, SHIFT = 3, 0.2, 2
WHITENING_IMAGES, WHITENING_EPSILON = 5000, 5e-4
FEWEST_STEPS = 20  # in an epoch, without a warning


def build_parser() -> cli.Parser:
    parser = cli.Parser("fast_cifar", __doc__)
    add = parser.group("recipe").add_argument
    add("--width", type=cli.positive_int, default=256, metavar="N", help="channels of the last two blocks")
    add("--lr", type=cli.positive_float, default=MUON_RATE, help="Muon's rate. Halve it for 4 times the steps")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="bf16 and fp16 are mixed precision")
    add = parser.group("data and speed", may_change=True).add_argument
    add("--data", type=cli.path, nargs="+", required=True, metavar="DIR", help="CIFAR-10's batches, or class folders")
    add("--compile", action="store_true", help="use torch.compile")
    cli.add_run_flags(parser, epochs=8, batch_size=2000)
    return parser


def block(inputs: int, outputs: int) -> nn.Sequential:
    convolutions = [nn.Conv2d(channels, outputs, 3, padding=1, bias=False) for channels in (inputs, outputs)]
    norms = [nn.BatchNorm2d(outputs, eps=1e-12, momentum=0.4) for _ in range(2)]
    for convolution, norm in zip(convolutions, norms, strict=True):
        nn.init.dirac_(convolution.weight[: convolution.in_channels])
        norm.weight.requires_grad_(False)
    return nn.Sequential(convolutions[0], nn.MaxPool2d(2), norms[0], nn.GELU(), convolutions[1], norms[1], nn.GELU())


class Net(nn.Module):
    def __init__(self, classes: int, width: int = 256) -> None:
        super().__init__()
        self.whiten = nn.Conv2d(3, 24, 2)
        self.whiten.weight.requires_grad_(False)
        first = max(1, width // 4)
        self.blocks = nn.Sequential(nn.GELU(), block(24, first), block(first, width), block(width, width))
        self.head = nn.Linear(width, classes, bias=False)
        nn.init.normal_(self.head.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = nn.functional.max_pool2d(self.blocks(self.whiten(images)), 3).flatten(1)
        return self.head(features) / self.head.in_features


def whitening_filters(images: torch.Tensor) -> torch.Tensor:
    """Twelve that decorrelate the 2x2 patches, and their negatives."""
    patches = nn.functional.unfold(images, 2).transpose(1, 2).reshape(-1, 12)
    values, vectors = torch.linalg.eigh((patches.T @ patches / len(patches)).cpu().double())
    filters = (vectors / (values + WHITENING_EPSILON).sqrt()).T.reshape(12, 3, 2, 2).float()
    return torch.cat([filters, -filters])


def first_images(loader: Loader) -> torch.Tensor:
    """In the order of the first epoch, which the seed decides."""
    found: list[torch.Tensor] = []
    for images, *_ in loader.epoch(0):
        if sum(map(len, found)) < WHITENING_IMAGES:
            found.append(images)
    return torch.cat(found)[:WHITENING_IMAGES]


class Optimizer(Muon):
    """Muon on filters that are held at one size, and Nesterov's SGD in AdamW's place."""

    def __init__(self, model: Net, lr: float, global_batch: int) -> None:
        def others(parameters: Any, rate: float) -> Group:
            factor = rate * global_batch / lr
            return {"params": parameters, "muon": False, "lr_factor": factor, "weight_decay": DECAY / rate}

        trained = [parameter for parameter in model.blocks.parameters() if parameter.requires_grad]
        groups = [
            others([model.whiten.bias], BIAS_RATE),
            others([parameter for parameter in trained if parameter.ndim == 1], BIAS_RATE),
            others([model.head.weight], HEAD_RATE),
            {"params": [parameter for parameter in trained if parameter.ndim == 4], "muon": True},
        ]
        super().__init__(groups, lr, momentum=0.6, iterations=3, like_adamw=False)

    def step_matrices(self, group: Group, parameters: list[Any]) -> None:
        for parameter in parameters:
            parameter.mul_(len(parameter) ** 0.5 / parameter.norm())
        super().step_matrices(group, parameters)

    def step_others(self, group: Group, parameters: list[Any]) -> None:
        buffers: Any = self.buffers(parameters, "momentum_buffer")
        options = {"lr": group["lr"], "weight_decay": group["weight_decay"], "momentum": 0.85, "dampening": 0.0}
        sgd(parameters, [p.grad for p in parameters], buffers, nesterov=True, maximize=False, **options)


def plan_augmentation(seed: int, epoch: int, count: int) -> torch.Tensor:
    """Each image's top, left and flip. It is flipped in every other epoch, which beats a coin."""
    shifts = sample_draws(seed, epoch, np.arange(count), 2) * (2 * SHIFT + 1)
    flips = (sample_draws(seed, 0, np.arange(count), 3)[:, 2] < 0.5) ^ (epoch % 2 == 1)
    return torch.from_numpy(np.column_stack([shifts, flips]).astype(np.int64))


def augmented(images: torch.Tensor, plan: torch.Tensor) -> torch.Tensor:
    """Shifted with reflection, in channels-last."""
    top, left, flip = plan.T[:, :, None]
    steps, last = torch.arange(CIFAR_SIZE, device=images.device) - SHIFT, CIFAR_SIZE - 1
    rows, columns = (last - (last - (start + steps).abs()).abs() for start in (top, left))
    columns = torch.where(flip > 0, last - columns, columns)
    each = torch.arange(len(images), device=images.device)[:, None, None]
    return images.permute(0, 2, 3, 1)[each, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


class WithTestTimeAugmentation(nn.Module):
    """The image and its mirror count a quarter each, and their shifts up-left and down-right an eighth."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        padded = nn.functional.pad(images, (1, 1, 1, 1), "reflect")
        views = ((images, 1 / 4), (padded[..., :-2, :-2], 1 / 8), (padded[..., 2:, 2:], 1 / 8))
        return torch.stack([(self.model(view) + self.model(view.flip(3))) * share for view, share in views]).sum(0)


def train_one_epoch(
    args: argparse.Namespace, run: Run, loader: Loader, model: nn.Module, optimizer: Optimizer, precision: Precision
) -> None:
    plan = plan_augmentation(args.seed, run.progress.epoch, loader.sampler.size).to(run.world.device)
    for step, (images, labels, indices) in run.steps(loader):
        epochs_done = step.epoch + step.index / step.per_epoch
        set_lr(optimizer, lr := args.lr * (1 - epochs_done / args.epochs))
        first_bias = optimizer.param_groups[0]
        first_bias["lr"] = args.lr * first_bias["lr_factor"] * max(0, 1 - epochs_done / FIRST_BIAS_EPOCHS)
        with precision.autocast():
            logits = model(augmented(images, plan[indices]))
            loss = nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)
        precision.backward(loss, step.weight)
        run.wait_for_snapshot()  # a checkpoint may still be reading the weights
        precision.update(optimizer)
        run.end_step(loss, lr)


def open_cifar(args: argparse.Namespace, run: Run) -> ImageData:
    how = Preprocessing(CIFAR_SIZE, CIFAR_SIZE, mean=CIFAR_STATISTICS[0], std=CIFAR_STATISTICS[1])
    options = LoaderOptions(args.batch_size, channels_last=True, indices=True)
    return open_small_images("cifar10", args.data, how, options, run.world, args.seed, augments=False)


def main(argv: Sequence[str] | None = None) -> None:
    args = (parser := build_parser()).parse(argv)
    with start_run(cli.run_settings(parser, args, f"airbench{args.width}")) as run:
        world, data, precision = run.world, open_cifar(args, run), Precision(args.precision, run.world.device)
        if (steps := data.train.sampler.steps_per_epoch) < FEWEST_STEPS:
            log.warning(f"An epoch has {steps} step(s), and the recipe is made for 25. Lower --batch-size.")
        model: Any = Net(len(data.classes), args.width)
        model.to(world.device, memory_format=torch.channels_last)
        if not run.is_resumed:
            model.whiten.weight.copy_(world.from_main(lambda: whitening_filters(first_images(data.train))))
        parallel = data_parallel(model, world, deterministic=args.deterministic, compile=args.compile)
        optimizer = Optimizer(model, args.lr, global_batch := data.train.sampler.global_batch)
        run.register(model=model, optimizer=optimizer, precision=precision)
        run.record(**model_size(model, data.example(world.device)))
        run.begin(data.describe(), data=data.fingerprint, global_batch=global_batch, peak_lr=args.lr)

        for epoch in run.epochs():
            train_one_epoch(args, run, data.train, parallel, optimizer, precision)
            metrics = validate(model, run.stoppable(data.val), world, precision)
            if epoch + 1 == args.epochs:
                augmenting = WithTestTimeAugmentation(model)
                metrics["tta_top1"] = validate(augmenting, run.stoppable(data.val), world, precision)["top1"]
            run.end_epoch(metrics)


if __name__ == "__main__":
    main()
