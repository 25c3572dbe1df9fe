"""Several torchrun nodes on one machine, joined by a slow link. Needs Linux, root and iproute2.

Each node is a network namespace, and so is their switch, so the machine's own network is left alone.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

UNSHAPED = "unshaped"
SUBNET = "10.77.0"
BURST = "128kb"  # what an idle link sends at once. A fast one needs that much to keep its rate


def run_on_nodes(script: str, arguments: Sequence[object], nodes: int, rate: str, burst: str = BURST) -> str:
    """Run `script` with one rank on each node, whose link sends at `rate` (`200mbit`). Returns rank 0's output."""
    with network(nodes, rate, burst) as namespaces, ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in namespaces]
        output = stack.enter_context(tempfile.TemporaryFile("w+"))
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        launchers, cores = [], sorted(os.sched_getaffinity(0))
        for node, namespace in enumerate(namespaces):
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", f"--node-rank={node}"]
            command = ["ip", "netns", "exec", namespace, *torchrun, f"--master-addr={SUBNET}.1", script, *arguments]
            launcher = subprocess.Popen(list(map(str, command)), env=env, stdout=output, stderr=logs[node])
            # Left to the scheduler, three nodes can end up on one core.
            os.sched_setaffinity(launcher.pid, cores[node % len(cores) :: nodes])
            stack.callback(launcher.wait)
            stack.callback(launcher.terminate)
            launchers.append(launcher)
        if any(launcher.wait() for launcher in launchers):
            for log in logs:
                log.seek(0)
            text = "".join(log.read() for log in logs)  # only one of the nodes prints the cause
            cause = re.search(r"^error: .*", text, re.MULTILINE)
            raise SystemExit(cause[0] if cause else f"error: a node failed:\n{text}")
        output.seek(0)
        return output.read()


def can_make_networks() -> bool:
    if not (shutil.which("ip") and shutil.which("tc") and os.geteuid() == 0):
        return False
    return subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0


@contextmanager
def network(nodes: int, rate: str, burst: str = BURST) -> Iterator[list[str]]:
    """The nodes' namespaces. Node n has the address `SUBNET`.(n + 1) on its eth0."""
    if not can_make_networks():
        raise SystemExit("error: this benchmark makes network namespaces. Install iproute2, and run it as root.")
    switch, *hosts = (f"bench{os.getpid()}-{name}" for name in ("switch", *range(nodes)))
    with ExitStack() as stack:
        # So that the namespaces go away on a SIGTERM too.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        for namespace in (switch, *hosts):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        for node, host in enumerate(hosts):
            _run(f"ip -n {switch} link add port{node} up master bridge0 type veth peer name eth0 netns {host}")
            _run(f"ip -n {host} address add {SUBNET}.{node + 1}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            _run(f"ip -n {host} link set lo up")
            if rate != UNSHAPED:
                _run(f"tc -n {host} qdisc add dev eth0 root tbf rate {rate} burst {burst} latency 100ms")
        yield hosts


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"error: `{command}` failed: {done.stderr.strip()}")
