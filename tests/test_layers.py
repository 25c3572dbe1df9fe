"""What imports what."""

import ast
import sys
from importlib import import_module

import pytest

from common._moved import MOVED
from testbed.jobs import ROOT

LAYERS = {
    "base": 1,
    "checkpoint": 2,
    "data": 2,
    "optim": 2,
    "models": 3,
    "run": 3,
    "sync": 3,
    "tasks": 4,
    "cli": 5,
    "tools": 6,
}
SCRIPTS = sorted(ROOT.glob("train*.py"))
MODULES = sorted(ROOT.glob("common/*/**/*.py"))


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    froms = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return plain | {f"{node.module}.{alias.name}" for node in froms for alias in node.names}


def packages(path):
    return {name.partition(".")[0] for name in imports(path)} - sys.stdlib_module_names


def test_a_folder_imports_only_from_lower_layers():
    assert sorted(path.name for path in ROOT.glob("common/*.py")) == ["__init__.py", "_moved.py"]
    for path in MODULES:
        own = path.relative_to(ROOT).parts[1]
        used = {name.split(".")[1] for name in imports(path) if name.startswith("common.")} - {own}
        assert all(LAYERS[folder] < LAYERS[own] for folder in used), (path, used)


def test_only_scripts_and_cli_read_flags():
    for path in MODULES:
        arguments = {node.arg for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.arg)}
        assert path.parent.name in ("cli", "tools") or "args" not in arguments, path


def test_dependencies():
    allowed = {"common", "torch", "torchvision", "nvidia", "numpy", "PIL"}
    allowed |= {"h5py", "matplotlib", "pyarrow", "scipy", "soundfile", "timm"}  # optional
    for path in [*MODULES, *SCRIPTS]:
        assert packages(path) <= allowed, path
    for name in ("kfac", "mlbfgs", "muon"):
        assert packages(ROOT / f"common/optim/{name}.py") == {"torch"}


def test_the_project_uses_only_new_names_and_tests_borrow_nothing_from_benchmarks():
    tests = [path for path in ROOT.glob("tests/**/*.py") if "fixtures" not in path.parts]
    for path in [*MODULES, *SCRIPTS, *tests, *ROOT.glob("benchmarks/*.py"), *ROOT.glob("testbed/*.py")]:
        assert not [name for name in imports(path) for old in MOVED if f"{name}.".startswith(f"{old}.")], path
    assert not [path for path in tests if "benchmarks" in packages(path)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_old_name_gives_the_same_module(old, new):
    parent, _, name = old.rpartition(".")
    assert import_module(old) is import_module(new) is getattr(import_module(parent), name)
    assert import_module(old).__spec__.name == new
