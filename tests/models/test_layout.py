"""Channels-last, which is a GPU's default, with models that can take it and models that cannot."""

import pytest
import torch
from torch import nn

import train_imagenet
import train_lowrank
from tests.helpers import imagenet_flags, start, weights


class ViewsItsFeatures(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 8, 3, 4), nn.Linear(8 * 8 * 8, num_classes)

    def forward(self, images):
        return self.fc(self.flat(self.conv(images).relu()))

    def flat(self, features):
        return features.view(len(features), -1)


class ViewsItsInput(ViewsItsFeatures):
    def forward(self, images):
        return self.fc(self.conv(images).flatten(1)) + self.flat(images)[:, :1]


class ViewsOnlyInTraining(ViewsItsFeatures):
    def flat(self, features):
        return super().flat(features) if self.training else features.flatten(1)


class ViewsItsGradient(ViewsItsFeatures):
    def forward(self, images):
        if (features := self.conv(images)).requires_grad:
            features.register_hook(lambda gradient: self.flat(gradient).view_as(gradient))
        return self.fc(nn.functional.max_pool2d(features, 1).flatten(1))


def volume(num_classes):
    layers = [nn.Conv2d(3, 4, 3, 4), nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 4, 3), nn.AdaptiveAvgPool3d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, num_classes))


@pytest.mark.parametrize(
    ("script", "name", "flags"),
    [
        (train_imagenet, "ViewsItsFeatures", ["--ema-decay", 0.5]),
        (train_imagenet, "ViewsItsInput", []),
        (train_imagenet, "ViewsOnlyInTraining", []),
        (train_imagenet, "ViewsItsGradient", []),
        (train_imagenet, "volume", []),
        (train_lowrank, "ViewsItsFeatures", ["--factorize", "conv", "--fr-warmup-epoch", 1, "--lr", 0.01]),
    ],
)
def test_an_own_model_trains_as_it_does_without_channels_last(images, tmp_path, launch, script, name, flags):
    for layout in ("False", "True"):
        own = ["-a", f"{__name__}:{name}", "--iters", 2, "--channels-last", layout, *flags]
        output = launch(*imagenet_flags(images, tmp_path / layout, *own), script=script)
    assert ("runs channels-first" in output) == (name != "volume")
    torch.testing.assert_close(weights(tmp_path / "True"), weights(tmp_path / "False"))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["ViewsItsFeatures", "volume"])
def test_an_own_model_needs_no_flag_on_a_gpu(images, tmp_path, name):
    assert "Finished" in start(images, tmp_path, "-a", f"{__name__}:{name}", "--iters", 2, "--device", "cuda").succeed()
