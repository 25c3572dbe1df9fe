"""The usual way to load training images, as a baseline."""

from pathlib import Path
from typing import Any

import torch
from torchvision import datasets, transforms

from common.data.pipeline.crops import IMAGENET_MEAN, IMAGENET_STD


def stock_loader(
    folder: Path, size: int, batch_size: int, workers: int, device: torch.device
) -> "torch.utils.data.DataLoader[Any]":
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = datasets.ImageFolder(
        folder, transforms.Compose([*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    )
    return torch.utils.data.DataLoader(
        images, batch_size, shuffle=True, num_workers=workers, persistent_workers=True, pin_memory=device.type == "cuda"
    )
