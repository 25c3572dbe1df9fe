"""Inception v4 (Szegedy, Ioffe, Vanhoucke and Alemi, AAAI 2017), for 299 pixels."""

import torch
from torch import nn

from common.models.tiny import TinyNet as Stack

Kernel = int | tuple[int, int]
ROW3, COLUMN3, ROW7, COLUMN7 = (1, 3), (3, 1), (1, 7), (7, 1)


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
