"""The files that `predict` writes: each image's labels, each class's accuracy, and the confusion matrix."""

import csv
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.base.console import printable
from common.base.errors import UserError

log = logging.getLogger(__name__)

_COLUMNS = ("path", "label", "probability")
# The other files, and how they begin.
_BESIDE: dict[str, Any] = {
    ".classes.csv": b"class,images,",
    ".confusion.csv": (b"true / predicted", b"true,predicted,images"),
    ".confusion.png": b"\x89PNG",
}
_MOST_NAMED, _MOST_COUNTED = 60, 20  # the classes up to which the picture has their names, and its cells their counts
_MOST_IN_A_MATRIX = 1000


class Predictions(NamedTuple):
    """A row for each image, with the most probable label first."""

    labels: np.ndarray
    probabilities: np.ndarray


def require_free(out: Path) -> None:
    """Only earlier predictions are replaced."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UserError(f"--out is {out}. Give the name of a .csv file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        for suffix, start in {out.suffix: ",".join(_COLUMNS).encode(), **_BESIDE}.items():
            if (path := out.with_suffix(suffix)).exists():
                with path.open("rb") as content:
                    if (first := content.read(32)) and not first.startswith(start):
                        raise UserError(f"{path} exists, and predict did not write it. Choose another --out.")
    except OSError as error:
        raise UserError(f"Cannot use {out}: {error.strerror}. Choose another --out.") from error


def write_predictions(
    out: Path, path_of: Callable[[int], object], predictions: Predictions, classes: list[str]
) -> None:
    def row(sample: int) -> list[str]:
        pairs = zip(predictions.labels[sample], predictions.probabilities[sample], strict=True)
        cells = [("", "") if label < 0 else (_text(_name(label, classes)), f"{p:.6g}") for label, p in pairs]
        return [_text(str(path_of(sample)), "./"), *(cell for pair in cells for cell in pair)]

    more = [f"{name}_{rank}" for rank in range(2, predictions.labels.shape[1] + 1) for name in _COLUMNS[1:]]
    _write_csv(out, [*_COLUMNS, *more], map(row, range(len(predictions.labels))))
    log.info(f"Wrote {out}")


def write_accuracy(
    out: Path, truth: np.ndarray, predictions: Predictions, classes: list[str], *, is_held_out: bool = True
) -> None:
    """Over the images whose `truth` is not -1."""
    by_class, matrix_file, picture = map(out.with_suffix, _BESIDE)
    for file in (by_class, matrix_file, picture):
        file.unlink(missing_ok=True)  # they would be of the predictions that were just replaced
    is_scored = (truth >= 0) & (predictions.labels[:, 0] >= 0)
    if not is_scored.any():
        return
    unreadable = np.bincount(truth[(truth >= 0) & ~is_scored], minlength=len(classes))
    truth, predicted = truth[is_scored], predictions.labels[is_scored, 0]
    counts, hits = (np.bincount(labels, minlength=len(classes)) for labels in (truth, truth[truth == predicted]))
    scores = [
        (classes[label], int(counts[label]), int(hits[label]), round(100 * int(hits[label]) / int(counts[label]), 3))
        for label in np.flatnonzero(counts)
    ]
    column, title = ("top1", "Top-1") if is_held_out else ("training_top1", "Training top-1")
    header, rows = ["class", "images", "correct", column], [[_text(name), *rest] for name, *rest in scores]
    if unreadable.any():
        header, rows = [*header, "left_out"], [[*row, n] for row, n in zip(rows, unreadable[counts > 0], strict=True)]
    _write_csv(by_class, header, rows)

    shown = scores if len(scores) <= _MOST_COUNTED else sorted(scores, key=lambda score: score[3])[:_MOST_COUNTED]
    width = max(len(printable(name)) for name, *_ in shown)
    log.info(f"{title} of each class:" if shown is scores else f"The {len(shown)} hardest of {len(scores):,} classes:")
    for name, count, correct, top1 in shown:
        log.info(f"  {printable(name):{width}}  {top1:6.2f}  ({correct:,} of {count:,})")
    lacking = f", without {unreadable.sum():,} unreadable" if unreadable.any() else ""
    log.info(f"{title} {100 * hits.sum() / len(truth):.3f} ({hits.sum():,} of {len(truth):,} images{lacking})")
    log.info(f"Wrote {by_class}{_write_confusion(truth, predicted, classes, matrix_file, picture)}")


def _write_confusion(truth: np.ndarray, predicted: np.ndarray, classes: list[str], file: Path, picture: Path) -> str:
    """Returns the end of a sentence that names the files."""
    labels, places = np.unique([truth, predicted], return_inverse=True)
    names = [_name(label, classes) for label in labels]
    if len(labels) > _MOST_IN_A_MATRIX:
        pairs, counts = np.unique(places.reshape(2, -1), axis=1, return_counts=True)
        cells = ([_text(names[row]), _text(names[column]), n] for row, column, n in zip(*pairs, counts, strict=True))
        _write_csv(file, ["true", "predicted", "images"], cells)
        return f" and {file}, which lists the pairs of classes that occur"
    matrix = np.zeros((len(labels), len(labels)), np.int32)
    np.add.at(matrix, tuple(places.reshape(2, -1)), 1)
    rows = ([_text(name), *counts.tolist()] for name, counts in zip(names, matrix, strict=True))
    _write_csv(file, ["true / predicted", *map(_text, names)], rows)
    if not find_spec("matplotlib"):
        return f" and {file}. For a picture, run: pip install matplotlib"
    draw_confusion(matrix, names, picture)
    return f", {file} and {picture}"


def draw_confusion(matrix: np.ndarray, names: list[str], file: Path) -> None:
    from matplotlib.figure import Figure

    side = 3.5 + min(0.3 * len(names), 7)
    figure = Figure((side + 1, side), layout="constrained")
    axes, shares = figure.subplots(), 100 * matrix / np.maximum(1, matrix.sum(1, keepdims=True))
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.8)
    axes.set(xlabel="predicted class", ylabel="true class", title=f"Top-1 {matrix.trace() / matrix.sum():.1%}")
    if len(names) <= _MOST_NAMED:
        texts = [text if len(text) <= 24 else f"{text[:23]}…" for text in map(printable, names)]
        axes.set_xticks(range(len(names)), texts, parse_math=False, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), texts, parse_math=False)
    for row, column in zip(*matrix.nonzero(), strict=True) if len(names) <= _MOST_COUNTED else ():
        colour = "white" if shares[row, column] > 50 else "black"
        axes.text(column, row, str(matrix[row, column]), color=colour, ha="center", va="center", size=8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the CSV has the names that the font cannot show
        figure.savefig(file, dpi=150)


def _name(label: int, classes: list[str]) -> str:
    return classes[label] if label < len(classes) else f"output {label}"  # --classes may exceed the data's


def _text(cell: str, mark: str = "'") -> str:
    """Without control codes, and marked if a spreadsheet would run it as a formula."""
    cell = printable(cell)
    return mark + cell if re.match(r"[=+\-@\t]", cell) and not re.fullmatch(r"[+-]\d+", cell) else cell


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(header)
            writer.writerows(rows)
        draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
