"""Join the job's process group, and the few collectives that the scripts need."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common.base.errors import UserError
from common.base.hardware import count_gpus, require_kernels
from common.base.launchers import Launch

log = logging.getLogger(__name__)
T = TypeVar("T")

PEER_TIMEOUT = 300.0
JOIN_TIMEOUT = timedelta(minutes=10)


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


def choose_device(
    requested: str, launch: Launch, gpu: int | None = None, *, cpu_if_crowded: bool = False
) -> torch.device:
    gpus = 0 if requested == "cpu" else count_gpus()
    if gpu is not None and (gpu >= gpus or launch.local_size > 1):
        raise UserError(f"--gpu {gpu} picks one of {gpus} GPU(s) for {launch.local_size} rank(s). Leave it out.")
    device = device_for(requested, launch, gpus, cpu_if_crowded) if gpu is None else torch.device("cuda", gpu)
    if device.type == "cuda":
        require_kernels(device)
    return device


def choose_backend(requested: str | None, device: torch.device) -> str:
    """NCCL needs GPUs, so on the CPU a request for it gives gloo."""
    if requested == "mpi" and not dist.is_mpi_available():
        raise UserError("This torch is built without MPI. Leave out the backend: mpirun works with the others too.")
    if requested in ("gloo", "mpi"):
        return requested
    return "nccl" if device.type == "cuda" else "gloo"


def device_for(requested: str, launch: Launch, gpus: int, cpu_if_crowded: bool) -> torch.device:
    if requested == "cuda" and not gpus:
        raise UserError("--device cuda was given, but torch sees no GPU. Check nvidia-smi, or use --device cpu.")
    if requested == "cpu" or not gpus:
        return torch.device("cpu")
    if gpus == 1 and launch.launcher == "srun":  # --gpus-per-task shows each task its own GPU alone
        return torch.device("cuda", 0)
    if launch.local_size <= gpus:
        return torch.device("cuda", launch.local_rank)
    if cpu_if_crowded and requested == "auto":
        return torch.device("cpu")
    raise UserError(
        f"This node runs {launch.local_size} ranks but has {gpus} GPU(s). "
        f"Start one rank for each GPU (--nproc_per_node={gpus}), or use --device cpu."
    )


def prefer_network(kind: str | None) -> None:
    """Steer NCCL and gloo to `ethernet` or `infiniband`, unless the user's own variables do."""
    if kind:
        os.environ.setdefault("NCCL_IB_DISABLE", "1" if kind == "ethernet" else "0")
    names = [name for _, name in socket.if_nameindex()] if kind else []
    if kind == "infiniband" and (interfaces := [name for name in names if name.startswith("ib")]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interfaces[0])
    # NCCL's sockets would prefer IP over InfiniBand. Ethernet has too many names to list, so list the rest.
    others = ("ib", "lo", "docker", "virbr")
    if kind == "ethernet" and not all(name.startswith(others) for name in names):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"^{','.join(others)}")


@contextmanager
def join_world(
    launch: Launch,
    device: torch.device,
    backend: str | None = None,
    peer_timeout: float = PEER_TIMEOUT,
    stop_cause: Callable[[], Any] = lambda: None,
) -> Iterator[World]:
    """Join the other ranks. A `UserError` or a lost peer inside the block ends them all with one message.

    A rank gives up waiting for the others once `stop_cause` returns a `Stop`.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if launch.launcher == "torchrun":
        _exit_if_torchrun_is_gone(launch)
    if launch.size == 1:
        try:
            yield World(device=device)
        except UserError as error:
            log.error(str(error))
            raise SystemExit(1) from None
        return

    from common.base.rendezvous import join_ranks

    with join_ranks(launch, device, choose_backend(backend, device), peer_timeout, stop_cause) as world:
        yield world


def _exit_if_torchrun_is_gone(launch: Launch) -> None:
    """If it was killed while this rank imported torch, its store is gone and joining would hang."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            socket.create_connection((launch.address, launch.port), timeout=60).close()
        except ConnectionRefusedError:
            raise SystemExit("error: torchrun was killed before training began.") from None
        except OSError:
            return  # joining retries, and explains a failure better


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
            from common.base.quiet_ddp import spend_the_warning

            spend_the_warning(world.device, group)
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
