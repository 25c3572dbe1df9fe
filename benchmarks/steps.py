"""Timing the scripts' own step under any --sync, on nodes with shaped links."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import train_imagenet
from benchmarks.harness import ResidentLoader, imagenet_epoch, sgd
from common import cli
from common.cli import checkfreq
from common.run.loop import Run
from common.sync import Sync
from common.sync.all_reduce import AllReduce
from tests.testbed.network import run_on_nodes

NONE = "none"  # in place of flags: no communication, which is the limit


class Stepper:
    """Each call takes `steps` steps, rounded up to whole rounds of local steps, and returns the seconds for one.

    A single step is timed whole, with its epoch's end. That suits an all-reduce, which leaves nothing in flight.
    """

    def __init__(
        self,
        flags: str,
        model: nn.Module,
        inputs: torch.Tensor,
        run: Run,
        steps: int,
        loader_class: Callable[..., ResidentLoader] = ResidentLoader,
    ) -> None:
        args, _ = checkfreq.parse(train_imagenet.build_parser(), [] if flags == NONE else flags.split())
        period = args.local_steps or 1
        # The first step waits for the other ranks, and the last one's end is not seen.
        self.loader = loader_class(inputs, 2 * (steps * period > 1) + -(-steps // period) * period, run.world)
        self.sync: Sync = AllReduce(model) if flags == NONE else cli.build_sync(args, model, run, self.loader)
        self._run, self._optimizer = run, sgd(model, 0)
        self._precision = cli.build_precision(args, run)

    def __call__(self) -> float:
        run, sync = self._run, self.sync
        run.progress.position = 0
        run.world.barrier()
        imagenet_epoch(run, self.loader, sync, self._optimizer, self._precision, 0.0)
        getattr(sync, "wait", lambda: None)()  # for gossip's last message
        starts = self.loader.starts
        took = (starts[-1] - starts[1]) / (len(starts) - 2) if starts[1:] else time.perf_counter() - starts[0]
        return max(run.world.gather(took))


def is_a_node() -> bool:
    return "RANK" in os.environ


def answer(run: Run, result: object) -> None:
    if run.world.is_main:
        print(json.dumps(result))


def ask_nodes(script: str, nodes: int, rate: str, more_flags: Sequence[object] = ()) -> Any:
    """Repeat this command on `nodes` nodes, and return their `answer`."""
    return json.loads(run_on_nodes(script, [*sys.argv[1:], *more_flags], nodes, rate))
