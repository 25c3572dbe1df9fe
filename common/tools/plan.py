"""A sweep's plan: its file, the grid of values that each method has, and the order in which those are tried."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

from common.base.errors import UserError
from common.base.files import read_lines
from common.cli.parser import without_comment

MOST_AXES, MOST_TRIALS = 3, 100
Point = tuple[int, ...]  # an exponent for each axis

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
# A whole word, or a value in one, as in `--lr=0.1*2` and `betas=0.9,1-0.01*2`.
_AXIS = re.compile(rf"(?<![^=,])(1-)?({_NUMBER})\*({_NUMBER})(?![^,])", re.ASCII)
_MISTYPED_AXIS = re.compile(rf"(?<![^=,\s]){_NUMBER}(\*\*| \*|\* | \* ){_NUMBER}(?![^,\s])", re.ASCII)
_OF_THE_SWEEP = re.compile(r"--(seed|output[-_]dir)(=|$)")


class Axis(NamedTuple):
    name: str
    centre: Decimal
    factor: Decimal
    is_from_one: bool  # 1 - C*F, as for a momentum
    is_whole: bool

    def value(self, exponent: int) -> str | None:
        """As it is written in a command. None if the axis leaves it out."""
        if self.is_whole:
            exact = Fraction(self.centre) * Fraction(self.factor) ** exponent
            return str(exact) if exact.denominator == 1 else None
        text = f"{float(self.centre * self.factor**exponent):.4g}"
        if not self.is_from_one:
            return f"{float(text):.12g}"  # 10000, and not 1e+04
        # Rounding the difference instead would make 0.99995 a 1.
        return None if Decimal(text) > 1 else f"{(1 - Decimal(text)).normalize():f}"


class Method(NamedTuple):
    name: str
    words: list[str]
    axes: list[Axis]

    def has(self, point: Point) -> bool:
        return None not in map(Axis.value, self.axes, point)

    def values(self, point: Point) -> dict[str, str]:
        return {axis.name: str(axis.value(exponent)) for axis, exponent in zip(self.axes, point, strict=True)}

    def words_at(self, point: Point) -> list[str]:
        values = iter(self.values(point).values())
        return [_AXIS.sub(lambda _: next(values), word) for word in self.words]


class Plan(NamedTuple):
    run: list[str]
    tune: list[str]
    methods: list[Method]


def read_plan(file: Path) -> Plan:
    lines: dict[str, tuple[str, list[str]]] = {}
    for where, text in _joined_lines(file):
        name, colon, rest = (part.strip() for part in text.partition(":"))
        if not (colon and re.fullmatch(r"\w[\w-]*", name, re.ASCII)):
            raise UserError(
                f"{where} does not start with a name and a colon, as in `sgd: --lr 0.1*2`. A name has letters, digits, "
                "- and _. To continue the line before, end that with \\."
            )
        name = name.lower() if name.lower() in ("run", "tune") else name
        if name.lower() in map(str.lower, lines):
            raise UserError(f"{where} repeats the name {name}. Give each line its own.")
        try:
            lines[name] = where, shlex.split(rest)
        except ValueError as error:
            raise UserError(f"{where}: {error}. Quote its words as for a shell.") from None
        if flag := next(filter(_OF_THE_SWEEP.match, lines[name][1]), None):
            raise UserError(f"{where} has {flag}, which the sweep sets for each run. Leave it out.")
        if found := _MISTYPED_AXIS.search(" ".join(lines[name][1])):
            raise UserError(f"{where}: {found[0]} is no axis. Write one * and no spaces, as in 0.1*2.")
        if name in ("run", "tune") and any(map(_AXIS.search, lines[name][1])):
            raise UserError(f"{where} has an axis, but each method is tuned by itself. Put it on the methods' lines.")
    (_, run), (_, tune) = (lines.pop(name, ("", [])) for name in ("run", "tune"))
    if not (run and lines):
        raise UserError(
            f"{file} needs a line such as `run: python train_imagenet.py --data DIR`, and one for each method, such as "
            "`sgd: --lr 0.1*2`."
        )
    return Plan(run, tune, [Method(name, words, _axes(words, tune, where)) for name, (where, words) in lines.items()])


def _joined_lines(file: Path) -> Iterator[tuple[str, str]]:
    start = ""
    parts: list[str] = []
    for where, line in read_lines(file):
        if text := without_comment(line):
            start = start if parts else where
            parts.append(text.removesuffix("\\"))
            if not text.endswith("\\"):
                yield start, " ".join(parts)
                parts = []
    if parts:
        yield start, " ".join(parts)


def _axes(words: Sequence[str], tune: Sequence[str], where: str) -> list[Axis]:
    axes, flag = [], "value"
    for place, word in enumerate(words):
        flag = word.partition("=")[0] if re.match("--?[A-Za-z]", word) else flag
        for found in _AXIS.finditer(word):
            centre, factor, is_from_one = Decimal(found[2]), Decimal(found[3]), bool(found[1])
            if not (1e-30 <= centre <= (1 if is_from_one else 1e30) and Decimal("1.01") <= factor <= 100):
                raise UserError(
                    f"{where}: {found[0]} is no axis. In C*F, give C above 0 and F from 1.01 to 100, as in 0.1*2. "
                    "In 1-C*F, C is at most 1."
                )
            key = word[: found.start()].rpartition("=")[0].rpartition("=")[2] or flag  # of KEY=VALUE, or else the flag
            if key in (later.partition("=")[0] for later in (*words[place + 1 :], *tune)):
                raise UserError(f"{where} tunes {key}, but sets it again later or under `tune`. Leave that out.")
            name = re.sub(r"[^\w-]", "_", key.lstrip("-"), flags=re.ASCII)
            axes.append(Axis(name, centre, factor, is_from_one, found[0].replace("*", "").isdigit()))
    if len(axes) > MOST_AXES:
        raise UserError(f"{where} has {len(axes)} axes. Tune at most {MOST_AXES}, and give the other flags one value.")
    names, seen = Counter(axis.name for axis in axes), Counter[str]()
    for place, axis in enumerate(axes):  # as for the two values of --betas
        seen[axis.name] += 1
        axes[place] = axis._replace(name=f"{axis.name}-{seen[axis.name]}") if names[axis.name] > 1 else axis
    return axes


def search(
    method: Method, trials: int, merit_at: Callable[[Point], float | None]
) -> tuple[dict[Point, float], list[Point]]:
    """Replays the rounds from the first. Returns each merit so far, higher being better, and the points that are due.

    `merit_at` gives None for a point that has no result yet.
    """
    merits: dict[Point, float] = {}
    while method.axes and len(merits) < trials:
        size = min(2 * len(method.axes) + (not merits), trials - len(merits))
        found = {point: merit_at(point) for point in _nearest(method, best_of(method, merits), merits, size)}
        merits |= {point: merit for point, merit in found.items() if merit is not None}
        if due := [point for point, merit in found.items() if merit is None]:
            return merits, due
    return merits, []


def best_of(method: Method, merits: dict[Point, float]) -> Point:
    """Of equal ones, the earliest."""
    return max(merits, key=merits.__getitem__, default=(0,) * len(method.axes))


def neighbours(point: Point) -> list[Point]:
    return [(*point[:axis], point[axis] + step, *point[axis + 1 :]) for axis in range(len(point)) for step in (-1, 1)]


def _nearest(method: Method, centre: Point, tried: Collection[Point], size: int) -> list[Point]:
    for radius in count(1):
        offsets = product(range(-radius, radius + 1), repeat=len(centre))
        around = sorted(
            (sum(x * x for x in offset), tuple(map(sum, zip(centre, offset, strict=True)))) for offset in offsets
        )
        points = [point for square, point in around if square <= radius**2 and point not in tried and method.has(point)]
        if len(points) >= size:
            break
    return points[:size]
