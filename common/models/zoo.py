"""The models that torchvision lacks: tiny ones for --test, the classics of MNIST and CIFAR, DeiT and Inception v4."""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torchvision import models
from torchvision.models import VisionTransformer, vgg
from torchvision.models.resnet import BasicBlock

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
Kernel = int | tuple[int, int]
ROW3, COLUMN3, ROW7, COLUMN7 = (1, 3), (3, 1), (1, 7), (7, 1)


class Stack(nn.Sequential):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Under DDP, torch.compile passes over a model whose `forward` is torch's own.
        for layer in self:
            images = layer(images)
        return images


def tiny_net(num_classes: int, *, batch_norm: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        norm = nn.BatchNorm2d(outputs) if batch_norm else nn.GroupNorm(4, outputs)
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), norm, nn.ReLU()]
    # Without BatchNorm and dropout a sample's gradient does not depend on how the batch is dealt.
    dropout = nn.Dropout(0.1 if batch_norm else 0.0)
    return Stack(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dropout, nn.Linear(64, num_classes))


def logistic_regression(classes: int) -> nn.Module:
    return Stack(nn.Flatten(), nn.Linear(784, classes))


def fcn5net(classes: int) -> nn.Module:
    return Stack(nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, classes))


def lenet(classes: int) -> nn.Module:
    """For 32 pixels. Pooling before the ReLU gives the same values for a quarter of its work."""
    return Stack(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def mnistnet(classes: int) -> nn.Module:
    return Stack(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, classes)),
    )


class PaddedShortcut(nn.Module):
    """Halves the resolution and doubles the channels with zeros, so it has no parameters."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        half = features.shape[1] // 2
        return nn.functional.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, half, half))


def cifar_resnet(depth: int, classes: int) -> nn.Module:
    """He et al. (2016), section 4.2, under torchvision's names."""
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(3, 16, 3, padding=1, bias=False),
        "bn1": nn.BatchNorm2d(16),
        "relu": nn.ReLU(inplace=True),
    }
    for stage, width in enumerate((16, 32, 64), 1):
        first = BasicBlock(width, width) if stage == 1 else BasicBlock(width // 2, width, 2, PaddedShortcut())
        layers[f"layer{stage}"] = nn.Sequential(first, *(BasicBlock(width, width) for _ in range((depth - 2) // 6 - 1)))
    layers |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(64, classes)}
    model = Stack()
    for name, layer in layers.items():
        model.add_module(name, layer)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return model


def small_stem_resnet(name: str, classes: int) -> nn.Module:
    """torchvision's, with a stem that does not shrink the image."""
    model = models.get_model(name, num_classes=classes)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


def cifar_vgg(depth: int, classes: int) -> nn.Module:
    features = vgg.make_layers(vgg.cfgs[{16: "D", 19: "E"}[depth]], batch_norm=True)
    return Stack(features, nn.Flatten(), nn.Linear(512, classes))


BUILDERS: dict[str, Callable[[int], nn.Module]] = {
    "lr": logistic_regression,
    "fcn5net": fcn5net,
    "lenet": lenet,
    "mnistnet": mnistnet,
    **{f"resnet{depth}": partial(cifar_resnet, depth) for depth in (20, 56, 110)},
    **{f"vgg{depth}": partial(cifar_vgg, depth) for depth in (16, 19)},
    **{name: partial(small_stem_resnet, name) for name in ("resnet18", "resnet50")},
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


class Branches(nn.ModuleList):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(features) for branch in self], dim=1)


def _convs(channels: int, *layers: tuple[int, Kernel], last_stride: int | None = None) -> nn.Sequential:
    """Convolutions by width and kernel, which keep the resolution. A last one with a `last_stride` is not padded."""
    chain = nn.Sequential()
    for number, (width, kernel) in enumerate(layers, 1):
        stride = last_stride if number == len(layers) else None
        convolution = nn.Conv2d(channels, width, kernel, stride or 1, "valid" if stride else "same", bias=False)
        chain.extend([convolution, nn.BatchNorm2d(width, eps=1e-3), nn.ReLU(inplace=True)])
        channels = width
    return chain


def _pooled(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), _convs(channels, (width, 1)))


def _stem() -> nn.Sequential:
    return nn.Sequential(
        _convs(3, (32, 3), last_stride=2),
        _convs(32, (32, 3), last_stride=1),
        _convs(32, (64, 3)),
        Branches(nn.MaxPool2d(3, 2), _convs(64, (96, 3), last_stride=2)),
        Branches(
            _convs(160, (64, 1), (96, 3), last_stride=1),
            _convs(160, (64, 1), (64, ROW7), (64, COLUMN7), (96, 3), last_stride=1),
        ),
        Branches(_convs(192, (192, 3), last_stride=2), nn.MaxPool2d(3, 2)),
    )


def _block_a() -> Branches:
    return Branches(
        _convs(384, (96, 1)), _convs(384, (64, 1), (96, 3)), _convs(384, (64, 1), (96, 3), (96, 3)), _pooled(384, 96)
    )


def _reduction_a() -> Branches:
    return Branches(
        _convs(384, (384, 3), last_stride=2),
        _convs(384, (192, 1), (224, 3), (256, 3), last_stride=2),
        nn.MaxPool2d(3, 2),
    )


def _block_b() -> Branches:
    return Branches(
        _convs(1024, (384, 1)),
        _convs(1024, (192, 1), (224, ROW7), (256, COLUMN7)),
        _convs(1024, (192, 1), (192, COLUMN7), (224, ROW7), (224, COLUMN7), (256, ROW7)),
        _pooled(1024, 128),
    )


def _reduction_b() -> Branches:
    return Branches(
        _convs(1024, (192, 1), (192, 3), last_stride=2),
        _convs(1024, (256, 1), (256, ROW7), (320, COLUMN7), (320, 3), last_stride=2),
        nn.MaxPool2d(3, 2),
    )


def _block_c() -> Branches:
    def fork(channels: int) -> Branches:
        return Branches(_convs(channels, (256, ROW3)), _convs(channels, (256, COLUMN3)))

    return Branches(
        _convs(1536, (256, 1)),
        nn.Sequential(_convs(1536, (384, 1)), fork(384)),
        nn.Sequential(_convs(1536, (384, 1), (448, COLUMN3), (512, ROW3)), fork(512)),
        _pooled(1536, 256),
    )


def inception_v4(classes: int) -> nn.Module:
    parts = [_stem, *[_block_a] * 4, _reduction_a, *[_block_b] * 7, _reduction_b, *[_block_c] * 3]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1536, classes))
    return Stack(*(part() for part in parts), *head)


TINY_MODELS: dict[str, Callable[[int], nn.Module]] = {
    "tiny": tiny_net,
    "tiny_groupnorm": partial(tiny_net, batch_norm=False),
}
