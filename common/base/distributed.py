"""The ranks of a job: the few collectives that the scripts need, and DDP."""

import os
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")

PEER_TIMEOUT = 300.0


@dataclass(frozen=True)
class World:
    """This process among its peers. The default is a single process on the CPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    # Always gloo, and apart from the model's traffic: talking here never makes the host wait for a GPU.
    control: dist.ProcessGroup | None = None
    peer_timeout: float = PEER_TIMEOUT

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def with_own_channel(self) -> "World":
        """The same world for another thread, whose collectives must not interleave with this one's."""
        timeout = collective_timeout("gloo", self.peer_timeout)
        channel: Any = dist.new_group(backend="gloo", timeout=timeout) if self.size > 1 else None
        return replace(self, control=channel)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.control)

    def from_main(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 alone, and return its result on every rank."""
        box: list[Any] = [compute() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum of a small tensor over the ranks, on the host in float64."""
        total = tensor.detach().to("cpu", torch.float64, copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.control)
        return total

    def copy_from_main(self, values: Iterable[Any]) -> None:
        """The tensors among them. A state_dict may hold other things."""
        if self.size > 1:
            self.barrier()  # rank 0 may take longer to get them than NCCL would wait
            for tensor in filter(torch.is_tensor, values):
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, src=0)
                tensor.detach().copy_(dense)

    def node_leader(self) -> int:
        """The lowest rank on this machine."""
        return self.gather(socket.gethostname()).index(socket.gethostname())


def collective_timeout(backend: str, peer_timeout: float) -> timedelta:
    """How long a rank waits in a collective: so long that the heartbeats, which know who is silent, speak first.

    Over gloo, ranks also wait while rank 0 lists the data or fetches weights.
    """
    return max(timedelta(seconds=peer_timeout + 5), timedelta(0) if backend == "nccl" else dist.default_pg_timeout)


def data_parallel(
    model: nn.Module,
    world: World,
    *,
    group: dist.ProcessGroup | None = None,
    deterministic: bool = False,
    compile: bool = False,
    compile_mode: str | None = None,
    buckets: float | list[float] | None = None,
    hook: Any = None,
) -> Any:
    """`model` as the step calls it: in DDP if there are several ranks, and compiled if asked.

    `buckets` is the size in MiB of all of DDP's buckets, or of each. `hook` exchanges a bucket in DDP's place.
    """
    if world.size > 1:
        if deterministic:
            _spend_the_warning(world.device, group)
        caps: dict[str, Any] = {"bucket_cap_mb_list" if isinstance(buckets, list) else "bucket_cap_mb": buckets}
        model = DistributedDataParallel(
            model,
            device_ids=[world.device] if world.device.type == "cuda" else None,
            process_group=group,
            gradient_as_bucket_view=True,
            # Otherwise DDP regroups its buckets after a launch's first step, so that the first step after
            # a resume would sum in another order than the same step of an unbroken run.
            find_unused_parameters=deterministic,
            **caps,
        )
        if hook:
            model.register_comm_hook(group, hook)
    # With dynamic shapes, the kernels would depend on whether this launch has met a short batch yet.
    return torch.compile(model, dynamic=False, mode=compile_mode) if compile else model


def averaging_gradients(model: Any, now: bool) -> AbstractContextManager[Any]:
    """Unless `now`, a forward and backward pass in this block only adds to the rank's own gradients."""
    return nullcontext() if now or not hasattr(model, "no_sync") else model.no_sync()


def _spend_the_warning(device: torch.device, group: dist.ProcessGroup | None) -> None:
    """DDP advises against `find_unused_parameters` once in a process, from C++. Let it do so unheard, for a dummy."""
    dummy = torch.nn.PReLU().to(device)
    model = DistributedDataParallel(dummy, process_group=group, init_sync=False, find_unused_parameters=True)
    sys.stderr.flush()
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            model(torch.zeros(1, device=device))
        finally:
            os.dup2(stderr.fileno(), 2)
