"""Local SGD, SlowMo and DiLoCo, against worked numbers, torch's optimizers and a simulation."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from common.base.distributed import data_parallel
from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.cli.sync import SYNCS
from common.sync.gossip import Graph, Topology
from common.sync.local import LocalSteps
from tests.helpers import train, weights
from tests.sync.test_gossip import DECAY, MOMENTUM, SIZE, target
from tests.sync.test_topologies import mixing_matrix
from tests.testbed.jobs import Job

STEPS, ROUND = 11, 3


def vector(value, size=SIZE):
    model = nn.Linear(1, size, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def worked_example():
    with join_world(detect_launch(), torch.device("cpu")) as world:
        for rule, expected in {"local": (0.7, 0.4), "slowmo": (0.7, 0.25), "diloco": (0.601, 0.0319)}.items():
            options = {name: value for name, value in SYNCS[rule].defaults.items() if name != "local_steps"}
            sync = LocalSteps(model := vector(1.0, 1), rule, 1, **options)
            for step, value in enumerate(expected):
                sync.before_update()
                model.weight.data -= (0.2, 0.4)[world.rank]
                sync.after_update(step, 0.1)
                assert model.weight.item() == pytest.approx(value, abs=1e-6)


def test_two_rounds_at_the_defaults():
    Job(worked_example, [], 2).succeed()


def test_dilocos_rule_is_nesterov_sgd():
    sync = LocalSteps(model := vector(1.0), "diloco", 1, 0.7, 0.9)
    optimizer = torch.optim.SGD((twin := vector(1.0)).parameters(), 0.7, 0.9, nesterov=True)
    for step in range(8):
        twin.weight.grad = torch.tensor(target(0, step)).float()[:, None]
        optimizer.step()
        sync.before_update()
        model.weight.data -= twin.weight.grad
        sync.after_update(step, 1.0)
        torch.testing.assert_close(model.weight, twin.weight)


def test_slowmo_skips_a_round_whose_rates_are_0():
    sync = LocalSteps(model := vector(1.0), "slowmo", 1, 1.0, 0.5)
    sync.after_update(0, 0.0)
    assert model.weight.eq(1).all()


def rate(step):
    return 0.02 * (1 + step)


def simulate(ranks, rule, eta, beta, graph=None, overlap=False, group_size=1):
    """Each step's models in float64. The loss is half the squared distance to a target."""
    agents = ranks // group_size
    state = np.hstack([np.zeros((agents, SIZE)), np.ones((agents, 1))])  # x, then w
    inner, outer, anchor, in_flight = np.zeros((agents, SIZE)), np.zeros(SIZE), np.zeros(SIZE), 0
    for step in range(STEPS):
        targets = np.array([target(rank, step) for rank in range(ranks)]).reshape(agents, group_size, SIZE).mean(1)
        inner = MOMENTUM * inner + (1 + DECAY) * state[:, :-1] / state[:, -1:] - targets
        state[:, :-1] -= rate(step) * inner
        if graph is not None:
            matrix, state = mixing_matrix(Topology(graph, agents, 1, False), step), state + in_flight
            kept = np.diag(np.diag(matrix))
            state, in_flight = (kept @ state, (matrix - kept) @ state) if overlap else (matrix @ state, 0)
        if (step + 1) % ROUND == 0:
            total, gamma = (state + in_flight).sum(0), np.mean([rate(step - back) for back in range(ROUND)])
            change = anchor - total[:-1] / total[-1]
            outer = beta * outer + (change / gamma if rule == "slowmo" else change)
            moves = {"local": change, "slowmo": eta * gamma * outer, "diloco": eta * (change + beta * outer)}
            anchor = anchor - moves[rule]
            state, in_flight = np.tile([*anchor, 1], (agents, 1)), 0
        yield state[:, :-1] / state[:, -1:]


def follow_the_simulation():
    cases = [("local", 1, 0, {}), ("slowmo", 0.9, 0.5, {}), ("diloco", 0.7, 0.9, {})]
    cases += [("slowmo", 1, 0.5, {"graph": Graph.RING, "overlap": overlap}) for overlap in (False, True)]
    with join_world(detect_launch(), torch.device("cpu")) as world:
        dice, group_size = random.Random(world.rank), 2 if world.size == 4 else 1

        def trained(rule, eta, beta, options, pause=0.0, tolerance=1e-5, **more):
            sync = LocalSteps(model := vector(0.0), rule, ROUND, eta, beta, group_size=group_size, **options, **more)
            wrapped = data_parallel(model, world, group=sync.group) if sync.group else model
            optimizer = torch.optim.SGD(model.parameters(), 0, MOMENTUM, weight_decay=DECAY)
            for step, models in enumerate(simulate(world.size, rule, eta, beta, group_size=group_size, **options)):
                time.sleep(pause * dice.random() * (world.rank == 1))
                optimizer.param_groups[0]["lr"] = rate(step)
                ((wrapped(torch.ones(1)) - torch.tensor(target(world.rank, step))).square().sum() / 2).backward()
                sync.before_update()
                optimizer.step()
                optimizer.zero_grad()
                sync.after_update(step, rate(step))
                np.testing.assert_allclose(model.weight.detach()[:, 0], models[sync.agent], atol=tolerance)
                if pause:
                    sync.average(), sync.state_dict()
            return model.weight

        for case in cases:
            assert torch.equal(trained(*case), trained(*case, pause=0.01))
            assert not torch.equal(trained(*case), trained(*case, tolerance=0.03, message_dtype=torch.bfloat16))


@pytest.mark.parametrize("ranks", [3, 4])
def test_each_rule_follows_a_simulation_whatever_a_slow_rank_or_a_save_does(ranks):
    Job(follow_the_simulation, [], ranks).succeed()


def test_the_rules_meet_ddp_and_each_other(images, tmp_path):
    def final(flags):
        # Equal shares of every batch, since local steps do not weigh the ranks by their samples.
        same = ["-a", "tiny_groupnorm", "--iters", 4, "--warmup-epochs", 0, "--lr", 0.1]
        train(images, tmp_path / flags, *same, *flags.split(), ranks=2)
        return weights(tmp_path / flags)

    torch.testing.assert_close(final("--sync local --local-steps 1"), final("--sync allreduce"), atol=1e-5, rtol=0)
    local = final("--sync local")
    for flags in ("--sync slowmo --graph-type -1", "--sync diloco"):
        other = final(f"{flags} --local-steps 3 --outer-lr 1 --outer-momentum 0")
        torch.testing.assert_close(other, local, atol=1e-5, rtol=0)
    assert any((local[name] - value).abs().max() > 1e-4 for name, value in final("--sync allreduce").items())
