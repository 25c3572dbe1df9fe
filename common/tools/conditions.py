"""What makes two runs the same experiment: their flags, data and code."""

import hashlib
import json
import os
from collections.abc import Hashable, Sequence
from typing import Any

from common.cli.optimizers import chosen_optimizer, flags_of_other_optimizers
from common.cli.own_methods import is_own
from common.cli.recipe import IMAGE_DATASETS, SEQUENCE_DATASETS, STANDARD, flags_of_other_datasets
from common.cli.sync import flags_of_other_syncs
from common.tools.runs import RunRecord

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
    "local_rank", "allow_edits", "wandb",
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
# fmt: on
KEYWORD_PREFIXES = ("optimizer.", "sync.")
_DATASETS = IMAGE_DATASETS + SEQUENCE_DATASETS


def conditions_of(runs: Sequence[RunRecord]) -> list[Conditions]:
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


def identity(conditions: Conditions) -> Hashable:
    """Equal for two that have no `differing` names."""
    return frozenset((name, _frozen(value)) for name in conditions if (value := setting(conditions, name)) is not None)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def setting(conditions: Conditions, name: str) -> Any:
    """None, if it is off or absent."""
    value = conditions.get(name)
    return None if value is False or value in ("", []) else value


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return value if isinstance(value, str) else json.dumps(value)


def _flags(run: RunRecord) -> Conditions:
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
    flags["changes"], flags["sweep_trial"] = run.changes, run.is_trial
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


def _data(run: RunRecord, runs: Sequence[RunRecord]) -> Conditions:
    """The path counts as well as the fingerprints, which cover at most a sample of the files' content."""
    config, flags = run.config, run.config["flags"]
    paths = flags.get("data") or (None if flags.get("test") else ["."])
    marks = {key: config[key] for key in config if key in ("classes", "vocabulary", "labels") or "fingerprint" in key}
    for key in ("content_sample", "val_content_sample"):
        if all(key in one.config for one in runs):  # older runs have none
            marks[key] = config[key]
    return {"data_version": _digest(marks)} | ({"data": paths and _absolute(config, paths)} if "data" in flags else {})


def _left_out(run: RunRecord, runs: Sequence[RunRecord]) -> Conditions:
    """A seed that has ended before its first validation stays with the others on its data."""
    alike = (one for one in (run, *runs) if one.config.get("val_fingerprint") == run.config.get("val_fingerprint"))
    return {"left_out": next((one.left_out for one in alike if one.events("val")), 0) or None}


def _code(run: RunRecord, runs: Sequence[RunRecord]) -> Conditions:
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
