"""Whether a launch may continue from a checkpoint, and what it then says."""

import logging
from collections.abc import Mapping
from typing import Any

from common.base.errors import UserError
from common.checkpoint.store import Restored
from common.run.identity import Config, other_conditions, other_run, own_values, require_same_labels, with_flags
from common.run.progress import Progress
from common.run.settings import RunSettings

log = logging.getLogger(__name__)

_WAYS_ON = "choose another --output-dir, or pass --fresh to move it aside"


def check_flags(restored: Restored, earlier: Config, settings: RunSettings, progress: Progress, ranks: int) -> None:
    """Before the script builds anything. `earlier` is the record of the launch that wrote the checkpoint."""
    if (script := restored.shared["script"]) != settings.script:
        raise UserError(f"{restored.path} was written by {script}. To use its weights, give --init-from.")
    if not earlier:
        log.warning(f"{restored.path} has no record of its flags, so they cannot be compared with this launch's.")
    elif differences := other_run(earlier, settings):
        raise UserError(
            f"{restored.path} is from another run: {'; '.join(differences.values())}. Repeat that run's flags to "
            "continue it, or start a new run from its weights with --init-from in place of --resume."
        )
    if (progress.epoch, progress.position) > (settings.epochs, 0):
        raise UserError(
            f"The run of {restored.path} has gone past --epochs {settings.epochs}, so it has no result for that. "
            f"Raise --epochs to continue it, {_WAYS_ON}."
        )
    if earlier and progress.epoch == settings.epochs and (changes := other_conditions(earlier, settings, ranks)):
        raise _finished_otherwise(restored, "; ".join(changes))


def as_begun(earlier: Config, settings: RunSettings) -> RunSettings:
    """A run goes on with the values that it began with, also where a default has changed since."""
    own = own_values(earlier, settings) if earlier else {}
    for name, value in own.items():
        log.info(f"This run goes on with --{name.replace('_', '-')} {value}, as it began.")
    settings.set_flags(own)
    return with_flags(settings, own)


def check_data(
    restored: Restored, earlier: Config, details: Config, fingerprint: str | None, *, is_finished: bool
) -> bool:
    """Returns whether the run's validation data is still the same."""
    if restored.shared["training"]["data"] != fingerprint:
        raise UserError(
            f"{restored.path} was trained on another list of files, so its place in the epoch means nothing "
            "here. Restore the data as it was, or start a new run from its weights: "
            f"--init-from {restored.path} with another --output-dir."
        )
    require_same_labels(earlier, details, restored.path)
    old, new = earlier.get("val_fingerprint"), details.get("val_fingerprint")
    if old is None or new in (None, old):
        return True
    if is_finished:
        raise _finished_otherwise(restored, "the validation data has changed")
    log.warning("The validation data has changed, so earlier scores do not compare, and best.pt is chosen afresh.")
    return False


def code_changes(earlier: Config, settings: RunSettings, progress: Progress) -> list[str]:
    """Every change of code within the run so far. Warns of a new one."""
    changes = list(earlier.get("code_changes", []))
    if parts := settings.code.changes_from(earlier):
        changes.append(f"{' and '.join(parts)} changed at step {progress.global_step}")
        log.warning(
            f"The code is not that of the last launch: {changes[-1]}. The run goes on, but no one version of the code "
            "gives its result. For that, pass --fresh or choose another --output-dir."
        )
    return changes


def announce_finished(earlier: Config, progress: Progress) -> None:
    log.info(f"This run is finished: it has {progress.epoch} epochs. Raise --epochs to train on.")
    if (planned := earlier.get("flags", {}).get("epochs", progress.epoch)) != progress.epoch:
        log.warning(f"It was planned for {planned} epochs, which its schedule may have followed.")


def announce_resume(restored: Restored, progress: Progress, training: Mapping[str, Any], ranks: int) -> None:
    log.info(f"Resuming from {restored.path}: epoch {progress.epoch + 1}, after {progress.position:,} samples.")
    old = restored.shared["training"]
    if (restored.shared["world_size"], old["global_batch"]) != (ranks, training["global_batch"]):
        changes = {
            "Ranks": (restored.shared["world_size"], ranks),
            "global batch": (old["global_batch"], training["global_batch"]),
            "peak rate": (old["peak_lr"], training["peak_lr"]),
        }
        told = [f"{name} {a:g}, as before" if a == b else f"{name} {a:g} -> {b:g}" for name, (a, b) in changes.items()]
        log.info(f"{'; '.join(told)}. The epoch goes on with the samples that it has not seen.")


def _finished_otherwise(restored: Restored, how: str) -> UserError:
    return UserError(
        f"The run of {restored.path} is finished, and its result is not this command's: {how}. To train anew, "
        f"{_WAYS_ON}. To score its model, add --evaluate, and to train it on, raise --epochs."
    )
