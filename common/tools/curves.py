"""The report's figure. It needs matplotlib."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from common.base.console import printable
from common.tools.experiments import seeds_of
from common.tools.runs import RunRecord, number
from common.tools.table import MARK, code_point, time_unit

_WIDTH, _PANEL_HEIGHT, _LEGEND_LINE = 7.0, 2.3, 0.19  # inches; the width is that of a page's text
_TRAINING_POINTS = 50
_LEGEND_CHARACTERS = 100  # in a line across the figure
# Okabe and Ito's, which stay apart for the colour-blind. The dashes and markers do so in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES, _MARKERS = ("-", "--", "-."), "os^Dv"
_SWITCH: dict[str, Any] = {"linestyle": ":", "linewidth": 1.3}
_TARGET: dict[str, Any] = {"linestyle": (0, (6, 3)), "linewidth": 0.8, "color": "0.45"}
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


class Panel(NamedTuple):
    metric: str | None  # None is the training loss
    by_time: bool = False


def save_figure(
    groups: Mapping[str, Sequence[RunRecord]], files: Sequence[Path], metrics: Sequence[str], target: float | None
) -> None:
    with rc_context(_STYLE):
        figure = build_figure(groups, metrics, target)
        for file in files:
            metadata = {".png": {"Software": MARK}, ".pdf": {"Creator": MARK}}.get(file.suffix)
            figure.savefig(file, dpi=200, metadata=metadata)


def build_figure(groups: Mapping[str, Sequence[RunRecord]], metrics: Sequence[str], target: float | None) -> Figure:
    """Each metric that picks a best.pt against epochs or tokens and time, then the training loss and `metrics`."""
    seeds = {name: seeds_of(runs) for name, runs in groups.items()}
    runs = [run for some in seeds.values() for run in some]
    scores = [*dict.fromkeys(run.metric for run in runs if run.metric)]
    others = [Panel(name) for name in metrics if name not in scores]
    panels = [Panel(name, by_time) for name in scores for by_time in (False, True)]
    panels += [Panel(None), *[Panel(None, True)] * (len(others) % 2 == 0), *others]
    unit, seconds = time_unit(max((line["elapsed"] for run in runs for line in run.lines), default=0))
    by_tokens = all("epoch_tokens" in run.config for run in runs)

    styles = [_style(index) for index in range(len(seeds))]
    legend = [(_label(name, some), style) for (name, some), style in zip(seeds.items(), styles, strict=True)]
    legend += [("switch to low rank", {"color": "0.3", **_SWITCH})] * any(run.events("switch") for run in runs)
    legend += [] if target is None else [(f"target {target:g}", _TARGET)]
    figure = Figure((_WIDTH, _PANEL_HEIGHT * len(panels) / 2), layout="constrained")
    for axes, panel in zip(figure.subplots(len(panels) // 2, 2, squeeze=False).flat, panels, strict=True):
        for some, style in zip(seeds.values(), styles, strict=True):
            per_epoch = some[0].config["epoch_tokens"] if by_tokens else 1
            _plot(axes, some, panel, 1 / seconds if panel.by_time else per_epoch, style)
        if target is not None and panel.metric in scores:
            axes.axhline(target, zorder=1, **_TARGET)
        title = "training loss" if panel.metric is None else f"validation {panel.metric}"
        axes.set(
            xlabel=f"time ({unit})" if panel.by_time else "tokens" if by_tokens else "epoch", ylabel=_text(title, 30)
        )
        is_whole = not panel.by_time and axes.get_xlim()[1] > 3
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_whole, steps=[1, 2, 5, 10], min_n_ticks=1))
        if by_tokens and not panel.by_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25, linewidth=0.5)
    _add_legend(figure, legend)
    return figure


def _plot(axes: Axes, runs: Sequence[RunRecord], panel: Panel, scale: float, style: dict[str, Any]) -> None:
    """The mean of the seeds at each point that all have, in a band of one deviation. `scale` is for the x values."""
    key = panel.metric or "loss"
    logs = [
        {line["epoch"]: {**line, "epochs": line["epoch"] + 1} for line in run.events("val") if key in line}
        if panel.metric
        else run.training_losses(_TRAINING_POINTS)
        for run in runs
    ]
    if not (points := sorted(set.intersection(*map(set, logs)))):
        return
    along = "elapsed" if panel.by_time else "epochs"
    values, places = (np.array([[number(log[p], name) for p in points] for log in logs]) for name in (key, along))
    x, mean = places.mean(0) * scale, values.mean(0)
    axes.plot(x, mean, markevery=slice(None, None, -math.ceil(len(points) / 10)), **style)
    if len(runs) > 1:
        spread = values.std(0, ddof=1)
        axes.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.18, linewidth=0)
    if switches := [line for run in runs for line in run.events("switch")]:
        at = scale * np.mean([line["elapsed" if panel.by_time else "epoch"] for line in switches])
        axes.axvline(float(at), color=style["color"], **_SWITCH)


def _style(index: int) -> dict[str, Any]:
    colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "linestyle": dashes, "linewidth": 1.3, "marker": marker, "markersize": 3}


def _label(name: str, runs: Sequence[RunRecord]) -> str:
    remarks = [f"n = {len(runs)}"] * (len(runs) > 1) + ["diverged" if runs[0].has_diverged else "unfinished"] * (
        not runs[0].is_finished
    )
    return _text(f"{name} ({', '.join(remarks)})" if remarks else name, _LEGEND_CHARACTERS - 15)


def _add_legend(figure: Figure, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """Below the panels, which keep their height."""
    longest = max(len(line) for label, _ in entries for line in label.split("\n"))
    rows = math.ceil(len(entries) / max(1, _LEGEND_CHARACTERS // (longest + 8)))
    handles = [Line2D([], [], label="-", **style) for _, style in entries]
    legend = figure.legend(handles=handles, ncols=math.ceil(len(entries) / rows), loc="outside lower center")
    legend.set_frame_on(False)
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)  # afterwards, since a legend passes over labels that start with `_`
    lines = rows + sum(label.count("\n") for label, _ in entries)
    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE * lines)


def _text(text: str, width: int) -> str:
    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    return textwrap.fill("".join(each if ord(each) in glyphs else code_point(each) for each in printable(text)), width)
