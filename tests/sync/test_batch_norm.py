"""--sync-bn changes where the statistics come from, and nothing else."""

import copy

import pytest
import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.models.finetuning import freeze
from common.models.zoo import tiny_net
from common.sync.batch_norm import synchronise_batch_norm
from tests.helpers import train, weights

TWO_GPUS = World(size=2, device=torch.device("cuda"))  # without a process group, each layer keeps to its own batch


class WithActivation(nn.BatchNorm2d):
    def forward(self, features):
        return super().forward(features).tanh()


class ByItself(nn.BatchNorm2d):
    def forward(self, features):
        return nn.functional.batch_norm(features, None, None, self.weight, self.bias, training=True)


class Conditional(nn.BatchNorm2d):
    def forward(self, features, scale):
        return super().forward(features) * scale


class KeepsItsNormsFrozen(nn.Sequential):
    def train(self, mode=True):
        for layer in self:
            layer.train(mode and not isinstance(layer, nn.BatchNorm2d))
        return self


def own(num_classes):
    body = [nn.Conv2d(3, 8, 3, 2), WithActivation(8), nn.Conv2d(8, 8, 3, 2), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*body, nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, num_classes))


def hooked():
    (model := own(8))[3].register_forward_hook(lambda _, __, output: output.relu())
    return model


def frozen():
    freeze(model := tiny_net(8), ["0", "1"])
    return model


def of_timm(name):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=8)


@pytest.mark.parametrize(
    "build",
    [
        hooked,
        frozen,
        lambda: KeepsItsNormsFrozen(*own(8)),
        *map(of_timm, ["test_efficientnet", "mobilenetv3_small_050", "regnety_002"]),
    ],
)
def test_the_model_computes_the_same_and_every_norm_is_synchronised(build, monkeypatch):
    before, images = build(), torch.randn(4, 3, 32, 32)
    for parameter in before.parameters():  # RegNet's blocks start at 0
        parameter.data += 0.1 * torch.randn_like(parameter)
    synchronise_batch_norm(after := copy.deepcopy(before), TWO_GPUS)
    synchronise_batch_norm(after, TWO_GPUS)  # as after the switch to low rank
    called, forward = set(), nn.SyncBatchNorm.forward
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda layer, x: called.add(layer) or forward(layer, x))
    for is_training in (True, False):
        logits = [(torch.manual_seed(0), model.train(is_training)(images))[1] for model in (before, after)]
        assert torch.equal(*logits)
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert called == {layer for layer in after.modules() if hasattr(layer, "running_mean")} != set()


@pytest.mark.parametrize("kind", [ByItself, Conditional])
def test_a_norm_that_cannot_be_synchronised_is_named(kind):
    with pytest.raises(UserError, match=f"synchronise 1, a {kind.__name__}, .* leave out --sync-bn"):
        synchronise_batch_norm(nn.Sequential(nn.Identity(), kind(4)), TWO_GPUS)


def test_a_conversion_that_changes_the_outputs_is_refused(monkeypatch):
    layers = pytest.importorskip("timm.layers")
    monkeypatch.setattr(
        layers.SyncBatchNormAct, "forward", lambda self, x: super(layers.SyncBatchNormAct, self).forward(x)
    )
    nn.init.zeros_((layer := layers.BatchNormAct2d(4)).weight)
    with pytest.raises(UserError, match="a BatchNormAct2d"):
        synchronise_batch_norm(nn.Sequential(layer), TWO_GPUS)


@pytest.mark.cuda
@pytest.mark.two_gpus
def test_two_gpus_equal_one_with_their_whole_batch(images, tmp_path):
    flags = ["-a", f"{__name__}:own", "--device", "cuda", "--precision", "fp32", "--tf32", "False", "--lr", 0.4]
    flags += ["--warmup-epochs", 0, "--epochs", 1, "--iters", 5]
    train(images, tmp_path / "one", *flags, "-b", 16)
    train(images, tmp_path / "synchronised", *flags, "-b", 8, "--sync-bn", ranks=2)
    train(images, tmp_path / "apart", *flags, "-b", 8, ranks=2)
    torch.testing.assert_close(weights(tmp_path / "synchronised"), weights(tmp_path / "one"), atol=1e-4, rtol=1e-3)
    assert not torch.allclose(*(weights(tmp_path / name)["0.weight"] for name in ("apart", "one")), atol=1e-3)
