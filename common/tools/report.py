"""Compare runs: a paper's table as CSV, Markdown and LaTeX, and with matplotlib its figures as PNG and PDF.

    python -m common.tools.report RUN... [--out PREFIX] [--target SCORE]

Runs that differ only in --seed become one row and one curve, named by what sets them apart from the others.
"""

import argparse
import csv
import gc
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from common.base.console import printable
from common.base.errors import UserError, first_few
from common.base.signals import running_tool
from common.cli.parser import path
from common.tools import table
from common.tools.experiments import (
    Experiment,
    find_baseline,
    find_experiments,
    remarks_on,
    row_holding,
    seeds_of,
    warnings_between,
    warnings_of,
)
from common.tools.runs import RunRecord, number, read_runs
from common.tools.table import FIGURES, TABLES, Row, require_replaceable
from common.tools.tuning import Tuning, find_tuning

# fmt: off
_CSV_COLUMNS = (  # programs may read them by position, so new ones go at the end
    "run", "metric", "epochs", "best", "last", "seconds", "samples_per_s", "data_wait_percent", "checkpoint_percent",
    "flags", "best_std", "last_std", "classes", "name", "n", "seed", "counted", "unfinished", "code_changes",
    "parameters", "flops", "seconds_std", "target", "reached_target", "seconds_to_target", "seconds_to_target_std",
    "diverged", "left_out", "changes", "remarks", "state", "test", "test_std", "peak_lr", "bytes_sent",
    "optimizer_bytes",
)
# fmt: on
AXES = ("steps", "samples", "tokens", "epochs", "time", "bytes")
_SHOWN_ON_REQUEST = ("loss", "ema_loss", "ema_top5", "consensus")
_ON_BEST = "last is the last validation. best was chosen on the split that it reports, so it is too optimistic."


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m common.tools.report", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("runs", type=path, nargs="+", metavar="RUN", help="run folders, or folders above them")
    add("--out", type=path, default=Path("report"), metavar="PREFIX", help="the files' path, without a suffix")
    add_display_flags(parser)
    add("--baseline", type=path, metavar="RUN", help="put the row of this run first")
    add("--name", nargs=2, action="append", default=[], metavar=("RUN", "NAME"), help="name the row of this run")
    add("--ignore", nargs="+", default=[], metavar="FLAG", help="pool runs that differ in these, or in code or data")
    return parser


def add_display_flags(parser: argparse.ArgumentParser) -> None:
    """Those that `write_report` reads."""
    add = parser.add_argument
    add("--target", type=float, metavar="SCORE", help="add the time until validation first reaches this score")
    add("--metrics", nargs="*", metavar="NAME", help="the metrics shown beside the one that picks best.pt")
    add("--axes", nargs="+", choices=AXES, default=[], help="what the curves are drawn against")


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    try:
        with running_tool():
            _report(args)
    except OSError as error:
        raise SystemExit(
            f"error: Cannot use {printable(error.filename)}: {error.strerror}. Check it, or choose another --out."
        ) from None


def _report(args: argparse.Namespace) -> None:
    prefix = args.out.with_suffix("") if args.out.suffix in TABLES + FIGURES else args.out
    runs = read_runs(args.runs)
    experiments, notes = find_experiments(runs, {Path(run).expanduser(): name for run, name in args.name}, args.ignore)
    experiments, tuning = find_tuning(experiments)
    named = args.baseline and experiments[row_holding(args.baseline, experiments, "--baseline")]
    baseline = named or find_baseline(experiments)
    experiments.sort(key=lambda one: (one is not named, one.method != baseline.method))
    write_report(experiments, tuning, prefix, args, notes)


def write_report(
    experiments: Sequence[Experiment],
    tuning: Tuning | None,
    prefix: Path,
    args: argparse.Namespace,
    notes: Sequence[str],
    warnings: Sequence[str] = (),
) -> None:
    """Print the table, and write its files and the figures."""
    runs, can_draw = [run for one in experiments for run in one.runs], find_spec("matplotlib") is not None
    of_tuning = [f".tuning{suffix}" for suffix in FIGURES]
    suffixes = [*TABLES, *FIGURES * can_draw, *of_tuning * (can_draw and tuning is not None)]
    files, metrics = {suffix: Path(f"{prefix}{suffix}") for suffix in suffixes}, _choose_metrics(runs, args.metrics)
    _check_target(runs, target := args.target)
    if "bytes" in args.axes and not any(run.bytes_sent > 0 for run in runs):
        raise UserError("No run has sent any bytes, as none does on one rank. Leave bytes out of --axes.")
    require_replaceable(files.values())

    rows = [rows_of(one.flags, one.runs, name=one.name, target=target, remarks=remarks_on(one)) for one in experiments]
    results = [_result(one, some) for one, some in zip(experiments, rows, strict=True)]
    notes = [*["± is the standard deviation over n seeds."] * any(row["n"] > 1 for row in results), _ON_BEST, *notes]
    warnings = [*warnings, *(text for one in experiments for text in warnings_of(one, target)), *warnings_between(runs)]
    print(table.as_plain_text(table.paper_columns(results, metrics) + table.speed_columns(results)))
    for line in (*notes, *(f"warning: {warning}" for warning in warnings)):
        print(printable(line))

    prefix.parent.mkdir(parents=True, exist_ok=True)
    write_csv([row for some in rows for row in some], files[".csv"])
    for suffix, render in ((".md", table.as_markdown), (".tex", table.as_latex)):
        files[suffix].write_text(render(table.paper_columns(results, metrics), notes + warnings), encoding="utf-8")
    table.remove_own(Path(f"{prefix}{suffix}") for suffix in of_tuning if suffix not in files)  # they are of other runs
    if can_draw:
        from common.tools.curves import build_figure, build_tuning_figure, save_figure

        save_figure(partial(build_figure, experiments, metrics, target, args.axes), [files[s] for s in FIGURES])
        if tuning:
            save_figure(partial(build_tuning_figure, experiments, tuning), [files[s] for s in of_tuning])
    advice = "" if can_draw else ". For curves, run: pip install matplotlib"
    print(f"Wrote {first_few(files.values(), 7)}{advice}")


def rows_of(label: str, runs: list[RunRecord], *, name: str, target: float | None, remarks: str = "") -> list[Row]:
    """One for each run, and one for their mean if several count."""
    seeds, has_seeds = seeds_of(runs), len({run.seed for run in runs}) > 1
    metrics = dict.fromkeys(metric for run in runs for metric in run.metrics)
    rows, counted = [], []
    shared: Row = {"name": name, "remarks": remarks, **({} if target is None else {"target": target})}
    for run in runs:
        last = {} if run.has_diverged else run.last_metrics
        numbers = run.summary() | {f"val/{metric}": number(last, metric) for metric in metrics}
        numbers |= {"best": math.nan} if run.has_diverged else {}
        if target is not None:
            reached = run.first_to_reach(target)
            numbers |= {"reached_target": int(bool(reached)), "seconds_to_target": number(reached or {}, "elapsed")}
        is_counted = any(run is seed for seed in seeds)
        counted += [numbers] * is_counted
        rows.append(
            {"run": str(run.path), "metric": run.metric, **numbers, **shared, "n": 1, "seed": run.seed}
            | {"flags": f"{label} seed={run.seed}".strip() if has_seeds else label, "classes": run.classes}
            | {"counted": int(is_counted), "unfinished": int(not run.is_finished), "code_changes": run.code_changes}
            | {"diverged": int(run.has_diverged), "left_out": run.left_out, "changes": run.changes, "state": run.state}
        )
    if len(seeds) > 1:
        changes = "; ".join(dict.fromkeys(run.code_changes for run in seeds if run.code_changes))
        rows.append(
            {"run": f"mean of {len(seeds)}", "metric": seeds[0].metric, **_mean(counted), **shared, "n": len(seeds)}
            | {"flags": label, "unfinished": int(not seeds[0].is_finished), "code_changes": changes}
            | {"diverged": int(seeds[0].has_diverged), "state": _states(seeds)}
        )
    return rows


def write_csv(rows: list[Row], file: Path) -> None:
    metrics = dict.fromkeys(key for row in rows for key in row if key.startswith("val/"))
    names = [*_CSV_COLUMNS, *(name for key in metrics for name in (key, table.deviation_key(key)))]
    # The byte-order mark makes Excel read UTF-8.
    with file.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as output:
        writer = csv.writer(output)
        writer.writerow(map(printable, names))
        writer.writerows([_csv_cell(row.get(name), name) for name in names] for row in rows)


def _mean(seeds: list[dict[str, float]]) -> dict[str, float]:
    """What one seed lacks, the mean lacks too."""
    mean = {}
    for key in seeds[0]:
        values = [numbers[key] for numbers in seeds]
        mean[key] = sum(values) if key == "reached_target" else fmean(values)
        has_deviation = key in ("best", "last", "test", "seconds", "seconds_to_target") or key.startswith("val/")
        if has_deviation and math.isfinite(mean[key]):
            mean[table.deviation_key(key)] = stdev(values)
    return mean


def _result(experiment: Experiment, rows: list[Row]) -> Row:
    """The one row that stands for the experiment, with the folders that it is from."""
    row = next(row for row in reversed(rows) if row.get("counted", True))
    folders = first_few([run.path for run in seeds_of(experiment.runs)], 1)
    return row | {"run": folders, "state": _states(experiment.runs), "winner": experiment.winner}


def _states(runs: Sequence[RunRecord]) -> str:
    counts = Counter(run.state for run in runs)
    return runs[0].state if len(counts) == 1 else ", ".join(f"{count} {state}" for state, count in counts.items())


def _choose_metrics(runs: Sequence[RunRecord], asked: Sequence[str] | None) -> list[str]:
    known = list(dict.fromkeys(name for run in runs for name in run.metrics))
    if asked is None:
        others = {name for run in runs for name in run.metrics if name != run.metric}
        if all(0 < len(run.config.get("classes", ())) <= 5 for run in runs):
            others.discard("top5")  # it is always 100
        if not any("smallest_class" in line for run in runs for line in run.events("val")[-1:]):
            others -= {"mean_class_top1", "ema_mean_class_top1"}  # with equal classes, they are top-1 again
        return [name for name in known if name in others and name not in _SHOWN_ON_REQUEST]
    if unknown := [name for name in asked if name not in known]:
        raise UserError(f"No run has the metric {unknown[0]}. Give --metrics some of: {first_few(known, 30)}.")
    return list(dict.fromkeys(asked))


def _check_target(runs: Sequence[RunRecord], target: float | None) -> None:
    scores = sorted({run.metric for run in runs} - {""})
    if target is not None and not math.isfinite(target):
        raise UserError(f"--target is {target}. Give a score, such as 70.")
    if target is not None and len(scores) != 1:
        raise UserError(
            f"--target needs one metric, and these runs are scored by {first_few(scores) or 'none'}. "
            "Leave it out, or name only runs with the same metric."
        )


def _csv_cell(value: Any, column: str) -> Any:
    if value is None:
        return ""
    if not isinstance(value, str):
        return "" if not math.isfinite(value) else round(value, 4) if abs(value) >= 1 else float(f"{value:.4g}") or 0
    if column in ("flags", "classes"):
        return printable(value)  # it starts with words of ours
    if column != "run":
        return table.spreadsheet(value)
    # A spreadsheet would run `=x`, and take `007` or `mar-1` for a number or a date. `./007` is still the run's path.
    return printable(value if value.startswith(("/", "./", "../", "mean of ")) else f"./{value}")


if __name__ == "__main__":
    main()
    gc.freeze()  # or the exit would spend a second on garbage
