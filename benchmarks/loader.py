"""Images a second from each training loader, at 224 pixels and with equal threads.

The photos are read as they are, shrunk to a shorter side of 256, and as mosaics of a phone's 12 megapixels.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle, product

import torch
from PIL import Image

from benchmarks.harness import default_device, interleaved_medians, link_photos, print_hardware, print_ratios, seconds
from benchmarks.stock import V2Loader, stock_loader
from common.base.distributed import World
from common.data.image_data import Validation
from common.data.pipeline.crops import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from common.data.pipeline.dali import DaliLoader
from common.data.pipeline.feeder import Feeder
from common.data.pipeline.native import NativeLoader
from common.data.sampler import Sampler
from common.data.sources.index import ImageSource
from common.data.sources.splits import open_splits
from common.tools import pack

SIZE = 224
SHORT_SIDE = 256
READER_QUEUE = 2
PHONE_SIZE, PHONE_QUALITY, PHONE_PHOTOS = (4032, 3024), 92, 8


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
        # At rest it has all but one batch of its queue ready. Take those on top, and let it come to rest afterwards.
        batches = args.images // args.batch_size
        took = seconds(lambda: exhaust(pipeline.run() for _ in range(batches + READER_QUEUE - 1)))
        time.sleep(1.5 * READER_QUEUE * took / batches)
        return took

    return epoch


def write_phone_photos(photos: list[Path], folder: Path) -> None:
    """Mosaics, since one enlarged photo would have too little detail, and so decode faster than a phone's."""
    folder.mkdir()
    tiles, (width, height) = cycle(photos), (side // 4 for side in PHONE_SIZE)
    for number in range(PHONE_PHOTOS):
        mosaic = Image.new("RGB", PHONE_SIZE)
        for column, row in product(range(4), repeat=2):
            mosaic.paste(Image.open(next(tiles)).resize((width, height)), (column * width, row * height))
        mosaic.save(folder / f"{number}.jpg", quality=PHONE_QUALITY)
    print(f"A large photo has {sum(file.stat().st_size for file in folder.iterdir()) / PHONE_PHOTOS / 1e6:.1f} MB.")


def open_source(root: Path) -> ImageSource:
    train = open_splits([root], Validation(), World(), val=False).train
    assert train is not None
    return train


def write_sources(photos: Path, scratch: Path, images: int) -> dict[str, ImageSource]:
    """The same photos in the folder `scratch/folder/train`, in shards, and in shards of shrunk pictures."""
    link_photos(photos, scratch / "links", images)
    shutil.copytree(scratch / "links", scratch / "folder/train")  # a link would cost the folder a second look-up
    for name, flags in {"shards": [], "packed": ["--short-side", str(SHORT_SIDE)]}.items():
        pack.main([str(scratch / "folder"), str(scratch / name), *flags])
    return {name: open_source(scratch / name) for name in ("folder", "shards", "packed")}


def write_other_sizes(packed: ImageSource, scratch: Path, large_images: int) -> dict[str, ImageSource]:
    """After `write_sources`. As folders, which the baseline can read too."""
    for sample, label in enumerate(packed.labels):
        (file := scratch / f"shrunk/train/class{label}/{sample}.jpg").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(packed.read(sample))
    if large_images:
        write_phone_photos(sorted((scratch / "links").rglob("*.jpg")), scratch / "phone")
        link_photos(scratch / "phone", scratch / "large/train", large_images)
    return {name: open_source(scratch / name) for name in ("shrunk", "large") if (scratch / name).exists()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class folders of photos")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--images", type=int, default=1280, help="in one timed epoch")
    parser.add_argument("--large-images", type=int, default=128, help="in one timed epoch of large photos; 0 is none")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    device = default_device()
    print_hardware(device)
    torch.set_num_threads(1)  # as under torchrun

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, sources = scratch / "folder/train", write_sources(args.data, scratch, args.images)
        sources |= write_other_sizes(sources["packed"], scratch, args.large_images)
        suffixes = {name: "" if name == "folder" else f"_{name}" for name in sources}
        feeders = {
            suffixes[name]: Feeder(source, Sampler(len(source.labels), args.batch_size), Preprocessing(SIZE))
            for name, source in sources.items()
        }
        epochs = count()

        def timed(batches_of: Callable[[int], Iterable[object]]) -> float:
            return seconds(lambda: exhaust(batches_of(next(epochs))))

        stock = stock_loader(folder, SIZE, args.batch_size, args.threads, device)
        candidates: dict[str, Callable[[], float]] = {
            "stock": lambda: seconds(lambda: exhaust(images.to(device, non_blocking=True) for images, _ in stock)),
        }
        folders = [name for name in sources if (scratch / name / "train").is_dir()]  # the baseline reads no shards
        for name in folders:
            careful = V2Loader(scratch / name / "train", SIZE, args.batch_size, args.threads, device)
            candidates[f"v2{suffixes[name]}"] = partial(seconds, partial(exhaust, careful))
        for suffix, feeder in feeders.items():
            native = stack.enter_context(closing(NativeLoader(feeder, device, args.threads)))
            candidates[f"native{suffix}"] = partial(timed, native.epoch)
        for fork_workers in candidates.values():  # before DALI starts its threads
            fork_workers()
        if find_spec("nvidia") and find_spec("nvidia.dali"):
            for suffix, feeder in feeders.items():
                dali = stack.enter_context(closing(DaliLoader(feeder, device, args.threads)))
                candidates[f"dali{suffix}"] = partial(timed, dali.epoch)
                candidates[f"feeder{suffix}"] = partial(timed, dali.encoded_batches)
            candidates["dali_reader"] = dali_own_reader(folder, args, device)
        else:
            print("DALI is not installed, so its rows are left out.")
        times = interleaved_medians(candidates, args.rounds)
    rates = {name: (args.large_images if "large" in name else args.images) / took for name, took in times.items()}

    for name, rate in rates.items():
        print(f"{name:14} {rate:9,.0f} images/s")
    ours = [name for name in ("native", "dali") if name in rates]
    ratios = {
        f"{name}_vs_stock": rates[name] / rates["stock"] for name in rates if name != "stock" and "large" not in name
    }
    for name, files in product(ours, map(suffixes.get, folders)):
        ratios[f"{name}_vs_v2{files}"] = rates[f"{name}{files}"] / rates[f"v2{files}"]
    ratios |= {f"{name}_packed_vs_v2_shrunk": rates[f"{name}_packed"] / rates["v2_shrunk"] for name in ours}
    ratios["shards_vs_folder"] = min(rates[f"{name}_shards"] / rates[name] for name in ours)
    print_ratios(**ratios, **{f"{name}_images_per_s": rate for name, rate in rates.items() if "feeder" in name})


if __name__ == "__main__":
    main()
