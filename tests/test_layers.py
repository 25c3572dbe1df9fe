"""What imports what."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib import import_module

from tests.testbed.jobs import ROOT, Job

LAYERS = {
    "base": 1,
    "checkpoint": 2,
    "data": 2,
    "optim": 2,
    "run": 3,
    "sync": 3,
    "models": 4,
    "tasks": 5,
    "cli": 6,
    "tools": 7,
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
    assert sorted(path.name for path in ROOT.glob("common/*.py")) == ["__init__.py"]
    for path in MODULES:
        own = path.relative_to(ROOT).parts[1]
        used = {name.split(".")[1] for name in imports(path) if name.startswith("common.")} - {own}
        assert all(LAYERS[folder] < LAYERS[own] for folder in used), (path, used)


def test_no_files_import_each_other_in_a_circle():
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in MODULES}
    graph = {
        name: {part for full in imports(path) for part in (full, full.rpartition(".")[0])} & names.keys()
        for name, path in names.items()
    }
    assert {*TopologicalSorter(graph).static_order()} == names.keys()


def test_only_optional_files_are_imported_within_functions():
    marked = {*re.findall(r"`(\w+)`\\\*", (ROOT / "docs/development.md").read_text())}
    for path in MODULES:
        nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        lazy = {
            node.module.rpartition(".")[2] for node in nodes if node.col_offset and node.module.startswith("common.")
        }
        assert lazy <= marked | {"tar_files", "synthetic", "curves"}, path


def test_the_manual_names_every_file_and_each_papers_method():
    page, readme = (ROOT / "docs/development.md").read_text(), (ROOT / "README.md").read_text()
    assert [path for path in MODULES if not re.search(rf"[`/]{path.stem}[`.]|__init__", page + path.stem)] == []
    methods = re.findall(r"^    (\S.*?)  +(\S+\.py)$", (ROOT / "common/__init__.py").read_text(), re.MULTILINE)
    assert len(methods) == 5
    for paper, file in methods:
        assert (ROOT / "common" / file).read_text().startswith(f'"""{paper}') and f"(common/{file})" in readme


def test_only_scripts_and_cli_read_flags():
    for path in MODULES:
        arguments = {node.arg for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.arg)}
        if path.parent.name not in ("cli", "tools") and path.name != "upgrade.py":
            assert "args" not in arguments, path
            assert not re.search(r"""flags("])?(\.get\(|\[)["']""", path.read_text()), path


def test_dependencies():
    allowed = {"common", "torch", "torchvision", "nvidia", "numpy", "PIL"}
    allowed |= {"h5py", "matplotlib", "pyarrow", "safetensors", "scipy", "soundfile", "timm", "wandb"}  # optional
    for path in [*MODULES, *SCRIPTS]:
        assert packages(path) <= allowed, path
    for name in ("kfac", "mlbfgs", "muon"):
        assert packages(ROOT / f"common/optim/{name}.py") == {"torch"}


def test_a_command_logs_under_its_modules_name():
    """With `python -m`, its `__name__` is __main__, whose lines no console shows."""
    commands = [path for path in MODULES if '__name__ == "__main__"' in path.read_text()]
    assert len(commands) == 6
    assert not [path for path in commands if "getLogger(__name__)" in path.read_text()]


def test_tests_borrow_nothing_from_benchmarks():
    tests = [path for path in ROOT.glob("tests/**/*.py") if "fixtures" not in path.parts]
    assert not [path for path in tests if "benchmarks" in packages(path)]


def print_what_the_main_script_imports():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("common", "train_imagenet")]:
        del sys.modules[name]
    import_module("train_imagenet")
    print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith("common.")))


def test_the_main_script_imports_no_method_or_loader_unasked():
    imported = set(Job(print_what_the_main_script_imports).succeed().split())
    assert "loop" in imported
    assert not imported & {"kfac", "mlbfgs", "gossip", "lowrank", "dali", "resident", "speech", "text", "synthetic"}
    assert not imported & {"muon", "soap"}
