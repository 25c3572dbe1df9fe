"""The models of timm (Wightman, PyTorch Image Models), as timm/NAME."""

import difflib
import logging
from typing import Any

import torch
from torch import nn

from common.base.errors import UserError

log = logging.getLogger(__name__)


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
