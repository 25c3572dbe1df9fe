"""Start a node's ranks from plain `python`, for the old --multiprocessing-distributed commands."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import urlsplit

from common.base.launchers import DEFAULT_PORT, LOOPBACK, exit_before_joining


def spawn_ranks(
    script: str, argv: Sequence[str], *, ranks: int, nodes: int, node_rank: int, url: str | None
) -> NoReturn:
    """Become torchrun, and have it run `script` again in each rank."""
    if not 0 <= node_rank < nodes:
        exit_before_joining(f"With --world-size {nodes} (nodes), give each node a --rank from 0 to {nodes - 1}.")
    if url in (None, "env://"):
        url = f"tcp://{os.environ.get('MASTER_ADDR', LOOPBACK)}:{os.environ.get('MASTER_PORT', DEFAULT_PORT)}"
    try:
        meeting = urlsplit(url)
        if meeting.scheme != "tcp" or not meeting.hostname or not meeting.port:
            raise ValueError(url)
    except ValueError:
        exit_before_joining(f"--dist-url is {url}. Give tcp://HOST:PORT of the first node, or env://.")
    options = {
        "nproc-per-node": ranks,
        "nnodes": nodes,
        "node-rank": node_rank,
        "master-addr": meeting.hostname,
        "master-port": meeting.port,
        "signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    }
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    os.execv(sys.executable, [*torchrun, "--", script, *argv])
