"""Workers that die or hang, and shared memory that runs out."""

import os
import resource
import signal
from contextlib import closing

import pytest
import torch

from common.base.errors import UserError
from common.data.pipeline.native import NativeLoader
from tests.data.pipeline.test_loaders import CPU, feeder_for
from tests.helpers import is_alive, only_error, start, wait_for
from tests.testbed.jobs import Job


def test_a_dead_worker_is_reported_when_a_batch_is_asked_for(images):
    with closing(NativeLoader(feeder_for(images / "val", 2, 14), CPU, 1)) as loader:
        next(batches := loader.epoch(0))
        (worker,) = loader._workers._loader._iterator._workers
        worker.kill()
        wait_for(lambda: not is_alive(worker.pid))  # torch's own handler would raise in here
        with pytest.raises(UserError, match=r"died \(Killed.*Lower --workers"):
            list(batches)


def close_over_a_stuck_worker(root):
    with closing(NativeLoader(feeder_for(root, 40, 14), CPU, 1)) as loader:
        assert len(torch.cat([labels for _, labels in loader.epoch(0)])) == 80
        os.kill(loader._workers._loader._iterator._workers[0].pid, signal.SIGSTOP)


def test_a_stuck_worker_does_not_keep_the_process_alive(images):
    Job(close_over_a_stuck_worker, [images / "val"]).succeed(60)


def limit_file_sizes(_rank):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # a batch in shared memory is a file too


def test_too_little_shared_memory(images, tmp_path):
    assert "--shm-size" in only_error(start(images, tmp_path, "-j", 1, prepare=limit_file_sizes))
