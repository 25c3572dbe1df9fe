import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.sync.gossip import Graph, Topology


def mixing_matrix(topology, round_number):
    """Column j is where agent j's mass goes, by its sends alone."""
    matrix = np.eye(topology.agents)
    for agent in range(topology.agents):
        for target, _ in topology.partners(agent, round_number):
            matrix[target, agent] += 1
    return matrix / (1 + (topology.peers if topology.agents > 1 else 0))


def possible(graph, agents, peers, pairwise):
    try:
        return Topology(graph, agents, peers, pairwise)
    except UserError:
        return None


@pytest.mark.parametrize("graph", Graph)
def test_every_accepted_combination_conserves_and_reaches_the_average(graph):
    accepted = 0
    for agents in range(1, 34):
        for peers in range(1, agents + 1):
            for pairwise in (False, True)[: 1 + graph.is_bipartite]:
                if topology := possible(graph, agents, peers, pairwise):
                    accepted += 1
                    rounds = max(1, len(topology.offsets) // math.gcd(len(topology.offsets), peers))
                    matrices = [mixing_matrix(topology, number) for number in range(rounds)]
                    np.testing.assert_allclose([matrix.sum(axis) for matrix in matrices for axis in (0, 1)], 1)
                    cycle = np.linalg.multi_dot([*reversed(matrices), np.eye(agents)])
                    np.testing.assert_allclose(np.linalg.matrix_power(cycle, 4096), 1 / agents, atol=1e-6)
    assert accepted > 33


@given(st.sampled_from(Graph), st.integers(1, 33), st.integers(1, 8), st.booleans(), st.integers(0, 10**6))
def test_each_send_meets_its_receive_in_order(graph, agents, peers, pairwise, round_number):
    if topology := possible(graph, agents, peers, pairwise) or possible(graph, agents + agents % 2, 1, pairwise):
        partners = [topology.partners(agent, round_number) for agent in range(topology.agents)]
        for agent, messages in enumerate(partners):
            for slot, (target, source) in enumerate(messages):
                assert target != agent and partners[target][slot][1] == agent
                assert target == source or not (pairwise and graph.is_bipartite)


@pytest.mark.parametrize(
    ("graph", "peers", "offsets"),
    [
        (0, 1, [1, -1, 2, -2, 4, -4, 8, -8]),
        (1, 1, [1, -1, 3, -3, 5, -5, 9, -9]),
        (2, 1, [1, -1, 3, -3, 5, -5, 7, -7, 9, -9, 11, -11]),
        (3, 1, [1, -1, 3, -3, 5, -5, 7, -7, 9, -9, 11, -11]),
        (4, 1, [1]),
        (4, 2, [1, -1]),
        (5, 1, [1, 2, 4, 8]),
        (5, 2, [1, 2, 3, 6, 9, 18]),
    ],
)
def test_the_offsets_for_twelve_agents(graph, peers, offsets):
    assert Topology(Graph(graph), 12, peers).offsets == [offset % 12 for offset in offsets]


@pytest.mark.parametrize("rounds", range(1, 6))
def test_a_power_of_two_is_averaged_exactly(rounds):
    topology = Topology(Graph.N_PEER_EXPONENTIAL, 2**rounds)
    product = np.linalg.multi_dot([np.eye(2**rounds), *(mixing_matrix(topology, number) for number in range(rounds))])
    assert (product == 2.0**-rounds).all()


@pytest.mark.parametrize(
    ("graph", "agents", "peers", "words"),
    [
        (1, 5, 1, "even number"),
        (3, 3, 1, "even number"),
        (4, 8, 3, "at most 2"),
        (5, 4, 4, "at most 3"),
        (0, 4, 0, "not 0"),
    ],
)
def test_refusals(graph, agents, peers, words):
    with pytest.raises(UserError, match=words):
        Topology(Graph(graph), agents, peers)
