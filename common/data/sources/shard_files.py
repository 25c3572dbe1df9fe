"""From the paths of --data to the files of each split, by their names or by an info file."""

import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.archives import (
    ARCHIVE,
    PACK_INFO,
    UNFINISHED_PACK_INFO,
    holds_tars,
    is_archive,
    visible_names,
)
from common.data.sources.folders import TRAIN_NAMES, VAL_NAMES
from common.data.sources.patterns import expand

log = logging.getLogger(__name__)

UNNAMED = ""  # the split of files whose names give none
_SPLIT_NAMES = TRAIN_NAMES + VAL_NAMES


class Listed(NamedTuple):
    """What an info file says of one shard."""

    info_file: Path
    split: str
    length: int | None
    alt_label: str | None
    classes: list[str] | None
    pack: dict[str, Any] | None  # the settings of `common.tools.pack`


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


def find_shards(paths: Sequence[Path]) -> dict[str, Shards | Path]:
    """By `train`, `val` or `UNNAMED`. One of the two paths TRAIN VAL may be a folder of images, and stays a path."""
    finder = _Finder()
    if len(paths) == 2:
        found = [path if _is_image_folder(path) else finder.splits_of([path]) for path in paths]
        first, second = ({UNNAMED} if isinstance(each, Path) else set(each) for each in found)
        if first and second and (first != second or first not in ({"train"}, {"val"})):
            if (first, second) == ({"val"}, {"train"}):
                log.warning(f"Two paths are TRAIN and VAL, so this trains on {paths[0]} and validates on {paths[1]}.")
            return {
                split: each if isinstance(each, Path) else each.get(split) or each.get(UNNAMED) or [*each.values()][0]  # noqa: RUF015
                for split, each in zip(("train", "val"), found, strict=True)
            }
    if not (splits := finder.splits_of(paths)):
        raise UserError(f"Found no tar files of images in {first_few(paths)}. Check the path.")
    return {**splits}


def all_files(paths: Sequence[Path]) -> Shards:
    """Whatever their splits."""
    finder = _Finder()
    return Shards(_readable_first(finder.split_names(paths)), finder.listed)


def split_name(name: str) -> str:
    """The word of a file's name that names a split. With words of both, as in `train_val.tar`, there is none."""
    words = re.split(r"[-_.]", name.lower())
    train, val = (next((word for word in names if word in words), UNNAMED) for names in (TRAIN_NAMES, VAL_NAMES))
    return UNNAMED if train and val else train or val


def first_present(names: Sequence[str], present: Iterable[str]) -> str | None:
    """The first of `names` that is present in any letter case."""
    spelled = {name.lower(): name for name in sorted(present)}
    return next((spelled[name] for name in names if name in spelled), None)


def _is_image_folder(path: Path) -> bool:
    return os.path.isdir(path) and not holds_tars([path, path], Validation())


class _Finder:
    def __init__(self) -> None:
        self.listed: dict[Path, Listed] = {}
        self._info_in = cache(_read_info)

    def splits_of(self, paths: Sequence[Path]) -> dict[str, Shards]:
        names = self.split_names(paths)
        chosen = {"train": first_present(TRAIN_NAMES, names.values()), "val": first_present(VAL_NAMES, names.values())}
        if not chosen["train"]:
            chosen[UNNAMED] = UNNAMED
        files = {split: [file for file in names if names[file] == name] for split, name in chosen.items()}
        return {split: Shards(_readable_first(files[split]), self.listed) for split in files if files[split]}

    def split_names(self, paths: Sequence[Path]) -> dict[Path, str]:
        names: dict[Path, str] = {}
        for path in (Path(os.path.abspath(each)) for pattern in paths for each in expand(pattern)):
            if os.path.isdir(path):
                names |= self._in_folder(path)
            elif is_archive(path) or not os.path.exists(path):
                if listed := self._info_near(path.parent).get(path):
                    self.listed[path] = listed
                folder = path.parent.name.lower() if path.parent.name.lower() in _SPLIT_NAMES else UNNAMED
                names[path] = listed.split if listed else split_name(path.name) or folder
        return {file: name for file, name in names.items() if "devkit" not in file.name.lower()}

    def _in_folder(self, folder: Path) -> dict[Path, str]:
        if listed := {file: facts for file, facts in self._info_near(folder).items() if folder in file.parents}:
            self.listed |= listed
            return {file: facts.split for file, facts in listed.items()}
        names: dict[Path, str] = {}
        for inner in ["", *(name for name in visible_names(folder) if name.lower() in (*_SPLIT_NAMES, "data"))]:
            files = [folder / inner / name for name in visible_names(folder / inner) if ARCHIVE.search(name)]
            words = [split_name(file.name) for file in files]
            # In a split's own folder, `bullet_train.tar` is a class.
            place = (folder / inner).name.lower()
            is_of_one_split = place in _SPLIT_NAMES and (inner or not all(words))
            names |= {file: place if is_of_one_split else word for file, word in zip(files, words, strict=True)}
            _warn_of_gaps(files)
        return names

    def _info_near(self, folder: Path) -> dict[Path, Listed]:
        is_inner = folder.name.lower() in (*_SPLIT_NAMES, "data")
        return self._info_in(folder) or (self._info_in(folder.parent) if is_inner else {})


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
            lengths = split.get("shard_lengths") or [None] * len(split["filenames"])
            if None not in lengths and split.get("num_samples", sum(lengths)) != sum(lengths):
                raise ValueError(f"the shard_lengths of {name} do not add up to its num_samples")
            if len(lengths) != len(split["filenames"]):
                raise ValueError(f"{name} has not as many shard_lengths as filenames")
            for shard, length in zip(split["filenames"], lengths, strict=True):
                path = folder / name / shard if os.path.exists(folder / name / shard) else folder / shard
                facts = Listed(file, name.lower(), length, split.get("alt_label") or None, classes, pack)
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


def _warn_of_gaps(files: list[Path]) -> None:
    """Without an info file, only the numbers show that a download lacks a shard."""
    families: dict[tuple[str, int], set[int]] = {}
    for file in files:
        if parts := re.fullmatch(r"(.*[-_])(\d{2,9})\.tar", file.name):
            families.setdefault((parts[1], len(parts[2])), set()).add(int(parts[2]))
    for (start, width), numbers in families.items():
        if len(numbers) <= max(numbers) - min(numbers) < 2 * len(numbers):
            gaps = (
                f"{start}{number:0{width}}.tar" for number in range(min(numbers), max(numbers)) if number not in numbers
            )
            log.warning(f"The shards in {files[0].parent} are numbered with gaps. Missing: {first_few(gaps)}.")
