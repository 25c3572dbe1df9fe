"""This node's devices and network: which a rank takes, and why CUDA does not start where it should."""

import ctypes
import os
import re
import socket
import warnings

import torch
import torch.distributed as dist

from common.base.errors import UserError
from common.base.launchers import Launch

_DRIVER_LIBRARY = "libcuda.so.1"
_LOWEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_OLDER_BUILD = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # answers of cuInit
_OR_THE_CPU = "To train on the CPU, give --device cpu."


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


def count_gpus() -> int:
    """Raises where the node has a GPU that this torch cannot use, since training on its CPU would hide that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, about the driver
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (version := _driver_version()):
        raise UserError(f"{_why_cuda_fails(version)} {_OR_THE_CPU}")
    return 0


def require_kernels(device: torch.device) -> None:
    """CUDA starts on a GPU that is older than all of torch's kernels, and fails only in the first of them."""
    built_for = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.cuda and 10 * major + minor < min(built_for, default=0):
        raise UserError(
            f"This torch has no kernels for the {torch.cuda.get_device_name(device)}, of compute capability "
            f"{major}.{minor}. Install a build for older GPUs: `{_OLDER_BUILD}`. {_OR_THE_CPU}"
        )


def has_bf16(device: torch.device) -> bool:
    """Whether it is a GPU that computes in bf16. Older ones emulate it, more slowly than they run fp32."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver serves. None without a driver, or with one that has no GPU to offer."""
    try:
        driver, version = ctypes.CDLL(_DRIVER_LIBRARY), ctypes.c_int()
    except OSError:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    if not version.value or (hasattr(driver, "cuInit") and driver.cuInit(0) in (_STUB_LIBRARY, _NO_DEVICE)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def _why_cuda_fails(driver: tuple[int, int]) -> str:
    has = f"This node's NVIDIA driver serves CUDA up to {driver[0]}.{driver[1]}"
    if driver[0] >= min(_LOWEST_DRIVER):
        other_build = f"install a torch that suits this driver: `{_OLDER_BUILD}`."
    else:
        other_build = f"to {min(_LOWEST_DRIVER.values())} or newer and then run `{_OLDER_BUILD}`."
    if torch.version.cuda is None:
        return f"{has}, but this torch is built without CUDA. Install a CUDA build: `{_OLDER_BUILD}`."
    if (needed := int(torch.version.cuda.partition(".")[0])) > driver[0]:
        lowest = f"driver {_LOWEST_DRIVER[needed]} or newer" if needed in _LOWEST_DRIVER else "a newer one"
        return (
            f"{has}, but this torch is built for CUDA {torch.version.cuda}, which needs {lowest}. "
            f"Update the driver, or {other_build}"
        )
    try:
        torch.cuda.init()
        reason = "torch sees no GPU"
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
    return f"{has}, which suits this torch, but CUDA does not start ({reason}). Check nvidia-smi."
