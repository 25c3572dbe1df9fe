"""How ranks agree on the step at which to save or stop, with no traffic while none of them wants to."""

import threading
from datetime import timedelta

from common.checkpoint.signals import Ballot
from common.distributed import World

_FOR_EVER = timedelta(days=3650)


class Agreement:
    """All ranks call `poll` equally often, and each request comes back to all of them from one and the same call.

    A rank with a request calls a vote through the job's store. A thread on every rank answers with the number of
    its rank's next poll, and holds that poll back until the vote is counted. The latest of those polls is the one.
    """

    def __init__(self, world: World, size: int) -> None:
        self._world = world
        self._nothing = self._request = (0,) * size
        self._granted: dict[int, tuple[int, ...]] = {}  # by the number of the poll that returns it
        self._polls = self._votes = 0
        self._counted = threading.Condition()
        self._error: RuntimeError | None = None
        channel = world.with_own_channel()
        self._ballot = Ballot(channel, 1 + size)
        self._store = channel.control.get_group_store() if channel.control else None
        self._listener = threading.Thread(target=self._listen, daemon=True)
        if self._store:
            self._listener.start()

    def poll(self, *request: int) -> tuple[int, ...]:
        """The maximum over the ranks of each number that is granted now. Zeros ask for nothing."""
        with self._counted:
            self._polls += 1
            if request != self._nothing and self._is_news(request):
                self._call_vote(request)
            if self._error:
                raise self._error
            return self._granted.pop(self._polls, self._nothing)

    def close(self) -> None:
        if self._store and self._listener.is_alive():
            self._world.barrier()  # until then, a slower rank may still call a vote
            with self._counted:
                self._store.set(f"vote/{self._votes}", "end")
            self._listener.join()

    def _is_news(self, request: tuple[int, ...]) -> bool:
        columns = zip(request, self._nothing, *self._granted.values(), strict=True)
        return any(asked > max(known) for asked, *known in columns)

    def _call_vote(self, request: tuple[int, ...]) -> None:
        self._request, vote = request, self._votes
        if self._store:
            self._store.set(f"vote/{vote}", "")
            self._counted.wait_for(lambda: self._votes > vote or self._error)
        else:
            self._count_vote()

    def _count_vote(self) -> None:
        self._ballot.cast(self._polls + 1, *self._request)
        poll, *granted = self._ballot.result()
        self._granted[poll] = tuple(map(max, granted, self._granted.get(poll, self._nothing)))
        self._request, self._votes = self._nothing, self._votes + 1

    def _listen(self) -> None:
        assert self._store
        try:
            store = self._store.clone()  # waiting takes a connection of its own
            store.set_timeout(_FOR_EVER)
            while store.get(f"vote/{self._votes}") != b"end":
                with self._counted:
                    self._count_vote()
                    self._counted.notify()
        except RuntimeError as error:
            with self._counted:
                self._error = error
                self._counted.notify()
