"""Muon against the SVD and against torch's optimizers."""

import copy

import pytest
import torch
from torch import nn
from torchvision import models

from common.optim.muon import Muon, orthogonalised, split_for_muon
from common.tasks.recurrent import LanguageModel


@pytest.mark.parametrize("shape", [(6, 15), (15, 6), (9, 9)])
def test_the_iteration_is_a_polynomial_of_the_singular_values(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape, dtype=torch.float64)
    before, (u, values, vt) = matrix.clone(), torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalised(matrix), u * values @ vt, atol=1e-9, rtol=0)
    assert torch.equal(matrix, before)


def test_singular_values_end_near_1_and_a_zero_gradient_only_decays():
    for small in torch.logspace(-2.52, -0.16, 60).tolist():
        values = orthogonalised(torch.tensor([small, (1 - small**2) ** 0.5], dtype=torch.float64).diag()).diagonal()
        assert values.min() > 0.68 and values.max() < 1.21
    weight = nn.Parameter(torch.ones(3, 4))
    weight.grad = torch.zeros(3, 4)
    Muon([{"params": [weight], "muon": True}], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(weight.detach(), torch.full((3, 4), 0.95))


@pytest.mark.parametrize("bf16", [False, True])
def test_it_follows_torchs_muon_and_adamw(bf16, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("common.optim.muon._STACK_ELEMENTS", 2 * 24 * 40)  # so three alike make two stacks
    model = nn.Sequential(*map(nn.Linear, [8, 24, 40, 24, 24, 16], [24, 40, 16, 40, 40, 3]))
    twin, options = copy.deepcopy(model), {"lr": 0.01, "weight_decay": 0.1}
    hidden = {f"{layer}.weight" for layer in range(1, 5)}
    ours = Muon(split_for_muon(model), bf16=bf16, **options)
    theirs = [
        torch.optim.Muon([twin.get_parameter(name) for name in hidden], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([p for name, p in twin.named_parameters() if name not in hidden], **options),
    ]
    for _ in range(10):
        twin.load_state_dict(before := copy.deepcopy(model.state_dict()))
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            own.grad = torch.randn_like(own) * 10 ** torch.randn(())
            other.grad = own.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
        for name, other in twin.state_dict().items():
            error = (model.state_dict()[name] - other).norm()
            assert error < (0.05 * (other - before[name]).norm() if name in hidden else 1e-6), name


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(64, 4, 3, 3), (8, 4, 1, 3)])
def test_a_convolution_moves_like_its_matrix(shape, layout):
    torch.manual_seed(0)
    kernel = nn.Parameter(torch.randn(shape).contiguous(memory_format=layout))
    matrix, unused = nn.Parameter(kernel.detach().flatten(1).clone()), nn.Parameter(torch.ones(2, 2))
    optimizer = Muon([{"params": [kernel, matrix, unused], "muon": True}], lr=0.1, weight_decay=0.1)
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
    torch.testing.assert_close(kernel.flatten(1), matrix, atol=1e-5, rtol=0)
    assert unused.eq(1).all()


def names_for_muon(model):
    chosen = {p for group in split_for_muon(model) if group["muon"] for p in group["params"]}
    assert sum(len(group["params"]) for group in split_for_muon(model)) == len([*model.parameters()])
    return {name for name, parameter in model.named_parameters() if parameter in chosen}


def test_which_weights_it_takes():
    convolutions = [nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)]
    assert names_for_muon(nn.Sequential(*convolutions, nn.Linear(4, 2))) == {"2.weight"}
    assert {name.rpartition(".")[2] for name in names_for_muon(LanguageModel(9, 4, 1))} == {
        "weight_ih_l0",
        "weight_hh_l0",
    }
    vit = names_for_muon(models.VisionTransformer(8, 4, 1, 1, 8, 8))
    ends = {"self_attention.in_proj_weight", "self_attention.out_proj.weight", "mlp.0.weight", "mlp.3.weight"}
    assert {name.partition("layer_0.")[2] for name in vit} == ends
