"""Run folders, read for comparison, and what makes two runs the same experiment: their flags, data and code."""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any

from common.base.errors import UserError, first_few
from common.cli.idle import idle_methods
from common.cli.optimizers import chosen_optimizer, flags_of_other_optimizers
from common.cli.own_methods import is_own
from common.cli.recipe import IMAGE_DATASETS, SEQUENCE_DATASETS, STANDARD, flags_of_other_datasets
from common.cli.sync import flags_of_other_syncs
from common.run.folder import RunFolder
from common.run.meters import read_metrics
from common.run.progress import SCORES
from common.run.upgrade import unmarked_best

Line = dict[str, Any]
_ASIDE = re.compile(r"(previous|superseded)-\d+|\.moving-aside")
_NOT_METRICS = ("event", "epoch", "global_step", "elapsed", "samples", "left_out")
Conditions = dict[str, Any]

# fmt: off
# These may differ between rows without being their point, so a name has them only where it must.
CIRCUMSTANCES = (
    "dali", "dali_cpu", "compile", "compile_mode", "workers", "device", "deterministic", "tf32", "channels_last",
    "checkfreq", "chk_freq", "chk_overhead", "chk_min_seconds", "chk_mode_baseline", "mint", "cache_size", "nopin",
    "barrier", "noeval", "train_fast", "best_by", "code", "data_version", "low_rank_layers", "buckets",
    "named_files",
)
# Any flag that is not listed here counts, since splitting two seeds does less harm than pooling two experiments.
_WITHOUT_EFFECT = (
    "output_dir", "resume", "fresh", "max_steps", "print_freq", "tensorboard", "keep_checkpoints", "peer_timeout",
    "local_rank", "allow_edits",
)
# A script's own flags: those without effect, and those of its paper's schedule. They are found by
# a flag that only this script and its copies have, since another's --rank or --mode may be its method.
_OF_ONE_SCRIPT = {
    "chk_mode_baseline": ("prof", ""),
    "vanilla_arch": (
        "vanilla_arch mode est_rank rank world_size gpu dist_url multiprocessing_distributed",
        "lr_warmup warmup_epoch multiplier lr_decay_period lr_decay_factor",
    ),
    "mixing_strategy": ("mixing_strategy tag verbose num_itr_ignore checkpoint_all master_port", "warmup schedule"),
    "nsteps_update": ("nworkers", "nsteps_update lr_decay decay_steps decay_period"),
}
_OF_LOW_RANK = ("factorize", "rank_factor", "full_rank_warmup", "fr_warmup_epoch", "re_warmup")
_SCRIPTS = ("train_imagenet", "train_lowrank", "train_gossip", "trainer_multi")
# fmt: on
KEYWORD_PREFIXES = ("optimizer.", "sync.")
_DATASETS = IMAGE_DATASETS + SEQUENCE_DATASETS


@dataclass(frozen=True)
class RunRecord:
    path: Path
    config: dict[str, Any]
    lines: list[dict[str, Any]]

    def events(self, event: str) -> list[dict[str, Any]]:
        lines = [line for line in self.lines if line["event"] == event]
        return lines[-1:] if self.config["flags"].get("evaluate") else lines  # only that one is surely the config's

    @property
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

    @property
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
        return bool(self.events("diverged")) or any(
            line.get("loss", 0) is None for line in last if self.config.get("former_rules")
        )

    @property
    def idle(self) -> dict[str, str]:
        """The methods that never act, as `idle_methods` gives them. In an unfinished run they may yet."""
        config, flags = self.config, self.config["flags"]
        has_our_methods = flags.keys() & {"kfac_update_freq", "powersgd_rank"}
        if not has_our_methods or flags.get("evaluate"):
            return {}
        steps = max((line["global_step"] for line in self.lines), default=0) if self.is_finished else math.inf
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

    @property
    def is_finished(self) -> bool:
        flags = self.config["flags"]
        # A validation has the number of its epoch, and the checkpoint after it that of the next.
        ended = max((line["epoch"] + (line["event"] == "val") for line in self.lines), default=0)
        return bool(flags.get("evaluate")) or (ended >= flags.get("epochs", 0) and not self.has_diverged)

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
        seconds = max((line["elapsed"] for line in self.lines), default=0) or math.nan
        epochs = max((line["epoch"] + 1 for line in validations or self.events("train")), default=0)
        sizes = {
            name: number(switches[-1], f"{name}_after") if switches else number(self.config, name)
            for name in ("parameters", "flops")
        }
        return {
            "epochs": 0 if self.config["flags"].get("evaluate") else epochs,
            "best": self.best_score,
            "last": number(validations[-1], self.metric) if validations else math.nan,
            "seconds": seconds,
            "samples_per_s": median(rates) if rates else math.nan,
            "data_wait_percent": 100 * sum(line["data_wait_s"] for line in self.events("train")) / seconds,
            "checkpoint_percent": 100 * sum(line["stall_s"] for line in self.events("checkpoint")) / seconds,
            **sizes,
        }

    def training_losses(self, points: int) -> dict[int, Line]:
        """The mean of the training lines in each of so many parts of the run, and at least in each epoch.

        It stands at the part's last line, whose `epochs` says how far the run has come.
        """
        lines, epoch_tokens = self.events("train"), self.config.get("epoch_tokens")
        ends = {line["epoch"]: line["global_step"] for line in lines}
        per_epoch, parts = math.ceil(points / self.config["flags"].get("epochs", points)), defaultdict(list)
        for line in (line for line in lines if line["loss"] is not None):
            epoch, begun = line["epoch"], ends.get(line["epoch"] - 1, 0)
            steps = (line["global_step"] - begun) / max(1, ends[epoch] - begun)
            share = line["position"] / epoch_tokens if epoch_tokens and "position" in line else steps
            parts[epoch * per_epoch + math.ceil(share * per_epoch)].append({**line, "epochs": epoch + share})
        return {part: {**some[-1], "loss": fmean(line["loss"] for line in some)} for part, some in parts.items()}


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
    return [_read_run(RunFolder(folder)) for folder in folders.values()]


def _read_run(folder: RunFolder) -> RunRecord:
    config = folder.read_config()
    if config is None:
        raise UserError(f"{folder.path} has no config.json, so it is no run of these scripts. Leave it out.")
    return RunRecord(folder.path, config, read_metrics(folder.metrics))


def conditions_of(runs: Sequence["RunRecord"]) -> list[Conditions]:
    """For each run, with its seed. What has no effect on a run, such as SGD's --damping, is absent."""
    all_flags = [_flags(run) for run in runs]
    chosen = {*CIRCUMSTANCES, *(name for run in runs for name in run.config["training_flags"])}
    for name in {name for flags in all_flags for name in flags}:
        if name.startswith(KEYWORD_PREFIXES):  # any value is a choice, since the default is unknown
            for flags in (flags for flags in all_flags if setting(flags, name) is None and name in flags):
                flags[name] = as_text(flags[name]) or "empty"
            continue
        having = [flags for flags in all_flags if name in flags]
        if len(having) < len(runs) and name not in chosen and all(flags[name] == having[0][name] for flags in having):
            for flags in having:  # a flag at its default, which the other scripts lack
                del flags[name]
        elif any(flags[name] is None for flags in having):  # then None is "choose for me", as for --tf32
            for flags in having:
                flags[name] = "off" if flags[name] is False else flags[name]
    return [
        flags | _data(run, runs) | _left_out(run, runs) | _code(run, runs)
        for run, flags in zip(runs, all_flags, strict=True)
    ]


def differing(conditions: Sequence[Conditions]) -> list[str]:
    """The names of those that are not the same in all. What is off equals what is absent."""
    names = dict.fromkeys(name for one in conditions for name in one)
    return [name for name in names if any(setting(one, name) != setting(conditions[0], name) for one in conditions)]


def setting(conditions: Conditions, name: str) -> Any:
    """None, if it is off or absent."""
    value = conditions.get(name)
    return None if value is False or value in ("", []) else value


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return value if isinstance(value, str) else json.dumps(value)


def _flags(run: "RunRecord") -> Conditions:
    config, flags = run.config, dict(run.config["flags"])
    low_rank = config.get("lowrank", {})
    if low_rank.get("layers"):
        flags["factorize"] = flags.get("factorize") or flags.get("arch")  # a name like hybrid_resnet50 picks layers
        flags["low_rank_layers"] = _digest(low_rank["layers"])
    if low_rank:
        flags["arch"] = low_rank["base"]
    if "image_size" in flags:
        flags["image_size"] = flags["image_size"] or config.get("preprocessing", {}).get("size")
    if "precision" in config:  # what `auto` came to
        flags["precision"] = config["precision"]
    if flags.get("buckets") == "default":  # no row is named for it
        del flags["buckets"]
    if flags.get("clip_grad_norm") == 0:
        flags["clip_grad_norm"] = None
    if flags.get("recipe") == "pufferfish" and flags.get("label_smoothing", 0) is None:
        flags["label_smoothing"] = "of pufferfish"
    for name in ("init_from", "val_labels", "train_labels"):
        if flags.get(name):
            flags[name] = _absolute(config, flags[name])
    for kind in ("optimizer", "sync"):
        if is_own(str(flags.get(kind))):
            flags[kind] = os.path.basename(flags[kind])  # the code's digest tells two such files apart
        # Each keyword is a condition by itself.
        flags |= {f"{kind}.{key}": value for key, value in (flags.pop(f"{kind}_args", None) or {}).items()}
    for name, default in chosen_optimizer(str(flags.get("optimizer"))).defaults.items():
        if (value := flags.pop(name, default)) != default:  # it compares only with this optimizer's other runs
            flags[f"optimizer.{name}"] = value
    if flags.get("adamw_lr") and flags["adamw_lr"] == flags["lr"]:
        flags["adamw_lr"] = None
    flags |= {"low_rank": bool(low_rank.get("layers")), "ranks": config["world_size"]}
    if config.get("best_by"):
        flags["best_by"] = f"{'highest' if run.sign > 0 else 'lowest'} {run.metric}"

    if flags.get("evaluate"):  # it has trained for none
        flags.pop("epochs", None)
    if sizes := flags.get("train_sizes"):  # without those that the run ends before
        flags["train_sizes"] = sizes[: 2 * sum(epoch < config["flags"]["epochs"] for epoch in sizes[::2])]
    for epochs, factor in (("damping_decay", "damping_alpha"), ("kfac_update_freq_decay", "kfac_update_freq_alpha")):
        if epochs in flags:
            flags[epochs] = [epoch for epoch in flags[epochs] if epoch < config["flags"]["epochs"]]
            flags[factor] = flags[factor] if flags[epochs] else None
    if flags.get("train_sizes") and {*flags["train_sizes"][1::2]} == {flags.get("image_size")}:
        flags["train_sizes"] = []
    if flags.get("weight_decay") == 0:
        flags |= {name: False for name in ("no_bn_wd", "no_norm_bias_decay") if name in flags}
    if config.get("named_files"):
        flags["named_files"] = _digest(config["named_files"])
    if config.get("preprocessing", {}).get("exif_rotate") and "exif_rotate" in flags:
        flags["exif_rotate"] = True
    if flags.get("precision", "fp16") != "fp16":
        flags.pop("loss_scale", None)

    # A method that did nothing lends no name, and nor does a flag that was dropped.
    idle = run.idle
    methods = (flags[name] if name in ("optimizer", "sync") else name.replace("_", " ") for name in idle)
    flags["never_acted"] = ", ".join(f"{method} never acted" for method in methods)
    if "optimizer" in idle:
        flags["optimizer"] = "adamw" if flags["optimizer"] in ("muon", "soap") else "sgd"
        flags["lr"] = flags.get("adamw_lr") or flags["lr"]
    if "sync" in idle:
        is_all_reduce = flags["sync"] == "powersgd" or flags["ranks"] == flags.get("nprocs_per_node")
        flags["sync"] = "allreduce" if is_all_reduce else "no sync"
    flags["changes"] = run.changes
    unused = _unused(flags, {} if idle or is_own(str(flags.get("optimizer"))) else config["training_flags"])
    unused |= {*config.get("dropped_flags", ()), *idle.keys() - {"optimizer", "sync"}}
    return {name: value for name, value in flags.items() if name not in unused}


def _unused(flags: Conditions, changed: Conditions) -> set[str]:
    of_other_syncs = flags_of_other_syncs(str(flags.get("sync")))
    of_others = [*flags_of_other_optimizers(str(flags.get("optimizer"))), *of_other_syncs]
    of_others += flags_of_other_datasets(flags["dataset"]) if flags.get("dataset") in _DATASETS else []
    # An edited script may have a use for one that its user has set.
    names = [name for name in of_others if name not in changed or changed[name] == STANDARD.get(name)]
    for marker, (without_effect, schedule) in _OF_ONE_SCRIPT.items():
        if marker in flags:
            names += without_effect.split() + schedule.split() * (flags.get("recipe") == "standard")
    names += of_other_syncs if "mixing_strategy" in flags else ()  # which accepts gossip's flags under all-reduce
    names += ["batch_size"] if flags.get("global_batch") else ()
    names += _OF_LOW_RANK if flags.keys() & {"vanilla_arch", "epoch_tokens"} and not flags["low_rank"] else ()
    names += ["warmup_epochs" if flags["lr_schedule"] == "wsd" else "wsd"] if {"lr_schedule", "wsd"} <= {*flags} else ()
    return {*names, *_WITHOUT_EFFECT}


def _data(run: "RunRecord", runs: Sequence["RunRecord"]) -> Conditions:
    """The path counts as well as the fingerprints, which cover at most a sample of the files' content."""
    config, flags = run.config, run.config["flags"]
    paths = flags.get("data") or (None if flags.get("test") else ["."])
    marks = {key: config[key] for key in config if key in ("classes", "vocabulary", "labels") or "fingerprint" in key}
    for key in ("content_sample", "val_content_sample"):
        if all(key in one.config for one in runs):  # older runs have none
            marks[key] = config[key]
    return {"data_version": _digest(marks)} | ({"data": paths and _absolute(config, paths)} if "data" in flags else {})


def _left_out(run: "RunRecord", runs: Sequence["RunRecord"]) -> Conditions:
    """A seed that has ended before its first validation stays with the others on its data."""
    alike = (one for one in (run, *runs) if one.config.get("val_fingerprint") == run.config.get("val_fingerprint"))
    return {"left_out": next((one.left_out for one in alike if one.events("val")), 0) or None}


def _code(run: "RunRecord", runs: Sequence["RunRecord"]) -> Conditions:
    """A file counts only where the runs show two versions of it.

    So the four scripts are as one, and the file of a user's own method does not set its runs apart once more.
    """
    shared = run.config.get("code", {}).get("common/") or run.config.get("git_revision")
    edited = {
        file: digest
        for file, digest in run.own_files.items()
        if any(other.own_files.get(file, digest) != digest for other in runs)
    }
    return {"script": run.own_script, "code": _digest([shared, edited]), "code_changes": run.code_changes or None}


def _absolute(config: dict[str, Any], path: Any) -> Any:
    if isinstance(path, list):
        return [_absolute(config, each) for each in path]
    return os.path.normpath(os.path.join(config.get("directory", ""), str(path)))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
