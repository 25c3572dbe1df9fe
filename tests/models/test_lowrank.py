import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision import models

from common.base.errors import UserError
from common.models.lowrank import Factors, factorize, merge_factors, plan_factorization, stable_rank
from common.models.lowrank_models import NAMED_ARCHITECTURES, from_original_names
from common.models.size import count_flops, count_parameters

PUBLISHED_SIZES = {
    "hybrid_resnet50": 15_202_344,
    "hybrid_resnet50_extra_bns": 15_204_648,
    "hybrid_wide_resnet50_2": 40_047_400,
    "hybrid_resnet101": 34_194_472,
    "hybrid_resnet152": 49_838_120,
    "lowrank_resnet18_conv1x1": 3_800_488,
    "lowrank_resnet34_conv1x1": 6_615_528,
}


def named_model(name):
    architecture = NAMED_ARCHITECTURES[name]
    with torch.device("meta"):
        model, example = models.get_model(architecture.base), torch.zeros(1, 3, 32, 32)
    factorize(
        model,
        plan_factorization(model, architecture.factorized, 4, example, architecture.batch_norm)[0],
        decompose=False,
    )
    return model


@pytest.mark.parametrize(("name", "size"), PUBLISHED_SIZES.items())
def test_published_sizes(name, size):
    assert count_parameters(named_model(name)) == size


small = st.integers(1, 3)


@given(st.integers(1, 6), st.integers(1, 9), small, small, small, st.booleans(), st.booleans(), st.data())
def test_the_error_is_that_of_the_dropped_singular_values(
    inputs, outputs, kernel, stride, dilation, bias, linear, data
):
    torch.manual_seed(0)
    convolution = nn.Conv2d(inputs, outputs, (kernel, 2), stride, 1, dilation, bias=bias, padding_mode="reflect")
    layer = (nn.Linear(inputs, outputs, bias) if linear else convolution).double()
    example = torch.randn((2, inputs) if linear else (2, inputs, 9, 9), dtype=torch.float64)
    singular = np.linalg.svd(layer.weight.detach().flatten(1).numpy(), compute_uv=False)
    assert stable_rank(layer) == pytest.approx((singular**2).sum() / singular[0] ** 2)

    for rank in (len(singular), data.draw(st.integers(1, len(singular)))):
        model, rebuilt = nn.Sequential(copy.deepcopy(layer)), nn.Sequential(copy.deepcopy(layer))
        energy = factorize(model, {"0": Factors(rank)})["0"]
        rebuilt.load_state_dict(merge_factors(model.state_dict()))
        torch.testing.assert_close(model(example), (layer if rank == len(singular) else rebuilt)(example))
        error = (rebuilt[0].weight - layer.weight).detach().norm()
        assert error == pytest.approx(np.linalg.norm(singular[rank:]), abs=1e-9)
        assert energy == pytest.approx((singular[:rank] ** 2).sum() / (singular**2).sum())
        assert model[0].u.weight.detach().norm() == pytest.approx(model[0].v.weight.detach().norm())


def convnext():
    stages = [models.convnext.CNBlockConfig(16, 32, 1), models.convnext.CNBlockConfig(32, None, 1)]
    return models.ConvNeXt(stages, layer_scale=1.0, num_classes=8)


@pytest.mark.parametrize(
    ("build", "pattern", "left_layer", "reason"),
    [
        (lambda: models.vgg11().features[:11], "*", None, None),
        (convnext, "features", "features.1.0.block.0", "grouped"),
        (
            lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32),
            "encoder",
            "encoder.layers.encoder_layer_0.self_attention.out_proj",
            "parent reads",
        ),
        (lambda: models.SwinTransformer([4, 4], 16, [2], [2], [4, 4]), "*", "features.1.0.attn.qkv", "parent reads"),
    ],
)
def test_other_architectures(build, pattern, left_layer, reason):
    torch.manual_seed(0)
    model, images = build().eval(), torch.randn(2, 3, 32, 32)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)  # some heads start at zero
    plan, left = plan_factorization(model, [pattern], 4, images)
    assert plan and (reason in left[left_layer] if left_layer else not left)

    exact = copy.deepcopy(model)
    factorize(exact, {name: Factors(min(model.get_submodule(name).weight.flatten(1).shape)) for name in plan})
    torch.testing.assert_close(exact(images), model(images), atol=1e-3, rtol=1e-3)
    sizes = count_parameters(model), count_flops(model, images)
    factorize(model, plan)
    assert count_parameters(model) < sizes[0] and count_flops(model, images) < sizes[1]
    model(images).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_what_is_left():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 1))
    model[1].weight = model[0].weight
    plan, left = plan_factorization(model, ["*"], 4, torch.zeros(1, 16))
    assert not plan and list(left.values()) == ["its weight is shared"] * 2 + ["would not shrink"]
    with pytest.raises(UserError, match="'layer9' matches no"):
        plan_factorization(model, ["0", "layer9"], 4, torch.zeros(1, 16))


def test_factors_around_a_batch_norm_cannot_be_merged():
    with pytest.raises(UserError, match="BatchNorm between its factors"):
        merge_factors(named_model("lowrank_resnet18_conv1x1").state_dict())


def test_the_originals_names():
    expected = {
        "conv1.weight": "conv1.weight",
        "layer3.0.downsample.1.weight": "layer3.0.downsample.1.weight",
        "layer4.0.conv1_u.weight": "layer4.0.conv1.u.weight",
        "layer4.0.bn1_u.running_mean": "layer4.0.conv1.norm.running_mean",
        "layer4.0.conv3_v.weight": "layer4.0.conv3.v.weight",
        "layer4.0.bn3_v.bias": "layer4.0.bn3.bias",
        "layer4.0.downsample.0.weight": "layer4.0.downsample.0.u.weight",
        "layer4.0.downsample.1.weight": "layer4.0.downsample.0.v.weight",
        "layer4.0.downsample.2.weight": "layer4.0.downsample.1.weight",
    }
    assert from_original_names({key: key for key in expected}) == {new: old for old, new in expected.items()}
    assert set(expected.values()) <= named_model("hybrid_resnet50_extra_bns").state_dict().keys()
