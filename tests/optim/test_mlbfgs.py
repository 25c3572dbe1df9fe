import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision import models

from common.base.errors import UserError
from common.cli.optimizers import choose_blocks
from common.optim.mlbfgs import MLBFGS, BlockMLBFGS, add_pair, apply_inverse_hessian, empty_history
from tests.testbed.two_loop import TwoLoopSlimBlock, two_loop

both_forms = pytest.mark.parametrize("form", [MLBFGS, BlockMLBFGS])
# From the authors' released optimizers, in float64.
REFERENCE = {
    MLBFGS: {
        7: [0.9531, -1.9190, 2.6957, -0.8370, 1.2870, -1.0958],
        12: [0.8695, -1.8659, 2.3449, -0.7062, 0.5935, 0.3510],
        30: [0.5326, -1.8037, 1.3258, -0.4934, -0.5765, 0.8196],
    },
    BlockMLBFGS: {
        7: [0.9576, -1.9281, 2.7090, -0.8414, 1.2950, -1.1060],
        12: [0.9088, -1.8810, 2.4546, -0.6048, 0.5474, 0.3993],
        30: [0.7716, -1.8628, 1.9976, -1.0162, 0.4867, 1.6615],
    },
}


def small_model(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)).to(dtype)


def backward(model, step, scale=lambda loss: loss):
    first = next(model.parameters())
    inputs = torch.randn(8, 2, 3, 3, generator=torch.Generator().manual_seed(step)).to(first)
    model.zero_grad()
    scale((model(inputs) - 1).square().mean()).backward()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()


@both_forms
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_authors_values(form, device):
    halves = [
        torch.tensor(half, dtype=torch.float64, device=device, requires_grad=True) for half in ([1, -2, 3], [-1, 2, -3])
    ]
    options = {"lr": 0.02, "update_freq": 4, "history": 3, "damping": 0.2}
    if form is MLBFGS:
        optimizer = MLBFGS(halves, weight_decay=0.01, grad_clip=0.5, **options)
    else:
        optimizer = BlockMLBFGS(halves, [[half] for half in halves], mmm=0.8, **options)
    for step in range(1, 31):
        x = torch.cat(halves).detach()
        halves[0].grad, halves[1].grad = (0.05 * 2 ** torch.arange(6, device=device) * x + x.sum() / 6).split(3)
        optimizer.step()
        if step in REFERENCE[form]:
            assert torch.cat(halves).tolist() == pytest.approx(REFERENCE[form][step], abs=2e-4)


@given(st.integers(1, 5), st.integers(1, 12), st.integers(2, 9), st.integers(0, 1000))
def test_the_compact_form_equals_the_two_loop_recursion_and_dense_bfgs(capacity, count, size, seed):
    torch.manual_seed(seed)
    vector, identity = torch.randn(size, dtype=torch.float64), torch.eye(size, dtype=torch.float64)
    state, pairs = empty_history(capacity, vector), []
    for _ in range(count):
        s = torch.randn_like(vector)
        y = s * (0.1 + torch.rand_like(s))
        add_pair(state, s, y)
        pairs = [*pairs, (s, y, 1 / (s @ y))][-capacity:]
    dense = identity * (s @ y) / (y @ y)
    for s, y, rho in pairs:
        shear = identity - rho * torch.outer(s, y)
        dense = shear @ dense @ shear.T + rho * torch.outer(s, s)
    apply_inverse_hessian(state, compact := vector.clone())
    torch.testing.assert_close(compact, dense @ vector)
    torch.testing.assert_close(compact, two_loop(pairs, vector))


def test_the_benchmarks_baseline_takes_the_same_steps():
    ours, theirs = small_model(torch.float64), small_model(torch.float64)
    blocks = [ours[0].parameters(), ours[3].parameters()]
    train(ours, BlockMLBFGS(ours.parameters(), blocks, 0.01, weight_decay=1e-4, update_freq=2, history=3), range(14))
    train(theirs, TwoLoopSlimBlock([theirs[0].parameters(), theirs[3].parameters()], 0.01, 2, 3), range(14))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@both_forms
def test_until_the_first_pair_it_is_torchs_sgd_with_groups_and_a_scheduler(form):
    results = []
    for build in (lambda groups, **options: form(groups, update_freq=4, **options), torch.optim.SGD):
        model = small_model()
        groups = [
            {"params": model[0].parameters(), "lr": 0.2, "momentum": 0.5},
            {"params": model[3].parameters(), "weight_decay": 0},
        ]
        optimizer = build(groups, lr=0.05, momentum=0.9, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for step in range(7):
            train(model, optimizer, [step])
            scheduler.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


@both_forms
def test_its_state_dict_is_complete_and_within_the_memory_bound(form):
    model = small_model()
    optimizer = form(model.parameters(), lr=0.01, update_freq=2, history=3)
    train(model, optimizer, range(11))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    resumed = form(twin.parameters(), lr=0.5, update_freq=7, history=3)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(model, optimizer, range(11, 20))
    train(twin, resumed, range(11, 20))
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)

    one_copy = sum(parameter.nbytes for parameter in model.parameters())
    large = [
        value for state in optimizer.state.values() for name, value in state.items() if name not in ("gram", "middle")
    ]
    held = sum(value.nbytes for value in large if torch.is_tensor(value))
    assert held + one_copy == optimizer.memory_bytes() <= (2 * 3 + 7) * one_copy


@both_forms
def test_grad_scaler_skips_an_overflow_and_changes_nothing_else(form):
    plain, scaled, scaler = small_model(), small_model(), torch.amp.GradScaler("cpu", 1024)
    train(plain, form(plain.parameters(), lr=0.01, update_freq=2), range(9))
    optimizer = form(scaled.parameters(), lr=0.01, update_freq=2)
    for step in [*range(5), None, *range(5, 9)]:
        backward(scaled, step or 0, lambda loss, step=step: scaler.scale(loss * (torch.inf if step is None else 1)))
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), rtol=0, atol=0)


@both_forms
def test_zero_pairs_frozen_and_unused_parameters(form):
    used, unused, frozen = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2)), torch.ones(2)
    optimizer = form([unused, used, frozen], update_freq=1, mm_p=0, mm_g=0)
    for gradient in (0, 0, 0, 1, 2, 0, 0):
        used.grad = torch.full((3,), float(gradient))
        optimizer.step()
    assert used.isfinite().all() and (used < 1).all()
    assert unused.tolist() == frozen.tolist() == [1, 1]


@pytest.mark.cuda
@both_forms
def test_a_step_between_pairs_does_not_wait_for_the_gpu(form):
    model = small_model().cuda()
    optimizer = form(model.parameters(), lr=0.01, update_freq=3)
    train(model, optimizer, range(10))
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.diagnostics()["direction_norm"] > 0


def test_blocks():
    with torch.device("meta"):
        resnet = models.resnet18()

    def sizes(model, patterns=None):
        return [len(block) for block in choose_blocks(model, patterns)]

    assert sizes(resnet) == [12, 15, 15, 15]
    assert sizes(resnet, ["layer4.*", "fc"]) == [9, 6, 2]
    assert sizes(small_model()) == [4]
    with pytest.raises(UserError, match=r"stage1 names no module.*layer1"):
        choose_blocks(resnet, ["stage1"])
    with pytest.raises(ValueError, match="no other block"):
        BlockMLBFGS(resnet.parameters(), [resnet.fc.parameters(), resnet.fc.parameters()])


@pytest.mark.parametrize("kind", [MLBFGS, BlockMLBFGS])
def test_the_memory_format_may_change_at_a_resume_and_the_vectors_follow_it(kind):
    def train(formats):
        torch.manual_seed(0)
        model, state = torch.nn.Conv2d(3, 4, 3).double(), None
        for memory_format in formats:
            optimizer = kind(model.to(memory_format=memory_format).parameters(), update_freq=2, history=2)
            if state:
                optimizer.load_state_dict(state)
            for _ in range(5):
                optimizer.zero_grad()
                (model(torch.randn(2, 3, 5, 5, dtype=torch.float64)) - 1).square().mean().backward()
                optimizer.step()
            state = optimizer.state_dict()
        return model.weight, state["state"][0]

    plain, last = torch.contiguous_format, torch.channels_last
    expected, expected_state = train([plain] * 4)
    weight, state = train([plain, last, plain, last])
    torch.testing.assert_close(weight, expected)
    assert state["pairs"] > 2  # and they lie like the weight, which keeps torch's foreach functions on their fast path
    torch.testing.assert_close(
        state["mean_x"][:108].view(4, 3, 3, 3).permute(0, 3, 1, 2).flatten(), expected_state["mean_x"][:108]
    )
