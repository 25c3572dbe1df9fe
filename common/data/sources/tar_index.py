"""The list of images in a split's tar files: made by all ranks together, and cached."""

import logging
import os
import time
from bisect import bisect
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.base.console import PROGRESS
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.sources.index import FolderIndex, ListingCache, stamp
from common.data.sources.tar_files import Shards, are_classes
from common.data.sources.tar_members import PLACE, Members, Tar, list_tar

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5
_BYTES_AT_ONCE = 2**22  # between ranks, where each message is copied three times
_NAMES_AT_ONCE = 10_000


@dataclass(frozen=True, eq=False, kw_only=True)
class TarIndex(FolderIndex):
    """WebDataset samples are in stored order. Other images have the names and the order of the extracted files."""

    places: np.ndarray
    sizes: list[int]  # of the tar files
    folders: list[str]
    is_labelled: bool
    has_cls: bool
    has_side_files: bool
    fault: str  # of a WebDataset sample
    repeated: str  # says which name occurs twice


def load_tar_index(shards: Shards, label_key: str | None, world: World) -> TarIndex:
    files, is_pack = shards.files, bool(shards.agreed("pack"))
    sizes = world.from_main(lambda: _sizes(shards))
    cached = ListingCache([*map(str, files)], sizes, label_key, is_pack)
    listing = (world.is_main and cached.read()) or {}
    if world.from_main(lambda: not listing):
        stamps = {str(file): stamp(str(file)) for file in files if world.is_main}
        members = _list_together([Tar(number, file) for number, file in enumerate(files)], label_key, world, Members())
        _list_together(world.from_main(lambda: sorted(members.inner_tars)), label_key, world, members)
        if world.is_main:
            cached.write(listing := _arranged(members, files, is_pack), stamps)
    return TarIndex(**_from_main(listing, world) if world.size > 1 else listing, sizes=sizes)


def _sizes(shards: Shards) -> list[int]:
    if missing := [file for file in shards.files if not os.path.exists(file)]:
        listed = shards.listed.get(missing[0])
        raise UserError(
            f"{len(missing):,} of {len(shards.files):,} tar file(s) are missing: "
            f"{first_few(missing, 3)}. {f'{listed.info_file} lists them. ' if listed else ''}Fetch them, or give "
            "--data a pattern of those that are there."
        )
    if pipes := [file for file in shards.files if not os.path.isfile(file)]:
        raise UserError(f"{pipes[0]} is no regular file, so it cannot be read by byte offset. Save it as one.")
    return [*map(os.path.getsize, shards.files)]


def _list_together(tars: list[Tar], label_key: str | None, world: World, members: Members) -> Members:
    """Each rank lists one tar at a time, and rank 0 adds them to `members`."""
    last_shown = time.monotonic()
    for first in range(0, len(tars), world.size):
        turn = tars[first : first + world.size]
        own = list_tar(turn[world.rank], label_key) if world.rank < len(turn) else Members()
        for part in world.gather(own) if len(turn) > 1 else [own]:
            if world.is_main:
                members.extend(part)
        if time.monotonic() - last_shown > _PROGRESS_SECONDS:
            log.info(f"Listed {first + len(turn):,} of {len(tars):,} tar files.", extra=PROGRESS)
            last_shown = time.monotonic()
    return members


def _arranged(members: Members, files: list[Path], is_pack: bool) -> dict[str, Any]:
    """It empties `members`, whose memory would otherwise count twice."""
    offsets = np.zeros(len(members.labels) + 1, np.int64)
    np.cumsum(members.name_lengths, out=offsets[1:])
    index = FolderIndex([], np.array(members.labels, np.int32), np.frombuffer(members.names, np.uint8), offsets)
    places = np.frombuffer(members.places, PLACE)
    folders, repeated = sorted({*members.folders}), ""
    is_flat = 2 * members.flat_tars >= len(files)
    del members.names, members.name_lengths, members.labels, members.places, offsets
    is_labelled = members.labelled > 1 or members.cls_files > 0
    is_class_each = not (is_labelled or members.side_files) and is_flat and are_classes(files)
    if is_class_each:
        folders = [file.stem for file in files]
        index = _in_folders(index, places["tar"], folders)
    lost: Counter[str] = Counter()
    for (tar, folder), count in members.lost.items():
        lost[f"{files[tar].stem}/{folder}".rstrip("/") if is_class_each else folder] += count
    if is_pack or not is_labelled:
        order, twins = _sorted_order(index)
        if twins:
            first, second = (files[places["tar"][sample]] for sample in twins)
            repeated = f"{os.fsdecode(index.name(twins[0]))} is in {first}, and again in {second}"
        places = places[order]
        index = index.subset(order)
    return vars(index) | {
        "places": places,
        "folders": folders,
        "ignored": dict(members.ignored.most_common()),
        "lost": dict(lost),
        "is_labelled": is_labelled,
        "has_cls": bool(members.cls_files),
        "has_side_files": bool(members.side_files),
        "fault": next(iter(members.faults), ""),
        "repeated": repeated,
    }


def _in_folders(index: FolderIndex, tars: np.ndarray, folders: list[str]) -> FolderIndex:
    prefixes = [os.fsencode(folder) + b"/" for folder in folders]
    names = bytearray()
    for sample, tar in enumerate(tars):
        names += prefixes[tar] + index.name(sample)
    added = np.array([len(prefix) for prefix in prefixes])[tars].cumsum()
    index.offsets[1:] += added
    return FolderIndex([], index.labels, np.frombuffer(names, np.uint8), index.offsets)


def _sorted_order(index: FolderIndex) -> tuple[np.ndarray, tuple[int, int] | None]:
    """The order of a walk through sorted folders, and two samples of one name.

    Names are first sorted into buckets, so that only one bucket's are Python objects at a time.
    """

    def key(sample: int) -> str:
        return os.fsdecode(index.name(sample)).replace("/", "\0")

    borders = sorted(map(key, range(0, len(index), _NAMES_AT_ONCE)))
    buckets = np.fromiter((bisect(borders, key(sample)) for sample in range(len(index))), np.int32, len(index))
    order, twins = np.argsort(buckets, kind="stable"), None
    for bucket in np.split(order, np.bincount(buckets).cumsum()[:-1]):
        named = sorted((key(sample), sample) for sample in bucket.tolist())
        bucket[:] = [sample for _, sample in named]
        twins = twins or next(((a[1], b[1]) for a, b in zip(named, named[1:], strict=False) if a[0] == b[0]), None)  # noqa: RUF007
    return order, twins


def _from_main(listing: dict[str, Any], world: World) -> dict[str, Any]:
    arrays = {name: value for name, value in listing.items() if isinstance(value, np.ndarray)}
    facts = world.from_main(lambda: {name: listing[name] for name in listing.keys() - arrays})
    shapes = world.from_main(lambda: {name: (len(values), values.dtype) for name, values in arrays.items()})
    for name, shape in shapes.items():
        values = arrays.setdefault(name, np.empty(*shape))
        for piece in np.array_split(values, 1 + values.nbytes // _BYTES_AT_ONCE):
            piece[:] = world.from_main(piece.copy)
    return facts | arrays
