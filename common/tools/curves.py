"""The report's figures: the curves of its rows, and the score against each tuned flag. They need matplotlib."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from common.base.console import printable
from common.tools.experiments import Experiment, seeds_of
from common.tools.runs import Line, RunRecord, number
from common.tools.table import MARK, code_point, time_unit
from common.tools.tuning import Trial, Tuning, merit, score_of

Style = dict[str, Any]
Point = dict[str, float]  # a `value`, and where it stands on each axis

_WIDTH, _PANEL_HEIGHT, _LEGEND_LINE = 7.0, 1.9, 0.19  # inches; the width is that of a page's text
_TRAINING_POINTS = 50
_MOST_CURVES = 14
_MOST_TICKS = 6
_LEGEND_CHARACTERS = 100  # in a line across the figure
# Okabe and Ito's, which stay apart for the colour-blind. The dashes and markers do so in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES, _MARKERS = ("-", "--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2))), "os^Dv"
_SWITCH: Style = {"linestyle": ":", "linewidth": 1.3}
_TARGET: Style = {"linestyle": (0, (6, 3)), "linewidth": 0.8, "color": "0.45"}
_DIVERGED: Style = {"marker": "x", "markersize": 5, "linestyle": ""}
_STYLE: Any = {
    "font.size": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


def save_figure(build: Callable[[], Figure], files: Sequence[Path]) -> None:
    with rc_context(_STYLE):
        figure = build()
        ConstrainedLayoutEngine().execute(figure)  # once: a figure that has the engine is drawn twice for each file
        for file in files:
            metadata = {".png": {"Software": MARK}, ".pdf": {"Creator": MARK}}.get(file.suffix)
            figure.savefig(file, dpi=200, metadata=metadata)


def build_figure(
    experiments: Sequence[Experiment], metrics: Sequence[str], target: float | None, axes: Sequence[str] = ()
) -> Figure:
    """A row of panels for each score, the training loss and each of `metrics`, and a column for each of `axes`."""
    drawn, styles = _choose_curves(experiments)
    seeds = [seeds_of(one.runs) for one in drawn]
    runs = [run for some in seeds for run in some]
    scores = [*dict.fromkeys(run.metric for run in runs if run.metric)]
    rows = [*scores, None, *(name for name in metrics if name not in scores)]  # None is the training loss
    columns = [*dict.fromkeys("samples" if name == "tokens" else name for name in axes)] or _default_axes(runs)
    unit, seconds = time_unit(max(run.seconds for run in runs))
    counted = " or ".join(sorted({"tokens" if "epoch_tokens" in run.config else "samples" for run in runs}))
    titles = {"time": f"time ({unit})", "samples": counted, "bytes": "bytes sent"}

    figure = Figure((_WIDTH, _PANEL_HEIGHT * len(rows) + 0.3))
    grid = figure.subplots(len(rows), len(columns), sharex="col", sharey="row", squeeze=False)
    for some, one in zip(seeds, drawn, strict=True):
        placed = [_placed_lines(run, seconds) for run in some]
        switches = [place for lines in placed for line, place in lines if line["event"] == "switch"]
        for panels, metric in zip(grid, rows, strict=True):
            logs = [_points(run, lines, metric) for run, lines in zip(some, placed, strict=True)]
            for panel, along in zip(panels, columns, strict=True):
                _plot(panel, logs, along, styles[one.name])
                if switches:
                    panel.axvline(fmean(at[along] for at in switches), color=styles[one.name]["color"], **_SWITCH)
    for panels, metric in zip(grid, rows, strict=True):
        panels[0].set_ylabel(_text("training loss" if metric is None else f"validation {metric}", 22))
        for panel in panels if target is not None and metric in scores else ():
            panel.axhline(target, zorder=1, **_TARGET)
    for panel, along in zip(grid[-1], columns, strict=True):
        panel.set_xlabel(titles.get(along, along))
        _mark_axis(panel, along, runs, ticks=max(4, 12 // max(2, len(columns))))

    legend = [(_label(one.name, some), styles[one.name]) for one, some in zip(drawn, seeds, strict=True)]
    legend += [("switch to low rank", {"color": "0.3", **_SWITCH})] * any(run.events("switch") for run in runs)
    legend += [] if target is None else [(f"target {target:g}", _TARGET)]
    title = f"Each method's best row: {len(drawn)} of {len(experiments)} rows" if len(drawn) < len(experiments) else ""
    _add_legend(figure, legend, title)
    return figure


def build_tuning_figure(experiments: Sequence[Experiment], tuning: Tuning) -> Figure:
    """A method's line has its best score at each value of a flag. Its other trials are pale dots."""
    known = {one.method for one in experiments}
    without_rows = [name for name in tuning.trials if name not in known]  # all their trials have diverged
    styles = _method_styles([*(one.method for one in _choose_curves(experiments)[0]), *without_rows])
    methods = [name for name in styles if tuning.trials.get(name)]
    lines: dict[str, dict[str, list[Trial]]] = defaultdict(dict)
    for method in methods:
        for flag in dict.fromkeys(flag for trial in tuning.trials[method] for flag in trial.values):
            having = [trial for trial in tuning.trials[method] if flag in trial.values]
            if len({trial.values[flag] for trial in having}) > 1:
                lines[flag][method] = having

    columns = min(2, max(1, len(lines)))
    rows = max(1, math.ceil(len(lines) / columns))
    figure = Figure((_WIDTH, 1.4 * _PANEL_HEIGHT * rows))
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for panel, (flag, of_methods) in zip(grid.flat, lines.items(), strict=False):
        for method, trials in of_methods.items():
            _plot_trials(panel, trials, flag, tuning.sign, styles[method])
        _mark_values(panel, sorted({trial.values[flag] for trials in of_methods.values() for trial in trials}))
        panel.set_xlabel(_text(flag.rpartition(".")[2].replace("_", " "), 40))
    for panel in grid.flat[len(lines) :]:
        panel.set_visible(False)
    for panel in grid[:, 0]:
        panel.set_ylabel(_text(f"last {tuning.metric} in tuning", 30))
    _zoom_on_the_best(grid[0, 0], [tuning.trials[method] for method in methods], tuning.sign)
    legend = [(_text(method, _LEGEND_CHARACTERS - 15), styles[method]) for method in methods]
    has_diverged = any(line.get_marker() == _DIVERGED["marker"] for panel in grid.flat for line in panel.lines)
    _add_legend(figure, legend + [("all diverged", {"color": "0.3", **_DIVERGED})] * has_diverged)
    return figure


def _choose_curves(experiments: Sequence[Experiment]) -> tuple[list[Experiment], dict[str, Style]]:
    """With each one's style. Where rows are many, each method's best, and of too many the first and the best."""

    def standing(one: Experiment) -> tuple[bool, float]:
        counted = seeds_of(one.runs)[0]
        return counted.is_finished, merit(score_of(one), counted.sign)

    methods, drawn = dict.fromkeys(one.method for one in experiments), [*experiments]
    if len(drawn) > len(_COLOURS):
        drawn = [max((one for one in drawn if one.method == method), key=standing) for method in methods]
    elif len(methods) == 1:  # no other method needs the colours
        return drawn, {one.name: _style(index) for index, one in enumerate(drawn)}
    if len(drawn) > _MOST_CURVES:
        drawn = [drawn[0], *sorted(drawn[1:], key=standing, reverse=True)[: _MOST_CURVES - 1]]
    styles, seen, of_rows = _method_styles([one.method for one in drawn]), Counter[str](), {}
    for one in drawn:
        dashes = {"linestyle": _DASHES[seen[one.method] % len(_DASHES)]} if seen[one.method] else {}
        of_rows[one.name] = styles[one.method] | dashes
        seen[one.method] += 1
    return drawn, of_rows


def _method_styles(methods: Sequence[str]) -> dict[str, Style]:
    return {method: _style(index) for index, method in enumerate(dict.fromkeys(methods))}


def _default_axes(runs: Sequence[RunRecord]) -> list[str]:
    has_samples = all("position" in line for run in runs for line in run.events("train"))
    has_bytes = any(run.bytes_sent > 0 for run in runs)
    return ["steps", "samples" if has_samples else "epochs", "time", *["bytes"] * has_bytes]


def _placed_lines(run: RunRecord, seconds: int) -> list[tuple[Line, Point]]:
    """Each line, with how far the run has come by each measure. `seconds` are those of the time axis's unit."""
    ends = {line["epoch"]: line["global_step"] for line in run.events("train")}
    epoch_tokens, placed = run.config.get("epoch_tokens"), []
    before = position = sent = share = 0.0
    current = None
    for line in run.events("val") if run.config["flags"].get("evaluate") else run.lines:
        epoch = line["epoch"]
        if line["event"] == "train":
            before, current = before + position * (epoch != current), epoch
            position, sent = number(line, "position"), sent + (line.get("bytes_sent") or 0)
            begun = ends.get(epoch - 1, 0)
            share = (
                position / epoch_tokens if epoch_tokens else (line["global_step"] - begun) / max(1, ends[epoch] - begun)
            )
        epochs = epoch + (share if line["event"] == "train" else line["event"] == "val")
        place = {"steps": line["global_step"], "samples": before + position, "epochs": epochs}
        placed.append((line, place | {"time": line["elapsed"] / seconds, "bytes": sent or math.nan}))
    return placed


def _points(run: RunRecord, placed: Sequence[tuple[Line, Point]], metric: str | None) -> dict[int, Point]:
    """By a key that the seeds share. The training loss is the mean of a part of the run, and stands at its end."""
    if metric:
        validations = ((line, place) for line, place in placed if line["event"] == "val" and metric in line)
        return {line["epoch"]: {**place, "value": number(line, metric)} for line, place in validations}
    flags, parts = run.config["flags"], defaultdict(list)
    per_epoch = math.ceil(_TRAINING_POINTS / flags.get("epochs", _TRAINING_POINTS))
    part, before = 0, {"epoch": -1, "global_step": 0}
    for line, place in placed:
        if line["event"] == "train" and line["loss"] is not None:
            steps = max(1, line["global_step"] - before["global_step"])
            # The few steps that end an epoch join those before them, or they would draw a spike.
            if line["epoch"] != before["epoch"] or steps >= flags.get("print_freq", 1) / 2:
                part = line["epoch"] * (per_epoch + 1) + math.ceil((place["epochs"] - line["epoch"]) * per_epoch)
            parts[part].append((line["loss"], steps, place))
            before = line
    means = {part: sum(loss * n for loss, n, _ in some) / sum(n for _, n, _ in some) for part, some in parts.items()}
    return {part: {**some[-1][2], "value": means[part]} for part, some in parts.items()}


def _plot(panel: Axes, logs: Sequence[dict[int, Point]], along: str, style: Style) -> None:
    """The mean of the seeds at each point that all have, in a band of one standard deviation."""
    if not (points := sorted(set.intersection(*map(set, logs)))):
        return
    values, places = (np.array([[log[point][name] for point in points] for log in logs]) for name in ("value", along))
    x, mean = places.mean(0), values.mean(0)
    panel.plot(x, mean, markevery=slice(None, None, -math.ceil(len(points) / 6)), **style)
    if len(logs) > 1:
        spread = values.std(0, ddof=1)
        panel.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.18, linewidth=0)


def _mark_axis(panel: Axes, along: str, runs: Sequence[RunRecord], ticks: int) -> None:
    totals = [run.bytes_sent for run in runs if along == "bytes" and run.bytes_sent > 0]
    if totals and max(totals) > 10 * min(totals):  # or the thrifty method would hide on the axis
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(numticks=ticks + 1))
        panel.xaxis.set_minor_locator(NullLocator())
    else:
        is_whole = along != "time" and panel.get_xlim()[1] > 3
        panel.xaxis.set_major_locator(MaxNLocator(ticks, integer=is_whole, steps=[1, 2, 2.5, 5, 10], min_n_ticks=2))
    if along in ("steps", "samples", "bytes"):
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _plot_trials(panel: Axes, trials: Sequence[Trial], flag: str, sign: int, style: Style) -> None:
    scored = [trial for trial in trials if not math.isnan(trial.score)]
    best = {trial.values[flag]: trial.score for trial in sorted(scored, key=lambda trial: sign * trial.score)}
    panel.plot(sorted(best), [best[value] for value in sorted(best)], **style)
    dots: Style = style | {"linestyle": "", "alpha": 0.3, "markeredgewidth": 0}
    panel.plot([trial.values[flag] for trial in scored], [trial.score for trial in scored], **dots)
    diverged = sorted({trial.values[flag] for trial in trials} - best.keys())
    on_the_worse_edge = {"transform": panel.get_xaxis_transform(), "clip_on": False, "color": style["color"]}
    if diverged:
        panel.plot(diverged, [int(sign < 0)] * len(diverged), **_DIVERGED, **on_the_worse_edge)


def _mark_values(panel: Axes, values: Sequence[float]) -> None:
    """Ticks at tried values, on the scale that spreads those best: linear, logarithmic, or that of 1 minus them."""
    given = np.array(values, float)
    scales: list[tuple[Callable[[Any], Any], Callable[[Any], Any]]] = [(lambda x: x, lambda x: x)]
    scales += [(lambda x: np.log(np.maximum(x, 1e-300)), np.exp)] * bool(given.min() > 0)
    scales += [(lambda x: -np.log(np.maximum(1 - x, 1e-300)), lambda x: 1 - np.exp(-x))] * bool(given.max() < 1)
    forward, back = min(scales, key=lambda scale: np.diff(places := scale[0](given)).max() / np.ptp(places))
    panel.set_xscale("function", functions=(forward, back))
    places, ticks = forward(given), [0]
    for index in range(len(values)):
        ticks += [index] * bool(places[index] - places[ticks[-1]] >= np.ptp(places) / _MOST_TICKS)
    panel.set_xticks(given[ticks], [f"{values[index]:.4g}" for index in ticks])
    panel.set_xlim(back(places[0] - 0.06 * np.ptp(places)), back(places[-1] + 0.06 * np.ptp(places)))


def _zoom_on_the_best(panel: Axes, methods: Sequence[Sequence[Trial]], sign: int) -> None:
    """A few trials that have blown up would flatten all lines."""
    merits = [some for trials in methods if (some := [sign * t.score for t in trials if not math.isnan(t.score)])]
    if merits:
        top, usual = max(map(max, merits)), min(float(np.median(some)) for some in merits)
        if top > usual and min(map(min, merits)) < (bottom := usual - 3 * (top - usual)):
            panel.set_ylim(*sorted((sign * bottom, sign * (top + 0.05 * (top - bottom)))))


def _style(index: int) -> Style:
    colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "linestyle": dashes, "linewidth": 1.3, "marker": marker, "markersize": 3}


def _label(name: str, runs: Sequence[RunRecord]) -> str:
    remarks = [f"n = {len(runs)}"] * (len(runs) > 1) + ["diverged" if runs[0].has_diverged else "unfinished"] * (
        not runs[0].is_finished
    )
    return _text(f"{name} ({', '.join(remarks)})" if remarks else name, _LEGEND_CHARACTERS - 15)


def _add_legend(figure: Figure, entries: Sequence[tuple[str, Style]], title: str = "") -> None:
    """Below the panels, which keep their height."""
    longest = max(len(line) for label, _ in entries for line in label.split("\n"))
    rows = math.ceil(len(entries) / max(1, _LEGEND_CHARACTERS // (longest + 8)))
    handles = [Line2D([], [], label="-", **style) for _, style in entries]
    legend = figure.legend(handles=handles, ncols=math.ceil(len(entries) / rows), loc="outside lower center")
    legend.set_frame_on(False)
    legend.set_title(title)
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)  # afterwards, since a legend passes over labels that start with `_`
    lines = rows + bool(title) + sum(label.count("\n") for label, _ in entries)
    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE * lines)


def _text(text: str, width: int) -> str:
    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    return textwrap.fill("".join(each if ord(each) in glyphs else code_point(each) for each in printable(text)), width)
