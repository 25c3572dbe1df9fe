"""Compare runs: a table, the same as CSV, and with matplotlib their curves.

    python -m common.tools.report RUN... [--out PREFIX]

Runs that differ only in --seed get a row with their mean and standard deviation.
"""

import argparse
import csv
import math
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from common.base.console import format_duration, printable, printable_lines
from common.base.errors import UserError
from common.cli.parser import path
from common.tools.runs import RunRecord, differing_flags, read_runs

Row = dict[str, Any]
_HEADINGS = {
    "run": "run",
    "metric": "metric",
    "epochs": "epochs",
    "best": "best",
    "last": "last",
    "seconds": "time",
    "samples_per_s": "samples/s",
    "data_wait_percent": "data wait",
    "checkpoint_percent": "checkpoints",
    "flags": "flags that differ",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m common.tools.report", description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=path, nargs="+", metavar="RUN", help="run folders, or folders above them")
    parser.add_argument("--out", type=path, default=Path("report"), metavar="PREFIX", help="of the .csv and the .png")
    args = parser.parse_args(argv)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names need not be valid UTF-8
    prefix = args.out.with_suffix("") if args.out.suffix in (".csv", ".png") else args.out
    try:
        groups = group_by_flags(read_runs(args.runs))
        rows = [row for label, members in groups.items() for row in rows_of(label, members)]
        print_table(rows)
        prefix.parent.mkdir(parents=True, exist_ok=True)
        write_csv(rows, Path(f"{prefix}.csv"))
        if find_spec("matplotlib"):
            draw(groups, Path(f"{prefix}.png"))
            print(printable(f"Wrote {prefix}.csv and {prefix}.png"))
        else:
            print(f"Wrote {printable(prefix)}.csv. For curves, run: pip install matplotlib")
    except UserError as error:
        raise SystemExit(f"error: {printable_lines(error)}") from None
    except OSError as error:
        raise SystemExit(
            f"error: Cannot use {printable(error.filename)}: {error.strerror}. Check it, or choose another --out."
        ) from None


def group_by_flags(runs: list[RunRecord]) -> dict[str, list[RunRecord]]:
    """By the flags other than the seed that set them apart."""
    groups: dict[str, list[RunRecord]] = {}
    for run, flags in zip(runs, differing_flags(runs), strict=True):
        groups.setdefault(" ".join(f"{name}={value}" for name, value in flags.items() if name != "seed"), []).append(
            run
        )
    return groups


def rows_of(label: str, runs: list[RunRecord]) -> list[Row]:
    summaries, seeds = [run.summary() for run in runs], [run.config["flags"].get("seed") for run in runs]
    rows = [
        {
            "run": str(run.path),
            "metric": run.metric,
            **summary,
            "classes": run.classes,
            "flags": f"{label} seed={seed}".strip() if len(set(seeds)) > 1 else label,
        }
        for run, summary, seed in zip(runs, summaries, seeds, strict=True)
    ]
    # A run that is still on its way would pull the mean down, and a seed's second run would count it twice.
    most_epochs = max(summary["epochs"] for summary in summaries)
    furthest = list(
        {seed: one for seed, one in zip(seeds, summaries, strict=True) if one["epochs"] == most_epochs}.values()
    )
    if len(furthest) > 1:
        columns = {name: [summary[name] for summary in furthest] for name in furthest[0]}
        spreads = {
            f"{name}_std": stdev(columns[name]) for name in ("best", "last") if all(map(math.isfinite, columns[name]))
        }
        means = {name: fmean(values) for name, values in columns.items()}
        rows.append({"run": f"mean of {len(furthest)}", "metric": runs[0].metric, **means, **spreads, "flags": label})
    return rows


def print_table(rows: list[Row]) -> None:
    table = [list(_HEADINGS.values()), *([_cell(row, name) for name in _HEADINGS] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def write_csv(rows: list[Row], file: Path) -> None:
    names = [*_HEADINGS, "best_std", "last_std", "classes"]
    # The byte-order mark makes Excel read UTF-8.
    with file.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as output:
        writer = csv.writer(output)
        writer.writerow(names)
        writer.writerows([_csv_cell(row.get(name, math.nan), name) for name in names] for row in rows)


def draw(groups: dict[str, list[RunRecord]], file: Path) -> None:
    """A row for the training loss and for each metric, against epoch and time. A group's seeds share a colour."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    metrics = ["training loss", *dict.fromkeys(run.metric for runs in groups.values() for run in runs if run.metric)]
    figure = Figure((11, 3.2 * len(metrics) + 0.25 * len(groups)), layout="constrained")
    axes = dict(zip(metrics, figure.subplots(len(metrics), 2, sharey="row", sharex="col", squeeze=False), strict=True))
    handles = []
    for number, (label, runs) in enumerate(groups.items()):
        style: dict[str, Any] = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3], "marker": "."}
        name = printable(label or runs[0].path).replace("$", r"\$")
        handles.append(Line2D([], [], label=name if len(name) <= 140 else f"{name[:137]}...", **style))
        for run in runs:
            for title, key, lines in (
                ("training loss", "loss", run.losses_by_epoch()),
                (run.metric, run.metric, run.events("val")),
            ):
                if lines:
                    values = [math.nan if line[key] is None else line[key] for line in lines]
                    axes[title][0].plot([line["epoch"] + 1 for line in lines], values, **style)
                    axes[title][1].plot([line["elapsed"] / 60 for line in lines], values, **style)
    for title, (by_epoch, by_time) in axes.items():
        by_epoch.set_ylabel(title if title == metrics[0] else f"validation {title}")
        by_epoch.xaxis.set_major_locator(MaxNLocator(integer=True))
        for panel in (by_epoch, by_time):
            panel.grid(alpha=0.3)
    by_epoch.set_xlabel("epoch")
    by_time.set_xlabel("minutes")
    figure.legend(handles=handles, loc="outside lower center", frameon=False)
    figure.savefig(file, dpi=110)


def _cell(row: Row, name: str) -> str:
    value = row[name]
    if isinstance(value, str):
        return printable(value)
    if not math.isfinite(value):
        return "-"
    if name in ("best", "last"):
        return f"{value:.2f}" + (f" ± {row[f'{name}_std']:.2f}" if f"{name}_std" in row else "")
    return format_duration(value) if name == "seconds" else f"{value:.1f}%" if "percent" in name else f"{value:,.0f}"


def _csv_cell(value: Any, column: str) -> Any:
    if not isinstance(value, str):
        return round(value, 4) if math.isfinite(value) else ""
    if column != "run":
        return value  # it starts with words of ours
    # A spreadsheet would run `=x`, and take `007` or `mar-1` for a number or a date. `./007` is still the run's path.
    return value if value.startswith(("/", "./", "../", "mean of ")) else f"./{value}"


if __name__ == "__main__":
    main()
