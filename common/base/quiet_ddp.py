"""Keeping DDP's advice against find_unused_parameters, which we set on purpose, out of the output."""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def spend_the_warning(device: torch.device, group: dist.ProcessGroup | None) -> None:
    """C++ prints it once in a process, past Python's filters. Let it do so unheard, for a dummy model."""
    dummy = torch.nn.PReLU().to(device)
    model = DistributedDataParallel(dummy, process_group=group, init_sync=False, find_unused_parameters=True)
    sys.stderr.flush()
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            model(torch.zeros(1, device=device))
        finally:
            os.dup2(stderr.fileno(), 2)
