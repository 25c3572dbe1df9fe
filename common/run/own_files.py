"""What a script itself writes into its run folder. Under --fresh it goes aside with the rest of its run."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

HIDDEN = ".own-files"  # from the start of a --fresh launch, whose set-up may already write them anew


def hide_own_files(folder: Path, staying: Collection[str], flags: Mapping[str, Any]) -> None:
    """All but the `staying` names, other runs, and what this launch is using."""
    in_use = [path.resolve() for path in _named_paths(flags)]
    # A folder that the user works in gains files of theirs, which cannot be told from the script's.
    is_workplace = any(place.resolve().is_relative_to(folder.resolve()) for place in (Path(), Path(sys.argv[0]).parent))
    for entry in sorted(folder.iterdir()):
        if entry.name in staying or entry.name.startswith((".", "previous-")) or _is_our_output(entry):
            continue
        (folder / HIDDEN).mkdir(exist_ok=True)
        if is_workplace or any(path.is_relative_to(entry.resolve()) for path in in_use):
            if entry.is_file():
                shutil.copy2(entry, folder / HIDDEN)
        elif not (entry.is_dir() and any(entry.rglob("launches.jsonl"))):
            entry.rename(folder / HIDDEN / entry.name)


def unhide_own_files(folder: Path, into: Path) -> None:
    """Back `into` the folder if the launch has failed, or else into that of the old run."""
    if not (hidden := folder / HIDDEN).is_dir():
        return
    for entry in sorted(hidden.iterdir()):
        if entry.is_dir() and (into / entry.name).is_dir():
            shutil.copytree(entry, into / entry.name, symlinks=True, dirs_exist_ok=True)
        else:
            entry.replace(into / entry.name)
    shutil.rmtree(hidden)


def _named_paths(flags: Mapping[str, Any]) -> Iterator[Path]:
    for value in flags.values():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and text.isprintable():
                yield from (Path(text), Path(text.rpartition(":")[0] or text))  # of FILE.py:NAME too


def _is_our_output(entry: Path) -> bool:
    """Such as the log of this Slurm job."""
    with suppress(OSError):
        return any(os.path.samestat(entry.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
