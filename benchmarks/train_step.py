"""The loop of train_imagenet.py, against a textbook loop and against the bare model on a resident batch.

Where timm is installed, its model and loader are one more rival. On a GPU all run in mixed precision and
channels-last. A model that costs nearly nothing then shows the loop's own cost, on one rank and on two.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from benchmarks.harness import (
    default_device,
    imagenet_epoch,
    interleaved_medians,
    link_photos,
    print_hardware,
    print_ratios,
    scratch_run,
    seconds,
    sgd,
)
from benchmarks.stock import stock_loader
from benchmarks.tiny_step import tiny_step_ratio
from common.base.hardware import has_bf16
from common.data.image_data import LoaderOptions
from common.data.images import image_loader
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import Feeder
from common.data.sampler import Sampler
from common.data.sources.folders import Folder
from common.models.classifiers import build_classifier, place
from common.optim.precision import Precision
from common.sync.all_reduce import AllReduce
from common.tasks.synthetic import write_image_folders

LR = 0.01


def parse_args(on_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="class folders of photos (default: small generated images)")
    parser.add_argument("--arch", default="resnet50" if on_gpu else "resnet18")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=128 if on_gpu else 4)
    parser.add_argument("--workers", type=int, default=8 if on_gpu else 1)
    parser.add_argument("--steps", type=int, default=100 if on_gpu else 12, help="in one timed epoch")
    parser.add_argument("--rounds", type=int, default=3 if on_gpu else 9)
    parser.add_argument("--dali", action="store_true")
    parser.add_argument("--only", choices=("model", "tiny"), help="(default: both)")
    return parser.parse_args()


def plain_loop(
    model: nn.Module, loader: Iterable[Any], precision: Precision, device: torch.device
) -> Callable[[], None]:
    """An epoch as a careful user writes it."""
    layout = torch.channels_last if device.type == "cuda" else torch.contiguous_format
    model = place(model, device, device.type == "cuda")
    optimizer = torch.optim.SGD(model.parameters(), LR, 0.9, weight_decay=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision.dtype == torch.float16)

    def epoch() -> None:
        total_loss = torch.zeros((), device=device)
        for images, labels in loader:
            images = images.to(device, non_blocking=True).contiguous(memory_format=layout)
            with precision.autocast():
                loss = nn.functional.cross_entropy(model(images), labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total_loss += loss.detach()

    return epoch


def timms_model_and_loader(args: argparse.Namespace, folder: Path, device: torch.device) -> tuple[nn.Module, Any]:
    """Its loader sends bytes to the device, and normalises them there. It is set to our augmentation."""
    import timm

    loader = timm.data.create_loader(
        timm.data.create_dataset("", root=str(folder), is_training=True),
        (3, args.image_size, args.image_size),
        args.batch_size,
        is_training=True,
        color_jitter=None,
        num_workers=args.workers,
        pin_memory=device.type == "cuda",
        device=device,
    )
    return timm.create_model(args.arch, num_classes=8), loader


def model_ratios(args: argparse.Namespace, device: torch.device) -> dict[str, float]:
    on_gpu = device.type == "cuda"
    precision = Precision("bf16" if has_bf16(device) else "fp16" if on_gpu else "fp32", device)
    # The loader gets cores of its own, as it has beside a GPU.
    torch.set_num_threads(max(1, (os.cpu_count() or 1) - args.workers))
    samples = args.steps * args.batch_size

    with (
        tempfile.TemporaryDirectory() as scratch,
        scratch_run(tf32=True) as run,
    ):
        folder = Path(scratch, "photos")
        if not args.data:
            write_image_folders(Path(scratch, "generated"))
        link_photos(args.data or Path(scratch, "generated"), folder, samples)
        feeder = Feeder(
            Folder(folder, run.world).images(), Sampler(samples, args.batch_size), Preprocessing(args.image_size)
        )
        options = LoaderOptions(args.batch_size, args.workers, args.dali, channels_last=on_gpu, dtype=precision.dtype)
        model = place(build_classifier(args.arch, 8, args.image_size), device, on_gpu)
        optimizer = sgd(model, LR)
        run.register(model=model, optimizer=optimizer, precision=precision)

        plain_model = build_classifier(args.arch, 8, args.image_size)
        plain_loader = stock_loader(folder, args.image_size, args.batch_size, args.workers, device)
        rivals = {"textbook": plain_loop(plain_model, plain_loader, precision, device)}
        if find_spec("timm"):
            rivals["timm"] = plain_loop(*timms_model_and_loader(args, folder, device), precision, device)
        for rival in rivals.values():
            rival()  # forks its workers before DALI starts its threads
        with closing(image_loader(feeder, run.world, options)) as loader:
            with closing(loader.epoch(0)) as batches:
                resident_images, resident_labels = next(batches)

            def bare() -> None:
                for _ in range(args.steps):
                    with precision.autocast():
                        loss = nn.functional.cross_entropy(model(resident_images), resident_labels)
                    precision.backward(loss)
                    precision.update(optimizer)

            def ours() -> None:
                run.progress.position = 0
                imagenet_epoch(run, loader, AllReduce(model), optimizer, precision, LR)

            loops = {"bare": bare, "ours": ours, **rivals}
            times = interleaved_medians({name: partial(seconds, loop) for name, loop in loops.items()}, args.rounds)

    for name, took in times.items():
        print(f"{args.arch} in {precision.dtype}, {name:9} {samples / took:8.2f} images/s")
    ratios = {f"ours_vs_{name}": times[name] / times["ours"] for name in ("bare", *rivals)}
    return ratios | {"ours_vs_best_rival": min(times[name] for name in rivals) / times["ours"]}


def main() -> None:
    device = default_device()
    args = parse_args(device.type == "cuda")
    print_hardware(device)
    ratios = {} if args.only == "tiny" else model_ratios(args, device)
    if args.only != "model":
        ratios |= {"tiny_step_vs_textbook": tiny_step_ratio(1), "tiny_step_vs_textbook_2_ranks": tiny_step_ratio(2)}
    print_ratios(**ratios)


if __name__ == "__main__":
    main()
