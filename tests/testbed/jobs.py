"""Run a script on several ranks without paying for `import torch` each time.

Each rank is a fork of one process that has done the imports. It gets the variables that a launcher
would set, runs the script's file as `__main__`, and joins a real process group on loopback.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from common.data.loader import die_with_parent

ROOT = Path(__file__).resolve().parents[2]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher_variables(rank: int, ranks: int, port: int) -> dict[str, object]:
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return {**variables, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


class Job:
    """`target` is a script or a function. `prepare` runs first in each rank. Both must be importable by name."""

    def __init__(
        self,
        target: str | Path | Callable[..., object],
        arguments: Sequence[object] = (),
        ranks: int = 1,
        *,
        prepare: Callable[[int], object] | None = None,
        variables: Callable[[int, int, int], Mapping[str, object]] = launcher_variables,
    ) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.testbed.preload"])
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        port = free_port()
        self.processes = []
        for rank in range(ranks):
            env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables(rank, ranks, port)}
            process = context.Process(target=_run_rank, args=(target, arguments, rank, env, self._log.name, prepare))
            process.start()
            self.processes.append(process)

    @property
    def output(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    @property
    def is_running(self) -> bool:
        return any(process.is_alive() for process in self.processes)

    def send(self, number: int, rank: int | None = None) -> None:
        """Signal a rank, or all of them, together with their workers, as launchers do."""
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.is_alive() and process.pid:
                with suppress(ProcessLookupError):
                    (os.killpg if os.getpgid(process.pid) == process.pid else os.kill)(process.pid, number)

    def wait_until(self, condition: Callable[[], object], timeout: float = 120) -> bool:
        """False if the job ends first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if not self.is_running:
                return bool(condition())
            if time.monotonic() > deadline:
                self.send(signal.SIGKILL)
                raise TimeoutError(f"The job took over {timeout} s:\n{self.output}")
            time.sleep(0.002)
        return True

    def wait(self, timeout: float = 120) -> list[int | None]:
        """The ranks' exit codes."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        self.wait_until(lambda: not self.is_running, timeout=0)
        return [process.exitcode for process in self.processes]

    def stopped_by(self, number: int, timeout: float = 120) -> str:
        """The output of a job whose ranks all end as they should after that signal."""
        if set(self.wait(timeout)) != {128 + number}:
            raise RuntimeError(f"The job ended with {self.wait()}:\n{self.output}")
        return self.output

    def succeed(self, timeout: float = 120) -> str:
        if any(self.wait(timeout)):
            raise RuntimeError(f"The job failed:\n{self.output}")
        return self.output


def _run_rank(
    target: str | Path | Callable[..., object],
    arguments: Sequence[object],
    rank: int,
    env: Mapping[str, object],
    log: str,
    prepare: Callable[[int], object] | None,
) -> None:
    os.setsid()
    die_with_parent(rank)  # in a session of its own, it would outlive a test run that is killed
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in env.items()})
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)  # as under torchrun
    if prepare:
        prepare(rank)
    try:
        if callable(target):
            target(*arguments)
        else:
            sys.argv = [str(ROOT / target), *map(str, arguments)]
            runpy.run_path(sys.argv[0], run_name="__main__")
    except KeyboardInterrupt:  # as a shell shows the end of a Python that does not catch it
        sys.exit(128 + signal.SIGINT)
