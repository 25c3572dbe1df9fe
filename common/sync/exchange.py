"""One round of point-to-point messages, in a way that suits both gloo and NCCL."""

import threading
from collections.abc import Sequence

import torch
import torch.distributed as dist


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
