import csv
import shutil
import statistics
from pathlib import Path

import pytest
from PIL import Image

from common.tools import report
from testbed.jobs import Job
from tests.helpers import events, train


def test_runs_side_by_side(images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, flags in (("=1+1", ["--seed", 1]), ("007", ["--seed", 2]), ("café $x", ["--lr", 0.5])):
        train(images, tmp_path / name, "--iters", 6, *flags)
    with (tmp_path / "007/metrics.jsonl").open("a") as file:
        file.write('{"event": "val", "epo')  # as a kill leaves it
    Job("trainer_multi.py", ["--test", "--dataset", "ptb", "--output-dir", tmp_path / "words"]).succeed()
    report.main(["=1+1", "007", "café $x", "007/config.json"])
    with Path("report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["run"] for row in rows] == ["./=1+1", "./007", "mean of 2", "./café $x"]
    assert [row["flags"] for row in rows] == ["lr=0.1 seed=1", "lr=0.1 seed=2", "lr=0.1", "lr=0.5"]
    assert rows[0]["classes"].startswith("8 classes: hue0, hue1")
    last = [events(tmp_path / name, "val")[-1]["top1"] for name in ("=1+1", "007")]
    assert [float(rows[2][name]) for name in ("last", "last_std")] == pytest.approx(
        [statistics.mean(last), statistics.stdev(last)], abs=1e-3
    )
    assert float(rows[3]["best"]) == max(line["top1"] for line in events(tmp_path / "café $x", "val"))
    assert f"{statistics.mean(last):.2f} ± " in capsys.readouterr().out

    report.main([".", "--out", "all/runs.csv"])
    assert f"{min(line['perplexity'] for line in events(tmp_path / 'words', 'val')):.2f}" in capsys.readouterr().out
    pytest.importorskip("matplotlib")
    assert Image.open("all/runs.png").height > Image.open("report.png").height


def test_a_run_of_format_1_without_a_validation(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format1", tmp_path / "run")
    report.main([str(folder), "--out", str(tmp_path / "report")])
    assert capsys.readouterr().out.splitlines()[1].split()[1:4] == ["1", "-", "-"]


def test_a_folder_without_runs(tmp_path):
    with pytest.raises(SystemExit, match="holds no run"):
        report.main([str(tmp_path)])
