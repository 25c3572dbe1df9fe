"""An epoch of LeNet and CIFAR's augmentation against per-sample transforms, and how long speech waits for its data."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import gzip
import tempfile
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.harness import interleaved_medians, multi_epoch, print_hardware, print_ratios, scratch_run, seconds
from common.cli import multi
from common.cli.optimizers import build_optimizers
from common.cli.tasks import open_task
from common.data.pipeline.crops import Preprocessing
from common.data.resident import CIFAR_PADDING, CIFAR_STATISTICS, MNIST_STATISTICS, LabelledImages, ResidentImages
from common.data.sampler import Sampler
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.meters import read_metrics
from trainer_multi import build_parser

LR, CIFAR_IMAGES = 0.01, 5000


def usual_lenet() -> nn.Module:
    return nn.Sequential(
        *(
            nn.Conv2d(1, 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
        ),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def torchvision_mnist(source: Path, root: Path) -> datasets.MNIST:
    """torchvision wants the files unpacked, in a folder of its own naming."""
    (root / "MNIST/raw").mkdir(parents=True)
    for file in source.rglob("*-ubyte*"):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        (root / "MNIST/raw" / file.name.removesuffix(".gz")).write_bytes(content)
    steps = [transforms.Resize(32), transforms.ToTensor(), transforms.Normalize(*MNIST_STATISTICS)]
    return datasets.MNIST(root, transform=transforms.Compose(steps))


def lenet_epoch(run: Run, options: argparse.Namespace) -> dict[str, float]:
    device = run.world.device
    args, _, _ = multi.parse(
        build_parser(), ["--dataset", "mnist", "--data", str(options.data), "-b", str(options.batch_size)]
    )
    precision = Precision("fp32", device)
    with open_task(args, run, (), precision) as task, tempfile.TemporaryDirectory() as scratch:
        optimizer, _ = build_optimizers(args, task.model, None, precision, decay_1d=False)
        model = usual_lenet().to(device)
        plain_optimizer = torch.optim.SGD(model.parameters(), LR, 0.9, weight_decay=1e-4)
        loader = DataLoader(
            torchvision_mnist(options.data, Path(scratch)), options.batch_size, shuffle=True, num_workers=2
        )

        def ours() -> None:
            run.progress.position = 0
            multi_epoch(run, task, optimizer, precision, LR)

        def usual(threads: int) -> None:
            torch.set_num_threads(threads)
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                plain_optimizer.zero_grad()
                loss.backward()
                plain_optimizer.step()
            torch.set_num_threads(all_threads)

        # With few cores the usual loop gains by leaving them to its workers, so it gets the better of both ways.
        all_threads = torch.get_num_threads()
        loops: dict[str, Callable[[], None]] = {
            "ours": ours,
            "usual": partial(usual, all_threads),
            "usual_one_thread": partial(usual, 1),
        }
        times = interleaved_medians({name: partial(seconds, loop) for name, loop in loops.items()}, options.rounds)
    print("An epoch of LeNet: " + ", ".join(f"{name} {took:.2f} s" for name, took in times.items()))
    return {"speedup": min(times["usual"], times["usual_one_thread"]) / times["ours"]}


def cifar_augmentation(run: Run, options: argparse.Namespace) -> dict[str, float]:
    """On one thread each. The cost does not depend on what the images show."""
    pixels = np.random.default_rng(0).integers(0, 256, (CIFAR_IMAGES, 32, 32, 3), np.uint8)
    images = LabelledImages(pixels.transpose(0, 3, 1, 2), np.zeros(CIFAR_IMAGES, np.int64))
    preprocessing = Preprocessing(32, 32, mean=CIFAR_STATISTICS[0], std=CIFAR_STATISTICS[1])
    ours = ResidentImages(
        images, Sampler(CIFAR_IMAGES, options.batch_size), preprocessing, run.world.device, padding=CIFAR_PADDING
    )
    steps = [transforms.RandomCrop(32, CIFAR_PADDING), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    transform = transforms.Compose([Image.fromarray, *steps, transforms.Normalize(*CIFAR_STATISTICS)])

    def per_sample() -> Iterable[torch.Tensor]:
        for first in range(0, CIFAR_IMAGES, options.batch_size):
            yield torch.stack([transform(image) for image in pixels[first : first + options.batch_size]])

    def epoch(batches: Iterable[object]) -> float:
        return seconds(lambda: sum(1 for _ in batches))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    times = interleaved_medians({"ours": lambda: epoch(ours.epoch(0)), "per_sample": lambda: epoch(per_sample())}, 5)
    torch.set_num_threads(threads)
    print(
        "CIFAR's augmentation: "
        + ", ".join(f"{name} {CIFAR_IMAGES / took:,.0f} images/s" for name, took in times.items())
    )
    return {"augmentation_speedup": times["per_sample"] / times["ours"]}


def speech_wait(run: Run, options: argparse.Namespace) -> dict[str, float]:
    """With a model far smaller than DeepSpeech, which makes it harder for the spectrograms to keep up."""
    sizes = ["--hidden-size", "64", "--hidden-layers", "1", "-b", "4", "-j", "1"]
    args, _, _ = multi.parse(build_parser(), ["--dataset", "an4", "--data", str(options.an4), *sizes])
    earlier, run.progress.position = len(read_metrics(run.folder.metrics)), 0
    precision = Precision("fp32", run.world.device)
    with open_task(args, run, (), precision) as task:
        optimizer, _ = build_optimizers(args, task.model, None, precision, decay_1d=False)
        took = seconds(lambda: multi_epoch(run, task, optimizer, precision, 0.0))
    waited = sum(line.get("data_wait_s", 0) for line in read_metrics(run.folder.metrics)[earlier:])
    print(f"An epoch of AN4: {took:.1f} s, of which {waited:.3f} s waiting for spectrograms")
    return {"speech_data_wait": waited / took}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of idx files, such as Fashion-MNIST's")
    parser.add_argument("--an4", type=Path, help="a folder of AN4")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with scratch_run(print_freq=100) as run:
        print_hardware(run.world.device)
        ratios = lenet_epoch(run, options) | cifar_augmentation(run, options)
        ratios |= speech_wait(run, options) if options.an4 else {}
    print_ratios(**ratios)


if __name__ == "__main__":
    main()
