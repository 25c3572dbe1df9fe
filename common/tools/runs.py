"""Run folders, read for comparison."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from common.base.errors import UserError, first_few
from common.run.metrics_file import read_metrics
from common.run.progress import SCORES
from common.run.runfolder import RunFolder

# Flags that may change within a run, but change its result or its speed. Others, such as --output-dir, say nothing.
_SETTINGS = ("data", "epochs", "batch_size", "dali", "dali_cpu", "workers", "compile", "checkfreq", "chk_freq")


@dataclass(frozen=True)
class RunRecord:
    path: Path
    config: dict[str, Any]
    lines: list[dict[str, Any]]

    def events(self, event: str) -> list[dict[str, Any]]:
        return [line for line in self.lines if line["event"] == event]

    @property
    def metric(self) -> str:
        """The one that picks best.pt."""
        return next((name for line in self.events("val") for name in SCORES if name in line), "")

    @property
    def classes(self) -> str:
        names = self.config.get("classes")
        return f"{len(names)} classes: {first_few(names, 20)}" if names else ""

    @property
    def best_score(self) -> float:
        """That of best.pt."""
        if marked := self.events("best"):
            return math.nan if (score := marked[-1].get(self.metric)) is None else score
        scores: list[float] = []
        for line in self.lines:  # an older run, which chose best.pt afresh after a switch to low rank
            if line["event"] == "switch":
                scores = []
            elif line["event"] == "val" and line[self.metric] is not None:
                scores.append(line[self.metric])
        return max(scores, key=lambda score: SCORES[self.metric] * score, default=math.nan)

    def summary(self) -> dict[str, float]:
        """A figure that the run does not have is NaN."""
        scores = [math.nan if line[self.metric] is None else line[self.metric] for line in self.events("val")]
        rates = [line["samples_per_s"] for line in self.events("train") if line["samples_per_s"]]
        seconds = max((line["elapsed"] for line in self.lines), default=0) or math.nan
        return {
            "epochs": max((line["epoch"] + 1 for line in self.events("val") or self.events("train")), default=0),
            "best": self.best_score,
            "last": scores[-1] if scores else math.nan,
            "seconds": seconds,
            "samples_per_s": sorted(rates)[len(rates) // 2] if rates else math.nan,
            "data_wait_percent": 100 * sum(line["data_wait_s"] for line in self.events("train")) / seconds,
            "checkpoint_percent": 100 * sum(line["stall_s"] for line in self.events("checkpoint")) / seconds,
        }

    def losses_by_epoch(self) -> list[dict[str, float]]:
        """The mean of each epoch's training lines, at the time of its last."""
        epochs: dict[int, list[dict[str, Any]]] = {}
        for line in self.events("train"):
            if line["loss"] is not None:
                epochs.setdefault(line["epoch"], []).append(line)
        return [{**lines[-1], "loss": fmean(line["loss"] for line in lines)} for lines in epochs.values()]


def read_runs(paths: Sequence[Path]) -> list[RunRecord]:
    """Each path is a run, or a folder with runs somewhere in it. Files, which a shell's * brings, are ignored."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = (
            [path]
            if (path / "metrics.jsonl").exists()
            else sorted(file.parent for file in path.glob("**/metrics.jsonl"))
        )
        if not found and not path.is_file():
            problem = "holds no run" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Name folders that have a metrics.jsonl, or a folder above them.")
        # What --fresh has moved aside counts only when it is named.
        folders |= {folder.resolve(): folder for folder in found if folder.parent not in found}
    if not folders:
        raise UserError("These are files. Name the folders of runs.")
    return [_read_run(RunFolder(folder)) for folder in folders.values()]


def differing_flags(runs: Sequence[RunRecord]) -> list[dict[str, str]]:
    """For each run, its values of the flags in which the runs of its script differ."""
    scripts, telling = {run.config["script"] for run in runs}, {}
    for script in scripts:
        configs = [run.config for run in runs if run.config["script"] == script]
        names = dict.fromkeys(name for config in configs for name in (*config["training_flags"], *_SETTINGS, "ranks"))
        telling[script] = [name for name in names if len({_flag(config, name) for config in configs}) > 1]
    first = ["script"] if len(scripts) > 1 else []
    return [{name: _flag(run.config, name) for name in (*first, *telling[run.config["script"]])} for run in runs]


def _flag(config: dict[str, Any], name: str) -> str:
    return _as_text({"script": config["script"], "ranks": config["world_size"], **config["flags"]}.get(name))


def _read_run(folder: RunFolder) -> RunRecord:
    config = folder.read_config()
    if config is None:
        raise UserError(f"{folder.path} has no config.json, so it is no run of these scripts. Leave it out.")
    return RunRecord(folder.path, config, read_metrics(folder.metrics))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_text, value))
    return value if isinstance(value, str) else json.dumps(value)
