"""Stochastic Gradient Push for Distributed Deep Learning (Assran, Loizou, Ballas and Rabbat, ICML 2019), and D-PSGD.

An all-reduce makes every rank wait for the slowest. Here each agent steps on its own gradient, and then sends a share
of its parameters x and of a weight w to a few peers. Its model is z = x / w, which tends to the mean of all agents.
The model's own parameters hold z, so the optimizer sees and decays z, and its change is then added to x.

    gossip = Gossip(model, overlap=True)        # after model.to(device), in place of DDP
    for step, batch in enumerate(batches):
        loss(model, batch).backward()
        gossip.before_update()
        optimizer.step()
        gossip.mix(step)
    weights = gossip.average()
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import collective_timeout
from common.base.errors import UserError, first_few
from common.sync.base import Sync, mean_over_ranks

# In elements. Each parameter starts on a multiple of it, for the sake of vectorised kernels, and the
# first such block of every flat buffer holds w.
ALIGNMENT = 64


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


class Gossip(Sync):
    """All ranks of the default process group create one, and make the same calls on it.

    graph: who sends to whom. With None the agents never mix.
    overlap: a message travels during the next step, and is added at the end of that.
    staleness: an agent sends every `staleness + 1` steps, and adds a message once it has come, waiting for
        it only when the next send is due. Results then depend on timing.
    push_sum: False is D-PSGD. Agents of a bipartite graph exchange in pairs, and w stays 1 unless messages are late.
    peers: how many agents each one sends to in a round. Give all the numbers that `mix` will be asked for.
    peer_epochs: the epoch from which on `after_update` uses each of those numbers.
    group_size: so many neighbouring ranks form one agent. Set `self.module` to the model in DDP over `self.group`.
    timeout: the seconds to wait for a message over gloo. Over NCCL, messages go by the default group's own.
    """

    is_replicated = False

    def __init__(
        self,
        model: nn.Module,
        graph: Graph | None = Graph.N_PEER_EXPONENTIAL,
        *,
        overlap: bool = False,
        staleness: int = 0,
        push_sum: bool = True,
        peers: Sequence[int] = (1,),
        group_size: int = 1,
        message_dtype: torch.dtype = torch.float32,
        timeout: float = 300,
        peer_epochs: Sequence[int] = (0,),
    ) -> None:
        super().__init__(model)
        rank, self._ranks = self.world.rank, self.world.size
        if self._ranks % group_size:
            raise UserError(f"{self._ranks} ranks do not split into groups of {group_size}. Choose a divisor.")
        self.agent, self.agents = rank // group_size, self._ranks // group_size
        if group_size > 1:
            self.group = dist.new_subgroups(group_size, timeout=collective_timeout(dist.get_backend(), timeout))[0]
        self._topologies = {
            count: Topology(Graph(graph), self.agents, count, pairwise=not push_sum)
            for count in peers
            if graph is not None
        }
        self.rank_state = {"gossip": self}
        self._group_size, self._timeout = group_size, timeout
        self._is_late, self._period = overlap or staleness > 0, staleness + 1
        self._uses_weight = graph is not None and (push_sum or self._is_late)
        self._is_leader = rank % group_size == 0  # only one rank of a group uses the network between groups

        self._flat = _flatten(model)
        self._weight, self._values = self._flat[:1], self._flat[ALIGNMENT:]
        if self._ranks > 1:
            dist.broadcast(self._flat, src=0)
        # gloo sends only from host memory.
        wire = self._flat.device if self._ranks > 1 and "nccl" in dist.get_backend() else torch.device("cpu")
        boxes = 1 + max(peers) if self._is_leader and self.agents > 1 and self._topologies else 0
        self._boxes = [torch.zeros_like(self._flat, dtype=message_dtype, device=wire) for _ in range(boxes)]
        # Arithmetic between two types or devices would allocate a copy each time.
        is_converted = boxes and (message_dtype, wire) != (self._flat.dtype, self._flat.device)
        self._scratch = torch.zeros_like(self._flat) if is_converted else None
        # Late messages keep w below 1, and x apart from z. The gap between them waits here during an update.
        self._gap = None
        if boxes and self._is_late:
            unused = self._scratch if is_converted else torch.zeros_like(self._flat) if staleness else self._boxes[0]
            assert unused is not None
            self._gap = unused[ALIGNMENT:]
        self._gap_is_in_outbox = self._gap is not None and not (is_converted or staleness)
        self._is_updating = False
        self._exchange: Exchange | None = None
        self._unread = 0  # messages, received or on their way, that are not yet added
        self._peers_from = dict(zip(peer_epochs, peers, strict=False))
        self.peers = peers[0] if len(peer_epochs) == 1 else None
        self.last_step: int | None = None  # that was mixed in this launch

    def begin_epoch(self, epoch: int) -> None:
        self.peers = self._peers_from[max(first for first in self._peers_from if first <= epoch)]

    def before_update(self) -> None:
        """Call this, then the optimizer, and then `mix` or `after_update`."""
        if self._gap is not None:
            if self._gap_is_in_outbox:
                self.wait()
            torch.mul(self._values, self._weight - 1, out=self._gap)
        elif self._uses_weight and not self._is_late:  # w is 1 here, but for rounding
            self._values.mul_(self._weight)
        self._is_updating = True

    def after_update(self, global_step: int, lr: float) -> None:
        if self.peers is None:
            raise UserError("The number of peers changes by epoch. Call sync.begin_epoch(epoch) before its steps.")
        self.mix(global_step, self.peers)

    def mix(self, step: int, peers: int | None = None) -> None:
        """Exchange shares of (x, w), and leave the new z in the parameters. `step` counts from the run's start."""
        if self.last_step is None:
            self._require_same_layers()
        if self._gap is not None and self._is_updating:
            self._values.add_(self._gap)
        self.last_step, self._is_updating = step, False
        if self._boxes:
            round_number, phase = divmod(step, self._period)
            if phase == 0:
                topology = self._topologies[peers] if peers else next(iter(self._topologies.values()))
                self._send(topology.partners(self.agent, round_number))
            if not self._is_late or (phase > 0 and (self._exchange is None or self._exchange.is_done)):
                self._add_inboxes()
        if self._uses_weight:
            self._values.div_(self._weight)
        else:
            self._weight.fill_(1)
        if self.group is not None and self._topologies:
            dist.broadcast(self._flat, src=self.agent * self._group_size, group=self.group)

    def wait(self) -> None:
        """Let the messages in flight arrive, without adding them. Call it before the process group ends."""
        if self._exchange:
            self._exchange.wait()
            self._exchange = None

    def totals(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The sums of x, as a flat vector, and of w, over all agents and all messages in flight."""
        total = self._own_share()
        if self._ranks > 1:
            dist.all_reduce(total)
        return total[ALIGNMENT:], total[0]

    def average(self) -> dict[str, torch.Tensor]:
        """The state_dict of the model Σx / Σw, with its buffers averaged too. The agents are not disturbed."""
        values, weight = self.totals()
        values /= weight
        state = self.model.state_dict()
        mixed = [name for name, tensor in state.items() if self._holds(tensor)]
        for name in mixed:
            state[name] = values.as_strided(state[name].shape, state[name].stride(), state[name].storage_offset())
        frozen = [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad]
        return mean_over_ranks(state, except_for={*mixed, *frozen})  # a mean of equals would round them

    def consensus_distance(self) -> float:
        """The root mean square, over the agents, of the Euclidean distance from z to the averaged model."""
        values, weight = self.totals()
        squared = values.div_(weight).sub_(self._values).square_().sum() / self._ranks
        if self._ranks > 1:
            dist.all_reduce(squared)
        return float(squared.sqrt())

    def state_dict(self) -> dict[str, Any]:
        """This rank's own: z, w, the model's buffers, and the messages that it has not yet added."""
        self._require_same_layers()
        self.wait()
        buffers = {name: tensor for name, tensor in self.model.state_dict().items() if not self._holds(tensor)}
        layout = [parameter.stride() for parameter in self.model.parameters()]
        return {"flat": self._flat, "layout": layout, "buffers": buffers, "inboxes": self._boxes[1 : 1 + self._unread]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.wait()
        self._unread = len(state["inboxes"])
        for target, saved in zip([self._flat, *self._boxes[1:]], [state["flat"], *state["inboxes"]], strict=False):
            target[:ALIGNMENT] = saved[:ALIGNMENT]
            # Channels-last may have been switched since, which changes the order within a parameter.
            for parameter, strides in zip(self.model.parameters(), state["layout"], strict=True):
                shape, offset = parameter.shape, parameter.storage_offset()
                if self._holds(parameter):
                    target.as_strided(shape, parameter.stride(), offset).copy_(saved.as_strided(shape, strides, offset))
        self.model.load_state_dict(state["buffers"], strict=False)

    def _own_share(self) -> torch.Tensor:
        """A copy of this agent's w and x, with the messages that it has not yet added. Only its leader has it."""
        self._require_same_layers()
        self.wait()
        share = self._flat * self._weight if self._is_leader else torch.zeros_like(self._flat)
        share[:1] = self._weight if self._is_leader else 0
        for inbox in self._boxes[1 : 1 + self._unread]:
            share += self._unpack(inbox)
        return share

    def _holds(self, tensor: Any) -> bool:
        """A state_dict may also have a module's extra state, of any type."""
        return torch.is_tensor(tensor) and tensor.untyped_storage().data_ptr() == self._flat.data_ptr()

    def _require_same_layers(self) -> None:
        if loose := [name for name, p in self.model.named_parameters() if p.requires_grad and not self._holds(p)]:
            raise UserError(
                f"{first_few(loose, 3)} was replaced, moved or unfrozen after the sync was built, so it would never "
                "be mixed. Finish the model first, or build the sync and the optimizer again."
            )

    def _send(self, partners: list[tuple[int, int]]) -> None:
        # The round before must be done with the boxes anyway. Adding it first passes its news on a round sooner.
        self._add_inboxes()
        outbox, count = self._boxes[0], len(partners)
        if self._scratch is None:
            torch.mul(self._flat, 1 / (count + 1), out=outbox)
        else:
            torch.mul(self._flat, 1 / (count + 1), out=self._scratch)
            outbox.copy_(self._scratch)
            outbox[:2].view(torch.float32)[:1].copy_(self._scratch[:1])  # w always travels in fp32
        # What stays is what is not sent, so that rounding in the message changes no sum.
        self._flat.sub_(self._unpack(outbox), alpha=count)
        targets, sources = ([agent * self._group_size for agent in side] for side in zip(*partners, strict=True))
        self._exchange = Exchange(outbox, targets, self._boxes[1 : 1 + count], sources, self._timeout)
        self._unread = count
        self.bytes_sent += count * outbox.nbytes

    def _add_inboxes(self) -> None:
        self.wait()
        for inbox in self._boxes[1 : 1 + self._unread]:
            self._flat.add_(self._unpack(inbox))
        self._unread = 0

    def _unpack(self, box: torch.Tensor) -> torch.Tensor:
        """A message in fp32 on the model's device. It is valid until the next call."""
        if self._scratch is None:
            return box
        self._scratch.copy_(box)
        self._scratch[:ALIGNMENT].zero_()
        self._scratch[:1].copy_(box[:2].view(torch.float32)[:1])
        return self._scratch


def _flatten(model: nn.Module) -> torch.Tensor:
    """Move the trainable parameters into one buffer, each in its own memory format, with w = 1 in front."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if {parameter.dtype for parameter in parameters} != {torch.float32}:
        raise UserError("This --sync needs a model with trainable fp32 parameters. For lower precision, use autocast.")
    sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in parameters]
    flat = parameters[0].new_zeros(ALIGNMENT + sum(sizes))
    flat[0] = 1
    offset = ALIGNMENT
    for parameter, size in zip(parameters, sizes, strict=True):
        strides = torch.empty_like(parameter, device="meta").stride()
        parameter.data = flat.as_strided(parameter.shape, strides, offset).copy_(parameter.detach())
        offset += size
    return flat


class Exchange:
    """Sends `outbox` to each of `targets`, and fills an inbox from each of `sources`, in the background.

    NCCL's rules: no tags, so two ranks list the messages between them in the same order; and the
    operations of a round go in one batch. The group must have had a collective of all its ranks before.
    """

    def __init__(
        self,
        outbox: torch.Tensor,
        targets: Sequence[int],
        inboxes: Sequence[torch.Tensor],
        sources: Sequence[int],
        timeout: float,
    ) -> None:
        # With gloo, a send that finds its receive already posted saves a round trip.
        operations = [dist.P2POp(dist.irecv, inbox, rank) for inbox, rank in zip(inboxes, sources, strict=True)]
        operations += [dist.P2POp(dist.isend, outbox, rank) for rank in targets]
        self._works = dist.batch_isend_irecv(operations)
        self._peers, self._timeout = [*sources, *targets], timeout
        self._awaited_rank = self._peers[0]
        self._error: RuntimeError | None = None
        self._waiter = None
        if not outbox.is_cuda:
            # gloo reports a transfer as complete only to `wait`, which blocks and may be called only once.
            self._waiter = threading.Thread(target=self._wait_for_each, daemon=True)
            self._waiter.start()

    @property
    def is_done(self) -> bool:
        return not self._waiter.is_alive() if self._waiter else all(work.is_completed() for work in self._works)

    def wait(self) -> None:
        """After this the inboxes may be read and the outbox written. With NCCL the stream waits, not the host."""
        if self._waiter is None:
            for work in self._works:
                work.wait()
            return
        self._waiter.join(self._timeout)
        if self._waiter.is_alive():
            raise dist.DistNetworkError(f"rank {self._awaited_rank} has not answered for {self._timeout:g} s.")
        if self._error:
            raise dist.DistNetworkError(f"the connection to rank {self._awaited_rank} broke.") from self._error

    def _wait_for_each(self) -> None:
        try:
            for work, self._awaited_rank in zip(self._works, self._peers, strict=True):  # noqa: B020
                work.wait()
        except RuntimeError as error:
            self._error = error
