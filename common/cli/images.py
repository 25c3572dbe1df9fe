"""The images and the classifier that the flags ask for."""

import argparse
import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.base.errors import UserError
from common.cli.flags import loader_options, preprocessing, uses_channels_last
from common.cli.optimizers import optimizer_name
from common.cli.sources import label_sources
from common.cli.sync import register_training
from common.data.images import ImageData, LoaderOptions, open_image_data
from common.data.pipeline.augment import Augmentation
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.stages import Stage
from common.models.by_dataset import build_image_model, torchvision_name, usual_image_size
from common.models.classifiers import load_initial_weights, place, require_image_sizes
from common.optim.ema import MovingAverage
from common.optim.precision import Precision
from common.run.accuracy import validate
from common.run.loop import Run
from common.tasks.validation import score_models

_FLAGS_BY_DATASETS = {
    ("imagenet",): ("dali", "dali_cpu", "val_resize", "crop_area", "crop_ratio"),
    ("imagenet", "cifar10", "cifar100"): (
        *("val_split", "val_labels", "train_labels", "label_key"),
        *("exif_rotate", "max_bad_share", "init_bn0"),
    ),
    ("imagenet", "cifar10", "cifar100", "mnist"): ("image_size", "channels_last"),
    ("ptb", "an4"): ("hidden_size", "hidden_layers"),
    ("ptb",): ("num_steps",),
}


def flags_of_other_datasets(dataset: str) -> list[str]:
    return [name for datasets, names in _FLAGS_BY_DATASETS.items() if dataset not in datasets for name in names]


def data_paths(args: argparse.Namespace, run: Run, default: Path = Path()) -> list[Path]:
    if args.data or not args.test:
        return args.data or [default]
    from common.data.sources.synthetic import generated
    from common.data.sources.synthetic_sets import WRITERS

    return [generated(run.folder.path / "test-data", run.world, WRITERS[args.dataset])]


@contextmanager
def open_data(
    args: argparse.Namespace,
    run: Run,
    model_name: str,
    precision: Precision | None = None,
    *,
    default_path: Path = Path(),
    imagenet_statistics: bool = False,
    **changes: Any,
) -> Iterator[ImageData]:
    """`changes` set the fields of `LoaderOptions`. With a `precision`, batches come in its type where that is safe."""
    recipes = {
        "validation": label_sources(args),
        "max_steps_per_epoch": args.iters * args.accum_steps if args.iters > 0 else None,
        "augmentation": Augmentation(args.trivial_augment, args.random_erase),
        "stages": tuple(map(Stage, args.train_sizes[::2], args.train_sizes[1::2])),
        "dtype": precision.convolution_dtype()
        if precision and _starts_in_autocast(args, model_name)
        else torch.float32,
    }
    options = loader_options(args, run, **recipes | changes)
    paths, size = data_paths(args, run, default_path), args.image_size or usual_image_size(model_name, args.dataset)
    if args.dataset == "imagenet":
        with open_image_data(paths, preprocessing(args, model_name, size), options, run.world, args.seed) as data:
            yield data
    else:
        how = Preprocessing(size, size, exif_rotate=args.exif_rotate)
        yield _resident_data(args, run, paths, how, options, imagenet_statistics)


def new_model(
    args: argparse.Namespace,
    run: Run,
    data: ImageData,
    name: str,
    initialise: Callable[[nn.Module], None] | None = None,
) -> nn.Module:
    """With random weights, on the device. `initialise` changes those before the model goes there."""
    classes, size = head_size(args, data), data.preprocessing.size
    model = build_image_model(name, args.dataset, classes, size, for_pretrained=args.pretrained)
    channels = len(data.preprocessing.mean)
    require_image_sizes(model, name, [size], "--image-size", channels)
    require_image_sizes(model, name, args.train_sizes[1::2], "--train-sizes", channels)
    if initialise:
        initialise(model)
    return place_model(args, model, run.world.device)


def place_model(args: argparse.Namespace, model: nn.Module, device: torch.device) -> nn.Module:
    return place(model, device, uses_channels_last(args, device))


def build_model(
    args: argparse.Namespace,
    run: Run,
    data: ImageData,
    name: str,
    initialise: Callable[[nn.Module], None] | None = None,
) -> nn.Module:
    """`new_model`, with the weights of --pretrained or --init-from if the run is new."""
    model = new_model(args, run, data, name, initialise)
    if not run.is_resumed:
        adapt: Any = dict
        if name == "deit":
            from common.models.deit import fit_deit_weights

            adapt = partial(fit_deit_weights, model=model)
        load_initial_weights(
            model, run.world, args.init_from, torchvision_name(name) if args.pretrained else None, adapt
        )
    return model


def evaluate(
    args: argparse.Namespace,
    run: Run,
    data: ImageData,
    model: nn.Module,
    precision: Precision,
    details: dict[str, Any] | None = None,
) -> dict[str, float]:
    """All of --evaluate: restore the model, validate it, and log that."""
    ema = restore_for_evaluation(args, run, model, details or data.describe())
    metrics = score_models(lambda each: validate(each, run.stoppable(data.val), run.world, precision), model, ema=ema)
    run.log_validation(metrics)
    return metrics


def restore_for_evaluation(
    args: argparse.Namespace, run: Run, model: nn.Module, details: dict[str, Any]
) -> MovingAverage | None:
    """Returns the run's moving average, if the flags name one."""
    ema = MovingAverage(model, args.ema_decay) if args.ema_decay and run.is_resumed else None
    register_training(run, model, ema=ema)
    run.begin(details)
    return ema


def head_size(args: argparse.Namespace, data: ImageData) -> int:
    if args.classes and args.classes < len(data.classes):
        raise UserError(f"--classes is {args.classes}, but the data has {len(data.classes)}. Leave the flag out.")
    return args.classes or len(data.classes)


def _starts_in_autocast(args: argparse.Namespace, model_name: str) -> bool:
    """Whether the first thing that reads a batch is a convolution, which would cast it anyway."""
    rescales_its_input = torchvision_name(model_name) in ("inception_v3", "googlenet")
    return not (rescales_its_input or args.mixup_alpha or args.cutmix_alpha or optimizer_name(args) == "kfac")


def _resident_data(
    args: argparse.Namespace,
    run: Run,
    paths: Sequence[Path],
    how: Preprocessing,
    options: LoaderOptions,
    imagenet_statistics: bool,
) -> ImageData:
    from common.data.resident import CIFAR_STATISTICS, MNIST_STATISTICS, open_small_images

    if args.dataset == "mnist" or not imagenet_statistics:
        mean, std = MNIST_STATISTICS if args.dataset == "mnist" else CIFAR_STATISTICS
        how = replace(how, mean=mean, std=std)
    data = open_small_images(args.dataset, paths, how, options, run.world, args.seed)
    if options.whole_val:
        whole: Any = copy.copy(data.val)
        whole.sampler = replace(whole.sampler, rank=0, world_size=1)
        data.loaders["whole_val"] = whole
    return data
