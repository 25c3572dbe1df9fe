"""Models small enough to learn within seconds on a CPU, for --test."""

import torch
from torch import nn


class TinyNet(nn.Sequential):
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
    return TinyNet(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dropout, nn.Linear(64, num_classes))
