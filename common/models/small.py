"""The classic models for MNIST and CIFAR."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torchvision import models
from torchvision.models import vgg
from torchvision.models.resnet import BasicBlock

from common.models.tiny import TinyNet as Stack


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
