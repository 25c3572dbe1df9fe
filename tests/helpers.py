"""Starting the real scripts, and reading what they leave behind."""

import os
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.distributed import run as torchrun

from common.cli import checkfreq, lowrank, multi, sgp
from common.run.meters import read_metrics
from tests.testbed.jobs import ROOT, Job, free_port

needs_dali = pytest.mark.skipif(not (find_spec("nvidia") and find_spec("nvidia.dali")), reason="needs DALI")
QUICK_START = ROOT / "tests/quick_start"
TINY = ["-a", "tiny", "--image-size", 32, "-j", 0, "--device", "cpu"]
# Tests that compile have one type and one batch for each rank, so that they share their kernels.
COMPILED_TEST = ["--test", "--device", "cpu", "--precision", "bf16", "-b", 32, "-j", 0, "--image-size", 16]
SAVED_FORMS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


def parse_args(argv, script="train_imagenet"):
    """As that script's `main` does."""
    original = {"train_imagenet": checkfreq, "train_lowrank": lowrank, "train_gossip": sgp, "trainer_multi": multi}
    return original[script].parse(import_module(script).build_parser(), list(map(str, argv)))


def imagenet_flags(data, folder, *flags):
    return ["--data", data, "--output-dir", folder, *TINY, "-b", 32, "--epochs", 2, *flags]


def start(data, folder, *flags, ranks=1, **options):
    return Job("train_imagenet.py", imagenet_flags(data, folder, *flags), ranks, **options)


def train(data, folder, *flags, **options):
    return start(data, folder, *flags, **options).succeed()


def enter(folder, _rank):
    """For `prepare`, with `partial`."""
    os.chdir(folder)


def require_compiled(_rank):
    """For `prepare`: fails a run whose steps call a model that torch.compile has passed over."""
    from common.models.zoo import Stack

    forward = Stack.forward

    def checking(model, images):
        assert torch.compiler.is_compiling() or not model.training
        return forward(model, images)

    Stack.forward = checking


def only_error(job):
    """The one message with which all ranks of `job` fail."""
    codes = job.wait(timeout=60)
    assert all(codes), job.output
    assert "Traceback" not in job.output, job.output
    assert job.output.count("error: ") == 1, job.output
    return job.output.partition("error: ")[2]


def events(folder, event):
    return [line for line in read_metrics(folder / "metrics.jsonl") if line["event"] == event]


def weights(folder):
    return torch.load(folder / "weights.pt")


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)


def file_contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children(pid):
    return [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]


def wait_for(condition, timeout=120, explain=lambda: ""):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.02)


def run_torchrun(words):
    torchrun.main(words)


class Torchrun(Job):
    """The real launcher, on loopback. With `forks` it forks its ranks, which spares each the import of torch."""

    def __init__(self, options, script, flags, *, port=None, cwd=ROOT, python=sys.executable, forks=False):
        meeting = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
        forking = ["--run-path", "--start-method", "fork"] * forks
        words = list(map(str, [*meeting, *forking, *options, script, *flags]))
        env = {"PYTHONPATH": QUICK_START, "PYTHON_EXEC": python}  # without the checkout, which `Job` adds
        super().__init__(run_torchrun, [words], prepare=partial(enter, cwd), variables=lambda *_: env)
        self.pid = self.processes[0].pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.processes[0].terminate()
        self.wait()

    def wait_for(self, text):
        assert self.wait_until(lambda: text in self.output), self.output
