"""How ranks agree on the step at which to save or stop, with no traffic while none of them wants to."""

import atexit
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from common.base.distributed import World
from common.base.signals import Ballot

_FOR_EVER = 10 * 365 * 86400  # seconds
_END, _VOTE = 0, 1
_CALLS_KEPT = 64  # for each rank; far more than can be on their way


class Agreement:
    """All ranks call `poll` equally often, and each request comes back to all of them from one and the same call.

    A rank with a request calls the others to a vote. On each, a thread answers with the number of its rank's next
    poll, and holds that poll back until the vote is counted. The latest of those polls is the one. The calls go over
    gloo and not through the job's store, which dies with torchrun just when the ranks must stop.
    """

    def __init__(self, world: World, size: int) -> None:
        self._world, self._channel = world, replace(world, peer_timeout=_FOR_EVER).with_own_channel()
        self._ballot = Ballot(self._channel, 1 + size)
        self._nothing = (0,) * size
        self._granted: dict[int, tuple[int, ...]] = {}  # by the number of the poll that returns it
        self._polls = self._votes_called = self._votes_counted = 0
        self._calls: deque[Any] = deque(maxlen=_CALLS_KEPT * world.size)  # gloo drops a message that nobody holds
        self._counting = threading.Condition()
        self._error: RuntimeError | None = None
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._is_open = world.size > 1
        if self._is_open:
            self._listener.start()
            atexit.register(self._end_listeners)  # Python aborts if a thread returns from gloo while it shuts down

    def poll(self, *request: int) -> tuple[int, ...]:
        """The maximum over the ranks of each number that is granted now. Zeros ask for nothing."""
        with self._counting:
            self._polls += 1
            if request != self._nothing and self._is_news(request):
                self._call_vote(request)
            if self._error:
                raise self._error
            return self._granted.pop(self._polls, self._nothing)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            votes = sum(self._world.gather(self._votes_called))
            with self._counting:
                self._counting.wait_for(lambda: self._votes_counted == votes or self._error)
            self._end_listeners()
            self._world.barrier()  # until the last message has arrived

    def _is_news(self, request: tuple[int, ...]) -> bool:
        columns = zip(request, self._nothing, *self._granted.values(), strict=True)
        return any(asked > max(known) for asked, *known in columns)

    def _call_vote(self, request: tuple[int, ...]) -> None:
        others = (rank for rank in range(self._world.size) if rank != self._world.rank)
        self._calls.extend(dist.isend(torch.tensor([_VOTE]), rank, self._channel.control) for rank in others)
        self._votes_called += 1
        self._count_vote(request)

    def _count_vote(self, request: tuple[int, ...]) -> None:
        self._ballot.cast(self._polls + 1, *request)
        poll, *granted = self._ballot.result()
        if any(granted):
            self._granted[poll] = tuple(map(max, granted, self._granted.get(poll, self._nothing)))
        self._votes_counted += 1

    def _listen(self) -> None:
        call = torch.tensor([_VOTE])
        while not self._error:
            try:
                dist.recv(call, group=self._channel.control)
                if call.item() == _END:
                    return
                with self._counting:
                    self._count_vote(self._nothing)
            except RuntimeError as error:
                self._error = error
            with self._counting:
                self._counting.notify()

    def _end_listeners(self) -> None:
        """gloo cannot send to itself, so each rank ends the next one's."""
        atexit.unregister(self._end_listeners)
        with suppress(RuntimeError):
            following = (self._world.rank + 1) % self._world.size
            self._calls.append(dist.isend(torch.tensor([_END]), following, self._channel.control))
        self._listener.join(timeout=10)
