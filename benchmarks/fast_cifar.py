"""The loop of examples/fast_cifar.py against its bare model on a resident batch, and the bare model's variants."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.harness import interleaved_medians, print_hardware, print_ratios, scratch_run, seconds
from common.optim.precision import Precision
from common.run.loop import Run
from examples import fast_cifar

STEPS = 4  # in one measurement


def build(args: argparse.Namespace, run: Run, layout: torch.memory_format) -> tuple[Any, fast_cifar.Optimizer]:
    model: Any = fast_cifar.Net(10, args.width)
    model.to(run.world.device, memory_format=layout)
    return model, fast_cifar.Optimizer(model, args.lr, args.batch_size)


def bare(
    args: argparse.Namespace,
    run: Run,
    *,
    layout: torch.memory_format = torch.channels_last,
    precision: str | None = None,
    compile: bool = False,
    batch_size: int | None = None,
) -> Callable[[], float]:
    """Returns a measurement of the seconds for one image."""
    (model, optimizer), device, count = build(args, run, layout), run.world.device, batch_size or args.batch_size
    model = torch.compile(model, dynamic=False) if compile else model
    images = torch.randn(count, 3, 32, 32, device=device).contiguous(memory_format=layout)
    labels, autocast = torch.arange(count, device=device) % 10, Precision(precision or args.precision, device).autocast

    def steps() -> None:
        for _ in range(STEPS):
            with autocast():
                loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=fast_cifar.SMOOTHING)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return lambda: seconds(steps) / STEPS / count


def example(args: argparse.Namespace, run: Run) -> Callable[[], float]:
    """The same for the last steps of an epoch, which also pay for all of the epoch's own set-up."""
    loader, precision = fast_cifar.open_cifar(args, run).train, Precision(args.precision, run.world.device)
    model, optimizer = build(args, run, torch.channels_last)
    steps = partial(fast_cifar.train_one_epoch, args, run, loader, model, optimizer, precision)

    def measure() -> float:
        run.progress.position = start = (loader.sampler.size // args.batch_size - STEPS) * args.batch_size
        return seconds(steps) / (run.progress.position - start)

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="All other flags are the example's.")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--variants", action="store_true", help="also another layout, precision, batch, and compiled")
    options, rest = parser.parse_known_args()
    args = fast_cifar.build_parser().parse(rest)
    with scratch_run() as run:
        print_hardware(run.world.device)
        candidates = {"bare": bare(args, run), "example": example(args, run)}
        if options.variants:
            other = "fp32" if args.precision != "fp32" else "bf16"
            candidates |= {
                "channels_first": bare(args, run, layout=torch.contiguous_format),
                other: bare(args, run, precision=other),
                "half_batch": bare(args, run, batch_size=args.batch_size // 2),
                "compiled": bare(args, run, compile=True),
            }
        times = interleaved_medians(candidates, options.rounds)
    for name, took in times.items():
        print(f"{name:15} {1 / took:8,.0f} images/s")
    print_ratios(**{f"{name}_vs_bare": times["bare"] / took for name, took in times.items() if name != "bare"})


if __name__ == "__main__":
    main()
