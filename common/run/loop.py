"""A run's bookkeeping, so that a script holds only its set-up and its step."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel

from common.base.console import format_duration, format_figures
from common.base.distributed import World
from common.base.errors import UserError, first_few, writing
from common.base.seeding import Stream, derive, seed_generators
from common.base.signals import Stop, StopRequests
from common.checkpoint.checkpointer import require_finite
from common.checkpoint.state import Stateful, non_finite_tensors
from common.checkpoint.store import Restored, restore, set_aside_newer
from common.checkpoint.weights import save_weights
from common.data.loader import Batch, Loader
from common.run.autosave import Keeper
from common.run.metrics_file import MetricsLog
from common.run.progress import Progress, Step, plan_steps
from common.run.runfolder import RunFolder
from common.run.runlog import RunLog
from common.run.settings import RunSettings

log = logging.getLogger(__name__)


class Stopped(Exception):
    """Unwinds the script after all ranks have saved. `start_run` catches it."""

    def __init__(self, reason: Stop) -> None:
        self.reason = reason


class Run:
    """Made by `start_run`. All ranks call every method, at the same points."""

    def __init__(
        self, settings: RunSettings, world: World, folder: RunFolder, stops: StopRequests, *, writes: bool
    ) -> None:
        self.settings, self.world, self.folder = settings, world, folder
        self._writes = writes and world.is_main
        candidates = world.from_main(lambda: folder.starting_points(settings))
        restored = restore(candidates, world) if candidates else None
        self.is_resumed = restored is not None
        self.has_rank_state = restored is not None and restored.own is not None
        self.progress = Progress(**restored.shared["progress"]) if restored else Progress(epoch=settings.start_epoch)
        self._log = RunLog(world, self.progress, settings.epochs, settings.faster_loading)
        companion = folder.metrics if self._writes else None
        report = partial(self._log.write, "checkpoint")
        self._keeper = Keeper(folder.checkpoints, world, settings.saving, stops, report, companion)
        self._keeper.restored = restored
        self._training: dict[str, Any] = {}  # what a resume compares
        self._settled: dict[str, Any] = {}
        self._steps_this_launch = 0
        self._step = Step(0, 0, 0, 0, 1.0)
        self._last_loss: torch.Tensor | None = None
        self._loader: Loader | None = None  # of the epoch's steps
        self._left_out: list[str] = []  # of the last validation

    def say(self, message: str) -> None:
        """Print from rank 0, and into train.log."""
        log.info(message)

    def warn(self, message: str) -> None:
        log.warning(message)

    def register(self, **objects: Stateful) -> None:
        """Put objects that are equal on all ranks in every checkpoint, and restore them if the run resumes.

        The one named `model` also becomes weights.pt and best.pt, and an `AveragedModel` named `ema` becomes ema.pt.
        A name given again replaces its object.
        """
        self._keeper.register(objects, per_rank=False)

    def register_per_rank(self, **objects: Stateful) -> None:
        """Like `register`, for objects that differ between ranks. On another world size they start afresh."""
        self._keeper.register(objects, per_rank=True)

    def settle(self, name: str, choice: Any, if_unrecorded: Any) -> Any:
        """`choice` for a new run, and for one that continues, what it began with. Call it before `begin`."""
        restored = None if self.settings.evaluate else self._keeper.restored
        self._settled[name] = restored.shared["training"].get(name, if_unrecorded) if restored else choice
        return self._settled[name]

    def begin(
        self,
        details: Mapping[str, Any],
        *,
        data: str | None = None,
        global_batch: int = 0,
        peak_lr: float = 0,
    ) -> None:
        """End the set-up, and write the first files. `details` go into config.json; `data` is a fingerprint."""
        self._training = {"data": data, "global_batch": global_batch, "peak_lr": peak_lr, **self._settled}
        restored, progress = self._keeper.restored, self.progress
        if restored and self.settings.evaluate:
            log.info(f"Evaluating {restored.path}.")
        elif restored:
            self._check_resume(restored)
        elif self.settings.evaluate and not any(map(self.settings.flags.get, ("init_from", "pretrained"))):
            log.warning("Found no checkpoint, so the weights are random. Give --init-from, --resume or --output-dir.")
        elif not self.settings.evaluate and progress.epoch >= self.settings.epochs:
            raise UserError(f"A run that starts at epoch {progress.epoch} has nothing to do. Lower --start-epoch.")
        if self._writes:
            self.folder.write_config(self.settings, self.world.size, {**details, **self._settled})
            self._log.metrics = MetricsLog(
                self.folder.metrics,
                progress.epoch,
                progress.global_step,
                tensorboard=self.settings.tensorboard,
            )
        if self.settings.evaluate:
            return
        if progress.epoch >= self.settings.epochs:
            log.info(f"This run is finished: it has {progress.epoch} epochs. Raise --epochs to train on.")
            if self.world.from_main(lambda: not self.folder.weights.exists()):
                self._save_final_weights()
            return
        if restored:
            self._announce_resume(restored)
        log.info(self.settings.saving.describe())

    def keep_copy(self, script: str) -> None:
        """Put the script's file in the run folder, as a record of what ran."""
        if self._writes:
            with writing(self.folder.script_copy):
                self.folder.script_copy.mkdir(exist_ok=True)
                (self.folder.script_copy / Path(script).name).write_bytes(Path(script).read_bytes())

    def epochs(self, until: int | None = None) -> range:
        """The epochs that are left, up to `until`. Each must end with `end_epoch`."""
        return range(self.progress.epoch, self.settings.epochs if until is None else min(until, self.settings.epochs))

    def steps(self, loader: Loader, batches_per_update: int = 1) -> Iterator[tuple[Step, Batch]]:
        """What is left of this epoch. Seeds the generators for each update. Each batch must end with `end_step`."""
        self._keeper.restored = None  # frees its memory
        progress, self._loader = self.progress, loader
        self._log.meter.restart_clock()
        with closing(loader.epoch(progress.epoch, progress.position)) as batches:
            for step in plan_steps(loader.sampler, progress, batches_per_update, self.settings.print_freq):
                asked = time.perf_counter()
                batch = next(batches)
                begins_update, self._step = self._step.updates, step._replace(data_wait=time.perf_counter() - asked)
                if begins_update:
                    self.reseed()
                yield self._step, batch
        self._log.flush()
        self._keeper.pacer.steps_paused()
        self._count_skipped()
        if bad := progress.skipped:
            self._log.write("skipped", progress.epoch, progress.global_step, {"files": len(bad)})
            log.warning(f"Other images stood in for {len(bad)} unreadable one(s) in this epoch: {first_few(bad, 3)}.")

    def reseed(self) -> None:
        """Make the generators depend on the rank and the step alone, not on what this launch has drawn before."""
        key = derive(self.settings.seed, Stream.STEP, self.world.rank, self.progress.global_step)
        seed_generators(key, self.world.device)

    def wait_for_snapshot(self) -> None:
        """Call before the step changes a parameter: a snapshot may still be reading the last step's values."""
        self._keeper.checkpointer.wait_for_snapshot()

    def end_step(self, loss: torch.Tensor, lr: float, figures: Mapping[str, float] | None = None) -> None:
        """Advance, log, and save or stop if it is time. `loss` is this rank's mean, without `step.weight`.

        `figures` join the line that follows a step that `is_logged`.
        """
        progress, step, pacer = self.progress, self._step, self._keeper.pacer
        progress.position += step.samples
        if not step.updates:
            self._log.step_ended(step, loss, lr, ends_line=False)
            return
        progress.global_step += 1
        self._steps_this_launch += 1
        self._last_loss = loss.detach()
        pacer.step_ended()

        stop, tuned_save = Stop.NONE, False
        if progress.global_step % self.settings.saving.agree_every == 0:
            stop, tuned_save = self._keeper.poll(may_save=not step.is_last)
        is_stopping = bool(stop) or self._steps_this_launch == self.settings.max_steps
        self._log.step_ended(step, loss, lr, ends_line=is_stopping or step.is_logged, figures=figures)
        if is_stopping:
            self._stop(stop)
        if tuned_save or pacer.is_fixed_save(progress.global_step):
            self._save(mid_epoch=True)

    def stoppable(self, loader: Loader) -> Iterator[Batch]:
        """A validation loader's batches, with an ear for stop signals between them."""
        with closing(loader.epoch(0)) as batches:
            for span in loader.sampler.spans():
                self.world.barrier()  # a stop comes where the fastest rank is, so none may run ahead
                if stop := self._keeper.poll(may_save=False)[0]:
                    self._stop(stop)
                if loader.sampler.share(span) and len((batch := next(batches))[0]):
                    yield batch
        self._left_out = self._bad_files(loader)

    def log(self, event: str, figures: Mapping[str, float]) -> None:
        """Add a line of the script's own to metrics.jsonl, between two epochs. It is enough that rank 0 calls this."""
        self._log.write(event, self.progress.epoch, self.progress.global_step, figures)
        log.info(f"{event}: {format_figures(figures)}")

    def log_validation(self, figures: Mapping[str, float]) -> None:
        progress = self.progress
        if self._left_out:
            figures = {**figures, "left_out": len(self._left_out)}
            log.warning(f"Validation left out {len(self._left_out)} image(s): {first_few(self._left_out, 3)}.")
        self._log.write("val", progress.epoch, progress.global_step, figures)
        where = "" if self.settings.evaluate else f" after epoch {progress.epoch + 1}"
        log.info(f"Validation{where}: {format_figures(figures)}")

    def end_epoch(self, validation: Mapping[str, float] | None = None) -> None:
        """Log the epoch's validation, if it had one, and save."""
        progress = self.progress
        if validation:
            self.log_validation(validation)
            if math.isfinite(validation["loss"]) and progress.record_validation(validation):
                self._save_weights(self.folder.best)
            progress.last_val = dict(validation)
        progress.epoch += 1
        progress.position, progress.skipped = 0, []
        if progress.epoch == self.settings.epochs:
            self._save_final_weights()  # before the checkpoint that marks the run as finished
        self._save(mid_epoch=False)
        if progress.epoch == self.settings.epochs:
            self._keeper.finish()
            log.info(f"Finished in {format_duration(self._log.elapsed)}. The model is {self.folder.weights}")

    def close(self) -> None:
        self._keeper.close()
        self._log.close()

    def _check_resume(self, restored: Restored) -> None:
        if restored.shared["script"] != self.settings.script:
            raise UserError(
                f"{restored.path} was written by {restored.shared['script']}. To use its weights, give --init-from."
            )
        if restored.shared["training"]["data"] != self._training["data"]:
            raise UserError(
                f"{restored.path} was trained on another list of files, so its place in the epoch means nothing "
                "here. Restore the data as it was, or start a new run from its weights: "
                f"--init-from {restored.path} with another --output-dir."
            )

    def _announce_resume(self, restored: Restored) -> None:
        progress, old, new = self.progress, restored.shared["training"], self._training
        if self.world.from_main(lambda: restored.path.resolve().parent == self.folder.checkpoints.resolve()):
            set_aside_newer(self.folder.checkpoints / restored.path.name, self.world)
            self._keeper.saved_at = (progress.epoch, progress.global_step)
        log.info(f"Resuming from {restored.path}: epoch {progress.epoch + 1}, after {progress.position:,} samples.")
        if (restored.shared["world_size"], old["global_batch"]) != (self.world.size, new["global_batch"]):
            changes = {
                "Ranks": (restored.shared["world_size"], self.world.size),
                "global batch": (old["global_batch"], new["global_batch"]),
                "peak rate": (old["peak_lr"], new["peak_lr"]),
            }
            told = [
                f"{name} {a:g}, as before" if a == b else f"{name} {a:g} -> {b:g}" for name, (a, b) in changes.items()
            ]
            log.info(f"{'; '.join(told)}. The epoch goes on with the samples that it has not seen.")
        self._log.write("resume", progress.epoch, progress.global_step, {"world_size": self.world.size})

    def _save(self, *, mid_epoch: bool) -> None:
        progress = self.progress
        self._log.flush()
        self._count_skipped()
        progress.elapsed = self._log.elapsed
        header = {"script": self.settings.script, "progress": asdict(progress), "training": self._training}
        self._keeper.save(progress, header, self._last_loss, mid_epoch=mid_epoch)

    def _bad_files(self, loader: Loader | None) -> list[str]:
        bad_files = getattr(loader, "bad_files", None)
        return bad_files.tally(self.world) if bad_files else []

    def _count_skipped(self) -> None:
        self.progress.skipped = sorted({*self.progress.skipped, *self._bad_files(self._loader)})

    def _save_final_weights(self) -> None:
        if isinstance(ema := self._keeper.checkpointer.shared.get("ema"), AveragedModel):
            self._save_weights(self.folder.ema, ema.module)
        self._save_weights(self.folder.weights)

    def _save_weights(self, path: Path, model: Stateful | None = None) -> None:
        state = (self._keeper.checkpointer.shared["model"] if model is None else model).state_dict()
        if self._writes:
            require_finite(non_finite_tensors(state))
            save_weights(path, state)

    def _stop(self, reason: Stop) -> None:
        cause = reason.cause
        if self.settings.evaluate:
            log.info(f"Stopped by {cause}.")
        else:
            self._save(mid_epoch=False)
            self._keeper.finish()
            log.info(
                f"Stopped by {cause} {'and saved ' * bool(self._keeper.saved_at)}at step {self.progress.global_step}. "
                f"Run the same command again to continue{self._hint_for_test_run()}."
            )
        raise Stopped(reason)

    def _hint_for_test_run(self) -> str:
        is_temporary = self.settings.test and self.settings.output_dir is None
        return f", with --output-dir {self.folder.path}" if is_temporary else ""
