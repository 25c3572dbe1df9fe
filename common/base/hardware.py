"""What this node's GPUs and driver can do, and why CUDA does not start where it should."""

import ctypes
import os
import re
import warnings

import torch

from common.base.errors import UserError

_DRIVER_LIBRARY = "libcuda.so.1"
_LOWEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_OLDER_BUILD = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # answers of cuInit
_OR_THE_CPU = "To train on the CPU, give --device cpu."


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
