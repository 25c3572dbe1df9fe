"""Who sends to whom in each round of gossip."""

from dataclasses import dataclass
from enum import IntEnum

from common.base.errors import UserError


class Graph(IntEnum):
    DIRECTED_EXPONENTIAL = 0
    BIPARTITE_EXPONENTIAL = 1
    DIRECTED_LINEAR = 2
    BIPARTITE_LINEAR = 3
    RING = 4
    N_PEER_EXPONENTIAL = 5

    @property
    def is_bipartite(self) -> bool:
        return self in (Graph.BIPARTITE_EXPONENTIAL, Graph.BIPARTITE_LINEAR)


@dataclass(frozen=True)
class Topology:
    """A cycle of offsets between agents, of which each round takes the next `peers`.

    With `pairwise`, agents of a bipartite graph send to the ones that they receive from.
    """

    graph: Graph
    agents: int
    peers: int = 1
    pairwise: bool = False

    def __post_init__(self) -> None:
        if self.agents == 1:  # it trains alone, on any graph
            return
        name = f"Graph {self.graph.value} ({self.graph.name.lower().replace('_', ' ')})"
        if self.graph.is_bipartite and self.agents % 2:
            raise UserError(f"{name} needs an even number of agents, and there are {self.agents}. Use graph 0 or 5.")
        most = len(set(self.offsets))
        if not 1 <= self.peers <= most:
            raise UserError(
                f"{name} gives each of {self.agents} agents at most {most} peer(s), not {self.peers}. Use fewer."
            )

    @property
    def offsets(self) -> list[int]:
        agents, base = self.agents, self.peers + 1
        exponents = range(agents.bit_length())
        if self.graph == Graph.N_PEER_EXPONENTIAL:
            cycle = [
                multiple * base**i for i in exponents if base**i < agents for multiple in range(1, min(base, agents))
            ]
        elif self.graph == Graph.RING:
            cycle = [1, -1][: self.peers]
        else:
            distances = {
                Graph.DIRECTED_EXPONENTIAL: [2**i for i in exponents],
                Graph.BIPARTITE_EXPONENTIAL: [1, *(1 + 2**i for i in exponents[1:])],
            }.get(self.graph, range(1, agents, 2))
            cycle = [sign * distance for distance in distances if distance < agents for sign in (1, -1)]
        return [offset % agents for offset in cycle if offset % agents]

    def partners(self, agent: int, round_number: int) -> list[tuple[int, int]]:
        """The agent to send to and the one to receive from, for each message of a round."""
        cycle = self.offsets
        offsets = [cycle[(round_number * self.peers + slot) % len(cycle)] for slot in range(self.peers) if cycle]
        if self.pairwise and self.graph.is_bipartite:
            direction = -1 if agent % 2 else 1
            return [((agent + direction * offset) % self.agents,) * 2 for offset in offsets]
        return [((agent + offset) % self.agents, (agent - offset) % self.agents) for offset in offsets]
