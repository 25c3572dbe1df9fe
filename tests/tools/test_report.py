import csv
import html
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from common.base.console import printable
from common.run.config import describe_launch
from common.tools import report, table
from common.tools.experiments import find_experiments, name_experiments
from common.tools.runs import read_runs
from common.tools.tuning import find_tuning
from tests.helpers import events, only_error, parse_args, start, train
from tests.testbed.jobs import Job

FIXTURES = Path(__file__).parents[1] / "fixtures"
HOSTILE = ["_a|b\\|c", "$x^2$ 50% & #1 {}~", "[1] *b* <i> `c`", "=1+1", "é \N{GREEK SMALL LETTER ALPHA} 猫\x1b\n--"]
SWITCH = {"event": "switch", "epoch": 2, "elapsed": 25, "parameters_after": 250_000, "flops_after": 3_000_000}
NAMES = st.text(st.sampled_from("\\{}$&#^_%~|<>[]*`'\"-,=+@ \t\n\x1bé猫a1") | st.characters(), max_size=12)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, command="train_imagenet", scores=(50, 60, 70), *, pace=10, more=(), own=None, **details):
    """A folder with the flags that a real script resolves `command` to, and a validation every `pace` seconds."""
    script, *flags = command.split()
    settings = parse_args(["--recipe", "standard", *flags], script)[-1]
    config = describe_launch(settings, 4, {"code": {"the script": script, "common/": "a"}})
    if script == "train_lowrank":
        config["lowrank"] = {"base": "resnet18", "layers": {"fc": {"rank": 2}} if "--factorize" in flags else {}}
    for key in ("flags", "training_flags"):
        config[key] |= own or {}
    lines = []
    for epoch, score in enumerate(scores):
        place = {"epoch": epoch, "elapsed": pace * (epoch + 1)}
        lines.append({"event": "train", **place, "loss": 1 / (epoch + 1), "samples_per_s": 10**epoch, "data_wait_s": 0})
        lines.append({"event": "val", **place, **(score if isinstance(score, dict) else {"top1": score})})
    lines = sorted([*lines, *more], key=lambda line: line["elapsed"])
    Path("runs", name).mkdir(parents=True)
    Path("runs", name, "config.json").write_text(json.dumps(config | details))
    Path("runs", name, "metrics.jsonl").write_text("\n".join(json.dumps({"global_step": 0} | one) for one in lines))


def experiments():
    return {
        one.name: [run.path.name for run in one.runs] for one in find_experiments(read_runs([Path("runs")]), {}, ())[0]
    }


def rows():
    with Path("report.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def tables(monkeypatch):
    """Reports without matplotlib, and returns the Markdown table by name and heading."""
    monkeypatch.setattr(report, "find_spec", lambda _: None)

    def run(*flags):
        report.main(["runs", *map(str, flags)])
        lines = [line for line in Path("report.md").read_text().splitlines() if line.startswith("|")]
        heading, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        return {cells[0]: dict(zip(heading, cells, strict=True)) for cells in body}

    return run


def test_real_runs_side_by_side(images, tmp_path, capsys):
    for name, flags in (("=1+1", ["--seed", 1]), ("007", ["--seed", 2]), ("café $x", ["--lr", 0.5])):
        train(images, tmp_path / name, "--iters", 6, *flags)
    with (tmp_path / "007/metrics.jsonl").open("a") as file:
        file.write('{"event": "val", "epo')  # as a kill leaves it
    report.main(["=1+1", "007", "café $x", "007/config.json"])
    found = rows()
    assert [row["run"] for row in found] == ["./=1+1", "./007", "mean of 2", "./café $x"]
    assert [row["flags"] for row in found] == ["lr=0.1 seed=1", "lr=0.1 seed=2", "lr=0.1", "lr=0.5"]
    assert [row["name"] for row in found] == ["lr 0.1", "lr 0.1", "lr 0.1", "lr 0.5"]
    assert found[0]["classes"].startswith("8 classes: hue0, hue1")
    last = [events(tmp_path / name, "val")[-1]["top1"] for name in ("=1+1", "007")]
    assert float(found[3]["best"]) == max(line["top1"] for line in events(tmp_path / "café $x", "val"))
    output = capsys.readouterr().out
    assert f"{statistics.mean(last):.2f} ± {statistics.stdev(last):.2f}" in output and "mean of" not in output


def test_methods_are_named_across_scripts():
    write_run("a")
    write_run("b", "trainer_multi --seed 1")
    write_run("c", "train_gossip --all-reduce --seed 2")
    write_run("d", "train_lowrank --mode vanilla --seed 3")
    write_run("e", "trainer_multi --optimizer KFAC")
    write_run("f", "train_imagenet --optimizer kfac --seed 1")
    write_run("g", "train_gossip --overlap")
    write_run("h", "train_lowrank --factorize fc --fr-warmup-epoch 1")
    write_run("i", "trainer_multi --lr 0.05")
    write_run("j", "trainer_multi --dnn resnet50")
    write_run("k", "train_imagenet -a resnet50 --seed 1 -p 3")
    assert experiments() == {
        "baseline": ["a", "b", "c", "d"],
        "KFAC": ["e", "f"],
        "gossip, overlap": ["g"],
        "low rank": ["h"],
        "lr 0.05": ["i"],
        "resnet50": ["j", "k"],
    }


@pytest.mark.parametrize(
    ("commands", "names"),
    [
        ([""], ["resnet18"]),
        (["", "--optimizer adam --lr 0.1"], ["SGD", "AdamW"]),
        (["", "--sync gossip", "--sync gossip --push-sum False"], ["all-reduce", "gossip", "gossip, no push sum"]),
        (["--optimizer kfac", "--optimizer kfac --damping 1"], ["damping 0.1", "damping 1"]),
        (["--data /x/cats", "--data /x/cars"], ["data cats", "data cars"]),
        (["", "--ema-decay 0.9"], ["baseline", "ema decay 0.9"]),
        (["", "--tf32 False"], ["baseline", "tf32 off"]),
        (["-j 1", "-j 2"], ["workers 1", "workers 2"]),
        (["-j 1", "-j 2 --nesterov"], ["baseline", "nesterov"]),
    ],
)
def test_names(commands, names):
    for number, flags in enumerate(commands):
        write_run(str(number), f"train_imagenet {flags}")
    assert list(experiments()) == names


@pytest.mark.parametrize(
    "other",
    [
        {"code": {"the script": "edited", "common/": "a"}},
        {"code": {"the script": "train_imagenet", "common/": "edited"}},
        {"code": {}},
        {"code_changes": ["the script changed at step 1"]},
        {"script": "mine"},
        {"val_fingerprint": "other"},
        {"classes": ["cat", "dog"]},
        {"directory": "/other/data"},
        {"world_size": 2},
        {"precision": "bf16"},
        {"best_by": {"metric": "top1", "higher": False}},
        *({"own": {name: 7}} for name in ("rank", "mode", "warmup", "num_steps", "damping", "factorize")),
    ],
    ids=str,
)
def test_other_experiments_are_not_seeds(other):
    write_run("a")
    write_run("b", "train_imagenet --seed 1", **other)
    assert list(experiments().values()) == [["a"], ["b"]]


CHOICES = {"optimizer": ["sgd", "kfac"], "low_rank": [False, True], "lr": [0.1, 0.05], "code": ["a", "b"]}
OWN_CHOICES = {"overlap": [True], "damping": [0.1, 1], "workers": [0, 4]}
CONDITIONS = st.fixed_dictionaries(
    {name: st.sampled_from(values) for name, values in CHOICES.items()},
    optional={name: st.sampled_from(values) for name, values in OWN_CHOICES.items()},
)


@given(st.lists(CONDITIONS, min_size=1, max_size=8, unique_by=lambda one: str(sorted(one.items()))))
def test_different_experiments_get_different_names(conditions):
    names, _ = name_experiments(conditions)
    assert len(set(names)) == len(conditions)


def test_a_copy_is_named_by_its_file_and_code_can_be_ignored(tables):
    write_run("a", "trainer_multi")
    write_run("b", "train_imagenet --seed 1", code={"the script": "f00", "common/": "a"})
    Path("runs/b/source/f00").mkdir(parents=True)
    Path("runs/b/source/f00/losses.py").write_text("")
    Path("runs/b/source/f00/sam.py").write_text('cli.Parser("train_imagenet", __doc__)')
    assert list(tables()) == ["baseline", "sam"]
    assert [row["n"] for row in tables("--ignore", "script", "code").values()] == ["2"]
    assert list(tables("--name", "runs/b", "baseline")) == ["baseline (2)", "baseline"]


def test_seeds_without_the_unfinished_and_the_repeated(tables, capsys):
    sizes = {"parameters": 11_689_512, "flops": 999_700_000}
    write_run("a", scores=(10, 72, 70), started="2", **sizes)
    write_run("b", scores=(1, 1, 1), started="1", **sizes)
    write_run("c", "train_imagenet --seed 1", (20, 30, 76), pace=20, **sizes)
    write_run("d", "train_imagenet --seed 2", (5, 5), **sizes)
    (row,) = tables("--target", 71).values()
    assert (row["n"], row["best top1"], row["last top1"]) == ("2", "74.00 ± 2.83", "73.00 ± 4.24")
    assert (row["parameters"], row["FLOPs"], row["time to 71 (s)"]) == ("11.7M", "1.00G", "40.0 ± 28.3")
    output = capsys.readouterr().out
    assert "runs/b, which repeats seed 0" in output and "runs/d, which is unfinished" in output
    assert [row["counted"] for row in rows()] == ["1", "0", "1", "0", ""]
    assert float(rows()[3]["samples_per_s"]) == 5.5
    assert tables("--target", 75)["resnet18"]["time to 75 (s)"] == "only 1 of 2"
    assert "not reached by runs/a." in capsys.readouterr().out and rows()[-1]["seconds_to_target"] == ""
    assert tables("--target", 99)["resnet18"]["time to 99 (s)"] == "never"


def test_low_rank_has_the_size_and_the_best_score_after_its_switch(tables, capsys):
    write_run("a", "train_lowrank --factorize fc", (50, 80, 70), more=[SWITCH], parameters=10**6, flops=None)
    write_run("b", scores=[10], parameters=10**6, flops=None)
    full, low = tables("--target", 75).values()
    assert [low[name] for name in ("name", "best top1", "parameters", "FLOPs")] == [
        "low rank",
        "70.00",
        "250k",
        "3.00M",
    ]
    assert [full[name] for name in ("epochs", "FLOPs", "time to 75 (s)")] == ["1 (unfinished)", "-", "not yet"]
    assert "reaches 75 before its switch" in capsys.readouterr().out


def test_own_metrics_without_a_loss(tables, capsys):
    scores = [{"mae": mae, "r2": r2, "r2_std": 3} for mae, r2 in ((0.5, 0.1), (0.00002, 0.9), (None, 0.8))]
    best = {"event": "best", "epoch": 1, "elapsed": 20, **scores[1]}
    changes = ["the script changed at step 1"]
    write_run("a", scores=scores, more=[best], best_by={"metric": "mae", "higher": False}, code_changes=changes)
    (row,) = tables("--target", 0.1).values()
    assert [row[name] for name in ("best mae", "last mae", "r2", "time to 0.1 (s)")] == [
        "2.00e-05",
        "-",
        "0.8000",
        "20.0",
    ]
    assert [rows()[0][name] for name in ("best", "val/r2_std", "code_changes")] == ["2e-05", "3", *changes]
    assert re.search("warning: .*the script changed at step 1", capsys.readouterr().out)
    assert "r2" not in tables("--metrics")["resnet18"]
    write_run("b", "train_imagenet --lr 1", [{"r2": 0.3}] * 3)  # no metric picks a best.pt
    assert tables()["lr 1"]["r2"] == "0.3000"


def test_the_figure_has_the_mean_the_band_and_the_switch():
    pytest.importorskip("matplotlib")
    from common.tools.curves import build_figure

    for seed, scores in enumerate([(10, 20, 30), (12, 26, 30), (14, 32, 30), (99,)]):
        command = f"train_lowrank --factorize fc --seed {seed}"
        write_run(str(seed), command, scores, pace=9 + seed, more=[SWITCH] * (seed < 3))
    ours, _ = find_experiments(read_runs([Path("runs")]), {Path("runs/0"): "_ours"}, ())
    figure = build_figure(ours, [], None, ["epochs", "time"])
    (curve, switch), (timed, timed_switch) = (axes.lines for axes in figure.axes[:2])
    assert curve.get_xydata().tolist() == [[1, 12], [2, 26], [3, 30]] and list(timed.get_xdata()) == [10, 20, 30]
    band = {tuple(point) for point in figure.axes[0].collections[0].get_paths()[0].vertices}
    assert band == {(1, 10), (1, 14), (2, 20), (2, 32), (3, 30)}
    assert (switch.get_xdata()[0], timed_switch.get_xdata()[0]) == (2, 25)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_ours (n = 3)", "switch to low rank"]


@pytest.mark.filterwarnings("error")  # as of a glyph that the font lacks
def test_any_name_gets_through_every_format_twice():
    pytest.importorskip("matplotlib")
    flags = []
    for number, name in enumerate(HOSTILE):
        write_run(str(number), f"train_imagenet --lr {number}", [{"top1": 1, "$\\x$": 2}] * 3)
        flags += ["--name", f"runs/{number}", name]
    for _ in range(2):
        report.main(["runs", *flags])
    assert [row["name"] for row in rows()][:4] == [f"'{name}" for name in HOSTILE[:4]]
    assert Path("report.png").read_bytes().startswith(b"\x89PNG") and b"/Type3" not in Path("report.pdf").read_bytes()
    if shutil.which("pdflatex"):
        paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report}\end{document}"
        Path("paper.tex").write_text(paper)
        subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], check=True, timeout=60)


@given(NAMES)
def test_markdown_reads_back_as_the_name(name):
    text = table.markdown(name)
    assert not re.search(r"[\\|<>&$~*_`\[\]\n]", re.sub(r"\\[^|\w]|\\_|&#\d+;", "", text))
    assert html.unescape(re.sub(r"\\(.)", r"\1", text)) == printable(name)


@given(NAMES)
@example("\\input{x}")
def test_latex_has_only_harmless_commands(name):
    harmless = r"\\text[a-z]+\{\}|\\texttt\{\\char34\}|\\ss\{\}|\\[`'^~\"rvc]\{[A-Za-z]\}|\$\\[A-Za-z]+\$|\\[#$%&_{}]"
    rest = re.sub(rf"{harmless}|\{{[][*]?\}}", "x", table.latex(name))
    assert rest.isascii() and rest.isprintable() and not re.search(r"[][\\{}$&#^_%~|<>*`'\"]|--", rest)


@given(NAMES)
@example("mar-1")
def test_a_spreadsheet_gets_text(name):
    cell = table.spreadsheet(name)
    assert cell in (printable(name), f"'{printable(name)}") and not re.match(r"[-=+@\s\d]|mar-1", cell)


@pytest.mark.parametrize("suffix", ["csv", "md", "tex", "png", "pdf"])
def test_other_files_are_not_overwritten(suffix):
    pytest.importorskip("matplotlib")
    write_run("a")
    Path(f"paper.{suffix}").write_text("months of work")
    with pytest.raises(SystemExit, match=f"would overwrite paper.{suffix}, .* another --out"):
        report.main(["runs", "--out", "paper"])
    assert [file.read_text() for file in Path().glob("paper.*")] == ["months of work"]


def test_the_first_releases_runs_and_report(capsys):
    pytest.importorskip("matplotlib")
    report.main([str(FIXTURES / "abecfca/runs"), str(FIXTURES / "format1")])
    assert ["sync=gossip" in row["flags"] for row in rows()[:2]] == [False, True]
    old = "run metric epochs best last seconds samples_per_s data_wait_percent checkpoint_percent flags best_std"
    assert list(rows()[0])[:13] == [*old.split(), "last_std", "classes"]
    assert [(row["last"], row["parameters"]) for row in rows()[::3]] == [("", ""), ("100.0", "7588")]

    import_module("matplotlib.figure").Figure().savefig("report.png")  # without a mark, as the release's
    report.main([str(FIXTURES / "format1"), "--out", "report.csv"])
    assert "Wrote report.csv, report.md, report.tex, report.png, report.pdf" in capsys.readouterr().out


def report_without_matplotlib(*flags):
    sys.modules["matplotlib"] = None
    report.main(list(map(str, flags)))


def test_without_matplotlib():
    write_run("a")
    job = Job(report_without_matplotlib, [Path("runs").resolve(), "--out", Path("out/r").resolve()])
    assert "pip install matplotlib" in job.succeed()
    assert sorted(file.name for file in Path("out").iterdir()) == ["r.csv", "r.md", "r.tex"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("empty", "holds no run"),
        ("--target 70", "needs one metric, and these runs are scored by top1, wer"),
        ("--target nan", "Give a score"),
        ("--metrics f1", "No run has the metric f1. Give --metrics some of: top1, wer"),
        ("--ignore speed", "They differ in: lr"),
        ("--name runs x", "holds runs of 2 rows"),
        ("--name runs/a x --name runs/b x", "one name of its own"),
    ],
)
def test_bad_input(flags, words):
    write_run("a")
    write_run("b", "train_imagenet --lr 1", [{"wer": 3}])
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=words):
        report.main(["runs", *flags.split()])
    assert not list(Path().glob("report.*"))


def test_a_metric_of_only_the_last_validation(tables, capsys):
    write_run("a", scores=(50, 70, {"top1": 60, "tta_top1": 64}))
    write_run("b", "train_imagenet --seed 1", scores=(50, 60, {"top1": 70, "tta_top1": 72}))
    tables()
    assert [float(row["val/tta_top1"]) for row in rows()] == [64, 72, 68]
    assert "best was chosen on the split that it reports" in capsys.readouterr().out


def test_the_last_validation_leads_and_no_seed_or_image_is_dropped_unmarked(tables):
    write_run("a", scores=(50, 70, 60))
    write_run("b", "train_imagenet --seed 1", scores=(50, 60, 64))
    write_run("c", "train_imagenet --seed 2", scores=(90,), more=[{"event": "diverged", "epoch": 1, "elapsed": 11}])
    write_run("d", "train_imagenet --seed 3", scores=(50,))
    write_run("a/e", "train_imagenet --seed 4", scores=[{"top1": 99, "left_out": 2}] * 3)
    write_run("a/previous-1", "train_imagenet --seed 5")
    write_run("f", "train_imagenet --lr 9", scores=(90,), more=[{"event": "diverged", "epoch": 1, "elapsed": 11}])
    table = tables()
    assert [name for name in table["baseline"] if "top1" in name] == ["last top1", "best top1"]
    assert {name: (row["n"], row["last top1"], row["remarks"]) for name, row in table.items()} == {
        "baseline": ("2", "62.00 ± 2.83", "1 of 4 seeds diverged; 1 of 4 seeds unfinished"),
        "2 image(s) left out": ("1", "99.00", "2 image(s) left out"),
        "lr 9": ("1", "-", "diverged"),
    }


@pytest.mark.parametrize(
    ("flags", "details", "name"),
    [
        ("--optimizer slim --update-freq 46", {}, "slim never acted"),
        ("--optimizer slim --update-freq 45", {}, "SLIM"),
        ("--optimizer kfac --kfac-update-freq 0", {}, "kfac never acted"),
        ("--optimizer muon --lr 0.1", {"has_hidden_layers": False}, "AdamW, muon never acted"),
        ("--sync powersgd", {"powersgd_start": 90}, "powersgd never acted"),
        ("--sync gossip --nprocs-per-node 4", {}, "gossip never acted"),
        ("--sync diloco --local-steps 91", {}, "no sync, diloco never acted"),
    ],
)
def test_a_method_that_never_acted_lends_no_name(tables, flags, details, name):
    last = [{"event": "checkpoint", "epoch": 3, "elapsed": 31, "global_step": 90, "stall_s": 0}]
    write_run("a", more=last)
    write_run("b", f"train_imagenet {flags}", more=last, **details)
    assert ("never acted" in tables()[name].get("remarks", "")) == ("never" in name)


def test_a_seed_that_diverges_early_stays_in_its_row(tables):
    write_run(
        "a", "train_imagenet --optimizer slim --update-freq 5", [{"top1": 9, "left_out": 1, "global_step": 99}] * 3
    )
    diverged = [{"event": "diverged", "epoch": 0, "elapsed": 1}]
    write_run("b", "train_imagenet --optimizer slim --update-freq 5 --seed 1", (), more=diverged)
    assert [row["remarks"] for row in tables().values()] == ["1 of 2 seeds diverged; 1 image(s) left out"]


def test_control_codes_reach_no_file(tables):
    write_run("a\x1b[2J", own={"tag": "\x1b[2J"}, classes=["\x1b[2J", "b"])
    write_run("b")
    tables()
    assert not any(b"\x1b" in file.read_bytes() for file in Path().glob("report.*"))


def test_the_usual_value_of_a_flag_that_some_rows_lack():
    names, notes = name_experiments(
        [{"width": 8, "epochs": 1}, {"width": 8, "epochs": 2}, {"epochs": 2}] * 2
        + [{"width": 8, "epochs": 2}, {"width": 4, "epochs": 2}]
    )
    assert names[0] == "1 epoch"
    assert "width 8 where that applies" in notes[0]


def test_own_methods_and_soaps_betas_name_their_rows():
    lion = Path(__file__).parents[2] / "examples/lion.py"
    write_run("lion", f"train_imagenet --optimizer {lion}:Lion --lr 0.003")
    write_run("seed", f"train_imagenet --optimizer {os.path.relpath(lion)}:Lion --lr 0.003 --seed 1")
    assert experiments() == {"resnet18, Lion": ["lion", "seed"]}
    write_run("adamw", "train_imagenet --optimizer adamw --lr 0.003")
    write_run("soap", "train_imagenet --optimizer soap")
    write_run("tuned", "train_imagenet --optimizer soap --betas 0.9 0.999")
    write_run("plain", "train_imagenet --optimizer torch.optim:RMSprop --lr 0.003 --optimizer-args centered=false")
    assert {*experiments()} == {"Lion", "AdamW", "SOAP", "SOAP, betas 0.9 0.999", "RMSprop, centered false"}


def test_the_baseline_comes_first(tables):
    for name, flags in enumerate(["--optimizer muon", "--optimizer adamw --sync gossip", "--optimizer adamw"]):
        write_run(str(name), f"train_imagenet --lr 0.1 {flags}")
    assert [*tables()] == ["AdamW", "Muon", "AdamW, gossip"]
    write_run("3", "train_imagenet --nesterov")
    write_run("4")
    assert [*tables()] == ["SGD", "Muon", "AdamW, gossip", "AdamW", "SGD, nesterov"]
    assert next(iter(tables("--baseline", "runs/1"))) == "AdamW, gossip"


def test_a_run_that_owes_its_test_score_is_unfinished(tables):
    for seed, score in enumerate([40, 44, None]):
        line = {"event": "test", "epoch": 3, "elapsed": 31, "top1": score}
        write_run(str(seed), f"train_imagenet --seed {seed}", more=[line] * bool(score), has_test=True)
    (row,) = tables().values()
    assert (row["n"], row["test top1"], row["state"]) == ("2", "42.00 ± 2.83", "2 finished, 1 stopped")


def test_each_methods_line_against_its_tuned_flags_in_its_one_colour(tables):
    pytest.importorskip("matplotlib")
    from common.tools.curves import build_figure, build_tuning_figure

    diverged = [{"event": "diverged", "epoch": 2, "elapsed": 31}]
    for optimizer, bonus in (("muon", 10), ("sgd", 0)):
        for lr, wd, score in [(4, 1, 30), (1, 1, 20), (2, 1, 40), (2, 0.1, 50), (2, 10, 10), (8, 1, 0)]:
            command = f"train_imagenet --optimizer {optimizer} --lr {lr} --wd {wd}"
            write_run(f"{optimizer}{lr}-{wd}", command, [score + bonus] * 3, more=diverged * (lr == 8))
    assert [*tables()][:2] == ["SGD, lr 1", "SGD, lr 2, weight decay 0.1"]
    found, tuning = find_tuning(find_experiments(read_runs([Path("runs")]), {}, ())[0])
    by_rate, by_decay = build_tuning_figure(found, tuning).axes
    assert (by_rate.get_xlabel(), by_decay.get_xlabel()) == ("lr", "weight decay")
    muon, sgd = (line for line in by_rate.lines if line.get_linestyle() == "-")
    assert sgd.get_xydata().tolist() == [[1, 20], [2, 50], [4, 30]] and [*muon.get_ydata()] == [30, 60, 40]
    assert [[*line.get_xdata()] for line in by_rate.lines if line.get_marker() == "x"] == [[8], [8]]
    for panel in build_figure(found, [], None).axes[:3]:  # of each method, the best row
        assert {line.get_color(): line.get_ydata()[-1] for line in panel.lines} == {
            muon.get_color(): 60,
            sgd.get_color(): 50,
        }

    write_run("first", "train_imagenet --optimizer sgd --lr 2 --wd 0.1 --seed 1", [5] * 3, more=diverged)
    found, _ = find_tuning(find_experiments(read_runs([Path("runs")]), {}, ())[0])
    assert sorted(line.get_ydata()[-1] for line in build_figure(found, [], None).axes[0].lines) == [50, 60]


def test_real_runs_states_costs_and_axes(few_images, tables, capsys):
    pytest.importorskip("matplotlib")
    from common.tools.curves import build_figure

    flags = ["--iters", 3, "-b", 8, "-p", 2, "--warmup-epochs", 0, "--lr-schedule", "cosine", "--lr", 0.16]
    flags += ["--optimizer", "adamw"]
    train(few_images, Path("runs/a").absolute(), *flags, ranks=2)
    (row,) = tables().values()
    parameters = int(float(rows()[0]["parameters"]))
    assert row["peak lr"] == "0.01" and max(line["lr"] for line in events(Path("runs/a"), "train")) < 0.01
    assert float(rows()[0]["bytes_sent"]) == 6 * 4 * parameters
    assert float(rows()[0]["optimizer_bytes"]) == pytest.approx(2 * 4 * parameters, rel=0.01)
    assert "state" not in row and "mean_class_top1" not in row and " finished " in capsys.readouterr().out
    scores = build_figure(find_experiments(read_runs([Path("runs")]), {}, ())[0], [], None).axes[:4]
    times = [line["elapsed"] for line in events(Path("runs/a"), "val")]
    assert [[*panel.lines[0].get_xdata()] for panel in scores] == [
        [3, 6],
        [48, 96],
        times,
        [12 * parameters, 24 * parameters],
    ]

    failing = [few_images, Path("runs/b").absolute(), *flags, "--seed", 1]
    assert "no luck" in only_error(start(*failing, ranks=2, prepare=fail_on_rank_1))
    tables()
    assert [row["state"] for row in rows()] == ["finished", "failed"]
    assert "runs/b has failed: no luck" in capsys.readouterr().out
    train(*failing, "--max-steps", 1, ranks=2)
    assert tables()["tiny"]["state"] == "1 finished, 1 stopped"


def fail_on_rank_1(rank):
    from common.base.errors import UserError
    from common.run.loop import Run

    def fail(*_):
        raise UserError("no luck")

    if rank == 1:
        Run.end_step = fail
