import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from common.tools import new_paper
from tests.helpers import QUICK_START, file_contents
from tests.testbed.jobs import ROOT, Job

SOURCES = sorted(
    [*ROOT.glob("train*.py"), *(path for path in ROOT.glob("examples/*.py") if "start_run" in path.read_text())]
)


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_a_copy_goes_by_its_new_name(tmp_path, source):
    new_paper.main([str(tmp_path), "--script", source.name, "--name", "mine"])
    assert "sys.path" not in (tmp_path / "mine.py").read_text()
    output = Job(tmp_path / "mine.py", ["--help"]).succeed()
    assert output.startswith("usage: mine.py")
    assert source.name not in output


def run_in(folder, *command):
    """With nothing of the checkout, which an editable installation would offer in place of a missing file."""
    hidden = "import sys; sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]"
    program = (
        f"{hidden}; import runpy; del sys.argv[0]; runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)"
    )
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(QUICK_START)}, "text": True}
    done = subprocess.run([sys.executable, "-c", program, *map(str, command)], capture_output=True, **options)
    return done.stdout + done.stderr


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
@pytest.mark.parametrize("lean", [False, True])
def test_a_copy_has_what_it_imports_and_no_more(tmp_path, source, lean):
    new_paper.start_paper(tmp_path, source.name, "mine", lean=lean)
    files = {file.relative_to(tmp_path).as_posix() for file in tmp_path.glob("common/**/*.py")}
    for file in [*files, "mine.py"]:
        indent = "" if lean and file != "mine.py" else " *"
        for module in re.findall(rf"^{indent}from (common\S*) import", (tmp_path / file).read_text(), re.MULTILINE):
            assert files & {f"{module.replace('.', '/')}{end}" for end in (".py", "/__init__.py")}, (file, module)
    assert "common/tools/report.py" in files and "common/tools/pack.py" not in files
    assert ("common/optim/kfac.py" in files) != lean
    assert ("common/sync/gossip.py" in files) == (not lean or source.stem == "train_gossip")
    assert ("common/tasks/speech.py" in files) == (not lean and source.stem == "trainer_multi")
    for text in (
        (tmp_path / "README.md").read_text().partition("```")[2],
        (tmp_path / "slurm/elastic.sbatch").read_text(),
    ):
        assert "mine.py" in text and "train_imagenet" not in text


@pytest.mark.parametrize(
    ("more", "shown"), [(["gpt"], set()), (["gpt", "muon"], {"text"}), (["text", "muon"], {"text", "ptb"})]
)
def test_a_lean_copy_shows_only_examples_that_it_can_run(tmp_path, more, shown):
    script = new_paper.start_paper(tmp_path, "trainer_multi.py", "mine", lean=True, more=more)
    for file in (script, tmp_path / "README.md"):
        assert {*re.findall(r"mine\.py --dataset (\w+)", file.read_text())} == shown


def test_a_lean_copy_trains_and_names_the_file_that_a_flag_lacks(tmp_path):
    new_paper.main([str(tmp_path), "--lean", "--with", "slimblock"])
    flags = ["train_paper", "--test", "-j", 0, "--device", "cpu", "--optimizer"]
    assert "The test passed" in run_in(tmp_path, *flags, "slim", "--output-dir", "runs/a")
    assert "error: This needs common/optim/muon.py" in run_in(tmp_path, *flags, "muon")
    shutil.copy(ROOT / "common/optim/muon.py", tmp_path / "common/optim")
    assert "The test passed" in run_in(tmp_path, *flags, "muon", "--output-dir", "runs/b")
    assert re.search("Muon.*\nSLIM", run_in(tmp_path, "common.tools.report", "runs"))


def test_a_copied_example_trains(tmp_path):
    new_paper.main([str(tmp_path / "my paper"), "--script", "examples/minimal.py"])
    Job(tmp_path / "my paper/train_paper.py", ["--epochs", 1, "-j", 0, "--output-dir", tmp_path / "run"]).succeed()
    assert json.loads((tmp_path / "run/config.json").read_text())["script"] == "train_paper"


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        (".", [], "not an empty folder"),
        ("notes.txt", [], "not an empty folder"),
        ("notes.txt/paper", [], "Cannot copy"),
        (ROOT / "common/paper", [], "inside what is copied"),
        ("new", ["--script", "train_cifar.py"], "one of .*minimal.*train_gossip"),
        ("new", ["--lean", "--with", "lion"], "some of: .*kfac"),
        ("new", ["--name", "torch"], "no library's name"),
        ("new", ["--name", "../x.py"], "cannot name a script"),
    ],
)
def test_refusals_change_nothing(tmp_path, folder, flags, message):
    (tmp_path / "notes.txt").write_text("mine")
    before = file_contents(tmp_path)
    with pytest.raises(SystemExit, match=message):
        new_paper.main([str(tmp_path / folder), *flags])
    assert file_contents(tmp_path) == before
