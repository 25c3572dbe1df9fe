"""Whether a launch may continue from a checkpoint, and what it then says."""

import logging
from collections.abc import Mapping
from typing import Any

from common.base.errors import UserError, first_few
from common.checkpoint.store import Restored
from common.run.changes import are_other_images, changes_between, is_other_validation
from common.run.identity import (
    Config,
    changed_code,
    edits_since,
    other_conditions,
    other_run,
    own_values,
    require_same_labels,
    with_flags,
)
from common.run.progress import Progress
from common.run.settings import RunSettings

log = logging.getLogger(__name__)

_WAYS_ON = "choose another --output-dir, or pass --fresh to move it aside"


def check_flags(restored: Restored, earlier: Config, settings: RunSettings, progress: Progress, ranks: int) -> None:
    """Before the script's set-up, and again after it. `earlier` is the record of the checkpoint's launch."""
    if (script := restored.shared["script"]) != settings.script:
        raise UserError(f"{restored.path} was written by {script}. To use its weights, give --init-from.")
    if earlier and (differences := other_run(earlier, settings)):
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
    if not settings.allow_edits and (edits := edits_since(earlier, settings)):
        raise UserError(
            f"{first_few(edits)} has changed since {restored.path} was written, so the result would belong to neither "
            f"version. The run's source/ folder has its code. To train anew, {_WAYS_ON}. "
            "To go on all the same, add --allow-edits, which the report then marks."
        )


def as_begun(earlier: Config, settings: RunSettings) -> RunSettings:
    """A run goes on with the values that it began with, also where a default has changed since."""
    own = own_values(earlier, settings) if earlier else {}
    for name, value in own.items():
        log.info(f"This run goes on with --{name.replace('_', '-')} {value}, as it began.")
    settings.set_flags(own)
    return with_flags(settings, own)


def is_other_data(restored: Restored, earlier: Config, details: Config, fingerprint: str | None) -> bool:
    return restored.shared["training"]["data"] != fingerprint or are_other_images(earlier, details, "content_sample")


def check_data(
    restored: Restored, earlier: Config, details: Config, fingerprint: str | None, *, is_finished: bool
) -> bool:
    """Returns whether the run's validation data is still the same."""
    if is_other_data(restored, earlier, details, fingerprint):
        is_same_list = restored.shared["training"]["data"] == fingerprint
        other = "other images under these names" if is_same_list else "another list of files or labels"
        raise UserError(
            f"{restored.path} was trained on {other}. Restore the data as it was, or start a new run from its weights: "
            f"--init-from {restored.path} with another --output-dir."
        )
    require_same_labels(earlier, details, restored.path)
    if not is_other_validation(earlier, details):
        return True
    if is_finished:
        raise _finished_otherwise(restored, "the validation data has changed")
    log.info("The validation data has changed, so earlier scores do not compare, and best.pt is chosen afresh.")
    return False


def carried_over(restored: Restored, earlier: Config, settings: RunSettings, launch: Config) -> dict[str, Any]:
    """What this `launch` takes over from the run's record, with all that has changed within the run so far."""
    step = launch["first_step"]
    code = [f"{' and '.join(parts)} changed at step {step}"] if (parts := changed_code(earlier, settings)) else []
    other = changes_between(earlier, launch) if earlier else [f"flags unknown before step {step}"]
    if restored.shared["has_rank_files"] and not restored.own and restored.shared["world_size"] == launch["world_size"]:
        other.append(f"the ranks' own state lost at step {step}")
    if code or other:
        log.info(f"The run records this, and the report marks it: {'; '.join(other + code)}.")
    # A file that only a later launch finds is one that the run writes.
    files = earlier.get("named_files", settings.named_files)
    return {
        "code_changes": [*earlier.get("code_changes", []), *code],
        "changes": [*earlier.get("changes", []), *other],
        "changed_defaults": earlier.get("changed_defaults", {}),
        "fitted_flags": earlier.get("fitted_flags", {}),
        "named_files": {flag: settings.named_files.get(flag, digest) for flag, digest in files.items()},
    }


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
        f"{_WAYS_ON}. To score its model, add --evaluate, and to train it on, raise --epochs. After an edit, both "
        "need --allow-edits."
    )
