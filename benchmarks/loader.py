"""Images a second from each training loader, at 224 pixels and with equal threads."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from importlib.util import find_spec
from itertools import count

import torch

from benchmarks.harness import default_device, interleaved_medians, link_photos, print_hardware, print_ratios, seconds
from benchmarks.stock import stock_loader
from common.base.distributed import World
from common.data.pipeline.crops import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from common.data.pipeline.dali import DaliLoader
from common.data.pipeline.feeder import Feeder
from common.data.pipeline.native import NativeLoader
from common.data.sampler import Sampler
from common.data.sources.folders import open_train_folder

SIZE = 224
READER_QUEUE = 2


def exhaust(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def dali_own_reader(folder: Path, args: argparse.Namespace, device: torch.device) -> Callable[[], float]:
    """DALI's own reader and random crops, which cannot resume on another number of ranks."""
    from nvidia.dali import Pipeline, fn, types

    on_gpu = device.type == "cuda"
    pipeline = Pipeline(args.batch_size, args.threads, device.index, prefetch_queue_depth=READER_QUEUE)
    with pipeline:
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        images = fn.decoders.image_random_crop(files, device="mixed" if on_gpu else "cpu", num_attempts=10)
        images = fn.resize(images, size=[SIZE, SIZE], interp_type=types.INTERP_LINEAR)
        mean, std = ([255 * value for value in values] for values in (IMAGENET_MEAN, IMAGENET_STD))
        pipeline.set_outputs(fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip()), labels)

    def epoch() -> float:
        # It works ahead, so take the batches that were waiting on top, and let it come to rest afterwards.
        batches = args.images // args.batch_size
        took = seconds(lambda: exhaust(pipeline.run() for _ in range(batches + READER_QUEUE)))
        time.sleep(1.5 * READER_QUEUE * took / batches)
        return took

    return epoch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class folders of photos")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--images", type=int, default=1280, help="in one timed epoch")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    device = default_device()
    print_hardware(device)
    torch.set_num_threads(1)  # as under torchrun

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        link_photos(args.data, folder, args.images)
        feeder = Feeder(open_train_folder(folder, World()), Sampler(args.images, args.batch_size), Preprocessing(SIZE))
        epochs = count()
        stock = stock_loader(folder, SIZE, args.batch_size, args.threads, device)
        native = stack.enter_context(closing(NativeLoader(feeder, device, args.threads)))
        candidates = {
            "stock": lambda: seconds(lambda: exhaust(images.to(device, non_blocking=True) for images, _ in stock)),
            "native": lambda: seconds(lambda: exhaust(native.epoch(next(epochs)))),
        }
        for fork_workers in candidates.values():  # before DALI starts its threads
            fork_workers()
        if find_spec("nvidia") and find_spec("nvidia.dali"):
            dali = stack.enter_context(closing(DaliLoader(feeder, device, args.threads)))
            candidates["dali"] = lambda: seconds(lambda: exhaust(dali.epoch(next(epochs))))
            candidates["dali_reader"] = dali_own_reader(folder, args, device)
            candidates["feeder"] = lambda: seconds(lambda: exhaust(dali.encoded_batches(next(epochs))))
        else:
            print("DALI is not installed, so its rows are left out.")
        rates = {name: args.images / took for name, took in interleaved_medians(candidates, args.rounds).items()}

    for name, rate in rates.items():
        print(f"{name:12} {rate:9,.0f} images/s")
    ratios = {f"{name}_vs_stock": rate / rates["stock"] for name, rate in rates.items() if name != "stock"}
    print_ratios(**ratios, **({"feeder_images_per_s": rates["feeder"]} if "feeder" in rates else {}))


if __name__ == "__main__":
    main()
