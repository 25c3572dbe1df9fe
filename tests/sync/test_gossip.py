"""The gossip object in a loop of one's own, on real processes."""

import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.base.distributed import data_parallel
from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.sync.gossip import Gossip, Graph, Topology
from tests.sync.test_topologies import mixing_matrix
from tests.testbed.jobs import Job

SIZE, STEPS, LR, MOMENTUM, DECAY = 5, 9, 0.1, 0.9, 0.05


def target(rank, step):
    return np.random.RandomState(100 * step + rank).randn(SIZE)


def peers_at(step):
    return 1 if step < 4 else 2


def simulate(ranks, graph, *, overlap=False, push_sum=True, group_size=1):
    """Each step's models, by dense matrices in float64. The loss is half the squared distance to a target."""
    agents = ranks // group_size
    state = np.hstack([np.zeros((agents, SIZE)), np.ones((agents, 1))])  # x, then w
    momentum, in_flight = np.zeros((agents, SIZE)), 0
    for step in range(STEPS):
        targets = np.array([target(rank, step) for rank in range(ranks)]).reshape(agents, group_size, SIZE).mean(1)
        momentum = MOMENTUM * momentum + (1 + DECAY) * state[:, :-1] / state[:, -1:] - targets
        state[:, :-1] -= LR * momentum
        matrix = mixing_matrix(Topology(graph, agents, min(peers_at(step), agents - 1), not push_sum), step)
        kept = np.diag(np.diag(matrix))
        state = state + in_flight  # a late message is added before the next one is sent
        state, in_flight = (kept @ state, (matrix - kept) @ state) if overlap else (matrix @ state, 0)
        total = (state + in_flight).sum(0)
        yield state[:, :-1] / state[:, -1:], total[:-1] / total[-1]


def follow_the_simulation(device):
    launch = detect_launch()
    with join_world(launch, torch.device(device, launch.rank) if device == "cuda" else torch.device("cpu")) as world:
        graphs = [graph for graph in Graph if not (graph.is_bipartite and world.size % 2)]
        modes = [{"overlap": overlap, "push_sum": push} for overlap in (False, True) for push in (False, True)]
        cases = [(graph, mode) for graph in graphs for mode in modes]
        cases += [(Graph.RING, mode | {"group_size": 2}) for mode in modes if world.size == 4]
        for graph, mode in cases:
            group_size = mode.get("group_size", 1)
            most = world.size // group_size - 1
            model = nn.Linear(1, SIZE, bias=False, device=world.device)
            nn.init.zeros_(model.weight)
            gossip = Gossip(model, graph, peers=[1, min(2, most)], **mode)
            wrapped = data_parallel(model, world, group=gossip.group) if gossip.group else model
            optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=DECAY)
            for step, (models, average) in enumerate(simulate(world.size, graph, **mode)):
                output = wrapped(torch.ones(1, device=world.device))
                ((output - output.new_tensor(target(world.rank, step))).square().sum() / 2).backward()
                gossip.before_update()
                optimizer.step()
                optimizer.zero_grad()
                gossip.mix(step, min(peers_at(step), most))
                np.testing.assert_allclose(model.weight.detach().cpu()[:, 0], models[gossip.agent], atol=1e-5)
                if step % 4 == 0:
                    np.testing.assert_allclose(gossip.average()["weight"].cpu()[:, 0], average, atol=1e-5)
                    distance = np.sqrt(((models - average) ** 2).sum(1).mean())
                    assert gossip.consensus_distance() == pytest.approx(distance, abs=1e-5)


@pytest.mark.parametrize("ranks", [3, 4])
def test_every_mode_follows_a_dense_simulation(ranks):
    Job(follow_the_simulation, ["cpu"], ranks).succeed()


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_mode_follows_a_dense_simulation_over_nccl():
    Job(follow_the_simulation, ["cuda"], min(4, torch.cuda.device_count())).succeed()


def conserve():
    with join_world(detect_launch(), torch.device("cpu")) as world:
        dice = random.Random(world.rank)
        for mode in ({}, {"overlap": True}, {"staleness": 2}, {"push_sum": False}):
            for dtype in (torch.float32, torch.bfloat16):
                model = nn.Sequential(nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7)).to(memory_format=torch.channels_last)
                gossip = Gossip(model, Graph.DIRECTED_EXPONENTIAL, peers=[2], message_dtype=dtype, **mode)
                torch.manual_seed(world.rank)
                nn.init.normal_(model[0].weight)
                model[1].running_mean.fill_(world.rank)
                mean = world.sum(model[0].weight).float() / world.size
                for step in range(40):
                    time.sleep(0.01 * (dice.random() < 0.2))
                    gossip.before_update()
                    gossip.mix(step)
                    if step % 13 == 0:
                        assert gossip.totals()[1].item() == pytest.approx(world.size, abs=1e-5)
                        # Rounding to bf16 without keeping the rest would be off by a thousand times this.
                        torch.testing.assert_close(gossip.average()["0.weight"], mean, atol=2e-6, rtol=0)
                torch.testing.assert_close(model[0].weight, mean, atol=0.03, rtol=0)
                assert gossip.average()["1.running_mean"].tolist() == pytest.approx([(world.size - 1) / 2] * 7)

                twin = nn.Sequential(nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7))  # not channels-last
                twin_gossip = Gossip(twin, Graph.DIRECTED_EXPONENTIAL, peers=[2], message_dtype=dtype, **mode)
                twin_gossip.load_state_dict(gossip.state_dict())
                torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
                torch.testing.assert_close(twin_gossip.average(), gossip.average())


@pytest.mark.parametrize("ranks", [3, 4])
def test_sums_are_conserved_in_every_mode(ranks):
    Job(conserve, [], ranks).succeed()


def run_ahead():
    with join_world(detect_launch(), torch.device("cpu")) as world:
        gossip = Gossip(nn.Linear(2, 2), staleness=3)
        if world.rank == 1:
            world.barrier()  # rank 0 gets here only by taking four steps without a message
        for step in range(4):
            gossip.before_update()
            gossip.mix(step)
        if world.rank == 0:
            assert gossip._weight.item() == 0.5
            world.barrier()
        gossip.wait()

        gossip = Gossip(nn.Linear(2, 2), staleness=3, timeout=0.3)
        if world.rank == 0:
            with pytest.raises(dist.DistError, match="rank 1 has not answered"):
                for step in range(5):
                    gossip.mix(step)
            assert step == 4
        world.barrier()
        if world.rank == 1:
            gossip.mix(0)
        gossip.wait()


def test_staleness_is_bounded():
    Job(run_ahead, [], 2).succeed()


class NewMemory(TorchDispatchMode):
    """The bytes of all results that are not an operation's own inputs. torch's profiler can crash on gloo's events."""

    total = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        inputs, outputs = (
            {leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and not leaf.is_meta}
            for tree in ((args, kwargs), result)
        )
        self.total += sum(storage.nbytes() for storage in outputs - inputs)
        return result


def count_memory():
    with join_world(detect_launch(), torch.device("cpu")):
        for dtype in (torch.float32, torch.bfloat16):
            model = nn.Linear(1000, 100)
            copy = 4 * 100_100
            with NewMemory() as building:
                gossip = Gossip(model, overlap=True, peers=[2], message_dtype=dtype)
            assert 2 * copy < building.total < (1 + 3.01) * copy  # the first copy replaces the model's own
            with NewMemory() as stepping:
                for step in range(3):
                    gossip.before_update()
                    gossip.mix(step)
            assert stepping.total < 100
            gossip.wait()


def test_a_step_allocates_nothing_and_the_buffers_are_p_plus_one_copies():
    Job(count_memory, [], 3).succeed()


def only_decay():
    with join_world(detect_launch(), torch.device("cpu")):
        modes = [{}, {"overlap": True}, {"overlap": True, "peers": [2]}, {"staleness": 2}]
        for mode in [*modes, {"overlap": True, "message_dtype": torch.bfloat16}]:
            for kind in (torch.optim.SGD, torch.optim.AdamW):
                model = nn.Linear(1, 1, bias=False)
                nn.init.ones_(model.weight)
                gossip, optimizer = Gossip(model, **mode), kind(model.parameters(), 0.001, weight_decay=1)
                for step in range(100):
                    model.weight.grad = torch.zeros(1, 1)
                    gossip.before_update()
                    optimizer.step()
                    gossip.mix(step)
                assert 1 - gossip.average()["weight"].item() == pytest.approx(1 - 0.999**100, rel=0.01), mode


def test_late_messages_leave_the_weight_decay_whole():
    Job(only_decay, [], 3).succeed()


def test_a_layer_that_is_replaced_after_the_gossip_is_built_is_an_error():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    gossip = Gossip(model)
    model[1] = nn.Linear(2, 3)
    for call in (lambda: gossip.mix(0), gossip.average, gossip.state_dict):
        with pytest.raises(UserError, match=r"1\.weight, 1\.bias was replaced"):
            call()
