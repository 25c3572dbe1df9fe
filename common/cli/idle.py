"""Methods that a run's flags name, but that never act in it. The run says so, and the report marks its row."""

from collections.abc import Mapping
from typing import Any

from common.base.errors import UserError, first_few
from common.run.loop import Run


def idle_methods(flags: Mapping[str, Any], ranks: int, steps: float) -> dict[str, str]:
    """The reason, by the name of the flag. `steps` are those that one optimizer takes."""
    optimizer, sync, idle = flags.get("optimizer"), flags.get("sync"), {}
    if optimizer in ("slim", "slimblock") and steps < (first_pair := 2 * flags["update_freq"]):
        idle["optimizer"] = f"its first curvature pair takes {first_pair:,} steps, twice --update-freq"
    elif optimizer == "kfac" and not flags["kfac_update_freq"]:
        idle["optimizer"] = "--kfac-update-freq is 0"
    elif optimizer in ("muon", "soap") and flags.get("has_hidden_layers") is False:
        idle["optimizer"] = "the model has no hidden layer, so AdamW takes all parameters"

    if sync in ("gossip", "local", "powersgd") and ranks == (flags.get("nprocs_per_node") or 1):
        idle["sync"] = "it needs more than one rank" if ranks == 1 else "--nprocs-per-node joins all ranks in one group"
    elif sync == "powersgd" and steps <= (flags.get("powersgd_start") or 0):
        idle["sync"] = f"it compresses only after step {flags['powersgd_start']:,}, its --powersgd-start"
    elif sync in ("local", "slowmo", "diloco") and steps < flags["local_steps"]:
        idle["sync"] = f"its first round takes {flags['local_steps']:,} steps, its --local-steps"

    if flags.get("ema_decay") and 1 < steps <= flags["ema_steps"]:
        idle["ema_decay"] = f"the average is updated only every {flags['ema_steps']:,} steps, its --ema-steps"
    if flags.get("train_sizes") and flags["train_sizes"][0] >= flags["epochs"]:
        idle["train_sizes"] = "the run ends before the first of its epochs"
    if flags.get("backbone_lr_factor") and flags.get("has_backbone") is False:
        idle["backbone_lr_factor"] = "all that learns is the head"
    if ranks == 1:
        usual = {"buckets": "default", "comm_dtype": "fp32", "sync_bn": False}
        idle |= {name: "it needs more than one rank" for name, off in usual.items() if flags.get(name, off) != off}
    return idle


def as_typed(name: str, flags: Mapping[str, Any]) -> str:
    flag = f"--{name.replace('_', '-')}"
    values = flags[name] if isinstance(flags[name], list) else [] if flags[name] is True else [flags[name]]
    return " ".join([flag, *map(str, values)])


def check_built(run: Run, objects: dict[str, Any]) -> None:
    """What only the built objects can tell of a run."""
    groups = getattr(objects.get("optimizer"), "param_groups", ())
    is_slowed = run.settings.flags.get("backbone_lr_factor") not in (None, 1)
    if is_slowed and {group.get("is_head") for group in groups} == {True}:
        run.record(has_backbone=False)
        run.warn("--backbone-lr-factor never acts in this run: all that learns is the head. The report says so.")
    if {group.get("muon") for group in groups} == {False}:
        run.record(has_hidden_layers=False)
        name = "SOAP" if run.settings.flags.get("optimizer") == "soap" else "Muon"
        run.warn(f"{name} never acts in this run: the model has no hidden layer, so it is AdamW's. The report says so.")
    unknown = [name for name in getattr(objects.get("kfac"), "unknown_skips", ()) if not name.endswith((".u", ".v"))]
    if unknown and not (run.is_resumed or run.steps_this_launch):
        raise UserError(f"--skip-layers {first_few(unknown)} names no layer of the model. Give a layer's name or type.")
