"""The input that --pretrained's or --init-from's weights were trained on, where that can be known."""

import argparse
from pathlib import Path
from typing import Any

from torchvision import models

from common.checkpoint.weights import published_version
from common.cli.evaluated import config_of_weights
from common.models.classifiers import pretrained_version, timm_input


def find_expected_input(args: argparse.Namespace, model_name: str) -> dict[str, Any]:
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
