"""Start a node's ranks from plain `python`, for the old --multiprocessing-distributed commands."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import urlsplit

import torch

from common.base.launchers import DEFAULT_PORT, LOOPBACK, detect_launch, exit_before_joining
from common.cli.parser import Parser, non_negative_int


def add_spawn_flags(parser: Parser) -> None:
    add = parser.group("starting ranks without torchrun", may_change=True, rare=True).add_argument
    add("--multiprocessing-distributed", action="store_true", help="start one rank for each GPU of this node")
    add("--world-size", type=int, default=-1, metavar="N", help="number of nodes")
    add("--rank", type=int, default=-1, metavar="N", help="rank of this node")
    add("--dist-url", metavar="URL", help="tcp://HOST:PORT of the first node (default: loopback)")
    add("--dist-backend", choices=("nccl", "gloo"), help="backend of torch.distributed (default: nccl on GPUs)")
    add("--gpu", type=non_negative_int, metavar="N", help="the GPU that a single process uses")


def spawn_if_asked(script: str, parser: Parser, args: argparse.Namespace) -> None:
    if detect_launch().launcher == "python" and (args.multiprocessing_distributed or args.world_size > 1):
        gpus = torch.cuda.device_count() if args.multiprocessing_distributed and args.device != "cpu" else 0
        nodes = max(1, args.world_size)
        node_rank = max(0, args.rank) if nodes == 1 else args.rank
        spawn_ranks(script, parser.command[1:], ranks=max(1, gpus), nodes=nodes, node_rank=node_rank, url=args.dist_url)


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
