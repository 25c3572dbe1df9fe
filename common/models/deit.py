"""DeiT-tiny (Touvron et al., ICML 2021) as torchvision's VisionTransformer, and reading its released weights."""

import math
import re

import torch
from torch import nn
from torchvision.models import VisionTransformer

from common.checkpoint.weights import Weights

_RELEASED_NAMES = {
    r"^cls_token": "class_token",
    r"^pos_embed": "encoder.pos_embedding",
    r"^patch_embed\.proj": "conv_proj",
    r"^blocks\.": "encoder.layers.encoder_layer_",
    r"\.norm([12])\.": r".ln_\1.",
    r"\.attn\.qkv\.": ".self_attention.in_proj_",
    r"\.attn\.proj\.": ".self_attention.out_proj.",
    r"\.mlp\.fc1\.": ".mlp.0.",
    r"\.mlp\.fc2\.": ".mlp.3.",
    r"^norm\.": "encoder.ln.",
    r"^head\.": "heads.head.",
}


def deit_tiny(classes: int, image_size: int) -> nn.Module:
    patch = 4 if image_size <= 64 else 16
    return VisionTransformer(image_size, patch, 12, num_heads=3, hidden_dim=192, mlp_dim=768, num_classes=classes)


def fit_deit_weights(weights: Weights, model: nn.Module) -> Weights:
    """`weights` under torchvision's names, and resized to the model's patches."""
    for pattern, replacement in _RELEASED_NAMES.items():
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    kernel, own_kernel = weights.get("conv_proj.weight"), model.get_parameter("conv_proj.weight")
    if kernel is not None and kernel.ndim == 4 and kernel.shape != own_kernel.shape:
        # The sum of a kernel stays, and with it the response to an even patch.
        shrunk = nn.functional.adaptive_avg_pool2d(kernel.float(), own_kernel.shape[-1])
        weights["conv_proj.weight"] = shrunk * (kernel.shape[-1] / own_kernel.shape[-1]) ** 2
    places, own_places = weights.get("encoder.pos_embedding"), model.get_parameter("encoder.pos_embedding")
    if places is not None and places.ndim == 3 and places.shape != own_places.shape:
        side, own_side = math.isqrt(places.shape[1] - 1), math.isqrt(own_places.shape[1] - 1)
        grid = places[:, -(side**2) :].float().mT.unflatten(2, (side, side))
        grid = nn.functional.interpolate(grid, own_side, mode="bicubic")
        weights["encoder.pos_embedding"] = torch.cat([places[:, :1].float(), grid.flatten(2).mT], dim=1)
    return weights
