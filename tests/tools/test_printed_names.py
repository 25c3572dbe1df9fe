import shutil

from common.base.console import printable
from common.tools import report
from tests.helpers import train
from tests.tools.test_check_data import check

NAME = "x\x1b[2J\r\nerror: forged"


def test_only_what_a_terminal_would_obey_is_escaped():
    assert printable("猫 é\\\x9b\u202e\udcff\n") == r"猫 é\\x9b\u202e\udcff\n"


def test_names_reach_the_terminal_as_text(images, tmp_path, capsys):
    data = shutil.copytree(images / "val", tmp_path / NAME / "data")
    ((data / "hue0").rename(data / NAME) / "bad.jpg").write_text("no image")
    run = tmp_path / NAME / "run"
    outputs = [train(data, run, "--val-split", 0.2, "--epochs", 1), "".join(check(capsys, data)[1:])]
    report.main([str(run), "--out", str(run / "report")])
    for output in (*outputs, capsys.readouterr().out, (run / "train.log").read_text()):
        assert r"x\x1b[2J\r" in output and "\x1b" not in output and "\nerror: forged" not in output
