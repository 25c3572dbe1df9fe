"""Opening the run folders of earlier releases. Nothing is rewritten: a config is upgraded each time that it is read.

To rename a stored flag or to change a default, raise FOLDER_VERSION and add a step to `upgraded`. Where a run has the
former default, the step puts the new one in `changed_defaults`, and the run then goes on with its own value. A rule
that no flag sets goes into `former_rules`. A release that edits our scripts raises the version too, and its step
forgets their digests. Otherwise unfinished runs would take that for their user's edit.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from common.base.errors import UserError
from common.run.settings import changes_between

FOLDER_VERSION = 4

# Of each script in version 1: flags by which a renamed copy is known too, its recipe, and flags that restated others.
_SCRIPTS_OF_VERSION_1 = [
    ({"amp", "opt_level", "chk_mode_baseline"}, "standard", ("amp", "opt_level")),
    ({"dir", "vanilla_arch"}, "pufferfish", ("dir",)),
    ({"all_reduce", "mixing_strategy"}, "sgp", ("all_reduce", "fp16", "overwrite_checkpoints")),
    ({"dnn", "nsteps_update"}, "mgwfbp", ("dnn", "fp16", "logdir")),
]
_OUR_SCRIPTS = ("train_imagenet", "train_lowrank", "train_gossip", "trainer_multi", "minimal", "distill", "fast_cifar")
_RULES_BEFORE_VERSION_3 = [
    "rate of the whole batch", "plain average", "cosine by epoch", "320 for 299", "one head", "lenient readers",
]  # fmt: skip
_RULES_BEFORE_VERSION_4 = ["full-size decoding"]
# By a flag that older runs have, those that version 4 put beside it, at the values that those runs had in effect.
_NEW_IN_VERSION_4: dict[str, dict[str, Any]] = {
    "kl_clip": {"optimizer_args": {}, "betas": [0.9, 0.999], "eps": 1e-8, "adamw_lr": None, "muon_momentum": 0.95,
                "soap_every": 10, "soap_max_side": 10_000, "kfac_patch_share": 0.125},
    "local_steps": {"sync_args": {}},
    "tensorboard": {"wandb": False},
    "lr_schedule": {"wsd": [0.05, 0.7]},
    "nsteps_update": {"head_size": 128, "tokens": "bytes", "vocab_size": None, "epoch_tokens": None,
                      "val_tokens": 10_485_760, "factorize": None, "rank_factor": 4},
}  # fmt: skip


def upgraded(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """As today's code would have recorded that launch."""
    if config["folder_version"] > FOLDER_VERSION:
        raise UserError(f"{folder} was written by a newer version of the scripts. Update them.")
    if config["folder_version"] == 1:
        config = _from_version_1(deepcopy(config))
    if config["folder_version"] == 2:
        config = _from_version_2(deepcopy(config), folder)
    if config["folder_version"] == 3:
        config = _from_version_3(deepcopy(config))
    return config


def unrecorded_choices(flags: Mapping[str, Any]) -> dict[str, Any]:
    """What a run with these flags did, if it is from before `Run.settle` recorded that."""
    choices: dict[str, Any] = {"expected_input": {"transform_input": bool(flags.get("pretrained"))}}
    choices["former_rules"] = _RULES_BEFORE_VERSION_3 + _RULES_BEFORE_VERSION_4
    if flags.get("val_split"):
        choices["val_split_by_name"] = False
    if "precision" in flags:
        choices["precision"] = "fp32" if flags["precision"] == "auto" else flags["precision"]
    return choices


def recorded_best(checkpoint: Mapping[str, Any], own_checksum: Callable[[], int | None]) -> dict[str, Any]:
    """best.pt's checksum and metrics. A checkpoint from before those were recorded goes with its folder's best.pt."""
    if "best" in checkpoint:
        return checkpoint["best"]
    return {"checksum": own_checksum(), "metrics": checkpoint["progress"]["best_val"] or {}}


def unmarked_best(lines: Sequence[dict[str, Any]], metric: str, sign: int) -> dict[str, Any]:
    """The validation of best.pt in a log without `best` lines. The choice began afresh at a switch to low rank."""
    start = max((place for place, line in enumerate(lines) if line["event"] == "switch"), default=0)
    scored = [line for line in lines[start:] if line["event"] == "val" and line.get(metric) is not None]
    return max(scored, key=lambda line: sign * line[metric], default={})


def files_before_the_run(folder: Path, config: dict[str, Any]) -> list[str]:
    """By their times, for a run that has not recorded them."""
    first = (_launches(folder) or [config])[0]
    began = datetime.fromisoformat(first["started"]).timestamp() if "started" in first else 0
    return sorted(entry.name for entry in folder.iterdir() if entry.lstat().st_mtime < began)


def _from_version_3(config: dict[str, Any]) -> dict[str, Any]:
    flags = config["flags"]
    if config["script_file"] in (f"{name}.py" for name in _OUR_SCRIPTS):
        del config["code_files"][config["script_file"]]  # the release has changed it, and not the user
    for marker in _NEW_IN_VERSION_4.keys() & flags.keys():
        flags.update(deepcopy(_NEW_IN_VERSION_4[marker]) | flags)
    if flags.get("optimizer") == "kfac" and "kfac_patch_share" in flags:
        _note_new_default(config, "kfac_patch_share", flags["kfac_patch_share"])
        flags["kfac_patch_share"] = 1.0
    for name, former, default in (("local_steps", 20, 10), ("outer_momentum", 0.9, 0.5)):
        if (flags.get("sync"), flags.get("optimizer"), flags.get(name)) == ("diloco", "sgd", former):
            _note_new_default(config, name, default)
    config["former_rules"] = [*config.get("former_rules", []), *_RULES_BEFORE_VERSION_4]
    config["asked"] = {name: bool(flags.get(name)) for name in ("fresh", "evaluate", "output_dir")}
    model = {"name": "arch", "dataset": "dataset", "outputs": "classes", "keeps_rotation": "no_exif_rotate"}
    config["built_from"] = {key: flags[name] for key, name in model.items() if flags.get(name)}
    return config | {"folder_version": 4}


def _from_version_2(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    flags = config["flags"]
    config["script_file"] = next(iter(config.get("code_files", {})), None)
    flags.setdefault("allow_edits", False)
    if "exif_rotate" in flags:
        flags.setdefault("no_exif_rotate", False)
    if "label_key" in flags:
        flags.update({"file_key": None, "class_order": None} | flags)
    if flags.get("start_epoch"):
        config["training_flags"]["start_epoch"] = flags["start_epoch"]

    is_typed = any(word.partition("=")[0] in ("--lr", "--learning-rate") for word in config.get("command", ()))
    if flags.get("recipe") in ("mgwfbp", "mlbfgs") and not (is_typed or flags["test"]) and flags["lr"] == 0.1:
        is_plain = flags["recipe"] == "mgwfbp" and not flags["optimizer"].startswith("slim")
        rates = {"mnist": 0.02, "ptb": 22.0 if is_plain else 2.0, "an4": 0.0002}
        if rate := 0.001 if flags["optimizer"] == "adamw" else rates.get(flags["dataset"]):
            _note_new_default(config, "lr", rate)
    if (flags.get("dataset"), flags.get("optimizer"), flags.get("kl_clip")) == ("ptb", "kfac", 0.001):
        _note_new_default(config, "kl_clip", 1.0)

    # The launches that led to this one. A later one that starts earlier has rolled the others back.
    line: list[dict[str, Any]] = []
    for launch in [*(each for each in _launches(folder) if each["started"] <= config.get("started", "")), config]:
        line = [each for each in line if each.get("first_step", 0) < launch.get("first_step", 0)] + [launch]
    marked = ("epochs", "batch_size", "global_batch", "dali", "dali_cpu")
    changes = [change for before, after in pairwise(line) for change in changes_between(before, after, marked)]
    return config | {"folder_version": 3, "changes": changes, "former_rules": _RULES_BEFORE_VERSION_3}


def _note_new_default(config: dict[str, Any], flag: str, default: object) -> None:
    config["changed_defaults"] = config.get("changed_defaults", {}) | {flag: default}


def _launches(folder: Path) -> list[dict[str, Any]]:
    with suppress(OSError):
        return [*map(json.loads, (folder / "launches.jsonl").read_bytes().splitlines())]
    return []


def _from_version_1(config: dict[str, Any]) -> dict[str, Any]:
    flags = config["flags"]
    changed: dict[str, Any] = {}
    for marks, recipe, restating in _SCRIPTS_OF_VERSION_1:
        if marks <= flags.keys():
            _store_each_setting_once(flags, config["training_flags"], recipe, restating)
    config = unrecorded_choices(flags) | config
    if flags.pop("auto_precision", False) and flags["precision"] == "fp32":  # else --amp has overruled it
        flags["precision"] = config["training_flags"]["precision"] = "auto"
    if flags.get("recipe") == "standard" and flags.get("precision") == "fp32":
        changed["precision"] = "auto"
    command = config.get("command", ())
    has_modern_recipe = any(word.startswith("@") and word.endswith("modern.args") for word in command)
    if has_modern_recipe and not any(word.startswith("--repeat") for word in command):
        changed |= {"repeat_augment": 4} if flags.setdefault("repeat_augment", 1) == 1 else {}
    if "lowrank" in config:
        config["lowrank"] = {"dataset": "imagenet", "outputs": None} | config["lowrank"]
    return config | {"folder_version": 2, "changed_defaults": changed}


def _store_each_setting_once(
    flags: dict[str, Any], training_flags: dict[str, Any], recipe: str, restating: Sequence[str]
) -> None:
    sync = "gossip" if "all_reduce" in restating else "allreduce"
    for name, value in {"recipe": recipe, "dataset": "imagenet", "optimizer": "sgd", "sync": sync}.items():
        flags.setdefault(name, value)  # not every script had these flags at first
    if "overwrite_checkpoints" in restating and not flags["overwrite_checkpoints"]:
        flags["keep_checkpoints"] = True
    for stored in (flags, training_flags):
        if "dnn" in restating and "dnn" in stored:
            stored["arch"] = stored["dnn"]
        if "optimizer" in stored:
            stored["optimizer"] = "adamw" if stored["optimizer"] == "ADAM" else stored["optimizer"].lower()
        if "all_reduce" in restating and stored.get("all_reduce"):
            stored["sync"], flags["comm_dtype"] = "allreduce", "fp32"
            training_flags.pop("comm_dtype", None)
        for name in restating:
            stored.pop(name, None)
