"""The run folder: finding and claiming it, its files, and keeping them to one history. Nothing in it is deleted."""

import errno
import fcntl
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from common.base.errors import UserError, first_few, writing
from common.base.files import crc32_of, durable_file, sync
from common.checkpoint.state import Stateful, non_finite_tensors, require_finite
from common.checkpoint.store import Restored, list_checkpoints, place_of
from common.checkpoint.weights import save_weights
from common.run.config import config_near, read_config
from common.run.meters import digest_of, lines_up_to, read_metrics
from common.run.progress import Progress
from common.run.settings import RunSettings, other_flags, other_run
from common.run.upgrade import files_before_the_run, recorded_best

log = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 10  # the ranks of a job that was just killed may still be saving
HIDDEN = ".own-files"  # from the start of a --fresh launch, whose set-up may already write them anew


def choose_folder(settings: RunSettings) -> Path:
    if settings.output_dir:
        return settings.output_dir
    if settings.test:
        return Path(tempfile.mkdtemp(prefix=f"{settings.script}-"))
    return find_default_folder(settings) or settings.default_output_dir


def find_default_folder(settings: RunSettings) -> Path | None:
    """The one in which this command has trained, if it has."""
    default, roles = settings.default_output_dir, settings.roles
    if RunFolder(default).holds_training():
        return default
    # The hash is of paths as they were typed, and of the flags' names and defaults when the run began.
    configs = {file.parent: config_near(file) for file in sorted(default.parent.glob("*/config.json"))}
    runs = {
        folder: other_flags(config, settings, roles.of_default_folder)
        for folder, config in configs.items()
        if config and not (config["asked"]["output_dir"] or other_run(config, settings))
    }
    runs = {
        folder: other
        for folder, other in runs.items()
        if roles.data not in other and RunFolder(folder).holds_training()
    }
    resumed = [
        folder for folder in runs if settings.resume and settings.resume.resolve().is_relative_to(folder.resolve())
    ]
    if own := resumed or [folder for folder, other in runs.items() if not other]:
        return own[0]
    if not settings.evaluate:
        for folder, other in list(runs.items())[:1]:
            log.info(
                f"This is a new run. {folder} has another: {'; '.join(other.values())}. --output-dir continues that."
            )
        return None
    # Scoring needs neither the run's length nor its batch.
    same_length = [folder for folder, other in runs.items() if roles.length not in other]
    if len(found := same_length or ([] if roles.length in roles.typed else list(runs))) > 1:
        raise UserError(f"These flags fit several runs: {first_few(found)}. Give one as --output-dir.")
    return found[0] if found else None


def free_name(folder: Path, stem: str) -> Path:
    return next(path for number in count(1) if not (path := folder / f"{stem}-{number}").exists())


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
        self.best_before = path / ".best-before.pt"
        self.launches = path / "launches.jsonl"
        self.source = path / "source"
        self.buckets = path / "buckets.json"
        self.trained_on = path / "trained-on.npz"
        self.wandb_id = path / "wandb-id"
        self.failure = path / ".failure"  # the error that ended the last launch
        self._lock: int | None = None
        self._other_files: list[str] = []  # that were here before the run

    def agent_logs(self) -> list[Path]:
        return sorted(self.path.glob("*out_r*_n*.csv"))

    def results(self) -> list[Path]:
        """The files that a run would overwrite."""
        return [*filter(Path.exists, (self.weights, self.best, self.ema, self.metrics)), *self.agent_logs()]

    def holds_training(self) -> bool:
        has_trained = any(line["event"] == "train" for line in read_metrics(self.metrics))
        return has_trained or bool(list_checkpoints(self.checkpoints)) or self.weights.exists()

    def is_claimed(self) -> bool:
        """By another process."""
        try:
            with (self.path / ".lock").open("rb") as lock:
                os.lockf(lock.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN) and error.filename is None
        return False

    def claim(self, wait: float) -> None:
        """Create the folder and lock it. The system releases the lock however the process ends."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + max(wait, LOCK_WAIT_SECONDS)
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

    def take_stock(self) -> None:
        """Once the folder is claimed, and before the script writes to it."""
        with writing(self.path):
            unhide_own_files(self.path, into=self.path)  # after a --fresh launch that was killed in its set-up
        if config := config_near(self.config):
            recorded = config.get("other_files")
            self._other_files = files_before_the_run(self.path, config) if recorded is None else recorded
        else:
            self._other_files = sorted(entry.name for entry in self.path.iterdir() if entry.name[0] != ".")

    def prepare_to_start_over(self, settings: RunSettings) -> None:
        with writing(self.path):
            hide_own_files(
                self.path, {*self._other_files, *(file.name for file in self._usual_files())}, settings.flags
            )

    def release(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                unhide_own_files(self.path, into=self.path)
            os.close(self._lock)
            self._lock = None

    def move_aside(self) -> None:
        """Move the run's own files into `previous-N/`. The folder may be a mount point, or hold other things."""
        moving = self.path / ".moving-aside"  # so that a move that a kill cuts short is completed by the next one
        if not (self.results() or self.holds_training() or self.config.exists() or moving.exists()):
            return
        with writing(moving):
            moving.mkdir(exist_ok=True)
            unhide_own_files(self.path, into=moving)
            for file in self._usual_files():
                with suppress(FileNotFoundError):
                    file.rename(moving / file.name)
            moving.rename(aside := free_name(self.path, "previous"))
        log.info(f"Moved the old run to {aside}.")

    def _usual_files(self) -> list[Path]:
        records = (self.script_copy, self.source, self.launches, self.log, self.path / "tensorboard", self.best_before)
        others = (self.wandb_id, self.failure, self.buckets, self.trained_on)
        return [self.checkpoints, *self.results(), *records, *others, self.config]

    def read_config(self) -> dict[str, Any] | None:
        return read_config(self.config)

    def record_launch(self, config: dict[str, Any], settings: RunSettings, *, is_current: bool) -> None:
        """Add it to launches.jsonl and keep its source. config.json is that of the last launch that `is_current`."""
        earlier = self.read_config()
        launches = [earlier, config] if earlier and not self.launches.exists() else [config]
        before = self.launches.read_bytes() if self.launches.exists() else b""
        with durable_file(self.launches) as file:
            file.write(before + b"".join(json.dumps(_in_brief(launch)).encode() + b"\n" for launch in launches))
        for name, content in settings.code.files.items():
            if not (copy := self.source / settings.code.digests["the script"] / name).exists():
                with writing(copy):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                with durable_file(copy, private=name not in settings.code.public) as file:
                    file.write(content)
        if is_current or not earlier:
            config = config | {"resumed_from": config["resumed_from"] or (earlier or {}).get("resumed_from")}
            config["other_files"] = self._other_files
            with durable_file(self.config) as file:
                file.write(json.dumps(config, indent=2).encode() + b"\n")

    def require_nothing_overwritten(self, settings: RunSettings) -> None:
        if list_checkpoints(self.checkpoints, settings.saving.prefix) or not (results := self.results()):
            return
        events = {line["event"] for line in read_metrics(self.metrics)}
        has_weights = any(file.suffix == ".pt" for file in results)
        # A run that was killed before its first checkpoint has nothing to lose.
        had_checkpoints = "checkpoint" in events or (has_weights and "train" not in events)
        if not self.config.exists():
            problem = f"has {first_few(file.name for file in results)} of another program"
        elif had_checkpoints and not settings.resume:
            problem = "holds a run whose checkpoints are gone, so only --evaluate and --init-from can use it"
        else:
            return
        raise UserError(f"{self.path} {problem}. Choose another --output-dir, or pass --fresh to move that aside.")

    def require_same_run(self, settings: RunSettings) -> None:
        config = self.read_config()
        if config and self.holds_training() and (differences := other_run(config, settings)):
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differences.values())}. Repeat that run's flags to "
                "continue it, choose another --output-dir, or pass --fresh to move it aside."
            )

    def starting_points(self, settings: RunSettings) -> list[Path]:
        """The checkpoints to try, best first."""
        prefix = None if settings.evaluate else settings.saving.prefix
        own, requested = list_checkpoints(self.checkpoints, prefix), settings.resume
        if requested is None and settings.evaluate and own and (config := self.read_config()):
            if other_flags(config, settings, settings.roles.weights):
                return []  # these weights are what the user asks about, not the run's
            if config["script"] == settings.script and (differences := other_run(config, settings)):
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


def _in_brief(config: dict[str, Any]) -> dict[str, Any]:
    """Without long lists, such as the classes, which no launch may change."""
    return {
        key: value
        for key, value in config.items()
        if key == "command" or not (isinstance(value, list) and len(value) > 20)
    }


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


class History:
    """How the folder stands to the checkpoint from which a launch continues. Only rank 0 has one."""

    def __init__(self, folder: RunFolder, restored: Restored, progress: Progress, prefix: str) -> None:
        self._folder = folder
        own = list_checkpoints(folder.checkpoints, prefix)
        others = [path for path in own if not path.samefile(restored.path)]
        self.is_own_checkpoint = len(others) < len(own)
        logged = digest_of(lines_up_to(folder.metrics, progress.epoch, progress.global_step))
        self._log_agrees = restored.shared.get("log", logged) == logged
        is_foreign = not (self._log_agrees or self.is_own_checkpoint)
        self.abandoned = [
            path for path in others if is_foreign or place_of(path) >= (progress.global_step, progress.epoch)
        ]
        self.goes_on = self.is_own_checkpoint and not self.abandoned

    def cut_back(self, *, is_finished: bool) -> None:
        """Make room for what follows the checkpoint."""
        folder = self._folder
        if not (is_finished and self.goes_on):
            if self.goes_on and folder.weights.exists() and folder.best.exists():  # a finished run trains on
                with writing(folder.best):
                    shutil.copy(folder.best, self._superseded)
            self.supersede(folder.weights, folder.ema)
        if not self.goes_on:  # wandb takes no step twice, so the new history becomes a new run there
            self.supersede(folder.wandb_id)
        if not self._log_agrees:
            self.supersede(folder.metrics, *folder.agent_logs())
        elif not self.goes_on:  # the lines after the checkpoint are about to be dropped
            for file in filter(Path.exists, (folder.metrics, *folder.agent_logs())):
                with writing(file):
                    shutil.copy(file, self._superseded)

    def supersede(self, *files: Path) -> None:
        for file in filter(Path.exists, files):
            with writing(file):
                file.rename(self._superseded / file.name)
            log.info(f"Moved {file.name} to {self._superseded}, since this launch goes on without it.")

    @cached_property
    def _superseded(self) -> Path:
        (path := free_name(self._folder.path, "superseded")).mkdir()
        return path


class WeightFiles:
    """All ranks call the methods that save, since a model's `state_dict` may be a collective."""

    def __init__(self, folder: RunFolder, registered: Mapping[str, Stateful], *, writes: bool) -> None:
        self.best: dict[str, Any] = {}  # best.pt's checksum and metrics, which each checkpoint records
        self._folder, self._registered, self._writes = folder, registered, writes

    def save_best(self, metrics: Mapping[str, float], *, is_first: bool) -> None:
        """The one before stays at hand, since the newest checkpoint still counts it as the best.

        If this one `is_first` since the choice began afresh, it has not beaten that one, which is kept for good.
        """
        folder = self._folder
        self._save(draft := folder.best.with_name(".best-next.pt"), self._model)
        if self._writes:
            self.best = {"checksum": crc32_of(draft), "metrics": dict(metrics)}
            with writing(folder.best):
                if folder.best.exists() and is_first:
                    (aside := free_name(folder.path, "superseded")).mkdir()
                    folder.best.replace(aside / folder.best.name)
                    log.info(f"Moved the best model so far to {aside}, since later scores do not compare with its own.")
                elif folder.best.exists():
                    folder.best.replace(folder.best_before)
                draft.replace(folder.best)
                sync(folder.path)

    def save_final(self) -> None:
        ema = self._registered.get("ema")
        if (average := getattr(ema, "module", None)) is not None:
            self._save(self._folder.ema, average)
        self._save(self._folder.weights, self._model)

    def finish(self) -> None:
        if self._writes:
            self._folder.best_before.unlink(missing_ok=True)

    def recover_best(self, restored: Restored, history: "History") -> bool:
        """Make best.pt the checkpoint's best model. False if that is not to be found. For rank 0 alone."""
        folder, best_val = self._folder, restored.shared["progress"]["best_val"]
        has_own = history.goes_on and folder.best.exists()
        self.best = recorded_best(restored.shared, lambda: crc32_of(folder.best) if has_own else None)
        its_run = RunFolder(restored.path.parent.parent)
        places = [folder.best, folder.best_before, its_run.best, its_run.best_before, *folder.path.glob("*-*/best.pt")]
        found = next((file for file in places if file.is_file() and crc32_of(file) == self.best.get("checksum")), None)
        if found != folder.best:
            history.supersede(folder.best)
        if found is None:
            self.best = {}
            if best_val:
                log.warning("The best model up to this checkpoint is gone, so best.pt will be the best from here on.")
        elif found != folder.best:
            with durable_file(folder.best) as copy, found.open("rb") as original:
                shutil.copyfileobj(original, copy)
        return found is not None

    @property
    def _model(self) -> Stateful:
        if "model" not in self._registered:
            raise UserError("The run has no model to save. Call run.register(model=model) before the first step.")
        return self._registered["model"]

    def _save(self, path: Path, model: Stateful) -> None:
        state = model.state_dict()
        if self._writes:
            require_finite(non_finite_tensors(state))
            save_weights(path, state)
