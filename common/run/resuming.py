"""Where a launch starts, whether it may, and its first writes to the folder, which wait for its set-up to succeed."""

import json
import logging
import math
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from common.base.code import require_unedited
from common.base.console import Console
from common.base.distributed import World
from common.base.errors import UserError, first_few, writing
from common.base.files import durable_file
from common.base.launchers import Launch
from common.checkpoint.store import (
    DamagedCheckpoint,
    Restored,
    list_checkpoints,
    place_of,
    read_checkpoint,
    restore,
    set_aside,
)
from common.run.config import config_near, config_of, describe_launch
from common.run.folder import History, RunFolder, WeightFiles, requested_checkpoints
from common.run.meters import LINE_KEYS, MetricsLog, read_metrics
from common.run.progress import Progress
from common.run.settings import (
    Config,
    RunSettings,
    are_other_images,
    changed_code,
    changes_between,
    edits_since,
    is_other_validation,
    other_conditions,
    other_flags,
    other_run,
    own_values,
    require_same_labels,
    with_flags,
)
from common.run.wandb_mirror import WandbMirror

log = logging.getLogger(__name__)

_WAYS_ON = "choose another --output-dir, or pass --fresh to move it aside"


def find_start(
    folder: RunFolder, settings: RunSettings, world: World, *, starts_over: bool
) -> tuple[Restored | None, Config]:
    """The checkpoint to restore, and the record of the run that is continued or evaluated."""

    def candidates() -> list[Path]:
        if starts_over:
            return requested_checkpoints(settings.resume) if settings.resume else []
        return folder.starting_points(settings)

    if not (found := world.from_main(candidates)):
        return None, world.from_main(lambda: settings.evaluated)
    restored = restore(found, world)
    return restored, world.from_main(lambda: config_of(restored.shared, restored.path))


def require_shared_history(folder: RunFolder, settings: RunSettings, world: World) -> None:
    """Ranks are renumbered when a node is lost. A new rank 0 with a disk of its own must not start the run over."""
    world.barrier()  # until rank 0 has the lock, an earlier one may still be saving
    own = [place_of(path) for path in list_checkpoints(folder.checkpoints, settings.saving.prefix)[:1]]
    newest = world.gather((own, socket.gethostname()))
    if ahead := next((rank for rank, (place, _) in enumerate(newest) if place > newest[0][0]), None):
        raise UserError(
            f"Rank {ahead} on {newest[ahead][1]} has a checkpoint of step {newest[ahead][0][0][0]:,} in {folder.path}, "
            f"which rank 0 on {newest[0][1]} does not see. Copy that folder to a disk that all nodes share, and give "
            "it as --output-dir."
        )


def repeats_fresh(folder: RunFolder, settings: RunSettings, launch: Launch, is_same_job: bool) -> bool:
    """Whether this very command began the folder's run, so that running it again is a wish to continue."""
    config = config_near(folder.config)
    if not (config and config["asked"]["fresh"]) or other_run(config, settings):
        return False
    if launch.is_restart:
        return True
    flags = [settings.roles.data, settings.roles.length, *settings.roles.result]
    is_other = other_flags(config, settings, flags) or changed_code(config, settings)
    if is_same_job and not is_other:
        log.info(
            f"The job {launch.rendezvous_id} began this run, so --fresh is ignored. A new one needs a new --rdzv-id."
        )
        return True
    if is_other or not _is_unfinished(folder, settings):
        return False
    log.info("This command began the folder's unfinished run, so it continues that in spite of --fresh.")
    return True


def _is_unfinished(folder: RunFolder, settings: RunSettings) -> bool:
    for path in list_checkpoints(folder.checkpoints, settings.saving.prefix):
        with suppress(DamagedCheckpoint):
            return read_checkpoint(path)["progress"]["epoch"] < settings.epochs
    return False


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
        other = "other text" if details.keys() & {"token_kind", "vocabulary"} else other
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
    other = (
        changes_between(earlier, launch, settings.roles.marked) if earlier else [f"flags unknown before step {step}"]
    )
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


def check_evaluation(restored: Restored | None, earlier: Config, settings: RunSettings, details: Config) -> None:
    require_same_labels(earlier, details, restored.path if restored else "The run of these weights")
    if restored:
        log.info(f"Evaluating {restored.path}.")
    elif not (settings.roles.weights or details.get("brings_its_weights")):
        where = settings.output_dir or "this command's default folder"
        raise UserError(
            f"There is no checkpoint in {where}, so --evaluate would score random weights. Give the run's folder as "
            "--output-dir, or weights with --init-from or --pretrained."
        )
    if not settings.allow_edits:
        require_unedited(settings.code.edits_since(earlier, is_same_script=earlier.get("script") == settings.script))
    if is_other_validation(earlier, details) and not other_flags(earlier, settings, [settings.roles.data]):
        if details.get("val_split_by_name") is False:
            raise UserError(
                "This run split its files by their positions, and files have come or gone since, so it has trained on "
                "many that are now held out. Restore the data as it was, or score other images: --data TRAIN VAL."
            )
        log.warning("The validation images or labels have changed since the run, so the score is not comparable.")


@dataclass
class Opening:
    """All ranks call every method. `writes` is true on rank 0 at most."""

    settings: RunSettings
    world: World
    folder: RunFolder
    progress: Progress
    writes: bool
    starts_over: bool
    console: Console
    record: str = ""  # of this launch, as JSON
    is_open: bool = False
    files: dict[Path, Callable[[BinaryIO], object]] = field(default_factory=dict)  # that a run writes once

    def open(self, details: Mapping[str, Any], *, is_current: bool = True) -> MetricsLog | None:
        folder, progress, settings, metrics = self.folder, self.progress, self.settings, None
        if self.writes:
            self._move_aside_if_asked()
            config = describe_launch(settings, self.world.size, {"first_step": progress.global_step, **details})
            folder.record_launch(config, settings, is_current=is_current)
            self.record = json.dumps(config)
            for path, write in self.files.items():
                if is_current and not (progress.global_step and path.exists()):
                    with durable_file(path) as file:
                        write(file)
            options = {"tensorboard": settings.tensorboard, "keep_all": settings.evaluate}
            metrics = MetricsLog(folder.metrics, progress.epoch, progress.global_step, **options)
            self.console.copy_to(folder.log)
            with writing(folder.failure):
                folder.failure.unlink(missing_ok=True)
            if settings.wandb:
                metrics.mirror = WandbMirror(folder.wandb_id, config, read_metrics(folder.metrics))
        self.world.barrier()  # other ranks may write logs of their own
        self.is_open = True
        return metrics

    def reopen(
        self, restored: Restored, details: Mapping[str, Any], weights: WeightFiles
    ) -> tuple[MetricsLog | None, bool]:
        """`open`, after cutting the folder back to the checkpoint. Also returns whether that is the folder's own."""
        progress = self.progress
        is_finished = progress.epoch >= self.settings.epochs

        def cut_back() -> tuple[Any, ...]:
            self._move_aside_if_asked()
            history = History(self.folder, restored, progress, self.settings.saving.prefix)
            history.cut_back(is_finished=is_finished)
            is_untouched = is_finished and history.goes_on and self.folder.weights.exists()
            has_best = is_untouched or weights.recover_best(restored, history)
            return history.abandoned, history.is_own_checkpoint, is_untouched, has_best

        abandoned, is_own, is_untouched, has_best = self.world.from_main(cut_back)
        set_aside(abandoned, self.world)
        if not has_best:
            progress.best_val = None
        metrics, best = self.open(details, is_current=not is_untouched), weights.best.get("metrics", {})
        if metrics and not is_untouched and not _is_line_of(metrics.best, best):
            metrics.write("best", progress.epoch, progress.global_step, progress.elapsed, best)
        return metrics, is_own

    def _move_aside_if_asked(self) -> None:
        if self.starts_over:
            self.folder.move_aside()
            self.starts_over = False


def _is_line_of(line: Mapping[str, Any], metrics: Mapping[str, float]) -> bool:
    logged = {name: value for name, value in line.items() if name not in LINE_KEYS and value is not None}
    return logged == {name: value for name, value in metrics.items() if math.isfinite(value)}
