"""@FILE: flags from a file, and keeping commands working when one of our recipe files gains a flag."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Container
from pathlib import Path

from common.base.rows import read_lines
from common.base.shipped import shipped_files
from common.cli.parser import Parser
from common.run.config import config_near
from common.run.settings import folder_hash

_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""")  # shlex would also cut `run#2` short
_REPEATS = "--repeat-augment=4"
_ADDED_LATER = ("--recipe=standard", _REPEATS)  # a script that was copied before has no such flags


def find_args_file(name: str) -> Path:
    """`recipes/NAME.args` is one of ours, unless the working directory has that file."""
    file = Path(name).expanduser()
    ours = shipped_files() / file
    return ours if file.parent == Path("recipes") and not os.path.lexists(file) and ours.is_file() else file


def read_args_file(file: Path, known_flags: Container[str]) -> list[str]:
    text = "\n".join(_COMMENT.sub(r"\1", line).rstrip().removesuffix("\\") for _, line in read_lines(file))
    return [word for word in shlex.split(text) if word not in _ADDED_LATER or word.partition("=")[0] in known_flags]


def as_the_run_began(parser: Parser, words: list[str], parse: Callable[[list[str]], argparse.Namespace]) -> list[str]:
    """Without modern.args's repeated augmentation, if this command began its run before the file had that."""
    if _REPEATS not in words or _REPEATS in parser.command:
        return words
    args = parse(earlier := [word for word in words if word != _REPEATS])
    name = folder_hash(parser.training_flags(args), parser.resolved_flags(args).get("data"))
    folders = [args.output_dir] if args.output_dir else [*Path("runs", parser.script).glob(f"*-{name}")]
    for folder in [] if args.fresh else [*folders, *filter(None, [args.resume])]:
        config = config_near(folder if folder.is_file() else folder / "config.json")
        had_file = any(word.startswith("@") for word in config.get("command", ()))
        if had_file and config["flags"].get("repeat_augment", 1) == 1:
            return words if any("repeat" in word and word.startswith("--") for word in config["command"]) else earlier
    return words
