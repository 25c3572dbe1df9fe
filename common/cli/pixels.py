"""How pixels are prepared: as the flags say, or else as the weights or the evaluated run expect."""

import argparse
from dataclasses import replace
from typing import Any

from common.cli.flags import preprocessing
from common.cli.parser import Parser, non_negative_float, positive_float
from common.data.pipeline.crops import INTERPOLATIONS, Preprocessing
from common.models.classifiers import torchvision_name, usual_image_size
from common.run.loop import Run

_COLOURS = ("mean", "std", "interpolation")


# fmt: off
def add_pixel_flags(parser: Parser) -> None:
    add = parser.group("pixels; by default as the first weights or the data set have them", rare=True).add_argument
    add("--mean", type=non_negative_float, nargs="+", metavar="M",
        help="mean of each channel, from 0 to 1, to subtract")
    add("--std", type=positive_float, nargs="+", metavar="S", help="deviation of each channel, to divide by")
    add("--interpolation", choices=INTERPOLATIONS, help="how images are resized")
# fmt: on


def check_pixel_flags(parser: Parser, args: argparse.Namespace) -> None:
    for name in ("mean", "std"):
        values = getattr(args, name) or [0]
        if len(values) not in ((1,) if args.dataset == "mnist" else (1, 3)):
            parser.error(f"--{name} takes one number for all channels, or one for each")
        if max(values) > 1:
            parser.error(f"--{name} is on a scale of 0 to 1: divide it by 255")


def choose_preprocessing(
    args: argparse.Namespace, run: Run, model_name: str, *, imagenet_statistics: bool
) -> Preprocessing:
    like_inception = model_name.startswith("inception") or "320 for 299" in run.former_rules
    how = _usual(args, model_name, imagenet_statistics, like_inception)
    rotates = args.exif_rotate or run.earlier.get("preprocessing", {}).get("exif_rotate", False)
    how = replace(how, exif_rotate=rotates and not args.no_exif_rotate)
    expected = expected_input(args, run, model_name)
    if args.evaluate and run.earlier.get("flags", {}).get("dataset", "imagenet") == args.dataset:
        expected = expected | run.earlier.get("preprocessing", {})
    if "size" in expected:  # at another size, the crop keeps its share of the image
        size = args.image_size or expected["size"]
        how = replace(how, size=size, val_resize=args.val_resize or size * expected["val_resize"] // expected["size"])
    chosen = {name: getattr(args, name) or expected.get(name) or getattr(how, name) for name in _COLOURS}
    for name in ("mean", "std"):
        chosen[name] = tuple(chosen[name]) * (len(how.mean) // len(chosen[name]))
    return replace(how, **chosen)


def expected_input(args: argparse.Namespace, run: Run, model_name: str) -> dict[str, Any]:
    """What is known of the first weights: fields of `Preprocessing`, and whether the model must `transform_input`."""

    def find() -> dict[str, Any]:
        if run.earlier or run.is_resumed or not (args.pretrained or args.init_from or model_name.startswith("timm/")):
            return {}
        from common.cli.expected_input import find_expected_input

        return find_expected_input(args, torchvision_name(model_name))

    return run.settle("expected_input", run.world.from_main(find))


def _usual(args: argparse.Namespace, model_name: str, imagenet_statistics: bool, like_inception: bool) -> Preprocessing:
    size = args.image_size or usual_image_size(model_name, args.dataset)
    if args.dataset == "imagenet":
        return preprocessing(args, size, like_inception=like_inception)
    from common.data.resident import CIFAR_STATISTICS, MNIST_STATISTICS

    how = Preprocessing(size, size)
    mean, std = MNIST_STATISTICS if args.dataset == "mnist" else CIFAR_STATISTICS
    return how if imagenet_statistics and args.dataset != "mnist" else replace(how, mean=mean, std=std)
