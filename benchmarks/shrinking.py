"""What shrinking costs: a pretrained ResNet-18's loss and accuracy on photos packed at several sizes."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import tempfile

import torch
from torchvision.models import resnet18

from benchmarks.harness import default_device, print_ratios
from common.base.distributed import World
from common.checkpoint.weights import load_weights, read_weights
from common.data.image_data import LoaderOptions, Validation
from common.data.images import open_image_data
from common.data.pipeline.crops import Preprocessing
from common.data.sources.splits import open_splits
from common.tools import pack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="ImageNet photos named like 001_goldfish.JPEG")
    parser.add_argument("--weights", type=Path, required=True, help="such as timm/resnet18.a1_in1k's model.safetensors")
    parser.add_argument("--short-sides", type=int, nargs="+", default=[384, 256, 160], metavar="N")
    args = parser.parse_args()
    world, model, results = World(device=default_device()), resnet18().eval(), {}
    load_weights(model, read_weights(args.weights), args.weights)
    model.to(world.device)
    with tempfile.TemporaryDirectory() as scratch:
        for label in range(1000):
            Path(scratch, f"photos/val/{label:03}").mkdir(parents=True)
        for photo in args.data.glob("[0-9][0-9][0-9]_*"):
            Path(scratch, "photos/val", photo.name[:3], photo.name).symlink_to(photo.resolve())
        for side in [None, *args.short_sides]:
            out = Path(scratch, str(side))
            pack.main([f"{scratch}/photos", str(out), *(["--short-side", str(side), "--resize-val"] if side else [])])
            options = LoaderOptions(32, workers=0, train=False)
            with open_image_data([out], Preprocessing(), options, world, 0) as data, torch.inference_mode():
                batches = [(model(images), labels) for images, labels in data.val.epoch(0)]
            logits, labels = map(torch.cat, zip(*batches, strict=True))
            source = open_splits([out], Validation(), world, train=False).val
            assert source
            results[side] = (
                sum(len(source.read(sample)) for sample in range(len(labels))) / len(labels) / 1e3,
                sum(file.stat().st_size for file in out.glob("*.tar")) / len(labels) / 1e3,
                torch.nn.functional.cross_entropy(logits, labels, reduction="none"),
                logits.topk(5).indices == labels[:, None],
            )
    for side, (image_kb, shard_kb, losses, hits) in results.items():
        change = losses - results[None][2]
        print(
            f"short side {side or 'none':>4}: {image_kb:5.1f} kB a picture, {shard_kb:5.1f} in the shard, "
            f"loss {losses.mean():.3f} ({change.mean():+.3f} ± {change.std() / len(change) ** 0.5:.3f}), "
            f"top-1 {hits[:, 0].sum()} and top-5 {hits.sum()} of {len(hits)}"
        )
    print_ratios(**{f"loss_at_{side or 'none'}": result[2].mean().item() for side, result in results.items()})


if __name__ == "__main__":
    main()
