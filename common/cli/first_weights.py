"""--pretrained and --init-from."""

import argparse
from collections.abc import Callable
from typing import Any

from torch import nn

from common.base.distributed import World
from common.checkpoint.weights import Weights, load_weights, read_weights
from common.data.image_data import ImageData
from common.models.classifiers import fit_timm_weights, pretrained_weights, timm_weights, torchvision_name
from common.models.zoo import fit_deit_weights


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
