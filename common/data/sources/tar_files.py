"""The tar or parquet files that folders and patterns stand for, grouped by their names or by an info file."""

import glob
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from common.base.errors import UserError, first_few
from common.data.sources.index import ARCHIVE, PACK_INFO, UNFINISHED_PACK_INFO, URL, is_archive, visible_names
from common.data.sources.names import SPLIT_OF, UNNAMED, split_word

MAX_NAMES = 100_000
_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{}]*,[^{}]*))\}")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})(?:-of-([0-9]{1,9})(?:-[0-9a-f]+)?)?")  # a name without its ending
_PARTIAL = re.compile(r"[0-9]\.(tar|parquet)\.(part|partial|crdownload|incomplete|aria2|tmp)$")
_NUMBERED_CLASS = re.compile(r"(n|c|cls|class|label)[-_ ]?[0-9]+", re.IGNORECASE)  # as WordNet's n01440764


class Listed(NamedTuple):
    """What an info file says of one shard."""

    info_file: Path
    split: str
    length: int | None
    alt_label: str | None
    classes: list[str] | None
    pack: dict[str, Any] | None  # the settings of `common.tools.pack`
    left_out: int  # files of the split that the pack could not take


@dataclass(frozen=True)
class Shards:
    files: list[Path]
    listed: dict[Path, Listed] = field(default_factory=dict)

    def agreed(self, fact: str) -> Any:
        """A field of `Listed`, which all files must share."""
        values = [getattr(self.listed.get(file), fact, None) for file in self.files]
        for file, value in zip(self.files, values, strict=True):
            if value != values[0]:
                raise UserError(
                    f"{self.files[0]} and {file} are not of one data set: their info files differ in `{fact}`, "
                    "or list only one of them. Give --data the shards of one."
                )
        return values[0]


def find_archives(paths: Sequence[Path]) -> dict[str, Shards]:
    """By the word of their split, which is `UNNAMED` where they have none."""
    info_in = cache(_read_info)
    words: dict[Path, str] = {}
    listed: dict[Path, Listed] = {}

    def info_near(folder: Path) -> dict[Path, Listed]:
        return info_in(folder) or (info_in(folder.parent) if _is_inner(folder) else {})

    for path in (Path(os.path.abspath(each)) for pattern in paths for each in expand(pattern)):
        if os.path.isdir(path):
            words |= _in_folder(path, info_near)
        elif is_archive(path) or not os.path.exists(path):
            words[path] = split_word(path.name) or split_word(path.parent.name) * _is_inner(path.parent)
    for file in words:
        if facts := info_near(file.parent).get(file) or info_in(file.parent.parent).get(file):
            listed[file], words[file] = facts, facts.split
    groups: dict[str, list[Path]] = {}
    for file, word in words.items():
        if "devkit" not in file.name.lower():
            groups.setdefault(word, []).append(file)
    return {word: Shards(_readable_first(files), listed) for word, files in groups.items()}


def are_classes(files: Sequence[Path]) -> bool:
    """As `cat.tar` or `n01440764.tar`, unlike `val-a.tar`, `shard-0.tar` or `00000.tar`."""
    return len(files) > 1 and not all(split_word(file.name) or _numbered(file) for file in files)


def are_numbered(folders: Sequence[str]) -> bool:
    return all(len(name) > 2 and _numbered(Path(name)) for name in folders)


def require_one_set(shards: Shards) -> None:
    """Of files that their user has not picked. `train-0.tar` and `train_extra-0.tar` may be two splits."""
    names = {_family(file): file for file in shards.files if split_word(file.name) and file not in shards.listed}
    if len(names) > 1 and all(split_word(file.name) for file in shards.files):
        raise UserError(
            f"These are named for one split, but may be of several: {first_few(names.values())}. Give --data TRAIN "
            "VAL, each as a pattern in quotes."
        )


def require_no_gaps(shards: Shards, whole_set: Iterable[Shards]) -> None:
    """Without an info file, only the numbers show that a download lacks a shard. A subset of those there is none.

    Where the `whole_set` is known, its numbers start at 0 or 1, though one split's may go on from another's.
    """
    all_numbers = {int(name[2]) for each in whole_set for file in each.files if (name := _numbered(file))}
    families: dict[tuple[Path, str], list[re.Match[str]]] = {}
    for file in shards.files:
        if file not in shards.listed and (name := _numbered(file)):
            families.setdefault((file.parent, name[1]), []).append(name)
    for (folder, start), names in families.items():
        numbers, totals = sorted(int(name[2]) for name in names), {name[3] for name in names}
        if len(totals) > 1 or (names[0][3] and len({*numbers}) < len(numbers)):
            raise UserError(
                f"{folder} has shards of two exports: {first_few(name[0] for name in names)}. Remove the older ones."
            )
        files = [file for file in visible_names(folder) if file.startswith(start)]
        beside = (_numbered(Path(file)) for file in files if ARCHIVE.search(file))
        present = {int(name[2]) for name in beside if name and name[1] == start}
        if partial := [file for file in files if _PARTIAL.search(file)]:
            raise UserError(f"{folder / partial[0]} is an unfinished download. Finish it, or remove it.")
        stride = math.gcd(*(number - numbers[0] for number in numbers))  # some count by their first samples
        expected = range(numbers[0], numbers[-1], stride if stride >= 10 else 1)
        if numbers[0] == min(all_numbers, default=None) and 1 < numbers[0] <= 2 * len(numbers):
            expected = range(numbers[-1])
        if total := int(names[0][3] or 0):
            first = int(total in present and 0 not in present)
            expected = range(first, first + total)
        is_counted = total or len(expected) < 10 * len(numbers)  # unlike dates
        if is_counted and (gaps := [number for number in expected[:MAX_NAMES] if number not in present]):
            missing = (f"{start}{number:0{len(names[0][2])}}" for number in gaps)
            raise UserError(
                f"{len(gaps):,} shard(s) are missing in {folder}: {first_few(missing)}. Fetch them. To go without, "
                f"give --data those that are there as a pattern with braces, in quotes: '{start}{{0000,0002}}*'."
            )


def _numbered(file: Path) -> re.Match[str] | None:
    stem = ARCHIVE.sub("", file.name)
    return None if _NUMBERED_CLASS.fullmatch(stem) else _NUMBERED.fullmatch(stem)


def _family(file: Path) -> str:
    return re.sub(r"[0-9]+", "#", name[1] if (name := _numbered(file)) else ARCHIVE.sub("", file.name))


def _is_inner(folder: Path) -> bool:
    return folder.name.lower() in (*SPLIT_OF, "data")


def _in_folder(folder: Path, info_near: Callable[[Path], dict[Path, Listed]]) -> dict[Path, str]:
    if listed := [file for file in info_near(folder) if folder in file.parents]:
        return dict.fromkeys(listed, UNNAMED)
    inner = [folder / name for name in visible_names(folder) if os.path.isdir(folder / name)]
    words: dict[Path, str] = {}
    for place in (folder, *filter(_is_inner, inner)):
        own = {place / name: split_word(name) for name in visible_names(place) if ARCHIVE.search(name)}
        # In a split's own folder, `bullet_train.tar` is a class.
        is_mixed = all(own.values()) and (place == folder or len({*own.values()}) > 1)
        is_one_split = place.name.lower() in SPLIT_OF and not is_mixed
        words |= dict.fromkeys(own, place.name.lower()) if is_one_split else own
    if words or os.path.islink(folder):
        return words
    # As Hugging Face's folder of a configuration.
    found = {place: files for place in inner if (files := _in_folder(place, info_near))}
    if len(found) > 1:
        raise UserError(f"{folder} holds several sets: {first_few(found)}. Give --data one, or two as TRAIN VAL.")
    return next(iter(found.values()), {})


def _read_info(folder: Path) -> dict[Path, Listed]:
    if os.path.exists(folder / UNFINISHED_PACK_INFO):
        raise UserError(f"The pack in {folder} is unfinished. Run its `python -m common.tools.pack` command again.")
    file = next((folder / name for name in (PACK_INFO, "info.json") if os.path.isfile(folder / name)), None)
    if file is None:
        return {}
    listed: dict[Path, Listed] = {}
    try:
        info = json.loads(file.read_bytes())
        splits = info.get("splits") if isinstance(info, dict) else None
        for name, split in splits.items() if isinstance(splits, dict) else ():
            if not isinstance(split, dict) or "filenames" not in split:  # another program's file of that name
                continue
            classes, pack = info.get("classes"), info.get("pack")
            classes = [*map(str, classes)] if isinstance(classes, list) else None
            pack = pack if isinstance(pack, dict) else None
            left_out = int(split.get("left_out", 0))
            lengths = split.get("shard_lengths") or [None] * len(split["filenames"])
            if None not in lengths and split.get("num_samples", sum(lengths)) != sum(lengths):
                raise ValueError(f"the shard_lengths of {name} do not add up to its num_samples")
            if len(lengths) != len(split["filenames"]):
                raise ValueError(f"{name} has not as many shard_lengths as filenames")
            for shard, length in zip(split["filenames"], lengths, strict=True):
                path = folder / name / shard if os.path.exists(folder / name / shard) else folder / shard
                facts = Listed(file, name.lower(), length, split.get("alt_label") or None, classes, pack, left_out)
                listed.setdefault(Path(os.path.abspath(path)), facts)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot use {file}: {error}. Copy it again, or move it away: it is optional.") from error
    return listed


def _readable_first(files: Iterable[Path]) -> list[Path]:
    """In order. Beside tar files, other archives count only as further shards, and are then refused."""
    files = sorted(files, key=lambda file: (file.name, file))
    plain = {file.name[:-4] for file in files if file.name.lower().endswith(".tar")}
    families = {re.sub(r"\d+", "#", stem) for stem in plain}

    def is_further_shard(file: Path) -> bool:
        stem = ARCHIVE.sub("", file.name)
        return stem not in plain and re.sub(r"\d+", "#", stem) in families

    def is_plain(file: Path) -> bool:
        return file.name.lower().endswith(".tar") or not ARCHIVE.search(file.name)

    return [file for file in files if not plain or is_plain(file) or is_further_shard(file)]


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
            if len(paths) > MAX_NAMES:
                raise UserError(f"{pattern} stands for over {MAX_NAMES:,} names. Check its ranges.")
    return [Path(path) for path in dict.fromkeys(paths)]


def expand_braces(pattern: str) -> Iterator[str]:
    if not (braces := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = braces.groups()
    step = 1 if listed or int(first) <= int(last) else -1
    is_padded = not listed and any(len(end) > 1 and end[0] == "0" for end in (first, last))
    for choice in listed.split(",") if listed else range(int(first), int(last) + step, step):
        text = str(choice).zfill(max(len(first), len(last)) if is_padded else 0)
        yield from expand_braces(pattern[: braces.start()] + text + pattern[braces.end() :])
