"""A user's file of models and data, for test_own.py."""

import os
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, TensorDataset, random_split
from torchvision import datasets, transforms


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16, num_classes)

    def forward(self, images):
        return self.head(self.body(self.stem(images)).mean((2, 3)))


def jitter(image):
    return image + 0.05 * (torch.randn(()) + np.random.randn() + random.gauss(0, 1))


def photos():
    root, plain = os.environ["OWN_IMAGES"], [transforms.Resize((16, 16)), transforms.ToTensor()]
    train = datasets.ImageFolder(f"{root}/train", transforms.Compose([*plain, jitter]))
    return random_split(train, [192, 448])[0], datasets.ImageFolder(f"{root}/val", transforms.Compose(plain))


def vectors():
    labels = torch.arange(64) % 4
    return [TensorDataset(torch.eye(4)[labels], labels) for _ in range(2)]


def linear(classes):
    return nn.Linear(4, classes)


def ten_outputs(num_classes):
    return Net(10)


def no_module(num_classes):
    return {"model": Net(num_classes)}


def no_classes():
    return Net(8)


class TwoOutputs(Net):
    def forward(self, images):
        return (super().forward(images),) * 2 if self.training else super().forward(images)


def spare_layer(num_classes):
    model = Net(num_classes)
    model.spare = nn.Linear(1, 1)
    return model


built = Net(8)


def one_set():
    return vectors()[0]


def loaders():
    return [DataLoader(dataset) for dataset in vectors()]


def streams():
    return ChainDataset([]), ChainDataset([])


def pillow():
    return [datasets.ImageFolder(f"{os.environ['OWN_IMAGES']}/{split}") for split in ("train", "val")]


def with_weight_norm(num_classes):
    model = Net(num_classes)
    nn.utils.weight_norm(model.head)
    return model


class WithExtraState(Net):
    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        assert state == {"version": 1}
