"""Run folders, read for comparison: how each run stands, and its figures."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import Any

from common.base.errors import UserError, first_few
from common.cli.idle import idle_methods
from common.cli.own_methods import is_own
from common.run.folder import RunFolder
from common.run.meters import read_metrics
from common.run.progress import SCORES
from common.run.upgrade import unmarked_best

Line = dict[str, Any]
_ASIDE = re.compile(r"(previous|superseded)-\d+|\.moving-aside")
_NOT_METRICS = ("event", "epoch", "global_step", "elapsed", "samples", "left_out", "smallest_class")
_SCRIPTS = ("train_imagenet", "train_lowrank", "train_gossip", "trainer_multi")


@dataclass(frozen=True)
class RunRecord:
    path: Path
    config: dict[str, Any]
    lines: list[dict[str, Any]]

    def events(self, event: str) -> list[dict[str, Any]]:
        lines = self._by_event.get(event, [])
        return lines[-1:] if self.config["flags"].get("evaluate") else lines  # only that one is surely the config's

    @cached_property
    def _by_event(self) -> dict[str, list[Line]]:
        lines = defaultdict(list)
        for line in self.lines:
            lines[line["event"]].append(line)
        return lines

    @cached_property
    def metric(self) -> str:
        """The one that picks best.pt."""
        if best_by := self.config.get("best_by"):
            return best_by["metric"]
        return next((name for line in self.events("val") for name in SCORES if name in line), "")

    @property
    def sign(self) -> int:
        """Makes a higher `metric` better."""
        if best_by := self.config.get("best_by"):
            return 1 if best_by["higher"] else -1
        return SCORES.get(self.metric, 1)

    @cached_property
    def metrics(self) -> list[str]:
        """The names of all that its validations report."""
        return list(dict.fromkeys(name for line in self.events("val") for name in line if name not in _NOT_METRICS))

    @property
    def last_metrics(self) -> Line:
        """Each as of the last validation that has it."""
        return {name: value for line in self.events("val") for name, value in line.items()}

    @property
    def left_out(self) -> int:
        """The unreadable images that its score lacks."""
        return (self.events("val") or [{}])[-1].get("left_out", 0)

    @property
    def has_diverged(self) -> bool:
        """An older run has no line for that, and ends on a loss that is not finite."""
        last = [*self.events("train")[-1:], *self.events("val")[-1:]]
        is_older = "lenient readers" in self.config.get("former_rules", ())  # a rule of the releases without that line
        return bool(self.events("diverged")) or (is_older and any(line.get("loss", 0) is None for line in last))

    @cached_property
    def idle(self) -> dict[str, str]:
        """The methods that never act, as `idle_methods` gives them. In an unfinished run they may yet."""
        config, flags = self.config, self.config["flags"]
        has_our_methods = flags.keys() & {"kfac_update_freq", "powersgd_rank"}
        if not has_our_methods or flags.get("evaluate"):
            return {}
        steps = max(map(itemgetter("global_step"), self.lines), default=0) if self.is_finished else math.inf
        if flags.get("optimizer") in ("slim", "slimblock") and (switches := self.events("switch")):
            # mL-BFGS starts afresh there.
            steps = max(switches[0]["global_step"], steps - switches[0]["global_step"])
        had_peers = any(change.startswith("ranks") for change in config.get("changes", ()))
        known = {
            name: config[name] for name in ("has_hidden_layers", "has_backbone", "powersgd_start") if name in config
        }
        return idle_methods(flags | known, max(config["world_size"], 2 if had_peers else 1), steps)

    @property
    def counted_no_bytes(self) -> bool:
        """Of a user's own sync, which then may never have acted."""
        counts = {line.get("bytes_sent") for line in self.events("train")}
        return is_own(str(self.config["flags"].get("sync"))) and self.is_finished and counts == {None}

    @property
    def changes(self) -> str:
        return "; ".join(self.config.get("changes") or [])

    @property
    def seed(self) -> int | None:
        return self.config["flags"].get("seed")

    @property
    def code_changes(self) -> str:
        return "; ".join(self.config.get("code_changes") or [])

    @cached_property
    def own_script(self) -> str | None:
        """The name of a script that is not one of the four. A copy often keeps their name in its parser."""
        script, digest = self.config["script"], self.config.get("code", {}).get("the script")
        if script not in _SCRIPTS:
            return script
        kept = sorted((self.path / "source" / digest).glob("*.py")) if digest else []
        if not kept or any(file.stem == script for file in kept):
            return None
        return next((file for file in kept if f'"{script}"'.encode() in file.read_bytes()), kept[0]).stem

    @cached_property
    def own_files(self) -> dict[str, str]:
        """The digests of the script and of the user's other files. An older run has one for all of them."""
        files = dict(self.config.get("code_files", {}))
        script = files.pop(self.config.get("script_file"), None) or self.config.get("code", {}).get("the script")
        return files | ({self.own_script or self.config["script"]: script} if script else {})

    @property
    def classes(self) -> str:
        names = self.config.get("classes")
        return f"{len(names)} classes: {first_few(names, 20)}" if names else ""

    @cached_property
    def is_finished(self) -> bool:
        flags = self.config["flags"]
        # A validation has the number of its epoch, and the checkpoint after it that of the next.
        ended = max((lines[-1]["epoch"] + (event == "val") for event, lines in self._by_event.items()), default=0)
        owes_test = self.config.get("has_test") and not self.events("test")
        return bool(flags.get("evaluate")) or (ended >= flags.get("epochs", 0) and not (self.has_diverged or owes_test))

    @cached_property
    def state(self) -> str:
        """A killed run cannot say so, and counts as stopped."""
        if self.is_finished:
            return "finished"
        if RunFolder(self.path).is_claimed():
            return "running"
        return "diverged" if self.has_diverged else "stopped" if self.failure is None else "failed"

    @property
    def is_trial(self) -> bool:
        """Of a sweep. A winner's trial is the luckiest of many, and so is not one more seed."""
        folder = self.path.resolve()
        return folder.parent.parent.name == "tune" and folder.with_name(f"{folder.name}.words").exists()

    @property
    def failure(self) -> str | None:
        """The error that ended its last launch."""
        with suppress(OSError):
            return RunFolder(self.path).failure.read_text(errors="replace")
        return None

    @property
    def last_score(self) -> float:
        """NaN if it has diverged, or has none."""
        return math.nan if self.has_diverged else number((self.events("val") or [{}])[-1], self.metric)

    @cached_property
    def bytes_sent(self) -> float:
        """NaN if it has counted none."""
        sent = [line["bytes_sent"] for line in self.events("train") if line.get("bytes_sent") is not None]
        return sum(sent) if sent else math.nan

    @cached_property
    def seconds(self) -> float:
        return max(map(itemgetter("elapsed"), self.lines), default=0)

    @property
    def best_validation(self) -> Line:
        """That of best.pt, or the last if no metric picks one."""
        if marked := self.events("best"):
            return marked[-1]
        if not self.metric:
            return (self.events("val") or [{}])[-1]
        return unmarked_best(
            self.events("val") if self.config["flags"].get("evaluate") else self.lines, self.metric, self.sign
        )

    @property
    def best_score(self) -> float:
        """That of best.pt."""
        return number(self.best_validation, self.metric)

    def first_to_reach(self, target: float) -> Line | None:
        """The first validation whose `metric` is as good as `target`."""
        metric, sign, lines = self.metric, self.sign, [] if self.has_diverged else self.events("val")
        return next((line for line in lines if sign * number(line, metric) >= sign * target), None)

    def reaches_at_full_rank(self, target: float) -> bool:
        reached = self.first_to_reach(target)
        return any(reached and reached["epoch"] < switch["epoch"] for switch in self.events("switch"))

    def summary(self) -> dict[str, float]:
        """A figure that the run does not have is NaN."""
        validations, switches = self.events("val"), self.events("switch")
        rates = [line["samples_per_s"] for line in self.events("train") if line["samples_per_s"]]
        seconds, of_optimizer = self.seconds or math.nan, self.events("optimizer")
        learning_rates = [line.get("lr") or line.get("peak_lr") or 0 for line in (*self.events("train"), *of_optimizer)]
        epochs = max((line["epoch"] + 1 for line in validations or self.events("train")), default=0)
        sizes = {
            name: number(switches[-1], f"{name}_after") if switches else number(self.config, name)
            for name in ("parameters", "flops")
        }
        return {
            "epochs": 0 if self.config["flags"].get("evaluate") else epochs,
            "best": self.best_score,
            "last": self.last_score,
            "test": number((self.events("test") or [{}])[-1], self.metric),
            "seconds": seconds,
            "samples_per_s": median(rates) if rates else math.nan,
            "data_wait_percent": 100 * sum(line["data_wait_s"] for line in self.events("train")) / seconds,
            "checkpoint_percent": 100 * sum(line["stall_s"] for line in self.events("checkpoint")) / seconds,
            **sizes,
            "peak_lr": max(learning_rates, default=0) or math.nan,
            "bytes_sent": self.bytes_sent,
            "optimizer_bytes": number((of_optimizer or [{}])[-1], "state_bytes"),
        }


def number(line: Line, name: str) -> float:
    """NaN where the line has no such number."""
    return value if isinstance(value := line.get(name), int | float) else math.nan


def read_runs(paths: Sequence[Path]) -> list[RunRecord]:
    """Each path is a run, or a folder with runs somewhere in it. Files, which a shell's * brings, are ignored."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = sorted(file.parent for file in path.glob("**/metrics.jsonl"))
        if not found and not path.is_file():
            problem = "holds no run" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Name folders that have a metrics.jsonl, or a folder above them.")
        # What a run has moved aside counts only when it is named.
        aside = [one for one in found if any(map(_ASIDE.fullmatch, one.relative_to(path).parts))]
        folders |= {folder.resolve(): folder for folder in found if folder not in aside}
    if not folders:
        raise UserError("These are files. Name the folders of runs.")
    return [read_run(RunFolder(folder)) for folder in folders.values()]


def read_run(folder: RunFolder) -> RunRecord:
    config = folder.read_config()
    if config is None:
        raise UserError(f"{folder.path} has no config.json, so it is no run of these scripts. Leave it out.")
    return RunRecord(folder.path, config, read_metrics(folder.metrics))
