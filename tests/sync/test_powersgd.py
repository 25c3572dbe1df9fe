"""PowerSGD on real processes, with gradients that the tests choose."""

import random
import time
from functools import partial

import pytest
import torch
from torch import nn

from common.base.distributed import data_parallel
from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.sync.powersgd import PowerSGD
from tests.testbed.jobs import Job


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, *shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, *gradients):
        return sum((weight * gradient).sum() for weight, gradient in zip(self.weights, gradients, strict=True))


def applied(sync, step, *gradients):
    sync.module.zero_grad()
    sync.module(*gradients).backward()
    sync.after_update(step, 0.1)
    return [parameter.grad.clone() for parameter in sync.module.parameters()]


def in_a_world(check):
    with join_world(detect_launch(), torch.device("cpu")) as world:
        torch.manual_seed(world.rank)
        check(world, partial(data_parallel, world=world))


def mean(world, tensor):
    return world.sum(tensor).float() / world.size


def a_large_model_with_sleeps(world, wrap):
    model, dice = nn.Sequential(*(nn.Linear(1450, 1450) for _ in range(6))), random.Random(world.rank)
    assert sum(parameter.nbytes for parameter in model.parameters()) > 50e6
    model[2].weight.register_hook(lambda _: time.sleep(0.03 * (dice.random() < 0.3)))
    sync, optimizer = PowerSGD(model, wrap), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(25):
        time.sleep(0.03 * (dice.random() < 0.3))
        sync.module(torch.randn(1, 1450)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        sync.after_update(step, 0.1)
    sums = [parameter.detach().view(torch.int32).sum().item() for parameter in model.parameters()]
    assert world.gather(sums) == [sums] * world.size


def a_shared_rank_one_matrix(world, wrap):
    sync, matrix = PowerSGD(Given((20, 30)), wrap), torch.outer(torch.linspace(-1, 2, 20), torch.linspace(1, 2, 30))
    for step in range(6):
        gradient = matrix * torch.randn(())
        torch.testing.assert_close(applied(sync, step, gradient)[0], mean(world, gradient), atol=1e-5, rtol=0)


def nothing_is_lost(world, wrap):
    shapes = [(16, 4, 3, 3), (16,), (3, 3), (40, 25)]
    for rank in (1, 2, 4):
        sync, owed = PowerSGD(Given(*shapes), wrap, rank=rank, start=3), 0
        for step in range(20):
            gradients, sync.bytes_sent = [torch.randn(shape) for shape in shapes], 0
            true = mean(world, nn.utils.parameters_to_vector(gradients))
            missing = true - nn.utils.parameters_to_vector(applied(sync, step, *gradients))
            assert (missing.abs().max() < 1e-6) == (step < 3)
            assert sync.bytes_sent == 4 * (len(true) if step < 3 else rank * (16 + 36 + 40 + 25) + 16 + 9)
            owed += missing
        error = sync.rank_state["powersgd_error"].state_dict()["error"][0]
        torch.testing.assert_close(mean(world, error), owed, atol=1e-4, rtol=0)


def a_layer_that_starts_late(world, wrap):
    for rank in (1, 2, 4):
        sync, target = PowerSGD(Given((20, 30)), wrap, rank=rank), mean(world, torch.randn(20, 3) @ torch.randn(3, 30))
        for step in range(7):
            assert not applied(sync, step, 0 * target)[0].any()
        weight = torch.zeros(20, 30)
        for step in range(7, 47):
            weight -= 0.1 * applied(sync, step, weight - target)[0]
        assert (weight - target).norm() < 0.1 * target.norm()


def another_layout_starts_afresh(world, wrap):
    def new(memory_format):
        return PowerSGD(Given((16, 8, 3, 3)).to(memory_format=memory_format), wrap)

    old = new(torch.contiguous_format)
    for step in range(4):
        applied(old, step, torch.randn(16, 8, 3, 3))
    for memory_format in (torch.contiguous_format, torch.channels_last):
        sync = new(memory_format)
        for name, owner in (sync.shared_state | sync.rank_state).items():
            owner.load_state_dict((old.shared_state | old.rank_state)[name].state_dict())
        is_kept = memory_format == torch.contiguous_format
        assert bool(sync.hook_state.q_memory_dict) == bool(sync.hook_state.error_dict) == is_kept
    with pytest.raises(UserError, match=r"weights\.0, a scalar"):
        PowerSGD(Given(()), wrap)


@pytest.mark.parametrize(
    "check",
    [
        a_large_model_with_sleeps,
        a_shared_rank_one_matrix,
        nothing_is_lost,
        a_layer_that_starts_late,
        another_layout_starts_afresh,
    ],
)
def test_on_three_ranks(check):
    Job(in_a_world, [check], 3).succeed()
