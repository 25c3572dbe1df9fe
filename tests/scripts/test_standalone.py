"""The scripts work away from the checkout: copied, or installed."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from common.tools import new_paper
from tests.helpers import QUICK_START, Torchrun, file_contents
from tests.testbed.jobs import ROOT

SCRIPTS = sorted(path.name for path in ROOT.glob("train*.py"))


def copy_sources(folder, *files):
    for name in ("common", "examples", "recipes", "slurm"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in files:
        shutil.copy(ROOT / name, folder)


def files_of(folder):
    return {name: content for name, content in file_contents(folder).items() if "__pycache__" not in name.parts}


@pytest.fixture
def python(tmp_path, monkeypatch):
    """An interpreter that has this one's packages, but not the checkout that may be installed among them."""
    monkeypatch.setenv("PYTHONPATH", str(QUICK_START))
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    return tmp_path / "venv/bin/python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(tmp_path, python, source):
    def run(*command):
        subprocess.run(list(map(str, command)), cwd=checkout, check=True)

    checkout = tmp_path / "checkout"
    copy_sources(checkout, *SCRIPTS, "pyproject.toml", "requirements.txt", "README.md", "LICENSE")
    offline = ["-q", "--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, "-w", tmp_path, ".")
        (package,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", "-q")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test")
        package = f"git+{checkout.as_uri()}"
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", package)
    shutil.rmtree(checkout)
    assert sorted(path.name for path in Path(python).parents[1].glob("lib/*/site-packages/train*.py")) == SCRIPTS
    subprocess.run([python, "-m", "common.tools.new_paper", "paper"], cwd=tmp_path, check=True)
    new_paper.main([str(tmp_path / "from the checkout")])
    assert files_of(tmp_path / "paper") == files_of(tmp_path / "from the checkout")

    flags = ["--test", "@recipes/finetune.args", "--epochs", 5, "--output-dir", tmp_path / "run"]
    if source == "wheel":
        output = Torchrun(["-m"], "train_imagenet", flags, cwd=tmp_path, python=python).succeed()
    else:
        subprocess.run([python, "-m", "pip", "uninstall", "-qy", "training-scripts"], cwd=tmp_path, check=True)
        output = subprocess.check_output(
            [python, "train_paper.py", *map(str, flags)], cwd=tmp_path / "paper", text=True
        )
    assert "The test passed" in output
    assert json.loads((tmp_path / "run/config.json").read_text())["flags"]["optimizer"] == "adamw"
