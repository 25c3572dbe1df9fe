"""The images and the classifier that the flags ask for."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.base.errors import UserError
from common.base.layers import keep_one_head
from common.cli.held_out import Ancestry
from common.cli.inherited import choose_preprocessing, expected_input, load_first_weights
from common.cli.own import named_callable, open_own_data, own_data
from common.cli.recipe import build_ema
from common.cli.sync import register_training
from common.data.image_data import ImageData, LoaderOptions, Validation
from common.data.images import open_image_data
from common.data.pipeline.crops import Augmentation, Stage
from common.models.classifiers import (
    build_image_model,
    build_own,
    is_built_in,
    is_own_model,
    keep_channels_first,
    needs_channels_first,
    place,
    require_image_sizes,
    require_logits,
    torchvision_name,
)
from common.models.finetuning import freeze
from common.models.size import model_size
from common.optim.precision import Precision
from common.run.loop import Run
from common.tasks.task import validate_models


def data_paths(args: argparse.Namespace, run: Run, default: Path) -> list[Path]:
    if args.data or not args.test:
        return args.data or [default]
    from common.tasks.synthetic import WRITERS, generated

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
    opened = partial(_opened, args, run, model_name, precision, default_path, imagenet_statistics, changes)
    if run.repeats_fresh:
        with opened(None) as data:  # with others' weights, the validation set is final only in the second opening
            details = data.describe() | ({"val_fingerprint": None} if run.settings.named_paths else {})
            run.start_over_unless_on(data.fingerprint, details)
    ancestry = Ancestry(args, run)
    with opened(ancestry.unseen) as data:
        if own_data(args.data):
            ancestry.check_datasets(data)
        if data.split_of:
            ancestry.check_small_set(data)
        if not args.evaluate:
            ancestry.record(data)
        yield data


@contextmanager
def _opened(
    args: argparse.Namespace,
    run: Run,
    model_name: str,
    precision: Precision | None,
    default_path: Path,
    imagenet_statistics: bool,
    changes: dict[str, Any],
    unseen: Callable[[Any], Any] | None,
) -> Iterator[ImageData]:
    recipes = {
        "max_steps_per_epoch": args.iters * args.accum_steps if args.iters > 0 else None,
        "augmentation": Augmentation(
            args.trivial_augment, args.random_erase, args.rand_augment and tuple(args.rand_augment)
        ),
        "repeats": args.repeat_augment,
        "stages": tuple(map(Stage, args.train_sizes[::2], args.train_sizes[1::2])),
        "dtype": precision.convolution_dtype()
        if precision and _starts_in_autocast(args, model_name)
        else torch.float32,
    }
    options = loader_options(args, run, **recipes | changes)
    options = replace(options, validation=replace(options.validation, unseen=unseen))
    paths = data_paths(args, run, default_path)
    if spec := own_data(paths):
        with open_own_data(args, run, spec, options) as data:
            yield data
        return
    if args.evaluate and "input_shape" in run.earlier:
        raise UserError("That run's own Dataset prepared its inputs, so files cannot be scored alike. Give its --data.")
    how = choose_preprocessing(args, run, model_name, imagenet_statistics=imagenet_statistics)
    with ExitStack() as stack:
        if args.dataset == "imagenet":
            data = stack.enter_context(open_image_data(paths, how, options, run.world, args.seed))
        else:
            from common.data.resident import home_of, open_small_images

            paths = [home_of(args.dataset)] if paths == [Path()] and not args.data else paths
            data = open_small_images(args.dataset, paths, how, options, run.world, args.seed)
        yield data


def new_model(
    args: argparse.Namespace,
    run: Run,
    data: ImageData,
    name: str,
    initialise: Callable[[nn.Module], None] | None = None,
) -> nn.Module:
    """With random weights, on the device. `initialise` changes those before the model goes there."""
    classes, size = head_size(args, data), data.preprocessing.size
    example, channels = data.example(torch.device("cpu")), len(data.preprocessing.mean)
    if is_own_model(name):
        model = build_own(named_callable(name, "--arch"), name, classes)
        if args.evaluate:  # a model that loads weights by itself comes out the same twice
            twin = build_own(named_callable(name, "--arch"), name, classes)
            run.record(brings_its_weights=all(map(torch.equal, model.parameters(), twin.parameters())))
    else:
        model = build_image_model(name, args.dataset, classes, size, for_pretrained=transforms_input(args, run, name))
    if is_built_in(name) and not own_data(args.data):
        require_image_sizes(model, name, [size], "--image-size", channels)
    else:
        require_logits(model, name, example, classes)
    run.record(**model_size(model, example))
    require_image_sizes(model, name, args.train_sizes[1::2], "--train-sizes", channels)
    if "one head" in run.former_rules:
        keep_one_head(model)
    if initialise:
        initialise(model)
    if args.freeze:
        freeze(model, args.freeze)
    return place_model(args, run, data, model, name)


def transforms_input(args: argparse.Namespace, run: Run, name: str) -> bool:
    """Inception's published weights need the model to rescale its input."""
    return bool(expected_input(args, run, name).get("transform_input"))


def place_model(args: argparse.Namespace, run: Run, data: ImageData, model: nn.Module, name: str) -> nn.Module:
    """On the device, and in channels-last if the flags ask for that and the model can take it."""
    device = run.world.device
    channels_last = uses_channels_last(args, device)
    if channels_last and not is_built_in(name) and needs_channels_first(model, data.example(device)):
        run.say(
            f"{name} fails in channels-last, so it runs channels-first. `reshape` in place of `view` may be faster."
        )
        return keep_channels_first(model, device)
    return place(model, device, channels_last)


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
        load_first_weights(args, run.world, model, name, data)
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
    metrics = validate_models(run, data.val, model, precision, ema=ema)
    run.log_validation(metrics)
    return metrics


def restore_for_evaluation(
    args: argparse.Namespace, run: Run, model: nn.Module, details: dict[str, Any]
) -> AveragedModel | None:
    """Returns the run's moving average, if the flags name one."""
    if args.ema_decay and run.is_resumed and not run.earlier.get("flags", {"ema_decay": True}).get("ema_decay"):
        raise UserError("This run has kept no moving average, so there is none to score. Leave out --ema-decay.")
    ema = build_ema(args, model) if run.is_resumed else None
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
    return is_built_in(model_name) and not (
        rescales_its_input or args.mixup_alpha or args.cutmix_alpha or args.optimizer == "kfac"
    )


def uses_channels_last(args: argparse.Namespace, device: torch.device) -> bool:
    return device.type == "cuda" if args.channels_last is None else args.channels_last


def loader_options(args: argparse.Namespace, run: Run, **changes: Any) -> LoaderOptions:
    """`changes` set the fields that only some scripts have flags for."""
    class_order = args.class_order or ("number" if args.pretrained else "ask")
    validation = Validation(
        args.val_labels,
        args.val_split,
        args.split_seed,
        by_position=bool(args.val_split) and not run.settle("val_split_by_name", True),
        train_labels=args.train_labels,
        label_key=args.label_key,
        file_key=args.file_key,
        class_order=class_order if args.evaluate else None,
        as_released="lenient readers" in run.former_rules,
        run_folder=run.folder.path.resolve(),
    )
    keeps_classes = args.evaluate or (validation.as_released and args.train_labels)  # as its table was read then
    options = LoaderOptions(
        args.batch_size,
        args.workers,
        args.dali,
        args.dali_cpu,
        uses_channels_last(args, run.world.device),
        train=not args.evaluate,
        validation=validation,
        max_bad_share=args.max_bad_share,
        last_epoch=args.epochs - 1,
        detects_rotation=not (args.exif_rotate or args.no_exif_rotate or run.earlier or run.is_resumed),
        classes=run.earlier.get("classes") if keeps_classes else None,
        draft="full-size decoding" not in run.former_rules,
    )
    return replace(options, **changes)
