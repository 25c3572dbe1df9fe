"""The start and the end of a launch: processes, signals, console and run folder."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from common.base.code import calling_script, read_code
from common.base.console import open_console
from common.base.distributed import World
from common.base.errors import Diverged, UserError, naming_missing_files
from common.base.hardware import choose_backend, choose_device
from common.base.launchers import Launch, detect_launch, exit_before_joining
from common.base.rendezvous import join_world
from common.base.seeding import choose_kernels, seed_generators
from common.base.signals import Stop, catch_stop_signals, end_process, requeue_slurm_job
from common.run.config import config_near
from common.run.folder import RunFolder, choose_folder
from common.run.loop import Run, Stopped
from common.run.meters import require_dashboard
from common.run.resuming import repeats_fresh, require_shared_history
from common.run.settings import RunSettings, edits_since, other_flags, read_named_files

log = logging.getLogger(__name__)

_SECONDS_TO_LOG = 10  # that rank 0 gets for a divergence which another rank has seen
# Errors of torch that a flag causes, by their words. {} is the text before those.
_USER_MISTAKES = {
    "more than 1 value per channel": "BatchNorm cannot train on one sample this small. Raise the batch size.",
    "does not have a deterministic implementation": "torch has no deterministic {}. Leave out --deterministic.",
    "Expected to have finished reduction": "A parameter gets no gradient, which DDP waits for. "
    "Remove it from the model, name it in --freeze, or add --deterministic, which allows it.",
    "Default process group has not been": "One process has no torch.distributed to call. Start two with torchrun.",
    "CUDA out of memory": "The GPU is out of memory. Lower the batch size. A run in fp32 can use --precision bf16.",
}


@contextmanager
def start_run(settings: RunSettings) -> Iterator[Run]:
    """The frame of a script's `main`. --max-steps leaves the block. A signal or a `UserError` ends the process."""
    try:
        launch = detect_launch(port=settings.port)
        device = choose_device(settings.device, launch, settings.gpu, cpu_if_crowded=settings.test)
        backend = choose_backend(settings.backend, device)
        if settings.tensorboard:
            require_dashboard("tensorboard")
        if settings.wandb:
            require_dashboard("wandb")
    except UserError as error:
        exit_before_joining(str(error))
    script = calling_script()
    choose_kernels(settings.deterministic, settings.tf32)

    with (
        open_console(is_main=launch.rank == 0) as console,
        catch_stop_signals(watch_parent=launch.launcher == "torchrun") as stops,
        join_world(launch, device, backend, settings.peer_timeout, stops.cause_to_give_up) as world,
        ExitStack() as stack,
        naming_missing_files(),
    ):
        for warning in settings.warnings:
            log.warning(warning)
        if settings.backend not in (None, backend):
            log.warning(f"The backend {settings.backend} needs GPUs, so this run uses {backend}.")
        log.info(f"{settings.script} on {_describe(launch, device, backend)}.")
        for note in settings.notes:
            log.info(note)
        if device.type == "cuda" and settings.gpu is None:
            _warn_of_idle_gpus(world)
        folder = RunFolder(world.from_main(lambda: choose_folder(settings)))
        stack.callback(folder.release)
        code, files = world.from_main(
            lambda: (read_code(script, settings.named_modules), read_named_files(settings.named_paths, folder.path))
        )
        settings = replace(settings, code=code, named_files=files)
        writes, starts_over, repeats_fresh = world.from_main(lambda: _prepare(folder, settings, launch))
        if world.size > 1 and not settings.evaluate and (launch.is_restart or launch.rendezvous_id or not starts_over):
            require_shared_history(folder, settings, world)
        run = Run(settings, world, folder, stops, writes=writes, starts_over=starts_over, console=console)
        run.repeats_fresh = repeats_fresh and run.is_resumed
        run.record(rendezvous_id=launch.rendezvous_id)
        seed_generators(settings.seed, device)  # equal on all ranks, for the model's initial weights
        if settings.profile and world.is_main:
            stack.enter_context(_profiled(folder.path / "trace.json"))
        reason, is_stopped = Stop.NONE, False
        try:
            try:
                yield run
            except Stopped as stopped:
                reason, is_stopped = stopped.reason, True
            run.close(is_stopped=is_stopped)
        except Diverged as error:
            run.log_divergence()
            run.log_failure(error)
            if not world.is_main:  # the first failure ends all ranks, so let that be rank 0's, which keeps the log
                time.sleep(_SECONDS_TO_LOG)
            raise
        except Exception as error:
            run.log_failure(error)
            for words, message in _USER_MISTAKES.items() if isinstance(error, ValueError | RuntimeError) else ():
                if words in str(error):
                    raise UserError(message.format(str(error).partition(words)[0].strip())) from error
            raise
        # A SIGTERM that arrived during the save is Slurm's cancel, which a requeue would undo.
        if reason == Stop.SIGUSR1 and Stop.SIGTERM not in world.gather(stops.reason):
            world.from_main(requeue_slurm_job)
    if reason:
        end_process(reason)


def _describe(launch: Launch, device: torch.device, backend: str) -> str:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    ranks = f"{launch.size} ranks over {backend}" if launch.size > 1 else "one process"
    return f"{hardware}: {ranks}, started by {launch.launcher}"


def _warn_of_idle_gpus(world: World) -> None:
    nodes = world.gather((socket.gethostname(), torch.cuda.device_count()))
    for (host, gpus), ranks in Counter(nodes).items():
        if gpus > ranks:
            log.warning(
                f"{host} has {gpus} GPUs, but runs {ranks} rank(s), and each rank uses one. "
                f"To use them all, start the script with `torchrun --nproc_per_node={gpus}`."
            )
            return


def _prepare(folder: RunFolder, settings: RunSettings, launch: Launch) -> tuple[bool, bool, bool]:
    """Whether this launch writes to the folder, whether it starts over, and whether it would on other data.

    Nothing changes before `Run.begin`, so a launch that fails in its set-up loses nothing.
    """
    if settings.evaluate and (folder.holds_training() or (folder.results() and not folder.config.exists())):
        return False, False, False
    # A node that joins restarts all ranks, but torchrun does not count that as a restart.
    is_same_job = bool(launch.rendezvous_id) and config_near(folder.config).get("rendezvous_id") == launch.rendezvous_id
    folder.claim(settings.peer_timeout if launch.is_restart or is_same_job else 0)  # a lost rank 0 may hold the lock
    folder.take_stock()
    log.info(f"Run folder: {folder.path}")
    if starts_over := settings.fresh:
        starts_over = not repeats_fresh(folder, settings, launch, is_same_job)
    if starts_over:
        if settings.resume and settings.resume.resolve().is_relative_to(folder.path.resolve()):
            raise UserError("--fresh would move away the checkpoint that --resume names. Give only one.")
        folder.prepare_to_start_over(settings)
        return True, True, False
    folder.require_same_run(settings)
    folder.require_nothing_overwritten(settings)
    config = folder.read_config()
    follows_evaluation = bool(config and config["asked"]["evaluate"])
    if config and follows_evaluation and settings.evaluate:  # the same score again may join the first
        roles = settings.roles
        flags = {*roles.defining, *roles.result, *roles.of_default_folder} - {roles.length} & config["flags"].keys()
        follows_evaluation = bool(other_flags(config, settings, flags) or edits_since(config, settings))
    return True, follows_evaluation, settings.fresh and not (launch.is_restart or is_same_job)


@contextmanager
def _profiled(trace: Path) -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(trace))
    log.info(f"Wrote the profiler's trace to {trace}")
