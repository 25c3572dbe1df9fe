"""The run folder: claiming it, its config.json, and which checkpoint a launch starts from."""

import errno
import fcntl
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torchvision

from common.base.errors import UserError, writing
from common.base.files import durable_file
from common.checkpoint.store import list_checkpoints
from common.run.metrics_file import read_metrics
from common.run.settings import RunSettings

log = logging.getLogger(__name__)

FOLDER_VERSION = 1
LOCK_WAIT_SECONDS = 10  # the ranks of a job that was just killed may still be saving


def choose_folder(settings: RunSettings) -> Path:
    if settings.output_dir:
        return settings.output_dir
    return Path(tempfile.mkdtemp(prefix=f"{settings.script}-")) if settings.test else settings.default_output_dir


class RunFolder:
    """Every rank knows the paths. Only rank 0 calls the methods."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.metrics = path / "metrics.jsonl"
        self.log = path / "train.log"
        self.checkpoints = path / "checkpoints"
        self.weights = path / "weights.pt"
        self.best = path / "best.pt"
        self.ema = path / "ema.pt"
        self.script_copy = path / "script-copy"
        self._lock: int | None = None

    def holds_training(self) -> bool:
        has_trained = any(line["event"] == "train" for line in read_metrics(self.metrics))
        return has_trained or bool(list_checkpoints(self.checkpoints)) or self.weights.exists()

    def claim(self) -> None:
        """Create the folder and lock it. The system releases the lock however the process ends."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while True:
            try:
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, workers do not inherit it
                return
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    log.warning(f"{self.path} cannot be locked ({error.strerror}): start only one job in it.")
                    return
            if time.monotonic() > deadline:
                raise UserError(f"Another job is running in {self.path}. Stop it, or choose another --output-dir.")
            time.sleep(0.1)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def move_aside(self) -> None:
        """Move the run's own files into `previous-N/`. The folder may be a mount point, or hold other things."""
        if not self.holds_training():
            return
        number = 1
        while (aside := self.path / f"previous-{number}").exists():
            number += 1
        with writing(aside):
            aside.mkdir()
            files = (
                self.checkpoints,
                self.weights,
                self.best,
                self.ema,
                self.script_copy,
                self.metrics,
                self.log,
                self.path / "tensorboard",
            )
            for file in (*files, *self.path.glob("*out_r*_n*.csv"), self.config):
                with suppress(FileNotFoundError):
                    file.rename(aside / file.name)
        log.info(f"Moved the old run to {aside}.")

    def read_config(self) -> dict[str, Any] | None:
        if not self.config.exists():
            return None
        try:
            config = json.loads(self.config.read_bytes())
            version = config["folder_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.config} is damaged, or belongs to another program. Move it away, or choose another "
                "--output-dir."
            ) from error
        if version > FOLDER_VERSION:
            raise UserError(f"{self.path} was written by a newer version of the scripts. Update them.")
        return config

    def write_config(self, settings: RunSettings, world_size: int, details: dict[str, Any]) -> None:
        earlier = self.read_config() or {}
        config = {
            "folder_version": FOLDER_VERSION,
            "script": settings.script,
            "command": settings.command,
            "flags": settings.flags,
            "training_flags": settings.training_flags,
            "resumed_from": str(settings.resume.resolve()) if settings.resume else earlier.get("resumed_from"),
            "world_size": world_size,
            "versions": _versions(),
            "git_revision": _git_revision(),
            **details,
        }
        with durable_file(self.config) as file:
            file.write(json.dumps(config, indent=2).encode() + b"\n")

    def differences(self, settings: RunSettings) -> dict[str, str]:
        """In words, for each training flag that differs from the run in this folder."""
        config = self.read_config()
        if config is None or not self.holds_training():
            return {}
        if config["script"] != settings.script:
            return {"script": f"it was trained by {config['script']}"}
        old, new = config["training_flags"], settings.training_flags
        return {
            name: f"--{name.replace('_', '-')} was {config['flags'].get(name)} and is now {settings.flags.get(name)}"
            for name in sorted(old.keys() | new.keys())
            if name not in old or name not in new or old[name] != new[name]
        }

    def require_same_run(self, settings: RunSettings) -> None:
        if differences := self.differences(settings):
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differences.values())}. Repeat that run's flags to "
                "continue it, choose another --output-dir, or pass --fresh to move it aside."
            )

    def starting_points(self, settings: RunSettings) -> list[Path]:
        """The checkpoints to try, best first."""
        own, requested = list_checkpoints(self.checkpoints), settings.resume
        if requested is None and settings.evaluate and (differences := self.differences(settings)):
            if differences.keys() & settings.weight_flags:
                return []  # these weights are what the user asks about, not the run's
            log.warning(f"The run in {self.path} had other flags: {'; '.join(differences.values())}.")
        if requested is None:
            return own
        if not settings.evaluate:
            if own and (self.read_config() or {}).get("resumed_from") == str(requested.resolve()):
                return own  # the same command again, which has got further since
            if own and not requested.resolve().is_relative_to(self.path.resolve()):
                raise UserError(
                    f"{self.path} has checkpoints of its own, and --resume names {requested}. Leave out --resume "
                    "to continue the run, choose another --output-dir, or pass --fresh to move it aside."
                )
        return requested_checkpoints(requested)


def requested_checkpoints(path: Path) -> list[Path]:
    """`--resume` takes a checkpoint, a run folder or its checkpoints/."""
    found = [path] if path.is_file() else list_checkpoints(path / "checkpoints") or list_checkpoints(path)
    if not found:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise UserError(f"--resume {path} {problem}. Name a checkpoint or a run folder, or leave out the path.")
    return found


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
