"""Image classifiers by name: torchvision's, and the tiny ones of --test."""

import difflib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import models

from common.base.errors import UserError
from common.base.layers import head_of
from common.models.tiny import tiny_net

log = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]
OWN_MODELS: dict[str, Callable[[int], nn.Module]] = {
    "tiny": tiny_net,
    "tiny_groupnorm": partial(tiny_net, batch_norm=False),
}
_INCEPTIONS = ("inception_v3", "googlenet")


def check_classifier_name(name: str) -> None:
    known = [*models.list_models(models), *OWN_MODELS]
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known)
        hint = (
            f"Did you mean {' or '.join(close)}?"
            if close
            else f"Give FILE.py:NAME, timm/NAME or one of: {', '.join(known)}."
        )
        raise UserError(f"There is no model named {name!r}. {hint}")


def build_classifier(name: str, classes: int, image_size: int, *, for_pretrained: bool = False) -> nn.Module:
    """A freshly initialised model on the CPU that returns one tensor of logits."""
    check_classifier_name(name)
    options: dict[str, Any] = {}
    if name in _INCEPTIONS:
        # Their published weights expect inputs in [-1, 1]; `transform_input` converts ours.
        options = {"aux_logits": False, "init_weights": True, "transform_input": for_pretrained}
    elif name.startswith("vit_"):
        options = {"image_size": image_size}
    with suiting_size(name, image_size):
        model = (
            OWN_MODELS[name](classes) if name in OWN_MODELS else models.get_model(name, num_classes=classes, **options)
        )
    if name.startswith(("alexnet", "vgg")):
        model.avgpool = _PoolUnlessFitting((6, 6) if name == "alexnet" else (7, 7))
    require_image_sizes(model, name, [image_size])
    return model


class _PoolUnlessFitting(nn.AdaptiveAvgPool2d):
    """At 224 pixels the pool changes nothing, and on CUDA its backward pass would rule out --deterministic."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features if features.shape[2:] == self.output_size else super().forward(features)


@contextmanager
def suiting_size(name: str, image_size: int, flag: str = "--image-size") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{name} cannot take images of {image_size} pixels ({str(error).splitlines()[0]}). Choose another {flag}."
        ) from error


def require_image_sizes(
    model: nn.Module,
    name: str,
    sizes: Iterable[int],
    flag: str = "--image-size",
    channels: int = 3,
    device: torch.device | None = None,
) -> None:
    for size in set(sizes):
        with suiting_size(name, size, flag), torch.no_grad():
            model.eval()(torch.zeros(1, channels, size, size, device=device))
    model.train()


def zero_residual_branches(model: nn.Module) -> None:
    """Start each ResNet block as the identity, by a zero scale in its last BatchNorm (Goyal et al., 2017)."""
    for block in model.modules():
        norms = [getattr(block, name, None) for name in ("bn3", "bn2")]
        if last := next((norm for norm in norms if isinstance(norm, nn.BatchNorm2d)), None):
            nn.init.zeros_(last.weight)


def initialise_like_goyal(model: nn.Module) -> None:
    """Blocks that start as the identity, and a head from N(0, 0.01²)."""
    zero_residual_branches(model)
    nn.init.normal_(model.get_parameter(f"{head_of(model)}.weight"), std=0.01)


def pretrained_version(name: str) -> models.WeightsEnum:
    """Of torchvision's ImageNet weights, the first."""
    if name not in models.list_models(models):
        raise UserError(f"{name} has no pretrained weights. Leave out --pretrained, or name another model.")
    versions = models.get_model_weights(name)
    return getattr(versions, "IMAGENET1K_V1", versions.DEFAULT)


def pretrained_weights(name: str) -> Weights:
    version = pretrained_version(name)
    try:
        return models.get_model(name, weights=version).state_dict()
    except OSError as error:
        raise UserError(
            f"Cannot download {version.url} ({error}). Fetch it on a machine that is online and put it in "
            f"{Path(torch.hub.get_dir(), 'checkpoints')}, or pass a file with --init-from."
        ) from error
