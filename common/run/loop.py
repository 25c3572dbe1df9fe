"""A run's bookkeeping, so that a script holds only its set-up and its step."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from common.base.code import loaded_since
from common.base.console import Console, format_duration, format_figures
from common.base.distributed import World
from common.base.errors import Diverged, UserError, first_few, writing
from common.base.files import durable_file, is_public
from common.base.seeding import Stream, derive, seed_generators
from common.base.signals import Stop, StopRequests
from common.checkpoint.state import DIVERGED, Stateful
from common.checkpoint.store import Restored
from common.data.loader import Loader, StallWatch, is_empty
from common.optim.precision import OVERFLOWS_IN_A_ROW, Precision
from common.run.autosave import Keeper
from common.run.folder import RunFolder, WeightFiles
from common.run.meters import RunLog, SkippedFiles, as_numbers
from common.run.progress import BestChoice, Progress, Step, plan_steps
from common.run.resuming import (
    Opening,
    announce_resume,
    as_begun,
    carried_over,
    check_data,
    check_evaluation,
    check_flags,
    find_start,
    is_other_data,
)
from common.run.settings import RunSettings, is_other_validation
from common.run.upgrade import unrecorded_choices

log = logging.getLogger(__name__)

BLOW_UP = 1000  # times the first loss, which leaves room for the spike that a sound run may start with


class Stopped(Exception):
    """Unwinds the script after all ranks have saved. `start_run` catches it."""

    def __init__(self, reason: Stop) -> None:
        self.reason = reason


class Run:
    """Made by `start_run`. All ranks call every method, at the same points."""

    def __init__(
        self,
        settings: RunSettings,
        world: World,
        folder: RunFolder,
        stops: StopRequests,
        *,
        writes: bool,
        starts_over: bool,
        console: Console,
    ) -> None:
        self.settings, self.world, self.folder = settings, world, folder
        self._writes = writes and world.is_main
        restored, self.earlier = find_start(folder, settings, world, starts_over=starts_over)
        self.restored_from = restored.path if restored else None
        self.repeats_fresh = False  # whether it continues in spite of --fresh, as long as the data is the same
        self.has_rank_state = restored is not None and restored.own is not None
        self.progress = Progress(**restored.shared["progress"]) if restored else Progress(epoch=settings.start_epoch)
        self.progress.begin_launch()
        if restored and not settings.evaluate:
            check_flags(restored, self.earlier, settings, self.progress, world.size)
            self.settings = settings = as_begun(self.earlier, settings)
        if settings.objections and not (restored or settings.evaluate):
            raise UserError("\n".join(settings.objections))
        self._log = RunLog(world, self.progress, settings.epochs, settings.faster_loading)
        companion = folder.metrics if self._writes else None
        report = partial(self._log.write, "checkpoint")
        self._keeper = Keeper(folder.checkpoints, world, settings.saving, stops, report, companion)
        self._keeper.restored = restored
        self._training: dict[str, Any] = {}  # what a resume compares
        self._settled: dict[str, Any] = {}
        self._recorded: dict[str, Any] = {}
        self._best = BestChoice(self.progress)
        self._opening = Opening(settings, world, folder, self.progress, self._writes, starts_over, console)
        self.steps_this_launch = 0
        self._step = Step(0, 0, 0, 0, 1.0)
        self._last_loss: torch.Tensor | None = None
        self._is_in_step = self._has_advanced = False
        self._began_epoch: int | None = None  # the last one whose steps this launch has begun
        self._weights = WeightFiles(folder, self._keeper.checkpointer.shared, writes=self._writes)
        self._stalls = StallWatch(world, stops, self._stop_while_waiting)
        self._skipped = SkippedFiles(world, self.progress)
        self.former_rules: list[str] = self.settle("former_rules", [])  # of the release that began the run

    @property
    def is_resumed(self) -> bool:
        return self.restored_from is not None

    def say(self, message: str) -> None:
        """Print from rank 0, and into train.log."""
        log.info(message)

    def warn(self, message: str) -> None:
        log.warning(message)

    def register(self, **objects: Stateful) -> None:
        """Put objects that are equal on all ranks in every checkpoint, and restore them if the run resumes.

        The one named `model` also becomes weights.pt and best.pt, and an `AveragedModel` named `ema` becomes ema.pt.
        A name given again replaces its object. A new name after the first step is an error, and so is state that
        turns out to differ between the ranks.
        """
        self._register(objects, per_rank=False)

    def register_per_rank(self, **objects: Stateful) -> None:
        """Like `register`, for objects that differ between ranks. On another world size they start afresh."""
        self._register(objects, per_rank=True)

    def settle(self, name: str, choice: Any) -> Any:
        """`choice` for a new run, and for one that is continued or evaluated, what it began with. Before `begin`."""
        record = self.earlier or (unrecorded_choices(self.settings.flags) if self.is_resumed else {})
        self._settled[name] = record.get(name, choice)
        return self._settled[name]

    def record(self, **details: Any) -> None:
        """Put JSON values in config.json. Before `begin`."""
        self._recorded |= details

    def add_file(self, path: Path, write: Callable[[BinaryIO], object]) -> None:
        """Have rank 0 write it once, when the run begins. Before `begin`."""
        self._opening.files[path] = write

    def start_over_unless_on(self, data: str | None, details: Mapping[str, Any]) -> None:
        """Under a repeated --fresh, other data is another run. It takes what `begin` will, before any `register`."""
        if not (self.repeats_fresh and (restored := self._keeper.restored)):
            return
        self.repeats_fresh = False
        if not (is_other_validation(self.earlier, details) or is_other_data(restored, self.earlier, details, data)):
            return
        log.info("The data has changed, so --fresh starts over after all.")
        self.world.from_main(lambda: self.folder.prepare_to_start_over(self.settings))
        self._keeper.restored, self.restored_from, self.earlier, self.has_rank_state = None, None, {}, False
        self._opening.starts_over = True
        vars(self.progress).update(asdict(Progress(epoch=self.settings.start_epoch)))
        self.progress.begin_launch()
        self._log.restart_clock()

    def saved_model(self, model: nn.Module) -> nn.Module:
        """`model`, or where the ranks' weights differ, a copy with their average."""
        registered: Any = self._keeper.find("model")
        is_averaged = getattr(registered, "is_rank_average", False) and registered.model is model
        return registered.as_module() if is_averaged else model

    def log_bytes_of(self, sender: Any, *, may_not_count: bool = False) -> None:
        """Each training line takes over the `bytes_sent` of `sender`, such as a sync, and sets it to 0.

        If it `may_not_count` what it sends, a 0 proves nothing and is not logged.
        """
        self._log.sender, self._log.may_not_count = sender, may_not_count

    def keep_best(self, metric: str, mode: str) -> None:
        """Let this validation metric choose best.pt: its lowest value for "min", or its highest for "max"."""
        if self._training:
            raise UserError("run.keep_best comes after run.begin, which records it. Call it before.")
        self._best.choose(metric, mode)

    def begin(
        self,
        details: Mapping[str, Any] | None = None,
        *,
        data: str | None = None,
        global_batch: int = 0,
        peak_lr: float = 0,
    ) -> None:
        """End the set-up, and write the first files. `details` go into config.json; `data` is a fingerprint."""
        self._training = {"data": data, "global_batch": global_batch, "peak_lr": peak_lr}
        code = self.world.from_main(lambda: self.settings.code.with_modules(loaded_since(self.settings.known_modules)))
        self.settings = self._opening.settings = replace(self.settings, code=code)
        restored, progress, settings = self._keeper.restored, self.progress, self.settings
        details = {**self._recorded, **(details or {}), **self._settled, "best_by": self._best.by}
        details["train_fingerprint"] = data
        is_finished = progress.epoch >= settings.epochs
        if settings.evaluate:
            check_evaluation(restored, self.earlier, settings, details)
            self._log.metrics = self._opening.open(details)
        elif restored:
            self._continue_from(restored, details, is_finished=is_finished)
        elif is_finished:
            raise UserError(f"A run that starts at epoch {progress.epoch} has nothing to do. Lower --start-epoch.")
        else:
            self._log.metrics = self._opening.open(details)
        if not (settings.evaluate or is_finished):
            log.info(settings.saving.describe())

    def keep_copy(self, script: str) -> None:
        """Put the script's file in the run folder, as a record of what ran."""
        if self._writes:
            with writing(self.folder.script_copy):
                self.folder.script_copy.mkdir(exist_ok=True)
            with durable_file(self.folder.script_copy / Path(script).name, private=not is_public(Path(script))) as copy:
                copy.write(Path(script).read_bytes())

    def epochs(self, until: int | None = None) -> range:
        """The epochs that are left, up to `until`. Each must end with `end_epoch`."""
        return range(self.progress.epoch, self.settings.epochs if until is None else min(until, self.settings.epochs))

    def steps(self, loader: Loader, batches_per_update: int = 1) -> Iterator[tuple[Step, Any]]:
        """What is left of this epoch. Seeds the generators for each update. Each batch must end with `end_step`."""
        self._keeper.restored = None  # frees its memory
        progress, self._skipped.training_loader = self.progress, loader
        if (
            self._began_epoch == progress.epoch
            and progress.position
            and not any(loader.sampler.spans(progress.position))
        ):
            raise UserError("This epoch has no steps left. Call run.end_epoch() before the next one begins.")
        self._began_epoch = progress.epoch
        self._log.meter.restart_clock()
        with closing(self._stalls.batches(loader, progress.epoch, progress.position)) as batches:
            for step in plan_steps(loader.sampler, progress, batches_per_update, self.settings.print_freq):
                asked = time.perf_counter()
                batch = next(batches)
                begins_update, self._step = self._step.updates, step._replace(data_wait=time.perf_counter() - asked)
                if begins_update:
                    self.reseed()
                self._is_in_step = True
                yield self._step, batch
                if self._is_in_step:
                    raise UserError("A step did not end. Call run.end_step(loss, lr) for every batch of run.steps.")
        self._log.steps_ended()
        self._keeper.pacer.steps_paused()
        if files := self._skipped.end_training():
            self._log.write("skipped", progress.epoch, progress.global_step, {"files": files})

    def reseed(self) -> None:
        """Make the generators depend on the rank and the step alone, not on what this launch has drawn before."""
        key = derive(self.settings.seed, Stream.STEP, self.world.rank, self.progress.global_step)
        seed_generators(key, self.world.device)

    def wait_for_snapshot(self) -> None:
        """Call before the step changes a parameter: a snapshot may still be reading the last step's values."""
        self._keeper.checkpointer.wait_for_snapshot()

    def end_step(self, loss: torch.Tensor, lr: float, figures: Mapping[str, Any] | None = None) -> None:
        """Advance, log, and save or stop if it is time. `loss` is this rank's mean, without `step.weight`.

        Tensors among `figures` are averaged over steps and ranks like the loss, so all ranks give the same names.
        Plain numbers join the line that follows a step that `is_logged` as they are.
        """
        progress, step, pacer = self.progress, self._step, self._keeper.pacer
        if not self._is_in_step:
            raise UserError("run.end_step was called outside a step. Call it once for each batch of run.steps.")
        self._is_in_step, self._has_advanced = False, True
        if self.settings.barrier:
            self.world.barrier()
        progress.position += step.samples
        if not step.updates:
            self._log.step_ended(step, loss, lr, ends_line=False, figures=figures)
            return
        progress.global_step += 1
        self.steps_this_launch += 1
        self._last_loss = loss.detach()
        pacer.step_ended()

        stop, tuned_save = self._keeper.poll(may_save=not step.is_last)
        is_stopping = bool(stop) or self.steps_this_launch == self.settings.max_steps
        self._log.step_ended(step, loss, lr, ends_line=is_stopping or step.is_logged, figures=figures)
        if is_stopping:
            self._stop(stop)
        if tuned_save or pacer.is_fixed_save(progress.global_step):
            self._save(mid_epoch=True)

    def stoppable(self, loader: Loader) -> Iterator[Any]:
        """A validation loader's batches, with an ear for stop signals between them."""
        with closing(self._stalls.batches(loader, 0)) as batches:
            for span in loader.sampler.spans():
                self.world.barrier()  # a stop comes where the fastest rank is, so none may run ahead
                if stop := self._keeper.poll(may_save=False)[0]:
                    self._stop(stop)
                if loader.sampler.share(span) and not is_empty(batch := next(batches)):
                    yield batch
        self._skipped.count_validation(loader)

    def log(self, event: str, figures: Mapping[str, float], words: str = "") -> None:
        """Add a line of the script's own to metrics.jsonl, between two epochs. It is enough that rank 0 calls this."""
        figures = as_numbers(figures)
        self._log.write(event, self.progress.epoch, self.progress.global_step, figures)
        log.info(words or f"{event}: {format_figures(figures)}")

    def log_validation(self, figures: Mapping[str, float]) -> None:
        progress, figures = self.progress, {**as_numbers(figures), **self._skipped.validation_metrics()}
        self._log.write("val", progress.epoch, progress.global_step, figures)
        where = "" if self.settings.evaluate else f" after epoch {progress.epoch + 1}"
        # With equal classes, the mean over them is top-1 again.
        shown = {
            name: value
            for name, value in figures.items()
            if "smallest_class" in figures or not name.endswith("mean_class_top1")
        }
        log.info(f"Validation{where}: {format_figures(shown)}")

    def end_epoch(self, validation: Mapping[str, float] | None = None) -> None:
        """Log the epoch's validation, if it had one, and save."""
        progress = self.progress
        self._keeper.require_one_model()  # or the score would be of no model that is saved
        self._log.warn_of_uncounted_bytes()
        optimizer = {"peak_lr": progress.peak_lr, "state_bytes": self._keeper.optimizer_bytes()}
        self._log.write("optimizer", progress.epoch, progress.global_step, optimizer)
        # Rank 0's, so that the ranks agree on the best even if a script's metrics differ between them.
        if validation := self.world.from_main(partial(as_numbers, validation or {})):
            self.log_validation(validation)
            is_first = progress.best_val is None
            if self._best.is_best(validation):
                self._keeper.finish()  # the last checkpoint decides which earlier best.pt is kept
                self._weights.save_best(validation, is_first=is_first)
                self._log.write("best", progress.epoch, progress.global_step, validation)
            progress.last_val = dict(validation)
        self._require_learning(validation or {})
        progress.epoch += 1
        self._has_advanced = True
        progress.position, progress.skipped = 0, []
        if progress.epoch == self.settings.epochs:
            self._weights.save_final()  # before the checkpoint that marks the run as finished
        self._save(mid_epoch=False)
        if progress.epoch == self.settings.epochs:
            self._keeper.finish()
            self._weights.finish()
            log.info(f"Finished in {format_duration(self._log.elapsed)}. The model is {self.folder.weights}")

    def log_divergence(self) -> None:
        with suppress(UserError):  # the run's own message matters more
            self._log.write(
                "diverged", min(self.progress.epoch, self.settings.epochs - 1), self.progress.global_step, {}
            )

    def log_failure(self, error: Exception) -> None:
        """On the rank that has failed, since rank 0 may never learn why. A set-up that fails leaves no trace."""
        if self._opening.is_open and not self.settings.evaluate:
            words = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            with suppress(OSError), self.folder.failure.open("x", errors="backslashreplace") as file:
                file.write(words.partition("\n")[0])
        self._log.close_mirror(is_final=isinstance(error, Diverged), has_failed=True)

    def close(self, *, is_stopped: bool = False) -> None:
        self._keeper.close()
        self._log.close()
        self._log.close_mirror(is_final=not is_stopped, has_failed=False)

    def _continue_from(self, restored: Restored, details: Mapping[str, Any], *, is_finished: bool) -> None:
        progress, world, settings = self.progress, self.world, self.settings
        if self.repeats_fresh and is_other_data(restored, self.earlier, details, self._training["data"]):
            world.from_main(lambda: self.folder.prepare_to_start_over(settings))
            world.from_main(self.folder.move_aside)
            raise UserError("The data has changed, so --fresh has moved the old run aside. Run the command again.")
        check_flags(restored, self.earlier, settings, progress, world.size)
        if not check_data(restored, self.earlier, details, self._training["data"], is_finished=is_finished):
            progress.best_val = None
        if is_finished:  # perhaps only by a lower --epochs
            self._require_no_blow_up()
        self._best.continue_from(self.earlier)
        launch = {**details, "flags": settings.flags, "world_size": world.size, "first_step": progress.global_step}
        details = {**details, **carried_over(restored, self.earlier, settings, launch)}
        if self._log.sender:
            self._log.sender.bytes_sent += restored.shared.get("bytes_sent", 0)
        self._log.metrics, is_own = self._opening.reopen(restored, details, self._weights)
        if is_own:
            self._keeper.saved_at = (progress.epoch, progress.global_step)
        if is_finished:
            folder = "" if settings.output_dir else f", and add --output-dir {self.folder.path}"
            log.info(f"This run is finished: it has {progress.epoch} epoch(s). Raise --epochs to train on{folder}.")
            if world.from_main(lambda: not self.folder.weights.exists()):
                self._weights.save_final()
        else:
            announce_resume(restored, progress, self._training, world.size)
            self._log.write("resume", progress.epoch, progress.global_step, {"world_size": world.size})

    def _require_learning(self, validation: Mapping[str, float]) -> None:
        """At an epoch's end. A run that has learnt nothing, or whose model gives no numbers, must not finish."""
        progress = self.progress
        is_last = progress.epoch + 1 == self.settings.epochs
        if isinstance(precision := self._keeper.find("precision"), Precision) and precision.scaler.is_enabled():
            limit = min(OVERFLOWS_IN_A_ROW, progress.global_step) if is_last else OVERFLOWS_IN_A_ROW
            precision.require_steps(max(self.world.gather(precision.overflows)), limit or 1)
        if is_last:
            losses = [validation.get("loss", 0), 0 if self._last_loss is None else float(self._last_loss)]
            if not all(self.world.gather(all(map(math.isfinite, losses)))):
                raise Diverged(f"Training has diverged: the last loss is not finite. {DIVERGED}")
            self._require_no_blow_up(min(self.world.gather(losses[1])))

    def _require_no_blow_up(self, last_loss: float = 0) -> None:
        first, last = self.progress.first_loss, max(last_loss, self.progress.epoch_loss)
        if first is not None and last > BLOW_UP * max(1, abs(first)):
            raise Diverged(f"Training has diverged: the loss has risen from {first:.3g} to {last:.3g}. {DIVERGED}")

    def _register(self, objects: dict[str, Stateful], *, per_rank: bool) -> None:
        if self._began_epoch is not None and (late := self._keeper.new_names(objects)):
            raise UserError(
                f"{first_few(late)} is registered after the first step, so a resume could not restore it. "
                "Register it before run.begin. Its values may change later, and so may the object under that name."
            )
        self._keeper.register(objects, per_rank=per_rank)

    def _save(self, *, mid_epoch: bool) -> None:
        progress = self.progress
        self._log.flush()
        self._skipped.count_training()
        progress.elapsed = self._log.elapsed
        header: dict[str, Any] = {
            "script": self.settings.script,
            "progress": asdict(progress),
            "training": self._training,
        }
        header |= {"config": self._opening.record, "best": self._weights.best}
        header |= {"bytes_sent": self._log.sender.bytes_sent} if self._log.sender else {}  # since the last line
        header |= {"log": self._log.metrics.digest} if self._log.metrics else {}
        self._keeper.save(progress, header, self._last_loss, mid_epoch=mid_epoch)

    def _stop(self, reason: Stop) -> None:
        if self._has_advanced and not self.settings.evaluate:  # otherwise the next launch redoes all that this one did
            self._save(mid_epoch=False)
            self._keeper.finish()
        saved = "and saved " if self._keeper.saved_at else ""
        where = f", with --output-dir {self.folder.path}" if self.settings.test and not self.settings.output_dir else ""
        to_the_end = " Without --max-steps it runs to the end." if reason == Stop.NONE else ""
        how = f" {saved}at step {self.progress.global_step}. Run the same command again to continue{where}.{to_the_end}"
        log.info(f"Stopped by {reason.cause}{'.' if self.settings.evaluate else how}")
        raise Stopped(reason)

    def _stop_while_waiting(self, reason: Stop) -> bool:
        if self._step.updates:  # a checkpoint does not hold the gradients of half an update
            with suppress(Stopped):
                self._stop(reason)
        return self._step.updates
