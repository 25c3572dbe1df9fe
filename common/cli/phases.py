"""--phases: image size, batch size and rate by epoch, as a Python literal or JSON. Nothing in it is executed."""

import ast
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from common.base.errors import UserError
from common.data.pipeline.crops import Stage

MAX_CHARACTERS = 20_000
MAX_SIZE = 8192
EXAMPLE = "\"[{'ep': 0, 'sz': 128, 'bs': 256}, {'ep': (0, 5), 'lr': (0.02, 0.2)}]\""
_VAL_RESIZE = 1.14


@dataclass(frozen=True)
class Ramp:
    first_epoch: int
    last_epoch: int  # where `last_lr` is reached
    first_lr: float
    last_lr: float
    by_epoch: bool = False


@dataclass(frozen=True)
class Phases:
    stages: tuple[Stage, ...] = ()
    ramps: tuple[Ramp, ...] = ()

    def rate(self, epoch: float, before_first: float) -> float:
        """`epoch` has a fraction. A ramp's last rate holds until the next ramp."""
        ramp = next((ramp for ramp in reversed(self.ramps) if ramp.first_epoch <= epoch), None)
        if ramp is None:
            return before_first
        done = ((int(epoch) if ramp.by_epoch else epoch) - ramp.first_epoch) / max(
            1, ramp.last_epoch - ramp.first_epoch
        )
        return ramp.first_lr + (ramp.last_lr - ramp.first_lr) * min(1, done)


def _is_whole(least: int, most: int = 10**9) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and least <= value <= most


def _is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e9 and math.isfinite(value)


def _one_or_two(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: len(_pair(value)) == 2 and all(map(is_valid, _pair(value)))


def _pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


_FLAG = (lambda value: value in (True, False), "True or False")
_PATH = (lambda value: isinstance(value, str) and value.isprintable(), "a path")
_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "ep": (_one_or_two(_is_whole(0)), "an epoch or a pair of epochs"),
    "sz": (_is_whole(1, MAX_SIZE), f"a whole number from 1 to {MAX_SIZE}"),
    "bs": (_is_whole(1), "a whole number above 0"),
    "min_scale": (lambda value: _is_rate(value) and 0 < value <= 1, "a share above 0 and at most 1"),
    "trndir": _PATH,
    "valdir": _PATH,
    "keep_dl": _FLAG,
    "lr": (_one_or_two(_is_rate), "a rate or a pair of rates"),
    "epoch_step": _FLAG,
}
_DATA_KEYS = {"sz", "bs", "min_scale", "trndir", "valdir"}


def parse_phases(text: str | None) -> Phases:
    stages: list[Stage] = []
    ramps: list[Ramp] = []
    for number, entry in enumerate([] if text is None else _entries(text), 1):
        try:
            _check(entry)
            if entry.keys() & _DATA_KEYS:
                stages.append(_stage(entry, stages[-1] if stages else None))
            if "lr" in entry:
                ramps.append(_ramp(entry, ramps[-1] if ramps else None))
        except ValueError as error:
            raise UserError(f"Entry {number} of --phases, {str(entry)[:200]}: {error}") from error
    return Phases(tuple(stages), tuple(ramps))


def _entries(text: str) -> list[Any]:
    if len(text) > MAX_CHARACTERS:
        entry = text.count("{", 0, MAX_CHARACTERS)
        raise UserError(
            f"--phases passes its limit of {MAX_CHARACTERS:,} characters in entry {entry}: use fewer entries"
        )
    text = text.strip()
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        entries = _literal_entries(text)
    if not isinstance(entries, list) or not entries:
        raise UserError(f"--phases takes a list of entries, such as {EXAMPLE}")
    return entries


def _literal_entries(text: str) -> list[Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        lines = text.splitlines(keepends=True)[: (getattr(error, "lineno", None) or 1) - 1]
        place = sum(map(len, lines)) + (getattr(error, "offset", None) or 0)
        entry = text.count("{", 0, place) or text.count("{") or 1
        reason = getattr(error, "msg", "it is nested too deeply")
        raise UserError(f"Entry {entry} of --phases cannot be read ({reason}). Write it like {EXAMPLE}") from error
    entries = []
    for number, node in enumerate(tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree], 1):
        try:
            entries.append(ast.literal_eval(node))
        except (ValueError, TypeError, RecursionError, OverflowError) as error:
            source = (ast.get_source_segment(text, node) or "")[:200]
            raise UserError(
                f"Entry {number} of --phases, {source}: give plain values, not names, calls or sums"
            ) from error
    return entries


def _check(entry: Any) -> None:
    if not isinstance(entry, dict) or "ep" not in entry or not entry.keys() & {*_DATA_KEYS, "lr"}:
        raise ValueError(f"each needs 'ep' and something to set, as in {EXAMPLE}")
    for key, value in entry.items():
        if key not in _KEYS:
            raise ValueError(f"the key {str(key)[:40]!r} is not one of {', '.join(_KEYS)}")
        if not _KEYS[key][0](value):
            raise ValueError(f"{key!r} takes {_KEYS[key][1]}")


def _stage(entry: dict[str, Any], before: Stage | None) -> Stage:
    """Sizes carry over from the stage before. With `keep_dl` everything does, except the batch size."""
    epoch = _pair(entry["ep"])[0]
    if before and epoch <= before.epoch:
        raise ValueError(f"its epoch must come after {before.epoch}, where the sizes before it begin")
    batch_size = entry.get("bs", before and before.batch_size)
    if before and entry.get("keep_dl"):
        return replace(before, epoch=epoch, batch_size=batch_size)
    size = entry.get("sz", before and before.size)
    folders = entry.get("trndir", ""), entry.get("valdir", "")
    return Stage(epoch, size, size and int(_VAL_RESIZE * size), batch_size, entry.get("min_scale"), *folders)


def _ramp(entry: dict[str, Any], before: Ramp | None) -> Ramp:
    (first_epoch, last_epoch), (first_lr, last_lr) = _pair(entry["ep"]), _pair(entry["lr"])
    if last_epoch < first_epoch or (last_epoch == first_epoch and first_lr != last_lr):
        raise ValueError("a pair of rates needs a pair of rising epochs")
    if before and first_epoch < max(before.last_epoch, before.first_epoch + 1):
        raise ValueError("it begins before the rates of an earlier entry have ended")
    return Ramp(first_epoch, last_epoch, first_lr, last_lr, bool(entry.get("epoch_step")))
