import json

import pytest

from common.tools import new_paper
from tests.helpers import file_contents
from tests.testbed.jobs import ROOT, Job

SOURCES = sorted([*ROOT.glob("train*.py"), *ROOT.glob("examples/*.py")])


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_a_copy_goes_by_its_new_name(tmp_path, source):
    new_paper.main([str(tmp_path), "--script", source.name, "--name", "mine"])
    assert "sys.path" not in (tmp_path / "mine.py").read_text()
    output = Job(tmp_path / "mine.py", ["--help"]).succeed()
    assert output.startswith("usage: mine.py")
    assert source.name not in output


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
        ("new", ["--name", "../x.py"], "cannot name a script"),
    ],
)
def test_refusals_change_nothing(tmp_path, folder, flags, message):
    (tmp_path / "notes.txt").write_text("mine")
    before = file_contents(tmp_path)
    with pytest.raises(SystemExit, match=message):
        new_paper.main([str(tmp_path / folder), *flags])
    assert file_contents(tmp_path) == before
