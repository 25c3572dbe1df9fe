"""The usual way to load training images, and the careful way, as baselines."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torchvision import datasets, transforms
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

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


class V2Loader:
    """As torchvision advises for speed: its own decoder, v2 transforms on uint8, and floats only for a whole batch."""

    def __init__(self, folder: Path, size: int, batch_size: int, workers: int, device: torch.device) -> None:
        steps = v2.Compose([v2.RandomResizedCrop(size, antialias=True), v2.RandomHorizontalFlip()])
        self._loader = torch.utils.data.DataLoader(
            datasets.ImageFolder(folder, steps, loader=_decoded),
            batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=True,
            pin_memory=device.type == "cuda",
        )
        self._normalise = v2.Compose(
            [v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True)]
        )
        self._device = device

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for images, labels in self._loader:
            yield self._normalise(images.to(self._device, non_blocking=True)), labels


def _decoded(path: str) -> torch.Tensor:
    return decode_image(path, ImageReadMode.RGB)
