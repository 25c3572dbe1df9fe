import copy
import logging
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from common.models.zoo import deit_tiny
from common.optim.kfac import KFAC
from tests.testbed.jobs import Job

DAMPING, LR = 0.03, 0.1


def network(inplace=True):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(inplace), nn.Conv2d(4, 3, 2, bias=False), nn.ReLU(inplace)),
        *(nn.Flatten(2), nn.Linear(9, 5), nn.ReLU(inplace), nn.Flatten(), nn.Linear(15, 3)),
    )


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(16, 2, 4, 4, generator=generator), torch.randint(3, (16,), generator=generator)


def train(model, kfac, steps, rows=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for step in steps:
        inputs, labels = batch(step)
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        kfac.step(LR)
        optimizer.step()
        optimizer.zero_grad()


def gradient_matrix(layer):
    return torch.cat([p.grad.reshape(len(p), -1) for p in layer.parameters()], dim=1).double()


def patches(layer, inputs):
    """By a convolution whose filters each pick one input."""
    if isinstance(layer, nn.Linear):
        return inputs
    picker = copy.deepcopy(layer)
    picker.weight, picker.bias = (
        nn.Parameter(torch.eye(layer.weight[0].numel()).view(-1, *layer.weight.shape[1:]).to(inputs)),
        None,
    )
    return picker(inputs).detach().movedim(1, -1).flatten(0, 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("use_inverse", [False, True])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(5, 3), (5,)),
        (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (2, 6, 5)),
        (lambda: nn.Conv2d(2, 3, 3, padding="same", padding_mode="reflect", bias=False), (2, 4, 4)),
    ],
)
def test_it_equals_a_dense_kronecker_solve(build, shape, use_inverse, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    layer = build().to(device)
    factors = []
    for inputs in (batches := torch.randn(2, 7, *shape, device=device)):
        rows = patches(layer, inputs).double()
        rows = rows if layer.bias is None else nn.functional.pad(rows, (0, 1), value=1)
        own_gradients = (
            layer(inputs).detach().cos().movedim(1, -1).flatten(0, -2).double()
        )  # of each sample's sum of sines
        factors.append((rows.T @ rows / len(rows), own_gradients.T @ own_gradients / 7))
    a, g = (
        0.04 * torch.eye(len(first), device=device) + 0.16 * first + 0.8 * second
        for first, second in zip(*factors, strict=True)
    )

    options = {"factor_every": 1, "decompose_every": 1, "stat_decay": 0.2, "patch_share": 1, "use_inverse": use_inverse}
    kfac = KFAC(layer, damping=DAMPING, kl_clip=1e-4, **options)
    for inputs in batches:
        layer.zero_grad()
        (layer(inputs).sin().sum() / 7).backward()
        gradient = gradient_matrix(layer).flatten()
        kfac.step(LR)

    def damped(matrix, damping):
        return matrix + damping * torch.eye(len(matrix), device=device)

    fisher = (
        torch.kron(damped(g, DAMPING**0.5), damped(a, DAMPING**0.5))
        if use_inverse
        else damped(torch.kron(g, a), DAMPING)
    )
    solved = torch.linalg.solve(fisher, gradient)
    scale = (1e-4 / (LR**2 * solved @ gradient)).sqrt()
    assert scale < 1
    torch.testing.assert_close(gradient_matrix(layer).flatten(), scale * solved, rtol=1e-3, atol=1e-5)


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 0.125, 0.3]))
def test_a_share_of_the_patches_gives_the_covariance_of_all_on_average(height, width, share):
    torch.manual_seed(0)
    module, inputs = nn.Conv2d(1, 2, 3, padding=1, bias=False), torch.rand(2, 1, height, width)
    (layer,), rows, updates = KFAC(module).layers, patches(module, inputs), 300
    for update in range(updates):
        layer.add_inputs(inputs, share, update)
    assert layer.sums[2][0] == updates * 2 * max(1, math.ceil(share * height * width))
    torch.testing.assert_close(layer.sums[0] / layer.sums[2][0], rows.T @ rows / len(rows), rtol=0, atol=0.015)


def make_kfac(model, **options):
    return KFAC(model, damping=DAMPING, factor_every=2, decompose_every=4, kl_clip=0.01, **options)


def train_on_ranks(folder):
    dist.init_process_group("gloo")
    rows = slice(dist.get_rank(), None, dist.get_world_size())
    results = {}
    for fraction in (1, 0.5, 0):
        model = network()
        wrapped, kfac = nn.parallel.DistributedDataParallel(model), make_kfac(model, holder_fraction=fraction)
        train(wrapped, kfac, range(6), rows)
        middle = copy.deepcopy((model.state_dict(), kfac.state_dict()))
        train(wrapped, kfac, range(6, 10), rows)
        results[fraction] = (middle, model.state_dict(), [bool(layer.decomposition) for layer in kfac.layers])
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_communication_method_equals_one_process_with_the_whole_batch(tmp_path, ranks):
    Job(train_on_ranks, [tmp_path], ranks).succeed()
    train(alone := network(), make_kfac(alone), range(10))
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    for fraction, holders in ((1, ranks), (0.5, ranks // 2), (0, 1)):
        for result in results:
            torch.testing.assert_close(result[fraction][1], results[0][1][1], rtol=0, atol=0)
        torch.testing.assert_close(results[0][fraction][1], alone.state_dict(), rtol=1e-3, atol=1e-4)
        assert torch.tensor([result[fraction][2] for result in results]).sum(dim=0).tolist() == [holders] * 4

        resumed = network()
        kfac = make_kfac(resumed)
        for owner, state in zip((resumed, kfac), results[0][fraction][0], strict=True):
            owner.load_state_dict(state)
        train(resumed, kfac, range(6, 10))
        torch.testing.assert_close(resumed.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-4)


def test_in_place_activations_change_nothing():
    for model in (models := [network(inplace=True), network(inplace=False)]):
        train(model, make_kfac(model), range(3))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_accumulation_loss_scaling_and_an_overflow_change_nothing():
    train(plain := network(), make_kfac(plain), range(1))
    model, scaler = network(), torch.amp.GradScaler("cpu", 1024)
    kfac, optimizer = make_kfac(model, grad_scaler=scaler), torch.optim.SGD(model.parameters(), LR)
    kfac.loss_weight = 0.5
    for poison in (torch.inf, 1):
        for inputs, labels in zip(*(tensor.chunk(2) for tensor in batch(0)), strict=True):
            scaler.scale(poison * 0.5 * nn.functional.cross_entropy(model(inputs), labels)).backward()
        scaler.unscale_(optimizer)
        kfac.step(LR)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)


def test_a_failed_decomposition_keeps_the_previous_one(caplog):
    model = network()
    train(model, kfac := make_kfac(model), range(4))
    before = copy.deepcopy([layer.decomposition for layer in kfac.layers])
    kfac.layers[0].factors[0].fill_(torch.nan)
    train(model, kfac, [4])
    assert "decomposition of 0 failed, so it keeps the previous one" in caplog.text
    unchanged = [torch.equal(old[0], layer.decomposition[0]) for old, layer in zip(before, kfac.layers, strict=True)]
    assert unchanged == [True, False, False, False]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_skipped_layers_and_layers_without_statistics(caplog):
    caplog.set_level(logging.INFO, "common")
    model = deit_tiny(3, 8)
    nn.init.normal_(model.heads.head.weight)
    kfac = KFAC(model, skip=["conv2d", "*_layer_[1-9]*", "embedding"])
    model(torch.randn(2, 3, 8, 8)).square().mean().backward()
    before = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
    kfac.step(LR)
    changed = {name.rpartition(".")[0] for name, p in model.named_parameters() if not torch.equal(p.grad, before[name])}
    assert changed == {"encoder.layers.encoder_layer_0.mlp.0", "encoder.layers.encoder_layer_0.mlp.3", "heads.head"}
    assert "as they are: encoder.layers.encoder_layer_0.self_attention.out_proj" in caplog.text
    assert "'embedding', but no layer" in caplog.text
