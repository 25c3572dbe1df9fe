"""Opening the run folders of earlier releases. Nothing is rewritten: a config is upgraded each time that it is read.

To rename a stored flag or to change a default, raise FOLDER_VERSION and add a step to `upgraded`. Where a run has the
former default, the step puts the new one in `changed_defaults`, and the run then goes on with its own value.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

from common.base.errors import UserError

FOLDER_VERSION = 2

# Of each script in version 1: flags by which a renamed copy is known too, its recipe, and flags that restated others.
_SCRIPTS_OF_VERSION_1 = [
    ({"amp", "opt_level", "chk_mode_baseline"}, "standard", ("amp", "opt_level")),
    ({"dir", "vanilla_arch"}, "pufferfish", ("dir",)),
    ({"all_reduce", "mixing_strategy"}, "sgp", ("all_reduce", "fp16", "overwrite_checkpoints")),
    ({"dnn", "nsteps_update"}, "mgwfbp", ("dnn", "fp16", "logdir")),
]


def upgraded(config: dict[str, Any], source: object) -> dict[str, Any]:
    """As today's code would have recorded that launch."""
    if config["folder_version"] > FOLDER_VERSION:
        raise UserError(f"{source} was written by a newer version of the scripts. Update them.")
    if config["folder_version"] == 1:
        config = _from_version_1(deepcopy(config))
    return config


def former_defaults(config: Mapping[str, Any], flags: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """The run's own values of those `flags` that are at a default which is newer than the run."""
    changed = config.get("changed_defaults", {})
    return {name: config["flags"][name] for name in changed if name not in typed and flags.get(name) == changed[name]}


def unrecorded_choices(flags: Mapping[str, Any]) -> dict[str, Any]:
    """What a run with these flags did, if it is from before `Run.settle` recorded that."""
    choices: dict[str, Any] = {"expected_input": {"transform_input": bool(flags.get("pretrained"))}}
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
