"""Patterns of shard names, as a shell and WebDataset write them."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from common.base.errors import UserError
from common.data.sources.archives import URL

MAX_NAMES = 100_000
_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{}]*,[^{}]*))\}")


def expand(pattern: Path) -> list[Path]:
    """The paths that `{00..12}`, `{a,b}`, `*`, `?` and `A::B` stand for. A path that exists is no pattern."""
    if os.path.lexists(pattern):
        return [pattern]
    paths: list[str] = []
    for part in filter(None, str(pattern).split("::")):
        if URL.match(part):
            raise UserError(
                f"{part} is a URL or a command. Shards are read by byte offset, so they must be files: "
                "download them, or mount their bucket, and give --data that folder."
            )
        for name in expand_braces(os.path.expanduser(part)):
            is_glob = ("*" in name or "?" in name) and not os.path.lexists(name)
            if not (found := sorted(glob.glob(name)) if is_glob else [name]):
                raise UserError(f"No file matches {name}. Check the pattern.")
            paths += found
            _check_count(len(paths), pattern)
    return [Path(path) for path in dict.fromkeys(paths)]


def expand_braces(pattern: str) -> list[str]:
    names, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if not (braces := _BRACES.search(text)):
            names.append(text)
            continue
        first, last, listed = braces.groups()
        choices: Sequence[object] = listed.split(",") if listed else _numbers(int(first), int(last))
        _check_count(len(names) + len(pending) + len(choices), pattern)
        is_padded = not listed and any(len(end) > 1 and end[0] == "0" for end in (first, last))
        width = max(len(first), len(last)) if is_padded else 0
        before, after = text[: braces.start()], text[braces.end() :]
        pending += [before + str(choice).zfill(width) + after for choice in reversed(choices)]
    return list(dict.fromkeys(names))


def _numbers(first: int, last: int) -> range:
    return range(first, last + 1) if first <= last else range(first, last - 1, -1)


def _check_count(count: int, pattern: object) -> None:
    if count > MAX_NAMES:
        raise UserError(f"{pattern} stands for over {MAX_NAMES:,} names. Check its ranges.")
