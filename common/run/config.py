"""The record of a launch, which config.json, launches.jsonl and each checkpoint hold."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import torchvision

from common.base.errors import UserError
from common.run.settings import RunSettings
from common.run.upgrade import FOLDER_VERSION, upgraded


def describe_launch(settings: RunSettings, world_size: int, details: Mapping[str, Any]) -> dict[str, Any]:
    config = {
        "folder_version": FOLDER_VERSION,
        "script": settings.script,
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "directory": os.getcwd(),
        "command": settings.command,
        "flags": settings.flags,
        "training_flags": settings.training_flags,
        "asked": {"fresh": settings.fresh, "evaluate": settings.evaluate, "output_dir": bool(settings.output_dir)},
        "built_from": settings.built_from,
        "resumed_from": str(settings.resume.resolve()) if settings.resume else None,
        "world_size": world_size,
        "versions": _versions(),
        "git_revision": _git_revision(),
        "code": settings.code.digests,
        "code_files": settings.code.file_digests,
        "script_file": settings.code.script_file,
        "named_files": settings.named_files,
        "dropped_flags": settings.roles.dropped,
        "fitted_flags": settings.fitted_flags,
        **details,
    }
    return json.loads(json.dumps(config))


def read_config(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        return upgraded(json.loads(path.read_bytes()), path.parent)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged, or belongs to another program. Move it away, or choose another --output-dir."
        ) from error


def folder_near(file: Path) -> Path:
    """Of the run in whose folder a file lies, perhaps in a subfolder. The folder that the user works in is no run's."""
    above = [
        folder
        for folder in file.absolute().parents[1:3]
        if file.parent.name == "checkpoints" or not Path.cwd().is_relative_to(folder)
    ]
    places = [file.parent, *above] if file.name != "config.json" else []
    return next((folder for folder in places if os.path.exists(folder / "config.json")), file.parent)


def config_near(file: Path) -> dict[str, Any]:
    """Of the run in whose folder a file of weights or a checkpoint lies. Empty if there is none."""
    with suppress(UserError):
        return read_config(folder_near(file) / "config.json") or {}
    return {}


def located(config: Mapping[str, Any], path: str) -> Path:
    """A path of a run's flags, which may be relative to the folder that it was started in."""
    there = Path(config.get("directory", ""), path)
    return Path(path) if os.path.exists(path) or not os.path.exists(there) else there


def config_of(checkpoint: Mapping[str, Any], path: Path) -> dict[str, Any]:
    return (
        upgraded(json.loads(checkpoint["config"]), folder_near(path)) if checkpoint.get("config") else config_near(path)
    )


def _versions() -> dict[str, str]:
    modules = {"torch": torch, "torchvision": torchvision, "dali": sys.modules.get("nvidia.dali")}
    versions = {name: str(module.__version__) for name, module in modules.items() if module}
    return {"python": platform.python_version(), **versions}


def _git_revision() -> str | None:
    """Of the checkout that tracks this file. An installed copy may lie inside someone else's checkout."""

    def git(*arguments: str) -> str:
        folder = Path(__file__).parent
        return subprocess.check_output(["git", *arguments], cwd=folder, stderr=subprocess.DEVNULL, text=True)

    try:
        git("ls-files", "--error-unmatch", Path(__file__).name)
        return git("describe", "--always", "--dirty", "--abbrev=12").strip()
    except (OSError, subprocess.CalledProcessError):
        return None
