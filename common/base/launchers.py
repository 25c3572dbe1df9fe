"""Find this process's place in the job from the variables of torchrun, mpirun or srun."""

import os
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

from common.base.console import printable_lines, tell_torchrun
from common.base.errors import UserError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the batch, extern and interactive steps have ids above this


@dataclass(frozen=True)
class Launch:
    launcher: str = "python"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str | None = LOOPBACK  # where the ranks meet; None if the launcher does not say
    port: int = DEFAULT_PORT
    is_restart: bool = False  # the launcher or the scheduler reran the command, not the user
    rendezvous_id: str | None = field(default=None, compare=False)  # torchrun's, unless that is its default


def detect_launch(env: Mapping[str, str] = os.environ, port: int | None = None) -> Launch:
    """torchrun's variables win, then MPI's, then Slurm's. `port` serves where none of them names one."""
    number = partial(_number, env)
    is_restart = number("TORCHELASTIC_RESTART_COUNT") + number("SLURM_RESTART_COUNT") > 0
    place = _place_in_cluster_job(env)
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = number("RANK"), number("WORLD_SIZE")
        if "TORCHELASTIC_RUN_ID" in env:
            place = Launch("torchrun")
        elif place is None or place.size != size:  # or else a wrapper has set them in each task of srun or mpirun
            place = Launch("environment variables")
        local_rank = number("LOCAL_RANK", default=place.local_rank)
        place = Launch(place.launcher, rank, size, local_rank, number("LOCAL_WORLD_SIZE", default=place.local_size))
    if place is None:
        return Launch(is_restart=is_restart)

    if not 0 <= place.rank < place.size:
        raise UserError(f"The launcher gives this process rank {place.rank} of {place.size}. Ranks count from 0.")
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    first_node = LOOPBACK if place.local_size == place.size else first_host(nodes) if nodes else None
    return replace(
        place,
        local_size=max(place.local_size, place.local_rank + 1),
        address=env.get("MASTER_ADDR") or first_node,
        # Jobs that share a node must not meet on one port.
        port=number("MASTER_PORT", default=port or DEFAULT_PORT + number("SLURM_JOB_ID") % 3000),
        is_restart=is_restart,
        rendezvous_id=None if (name := env.get("TORCHELASTIC_RUN_ID")) == "none" else name,
    )


def _place_in_cluster_job(env: Mapping[str, str]) -> Launch | None:
    number = partial(_number, env)
    if "OMPI_COMM_WORLD_RANK" in env or "MPI_LOCALRANKID" in env:
        rank, size = number("OMPI_COMM_WORLD_RANK", "PMI_RANK"), number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        local_rank = number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
        local_size = number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", default=1)
        return Launch("mpirun", rank, size, local_rank, local_size)
    step = number("SLURM_STEP_ID", "SLURM_STEPID", default=_SLURM_SPECIAL_STEPS)
    if "SLURM_PROCID" not in env or step >= _SLURM_SPECIAL_STEPS:
        return None
    # The shell of `srun --pty` is a task too. The tasks of an srun typed there inherit its variable, not its terminal.
    if "SLURM_PTY_PORT" in env and (number("SLURM_STEP_NUM_TASKS") <= 1 or os.isatty(0) or os.isatty(1)):
        return None
    rank, size = number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    return Launch("srun", rank, size, number("SLURM_LOCALID"), number("SLURM_STEP_TASKS_PER_NODE", default=1))


def _number(env: Mapping[str, str], *names: str, default: int = 0) -> int:
    for name in names:
        if env.get(name):
            digits = re.match(r"\d+", env[name])  # Slurm writes counts for several nodes as "4(x2),3"
            if not digits:
                raise UserError(f"The variable {name} is {env[name]!r}. Set it to a whole number.")
            return int(digits[0])
    return default


def first_host(node_list: str) -> str:
    """The first name of a Slurm list: `gpu[03-05,9]-ib,cpu1` gives `gpu03-ib`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).split(",")[0]


def exit_before_joining(message: str, status: int = 1) -> NoReturn:
    """End with an error that every rank of the node has, printed once."""
    try:
        launch = detect_launch()
    except UserError:
        launch = Launch()
    if launch.local_rank > 0 and launch.launcher == "torchrun":
        # torchrun kills the others when a rank exits: let the first rank speak before that.
        time.sleep(20)
    if launch.local_rank == 0 or launch.launcher == "torchrun":
        tell_torchrun(line := f"error: {printable_lines(message)}")
        print(line, file=sys.stderr, flush=True)
    raise SystemExit(status)
