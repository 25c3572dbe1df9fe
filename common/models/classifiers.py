"""Image classifiers by name: torchvision's, timm's, those of `zoo` and a user's own, with their pretrained weights."""

import copy
import difflib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import models

from common.base.code import takes
from common.base.errors import UserError
from common.base.layers import copy_model, head_of
from common.checkpoint.weights import Weights
from common.models.zoo import BUILDERS, TINY_MODELS, deit_tiny, inception_v4

log = logging.getLogger(__name__)

_MNIST = ("lr", "fcn5net", "lenet", "mnistnet")
_SMALL_RESNETS = ("resnet20", "resnet56", "resnet110")
_CIFAR = (*_SMALL_RESNETS, "vgg16", "vgg19", "resnet18", "resnet50", *TINY_MODELS)
_TORCHVISION_NAMES = {"vgg16i": "vgg16", "inceptionv3": "inception_v3"}
MODELS = {
    "mnist": [*_MNIST],
    "cifar10": ["deit", *_CIFAR],
    "cifar100": ["deit", *_CIFAR],
    "imagenet": [
        "resnet18",
        "resnet50",
        "alexnet",
        "googlenet",
        *_TORCHVISION_NAMES,
        "inceptionv4",
        "deit",
        *_SMALL_RESNETS,
        *TINY_MODELS,
    ],
    "text": ["gpt"],
    "ptb": ["lstm"],
    "an4": ["lstman4"],
}
_INCEPTIONS = ("inception_v3", "googlenet")


def is_own_model(name: str) -> bool:
    """Whether the name points to code, as FILE.py:NAME does."""
    return ":" in name or name.endswith(".py")


def is_built_in(name: str) -> bool:
    return not (is_own_model(name) or name.startswith("timm/"))


def check_model_fits(name: str, dataset: str) -> None:
    if (is_own_model(name) if dataset == "text" else not is_built_in(name)) and dataset not in ("ptb", "an4"):
        return
    if name not in MODELS[dataset] and not (dataset == "imagenet" and name in models.list_models(models)):
        more = {"imagenet": ", or any other classifier of torchvision", "text": ", or FILE.py:NAME"}.get(dataset, "")
        raise UserError(f"The model {name} does not fit {dataset}. Choose one of: {', '.join(MODELS[dataset])}{more}.")


def usual_image_size(name: str, dataset: str) -> int:
    if dataset == "imagenet":
        return 299 if name.startswith("inception") else 224
    return 28 if dataset == "mnist" and name != "lenet" else 32


def torchvision_name(name: str) -> str:
    return _TORCHVISION_NAMES.get(name, name)


def build_image_model(
    name: str, dataset: str, classes: int, image_size: int, *, for_pretrained: bool = False
) -> nn.Module:
    """It never imports what a name points to, since the name may come from a run folder."""
    if is_own_model(name):
        raise UserError(
            f"This model is built by {name}, and a run folder never names code to import. Name it yourself."
        )
    if name.startswith("timm/"):
        with suiting_size(name, image_size):
            return build_timm(name, classes, image_size, 1 if dataset == "mnist" else 3)
    if dataset == "imagenet" and name not in ("deit", "inceptionv4", *_SMALL_RESNETS):
        return build_classifier(torchvision_name(name), classes, image_size, for_pretrained=for_pretrained)
    check_model_fits(name, dataset)
    if name == "deit":
        with suiting_size(name, image_size):
            return deit_tiny(classes, image_size)
    if name == "inceptionv4":
        return inception_v4(classes)
    return (BUILDERS | TINY_MODELS)[name](classes)


def _check_name(name: str) -> None:
    known = [*models.list_models(models), *TINY_MODELS]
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
    _check_name(name)
    options: dict[str, Any] = {}
    if name in _INCEPTIONS:
        # Their published weights expect inputs in [-1, 1]; `transform_input` converts ours.
        options = {"aux_logits": False, "init_weights": True, "transform_input": for_pretrained}
    elif name.startswith("vit_"):
        options = {"image_size": image_size}
    with suiting_size(name, image_size):
        model = (
            TINY_MODELS[name](classes)
            if name in TINY_MODELS
            else models.get_model(name, num_classes=classes, **options)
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


def build_timm(name: str, classes: int, image_size: int, channels: int = 3, *, pretrained: bool = False) -> nn.Module:
    options = {"img_size": image_size} if _settings(name).fixed_input_size else {}
    return _timm().create_model(
        name.removeprefix("timm/"), pretrained, num_classes=classes, in_chans=channels, **options
    )


def timm_weights(name: str, classes: int, image_size: int, *, require_head: bool) -> dict[str, torch.Tensor]:
    """timm fits them to the size, and draws a new head for another number of classes."""
    if not (settings := _settings(name)).has_weights:
        raise UserError(f"{name} has no pretrained weights. Leave out --pretrained, or name another model.")
    if settings.num_classes != classes:
        problem = f"The head of {name} has {settings.num_classes:,} classes, and the data {classes:,}"
        if require_head:
            raise UserError(f"{problem}, so a random one would score by chance. Fine-tune it first.")
        log.info(f"{problem}, so it is initialised afresh.")
    try:
        return build_timm(name, classes, image_size, pretrained=True).state_dict()
    except Exception as error:  # the hub's client has kinds of its own
        raise UserError(
            f"Cannot fetch the weights of {name} ({str(error).strip().partition(chr(10))[0]}). Run the command once "
            "on a machine that is online and shares this HF_HOME, or pass a file with --init-from."
        ) from error


def fit_timm_weights(weights: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """With a transformer's positions resampled to this model's number of patches."""
    theirs, own = weights.get("pos_embed"), getattr(model, "pos_embed", None)
    if theirs is None or not torch.is_tensor(own) or not hasattr(model, "num_prefix_tokens"):
        return weights
    prefix, grid = (
        0 if getattr(model, "no_embed_class", False) else model.num_prefix_tokens,
        model.patch_embed.grid_size,
    )
    if own.ndim != 3 or theirs.shape[::2] != own.shape[::2] or ((theirs.shape[1] - prefix) ** 0.5) % 1:
        return weights
    return weights | {"pos_embed": _timm().layers.resample_abs_pos_embed(theirs, grid, num_prefix_tokens=prefix)}


def timm_input(name: str) -> dict[str, Any]:
    """The model's own preprocessing, as fields of `Preprocessing`."""
    settings = _settings(name)
    size = settings.input_size[-1]
    if settings.crop_mode != "center":
        log.warning(f"timm validates {name} with the crop mode {settings.crop_mode}. Here it gets a centre crop.")
    return {
        "size": size,
        "val_resize": max(size, int(size / settings.crop_pct)),
        "mean": settings.mean,
        "std": settings.std,
        "interpolation": "bilinear" if settings.interpolation == "bilinear" else "bicubic",
    }


def _settings(name: str) -> Any:
    timm, inner = _timm(), name.removeprefix("timm/")
    tagged = timm.list_pretrained()
    if not timm.is_model(inner) or ("." in inner and inner not in tagged):
        close = difflib.get_close_matches(inner, tagged if "." in inner else timm.list_models())
        hint = f"Did you mean {' or '.join(close)}?" if close else "timm.list_models() has the names."
        raise UserError(f"timm has no model named {inner!r}. {hint}")
    return timm.get_pretrained_cfg(inner) or timm.models.PretrainedCfg()


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise UserError("A model of timm needs that package. Run: pip install timm") from error
    return timm


def build_own(build: Callable[..., nn.Module], name: str, classes: int, keyword: str = "num_classes") -> nn.Module:
    if takes(build, **{keyword: classes}):
        model = build(**{keyword: classes})
    elif takes(build, classes):
        model = build(classes)
    else:
        raise UserError(f"{name} must take the number of its outputs, and need nothing else: def NAME({keyword}).")
    if not isinstance(model, nn.Module):
        raise UserError(f"{name} returns a {type(model).__name__}. Make it return a torch.nn.Module.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"{name} has no parameter to train. Assign its layers as attributes, or in an nn.ModuleList.")
    return model


def require_logits(model: nn.Module, name: str, example: torch.Tensor, classes: int) -> None:
    """In both modes, since some models return more while they train."""
    inputs = torch.cat([example, example])
    for is_training in (False, True):
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                output = (copy_model(model).train() if is_training else model.eval())(inputs)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"{name} cannot take a batch of shape {list(inputs.shape)} ({str(error).partition(chr(10))[0]}). "
                "Change the model, or the input: --image-size for folders, the transform for a Dataset."
            ) from error
        if not isinstance(output, torch.Tensor) or output.shape != (2, classes):
            found = f"shape {list(output.shape)}" if torch.is_tensor(output) else f"a {type(output).__name__}"
            raise UserError(
                f"{name} returns {found} for 2 samples{' in training' * is_training}. "
                f"Make it return one tensor of logits, of shape [2, {classes}], with num_classes in its last layer."
            )
    model.train()


def place(model: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    """`Module.to` would fail on the five axes of a Conv3d's weight."""
    model.to(device)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.ndim == 4:
            tensor.data = tensor.data.to(memory_format=layout)
    return model


def needs_channels_first(model: nn.Module, example: torch.Tensor) -> bool:
    """As one does that calls `view` on its features. It is tried on the example's device, whose kernels set strides."""
    return not _takes_a_step(model, example, channels_last=True) and _takes_a_step(model, example, channels_last=False)


def keep_channels_first(model: nn.Module, device: torch.device) -> nn.Module:
    """Also the batches that it is given, since a convolution passes its input's layout on."""
    model.register_forward_pre_hook(_contiguous_inputs)
    return place(model, device, channels_last=False)


def _contiguous_inputs(_model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.contiguous() if isinstance(each, torch.Tensor) else each for each in inputs)


def _takes_a_step(model: nn.Module, example: torch.Tensor, *, channels_last: bool) -> bool:
    device, inputs = example.device, torch.cat([example, example])
    trial = place(copy.deepcopy(model), device, channels_last)
    if channels_last and inputs.ndim == 4:
        inputs = inputs.to(memory_format=torch.channels_last)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            trial.eval()(inputs)
            trial.train()(inputs).sum().backward()
    except RuntimeError:
        return False
    return True
