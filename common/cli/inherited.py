"""What a launch inherits: its first weights, the pixels that those expect, and under --evaluate their run's flags."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torchvision import models

from common.base.distributed import World
from common.base.errors import UserError
from common.checkpoint.store import has_trailer, list_checkpoints, read_checkpoint
from common.checkpoint.weights import Weights, load_weights, published_version, read_weights
from common.cli.flags import identity_of
from common.cli.own import own_data
from common.cli.parser import (
    Parser,
)
from common.data.image_data import ImageData
from common.data.pipeline.crops import Preprocessing
from common.models.classifiers import (
    fit_timm_weights,
    is_own_model,
    pretrained_version,
    pretrained_weights,
    timm_input,
    timm_weights,
    torchvision_name,
    usual_image_size,
)
from common.models.zoo import fit_deit_weights
from common.run.config import config_near, config_of, located
from common.run.folder import RunFolder, find_default_folder, requested_checkpoints
from common.run.loop import Run
from common.run.settings import is_same

_OF_ANY_SCRIPT = ("arch", "dataset", "classes", "exif_rotate", "no_exif_rotate", "image_size", "val_resize")
_OF_THE_DATA = ("val_split", "split_seed", "val_labels", "train_labels", "label_key", "file_key", "test")
_COLOURS = ("mean", "std", "interpolation")


def evaluated_run(parser: Parser, args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """That run's config, and the defaults that follow from it. Both are empty for weights from elsewhere."""
    try:
        config, weights = _find_run(parser, args)
    except (UserError, OSError):  # the run reports it, once its ranks have met
        return {}, {}
    if not config:
        return {}, {}
    flags = config["flags"]
    names = {*parser.defining_flags(args), "epochs"} if config["script"] == parser.script else {*_OF_ANY_SCRIPT}
    inherited = {name: flags[name] for name in names - {*_OF_THE_DATA} if name in flags}

    for name in ("arch", "data"):
        code = own_data(flags.get(name)) if name == "data" else is_own_model(flags.get(name) or "") and flags[name]
        if code and name in vars(args) and name not in parser.given:
            parser.error(f"that run used your own code, which only the command line may name: add --{name} {code}")

    its_data = [located(config, path) for path in flags.get("data") or []]
    if not args.data or is_same([*map(str, its_data)], [*map(str, args.data)]):
        inherited |= {name: flags[name] for name in _OF_THE_DATA if name in flags}
        inherited |= {"val_labels": flags.get("val_labels") and located(config, flags["val_labels"])}
        if table := flags.get("train_labels"):  # it may also be relative to the data
            inherited |= {"train_labels": located(config, table)}
        inherited |= {} if args.data else {"data": its_data or None}
    if weights:
        inherited |= {"init_from": weights, "pretrained": False}
    elif inherited.get("init_from"):
        inherited["init_from"] = Path(inherited["init_from"])
    return config, {name: value for name, value in inherited.items() if name in vars(args)}


def _find_run(parser: Parser, args: argparse.Namespace) -> tuple[dict[str, Any], Path | None]:
    """Its config, and the file of weights where no checkpoint is restored."""
    if args.resume:
        checkpoint = requested_checkpoints(args.resume)[0]
        return config_of_weights(checkpoint) if args.resume.is_file() else config_near(checkpoint), None
    path = args.output_dir or find_default_folder(identity_of(parser, args, vars(args).get("arch", "")))
    if path and (folder := RunFolder(path)).holds_training():
        config = folder.read_config() or {"flags": {}}
        given = {"init_from": args.init_from and str(args.init_from), "pretrained": vars(args).get("pretrained")}
        if "script" in config and all(is_same(config["flags"].get(name), given[name]) for name in given if given[name]):
            return config, None if list_checkpoints(folder.checkpoints) else folder.weights
    if args.init_from:
        return config_of_weights(args.init_from), args.init_from
    return {}, None


def config_of_weights(path: Path) -> dict[str, Any]:
    """Of the run that a folder, a file of weights or a checkpoint is from. Empty if that is none of ours."""
    file = path / "weights.pt" if path.is_dir() else path
    if not file.is_file():
        return {}
    if has_trailer(file):
        return config_of(read_checkpoint(file), file)
    config = config_near(file)
    began_with = config.get("flags", {}).get("init_from")  # a run's first weights may lie in its folder too
    is_its_own = file.name in ("weights.pt", "best.pt", "ema.pt") or not (
        began_with and is_same(str(located(config, began_with)), str(file))
    )
    return config if is_its_own else {}


def load_first_weights(
    args: argparse.Namespace,
    world: World,
    model: nn.Module,
    name: str,
    data: ImageData | None = None,
    prepare: Callable[[Weights], Weights] = dict,
) -> bool:
    """Returns whether there are any. Only rank 0 reads them, so the others `prepare` an empty set."""
    if not (args.init_from or args.pretrained):
        return False
    weights = prepare(_read(args, model, name, data) if world.is_main else {})
    if world.is_main:
        load_weights(model, weights, args.init_from or f"the pretrained {name}", require_head=args.evaluate)
    world.copy_from_main(model.state_dict().values())
    return True


def _read(args: argparse.Namespace, model: Any, name: str, data: ImageData | None) -> Weights:
    is_timms = name.startswith("timm/")
    if args.init_from:
        weights = read_weights(args.init_from)
        if name == "deit":
            return fit_deit_weights(weights, model)
        return fit_timm_weights(weights, model) if is_timms else weights
    if is_timms and data:
        classes = args.classes or len(data.classes)
        return timm_weights(name, classes, data.preprocessing.size, require_head=args.evaluate)
    return pretrained_weights(torchvision_name(name))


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
        return _find_expected_input(args, torchvision_name(model_name))

    return run.settle("expected_input", run.world.from_main(find))


def _usual(args: argparse.Namespace, model_name: str, imagenet_statistics: bool, like_inception: bool) -> Preprocessing:
    size = args.image_size or usual_image_size(model_name, args.dataset)
    if args.dataset == "imagenet":
        val_resize = args.val_resize or (320 if like_inception and size == 299 else size * 256 // 224)
        return Preprocessing(size, val_resize, tuple(args.crop_area), tuple(args.crop_ratio))
    from common.data.resident import CIFAR_STATISTICS, MNIST_STATISTICS

    how = Preprocessing(size, size)
    mean, std = MNIST_STATISTICS if args.dataset == "mnist" else CIFAR_STATISTICS
    return how if imagenet_statistics and args.dataset != "mnist" else replace(how, mean=mean, std=std)


def _find_expected_input(args: argparse.Namespace, model_name: str) -> dict[str, Any]:
    expected = _of_file(args.init_from, model_name, args.dataset) if args.init_from else {}
    if model_name.startswith("timm/"):
        return (timm_input(model_name) if args.dataset == "imagenet" else {}) | expected
    return _of_version(pretrained_version(model_name)) if args.pretrained else expected


def _of_file(path: Path, model_name: str, dataset: str) -> dict[str, Any]:
    if dataset == "imagenet" and (version := published_version(path, model_name)):
        return _of_version(version)
    config = config_of_weights(path)
    flags, how = config.get("flags", {}), config.get("preprocessing", {})
    if not config or flags.get("dataset", "imagenet") != dataset:
        return {}
    # The size is free to choose, but other colours would undo what the first layers have learnt.
    colours = {name: how[name] for name in ("mean", "std", "interpolation") if name in how}
    rescales = config.get("expected_input", {}).get("transform_input")
    return colours | {"transform_input": bool(rescales)}


def _of_version(version: models.WeightsEnum) -> dict[str, Any]:
    how = version.transforms()
    return {
        "size": how.crop_size[0],
        "val_resize": how.resize_size[0],
        "mean": how.mean,
        "std": how.std,
        "interpolation": how.interpolation.value,
        "transform_input": True,
    }
