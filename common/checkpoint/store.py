"""Checkpoints on the disk: the format, which files make one, when it counts, and which ones are kept.

A file is what `torch.save` writes, with a checksum of every byte as the zip archive's comment.
"""

import logging
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import torch

from common.base.distributed import World
from common.base.errors import UserError, writing
from common.base.files import TEMPORARY_SUFFIX, crc32_of, durable_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_TRAILER_TAG = b"crc32="
_TRAILER_SIZE = len(_TRAILER_TAG) + 8
# A zip archive ends with the length of its comment. The checksum covers all that comes before that field.
_COMMENT_LENGTH = _TRAILER_SIZE.to_bytes(2, "little")
_TAIL_SIZE = len(_COMMENT_LENGTH) + _TRAILER_SIZE
KEEP = 2
_NAME = re.compile(
    r"(?P<stem>(?P<prefix>.*)epoch(?P<epoch>\d{4,})-step(?P<step>\d{8,})(?P<kept>-kept)?)(?:\.rank(?P<rank>\d+))?\.pt",
    re.S,
)


class DamagedCheckpoint(UserError):
    """The file is not a whole checkpoint. An earlier one may still serve."""


def write_checkpoint(file: BinaryIO, content: dict[str, Any]) -> None:
    summed = _SummingWriter(file)
    torch.save({"format_version": FORMAT_VERSION, **content}, summed)  # type: ignore[arg-type]
    file.seek(-len(_COMMENT_LENGTH), os.SEEK_END)
    file.write(_tail(summed.checksum))


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        _verify(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise DamagedCheckpoint(f"{path} cannot be read ({error.strerror}).") from error
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {content['format_version']}, and this version reads formats up to "
            f"{FORMAT_VERSION}. Update the scripts."
        )
    return content


def has_trailer(path: Path) -> bool:
    """Whether `path` ends like one of our checkpoints."""
    return _tail_of(path).startswith(_COMMENT_LENGTH + _TRAILER_TAG)


def _verify(path: Path) -> None:
    """`torch.load` alone accepts a flipped bit in a tensor."""
    size = path.stat().st_size
    if not has_trailer(path):
        problem = "is cut short, or is not a checkpoint of these scripts" if size else "is empty"
        raise DamagedCheckpoint(f"{path} {problem}.")
    if _tail_of(path) != _tail(crc32_of(path, size - _TAIL_SIZE)):
        raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match.")


def _tail_of(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_SIZE))
        return file.read()


def _tail(checksum: int) -> bytes:
    return _COMMENT_LENGTH + _TRAILER_TAG + b"%08x" % checksum


class _SummingWriter:
    """Passes bytes on to a file, and sums all but the last two."""

    def __init__(self, file: BinaryIO) -> None:
        self.checksum = 0
        self.flush = file.flush
        self._file = file
        self._held_back = b""

    def write(self, data: bytes | memoryview) -> int:
        fresh = data if len(data) >= 2 else self._held_back + bytes(data)
        if fresh is data:
            self.checksum = zlib.crc32(self._held_back, self.checksum)
        self.checksum = zlib.crc32(fresh[:-2], self.checksum)
        self._held_back = bytes(fresh[-2:])
        return self._file.write(data)


@dataclass(frozen=True)
class Restored:
    path: Path
    shared: dict[str, Any]
    own: dict[str, Any] | None  # this rank's file, if the checkpoint has one for each of today's ranks


def checkpoint_name(epoch: int, global_step: int, prefix: str = "", is_kept: bool = False) -> str:
    return f"{prefix}epoch{epoch:04}-step{global_step:08}{'-kept' if is_kept else ''}.pt"


def list_checkpoints(folder: Path, prefix: str | None = None) -> list[Path]:
    """Newest first. With a `prefix`, only that run's own, and not a copy that someone keeps there."""
    found = [match for match in _matches(folder) if match["rank"] is None and prefix in (None, match["prefix"])]
    return sorted((folder / match[0] for match in found), key=place_of, reverse=True)


def place_of(path: Path) -> tuple[int, int]:
    """The step and the epoch in a checkpoint's name."""
    match = _NAME.fullmatch(path.name)
    assert match
    return int(match["step"]), int(match["epoch"])


def rank_file(path: Path, rank: int) -> Path:
    return path.with_suffix(f".rank{rank}.pt")


def commit(path: Path, shared: dict[str, Any] | None, own: dict[str, Any] | None, world: World) -> None:
    """Write a checkpoint from all ranks, and prune. Any rank's failure is raised on all of them.

    Rank 0's shared file comes last, so a checkpoint that has one is complete.
    """
    if own is not None:
        _write_together(rank_file(path, world.rank), own, world)
    _write_together(path, shared, world)
    prefix = name["prefix"] if (name := _NAME.fullmatch(path.name)) else None
    newest = world.from_main(lambda: [path.stem, *(file.stem for file in list_checkpoints(path.parent, prefix)[:KEEP])])
    for match in _matches(path.parent, TEMPORARY_SUFFIX):
        is_old = match["prefix"] == prefix and match["stem"] not in newest and not match["kept"]
        # Nodes may not share a disk, so each rank removes its own files.
        if is_old and int(match["rank"] or 0) % world.size == world.rank:
            with suppress(OSError):
                (path.parent / match.string).unlink()


def restore(candidates: list[Path], world: World) -> Restored:
    """Load the first of `candidates` that is whole. Rank 0 reads the shared file for everyone."""
    problems: list[str] = []
    without_rank_files = None
    for path in candidates:
        shared = world.from_main(lambda path=path: _read_or_explain(path))  # type: ignore[misc]
        if isinstance(shared, str):
            problems.append(shared)
            continue
        own = None
        if shared["has_rank_files"] and shared["world_size"] == world.size:
            own = _read_or_explain(rank_file(path, world.rank))
            if isinstance(own, dict) and own["launch"] != shared["launch"]:
                own = f"{rank_file(path, world.rank)} is left over from another launch."
        if complaints := [text for text in world.gather(own if isinstance(own, str) else None) if text]:
            problems.append(complaints[0])
            without_rank_files = without_rank_files or Restored(path, shared, None)
            continue
        assert not isinstance(own, str)
        if problems:
            log.warning(f"{' '.join(problems)} Using the earlier {path.name} instead.")
        return Restored(path, shared, own)
    if without_rank_files:
        log.warning(f"{' '.join(problems)} Using only the shared state of {without_rank_files.path.name}.")
        return without_rank_files
    raise UserError(
        f"No checkpoint can be used. {' '.join(problems)} Name a good one with --resume PATH, start from a "
        "file of weights with --init-from FILE, or start over with --fresh, which keeps the old folder."
    )


def set_aside(checkpoints: list[Path], world: World) -> None:
    """Rename those that a run has gone back behind, so that they are neither resumed nor pruned."""
    for path in checkpoints:
        for file in [path] * world.is_main + [rank_file(path, world.rank)]:
            names = (Path(f"{file}.unused{number or ''}") for number in count())
            with writing(file), suppress(FileNotFoundError):
                file.rename(next(name for name in names if not name.exists()))
        log.info(f"Set {path.name} aside, with the suffix .unused.")


def _matches(folder: Path, ignored_suffix: str = "") -> list[re.Match[str]]:
    names = os.listdir(folder) if folder.is_dir() else []
    matches = (_NAME.fullmatch(name, 0, len(name.removesuffix(ignored_suffix))) for name in names)
    return [match for match in matches if match]


def _write_together(path: Path, content: dict[str, Any] | None, world: World) -> None:
    failure = None
    try:
        if content is not None:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with durable_file(path) as file:
                write_checkpoint(file, content)
    except UserError as error:
        failure = str(error)
    if failures := [text for text in world.gather(failure) if text]:
        raise UserError(failures[0])


def _read_or_explain(path: Path) -> dict[str, Any] | str:
    try:
        return read_checkpoint(path)
    except DamagedCheckpoint as error:
        return str(error)
