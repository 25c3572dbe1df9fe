"""The report's table, for a terminal, in Markdown and in LaTeX, where any name stays text, and its files."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.base.console import printable
from common.base.errors import UserError, first_few
from common.tools.runs import number

TABLES, FIGURES = (".csv", ".md", ".tex"), (".png", ".pdf")
MARK = "Written by common.tools.report"
NOTICE = f"{MARK}, which overwrites this file as long as this line is its first."
Row = dict[str, Any]
_LATEX = {
    **{special: f"\\{special}" for special in "#$%&_"},
    **{special: f"{{{special}}}" for special in "[]*"},  # at the start of a row, the `\\` before would take them
    "{": r"\{",
    "}": r"\}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "\t": " ",
    "ß": r"\ss{}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_READ_AS_A_VALUE = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d|(true|false)$", re.I)


def require_replaceable(files: Iterable[Path]) -> None:
    if others := [file for file in files if file.exists() and not _is_a_reports(file)]:
        raise UserError(
            f"The report would overwrite {first_few(others)}, which no report wrote. "
            "Choose another --out, or move that away."
        )


def remove_own(files: Iterable[Path]) -> None:
    for file in files:
        if file.is_file() and _is_a_reports(file):
            file.unlink()


def _is_a_reports(file: Path) -> bool:
    content = file.read_bytes()
    if not content:
        return True
    if file.suffix == ".csv":
        return content.removeprefix(b"\xef\xbb\xbf").startswith(b"run,metric,epochs,best,last,")
    if file.suffix in TABLES:
        return MARK.encode() in content.partition(b"\n")[0]
    if file.suffix == ".pdf":  # pdfTeX copies the mark of a figure into the paper that includes it
        return MARK.encode() in content and b"/PTEX" not in content
    table = file.with_suffix(".csv")  # an older report's picture has no mark
    return MARK.encode() in content or (b"Matplotlib" in content and table.is_file() and _is_a_reports(table))


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_text: bool = False  # and so aligned to the left

    @property
    def texts(self) -> list[str]:
        return [self.heading, *self.cells]


def deviation_key(key: str) -> str:
    """A script may have both `reward` and `reward_std`, so a metric's deviation is not named by a suffix."""
    return key.replace("val/", "val_std/", 1) if key.startswith("val/") else f"{key}_std"


def paper_columns(rows: Sequence[Row], metrics: Sequence[str] = ()) -> list[Column]:
    """`metrics` are shown beside the one that picks best.pt."""
    scores = {row["metric"] for row in rows} - {""}
    score = f" {min(scores)}" if len(scores) == 1 else ""
    columns = [Column("name", [row.get("name") or row["run"] for row in rows], True), _numbers("n", rows, "n", _whole)]
    if any(row.get("winner") for row in rows):
        columns.insert(1, Column("tuned to", [row["winner"] or "-" for row in rows], True))
    if _has_unfinished(rows):
        columns.append(_states(rows))
    if len({row["epochs"] for row in rows}) > 1 or any(row.get("unfinished") for row in rows):
        columns.append(
            Column(
                "epochs",
                [_whole(r["epochs"]) + " (unfinished)" * (r.get("unfinished", 0) > r.get("diverged", 0)) for r in rows],
            )
        )
    if len(scores) > 1:
        columns.append(Column("metric", [row["metric"] or "-" for row in rows], True))
    columns += [_numbers(f"{key}{score}", rows, key, _score) for key in ("last", "best")]
    has_test = any(math.isfinite(row["test"]) for row in rows)
    columns += [
        _numbers("last " * has_test + name, rows, f"val/{name}", _score) for name in metrics if {name} != scores
    ]
    columns += [_numbers(f"test{score}", rows, "test", _score)] * has_test
    columns += _if_any("peak lr", rows, "peak_lr", lambda value, _: f"{value:.4g}")
    columns += [_numbers("parameters", rows, "parameters", _count), _numbers("FLOPs", rows, "flops", _count)]
    columns += _if_any("optimizer memory", rows, "optimizer_bytes", _bytes)
    columns += _if_any("bytes sent", rows, "bytes_sent", _bytes)

    longest = max((row["seconds"] for row in rows if math.isfinite(row["seconds"])), default=0)
    unit, seconds = time_unit(longest)

    def duration(value: float, _mean: float) -> str:
        return f"{value / seconds:.{1 if longest / seconds >= 20 else 2}f}"

    columns.append(_numbers(f"time ({unit})", rows, "seconds", duration))
    if "target" in rows[0]:
        times = _numbers(f"time to {rows[0]['target']:g} ({unit})", rows, "seconds_to_target", duration)
        columns.append(times._replace(cells=[_missed(row) or c for row, c in zip(rows, times.cells, strict=True)]))
    if any(row.get("remarks") for row in rows):
        columns.append(Column("remarks", [row.get("remarks", "") for row in rows], True))
    return columns


def speed_columns(rows: Sequence[Row]) -> list[Column]:
    return [
        _numbers("samples/s", rows, "samples_per_s", _whole),
        _numbers("data wait", rows, "data_wait_percent", lambda value, _: f"{value:.1f}%"),
        _numbers("checkpoints", rows, "checkpoint_percent", lambda value, _: f"{value:.1f}%"),
        *[_states(rows)] * (not _has_unfinished(rows)),  # which otherwise stands beside the name
        Column("run", [row["run"] for row in rows], True),
    ]


def time_unit(longest: float) -> tuple[str, int]:
    """Its symbol, and its seconds."""
    return ("h", 3600) if longest >= 3 * 3600 else ("min", 60) if longest >= 3 * 60 else ("s", 1)


def as_plain_text(columns: Sequence[Column]) -> str:
    return "\n".join("  ".join(line).rstrip() for line in _aligned(columns, printable))


def as_markdown(columns: Sequence[Column], notes: Sequence[str]) -> str:
    heading, *body = _aligned(columns, markdown)
    dashes = ("-" * max(1, len(text) - 1) for text in heading)
    rule = tuple(f":{dash}" if column.is_text else f"{dash}:" for dash, column in zip(dashes, columns, strict=True))
    lines = [f"| {' | '.join(line)} |" for line in (heading, rule, *body)]
    return "\n\n".join([f"<!-- {NOTICE} -->", "\n".join(lines), *map(markdown, notes)]) + "\n"


def as_latex(columns: Sequence[Column], notes: Sequence[str]) -> str:
    """A bare `tabular`, so that the paper chooses the float, the size and the caption."""
    heading, *body = (f"{' & '.join(line)} \\\\" for line in _aligned(columns, latex))
    alignment = "".join("l" if column.is_text else "r" for column in columns)
    comments = [NOTICE, r"It needs \usepackage{booktabs}.", *map(printable, notes)]
    lines = [f"\\begin{{tabular}}{{{alignment}}}", r"\toprule", heading, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*(f"% {comment}" for comment in comments), *lines, r"\end{tabular}"]) + "\n"


def _aligned(columns: Sequence[Column], escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    padded = []
    for column in columns:
        texts = [*map(escape, column.texts)]
        width = max(map(len, texts))
        padded.append([text.ljust(width) if column.is_text else text.rjust(width) for text in texts])
    return list(zip(*padded, strict=True))


def _numbers(heading: str, rows: Sequence[Row], key: str, show: Callable[[float, float], str]) -> Column:
    """`show` also gets the mean, so that a deviation has the same digits."""
    cells = []
    for row in rows:
        mean, deviation = number(row, key), number(row, deviation_key(key))
        cells.append(" ± ".join(show(value, mean) for value in (mean, deviation) if math.isfinite(value)) or "-")
    return Column(heading, cells)


def _if_any(heading: str, rows: Sequence[Row], key: str, show: Callable[[float, float], str]) -> list[Column]:
    """No column, if all rows have 0 or nothing there."""
    return [_numbers(heading, rows, key, show)] * any(abs(number(row, key)) > 0 for row in rows)


def _states(rows: Sequence[Row]) -> Column:
    return Column("state", [row["state"] for row in rows], True)


def _has_unfinished(rows: Sequence[Row]) -> bool:
    return any(row["state"] != "finished" for row in rows)


def _missed(row: Row) -> str:
    """A mean of only the seeds that got there would flatter the row."""
    if row["reached_target"] == row["n"]:
        return ""
    if row["reached_target"]:
        return f"only {row['reached_target']} of {row['n']}"
    return "not yet" if row["unfinished"] and not row.get("diverged") else "never"


def _whole(value: float, _mean: float = 0) -> str:
    return f"{value:,.0f}"


def _score(value: float, mean: float) -> str:
    size = abs(mean) or 1
    if not 0.001 <= size < 1e6:
        return f"{value:.2e}"
    return f"{value:.{2 if size >= 10 else 3 if size >= 1 else 4 if size >= 0.01 else 5}f}"


def _count(value: float, _mean: float) -> str:
    for suffix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * size:  # 999,700 rounds to 1.00M
            return f"{value / size:#.3g}".rstrip(".") + suffix
    return f"{value:.0f}"


def _bytes(value: float, mean: float) -> str:
    return re.sub("([kMGT]?)$", r" \1B", _count(value, mean), count=1)


def markdown(text: str) -> str:
    # Entities, where parsers disagree on what a backslash does.
    text = re.sub(r"[\\|<>&$~]", lambda found: f"&#{ord(found[0])};", printable(text))
    return re.sub(r"[*_`\[\]]", r"\\\g<0>", text)


def latex(text: str) -> str:
    """ASCII, which any engine takes without a package."""
    text = "".join(map(_latex_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # two would join into a dash or a quotation mark


def spreadsheet(text: str) -> str:
    """With an apostrophe before what could be run as a formula, or be taken for a number or a date."""
    text = printable(text)
    return text if not text or (text[0].isalpha() and not _READ_AS_A_VALUE.match(text)) else f"'{text}"


def code_point(character: str) -> str:
    """For one that the font lacks."""
    return f"(U+{ord(character):04X})"


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{name.title() if character.isupper() else name}$"
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return code_point(character)
