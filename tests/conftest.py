import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

import train_imagenet
from common.data.sources.synthetic import write_image_folders

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if item.get_closest_marker("slurm") and os.environ.get("TEST_SLURM") != "1":
        pytest.skip("set TEST_SLURM=1 to start a Slurm cluster on loopback")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture
def launch(capsys):
    """A script's `main` as one process, in this one. Returns what it printed, with `fails` after an error."""

    def run(*flags, fails=False, script=train_imagenet):
        capsys.readouterr()
        with pytest.raises(SystemExit) if fails else nullcontext():
            script.main(list(map(str, flags)))
        return "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """640 training and 80 validation JPEGs in 8 classes. Tests that change them work on a copy."""
    root = tmp_path_factory.mktemp("images")
    write_image_folders(root)
    return root
