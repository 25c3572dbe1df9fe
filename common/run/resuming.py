"""Whether a launch may continue from a checkpoint, and what it then says."""

import logging
from collections.abc import Mapping
from typing import Any

from common.base.errors import UserError
from common.checkpoint.store import Restored
from common.run.progress import Progress
from common.run.settings import RunSettings

log = logging.getLogger(__name__)


def check_start(
    restored: Restored | None, settings: RunSettings, progress: Progress, training: Mapping[str, Any]
) -> None:
    """`training` is what this launch would put in a checkpoint under that key."""
    if settings.evaluate:
        if restored:
            log.info(f"Evaluating {restored.path}.")
        elif not settings.weight_flags:
            log.warning("Found no checkpoint, so the weights are random. Give --init-from, --resume or --output-dir.")
    elif restored is None:
        if progress.epoch >= settings.epochs:
            raise UserError(f"A run that starts at epoch {progress.epoch} has nothing to do. Lower --start-epoch.")
    elif restored.shared["script"] != settings.script:
        raise UserError(
            f"{restored.path} was written by {restored.shared['script']}. To use its weights, give --init-from."
        )
    elif restored.shared["training"]["data"] != training["data"]:
        raise UserError(
            f"{restored.path} was trained on another list of files, so its place in the epoch means nothing "
            "here. Restore the data as it was, or start a new run from its weights: "
            f"--init-from {restored.path} with another --output-dir."
        )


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
