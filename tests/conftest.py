import gc
import os
import shutil
import tempfile
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

import train_imagenet
from common.tasks.synthetic import write_image_folders
from tests.helpers import QUICK_START

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all that is imported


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
        patch.setenv("PYTHONPATH", str(QUICK_START), prepend=os.pathsep)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each rank would compile its test's module
        patch.setenv("OMP_NUM_THREADS", "1")  # idle threads spin, which starves the other tests
        # Compiled kernels outlast the tests. Compiling needs no pool of processes, nor the probes for vector units.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/training-scripts-inductor-{os.getuid()}")
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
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


@pytest.fixture(scope="session")
def few_images(images, tmp_path_factory):
    """The first 48 training images of each class, and 2 for validation, for tests that need not learn much."""
    root = tmp_path_factory.mktemp("few-images")
    for folder in images.glob("*/*"):
        (copy := root / folder.relative_to(images)).mkdir(parents=True)
        for file in sorted(folder.iterdir())[: 48 if folder.parent.name == "train" else 2]:
            shutil.copy(file, copy)
    return root
