"""SOAP against its authors' numbers, its invariance, and AdamW."""

import logging

import pytest
import torch
from torch import nn

from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.checkpoint.state import map_tensors
from common.optim.muon import split_for_muon
from common.optim.soap import Soap
from tests.testbed.jobs import Job


def trained(weight, gradients, **options):
    weight = nn.Parameter(weight.clone())
    optimizer = Soap([{"params": [weight], "muon": True}], **{"lr": 0.1, "every": 3} | options)
    for gradient in gradients:
        weight.grad = gradient.to(weight)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("max_side", "expected"),
    [
        (9, [0.29062, 0.41474, -0.29215, -0.18127, 0.33978, 0.12363, 0.32349, 0.06562, 0.17649]),
        (9, [0.17362, 0.61110, -0.28020, -0.12907, 0.30015, 0.12530]),
        (2, [0.36770, 0.42724, -0.35100, -0.28805, 0.23856, 0.05187]),
    ],
)
def test_the_values_of_the_authors_program(max_side, expected, dtype, device):
    expected = torch.tensor(expected, dtype=dtype, device=device).view(-1, 3)
    i, j = torch.arange(len(expected)).double()[:, None], torch.arange(3).double()
    gradients = [torch.sin(k * (i + 1) + (j + 1) ** 2 * (i + 2)) for k in range(1, 11)]
    with torch.autocast(device, torch.bfloat16):  # which it must leave
        found = trained(torch.zeros_like(expected), gradients, max_side=max_side)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("max_side", "is_invariant"), [(5, True), (0, False)])
def test_rotated_gradients_give_the_rotated_step_unlike_under_adam(max_side, is_invariant):
    torch.manual_seed(0)
    gradients, start = torch.randn(25, 5, 5).double(), torch.zeros(5, 5).double()
    a, b = torch.linalg.qr(torch.randn(2, 5, 5).double()).Q
    plain, rotated = (trained(start, each, max_side=max_side) for each in (gradients, a @ gradients @ b))
    assert ((rotated - a @ plain @ b).abs().max() < 1e-10) == is_invariant


def test_without_factors_it_is_adamw_after_the_first_gradient():
    torch.manual_seed(0)
    start, gradients, options = torch.randn(4, 6), 1 + 0.3 * torch.randn(12, 4, 6), {"lr": 0.1, "weight_decay": 0.1}
    optimizer = torch.optim.AdamW([twin := nn.Parameter(start.clone())], betas=(0.95, 0.95), **options)
    for twin.grad in gradients[1:]:
        optimizer.step()
    torch.testing.assert_close(trained(start, gradients, max_side=0, **options), twin.detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_moves_like_its_matrix(layout):
    torch.manual_seed(0)
    kernel, *gradients = (torch.randn(8, 4, 3, 3).contiguous(memory_format=layout) for _ in range(9))
    matrix = trained(kernel.flatten(1), [gradient.flatten(1) for gradient in gradients])
    assert torch.equal(trained(kernel, gradients).flatten(1), matrix) and not torch.equal(matrix, kernel.flatten(1))


def test_zero_gradients_only_decay():
    found = trained(torch.ones(3, 4), torch.zeros(25, 3, 4), weight_decay=0.5)
    torch.testing.assert_close(found, torch.full((3, 4), 0.95**24))


def test_it_knows_its_memory_and_counts_steps_for_each_matrix():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 7), nn.Linear(7, 4), nn.Linear(4, 2))
    optimizer, sizes = Soap(split_for_muon(model), max_side=5), []
    for step in range(3):
        model(torch.randn(5, 2)).sum().backward()
        model[2].weight.grad = None if step else model[2].weight.grad
        optimizer.step()
    assert [optimizer.state[layer.weight]["steps"] for layer in model[1:3]] == [2, 0]
    map_tensors(optimizer.state_dict(), lambda _, tensor: sizes.append(tensor.nbytes * (tensor.ndim > 0)))
    assert optimizer.memory_bytes() == sum(sizes)


def test_a_failed_decomposition_is_repeated_in_float64_or_keeps_the_old_basis(monkeypatch, caplog):
    torch.manual_seed(0)
    gradients, eigh, qr = torch.randn(8, 4, 4), torch.linalg.eigh, torch.linalg.qr
    never_refreshed = trained(torch.zeros(4, 4), gradients, every=100)

    def only_in_float64(matrix):
        if matrix.dtype != torch.float64:
            raise torch.linalg.LinAlgError
        return eigh(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", only_in_float64)
    monkeypatch.setattr(torch.linalg, "qr", lambda matrix: qr(matrix * torch.nan))
    monkeypatch.setattr(logging.getLogger("common"), "propagate", True)
    torch.testing.assert_close(trained(torch.zeros(4, 4), gradients), never_refreshed, atol=1e-4, rtol=0)
    assert caplog.text.count("not finite") == 1


def ranks_with_other_bases():
    with join_world(detect_launch(), torch.device("cpu")) as world:
        if world.rank == 1:  # as right as the others', since the factors have a low rank or equal eigenvalues
            eigh, qr = torch.linalg.eigh, torch.linalg.qr
            torch.linalg.eigh = lambda matrix: eigh(matrix + 1e-6 * torch.linspace(0, 1, len(matrix)).diag())
            torch.linalg.qr = lambda matrix: qr(matrix + 1e-6)
        for group, are_equal in (("all", True), (None, False)):
            torch.manual_seed(0)
            weights = [nn.Parameter(torch.zeros(8, 32)) for _ in range(4)]
            optimizer = Soap([{"params": weights, "muon": True}], every=3, group=group)
            for _ in range(8):
                for weight in weights:
                    weight.grad = torch.randn(8, 32)
                optimizer.step()
            first, *others = world.gather(torch.stack(weights).detach())
            assert all(torch.equal(first, other) for other in others) == are_equal


def test_ranks_stay_bit_equal_although_their_libraries_choose_other_bases():
    Job(ranks_with_other_bases, [], 3).succeed()
