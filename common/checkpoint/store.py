"""The checkpoints/ folder: which files make a checkpoint, when it counts, and which ones are kept."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from common.base.distributed import World
from common.base.errors import UserError, writing
from common.base.files import TEMPORARY_SUFFIX, durable_file
from common.checkpoint.format import DamagedCheckpoint, read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)

KEEP = 2
_NAME = re.compile(
    r"(?P<stem>(?P<prefix>.*)epoch(?P<epoch>\d{4,})-step(?P<step>\d{8,})(?P<kept>-kept)?)(?:\.rank(?P<rank>\d+))?\.pt",
    re.S,
)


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
