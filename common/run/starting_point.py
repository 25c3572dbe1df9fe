"""Finding the checkpoint from which a launch starts, if there is one."""

import socket
from pathlib import Path

from common.base.distributed import World
from common.base.errors import UserError
from common.checkpoint.store import Restored, list_checkpoints, place_of, restore
from common.run.config import config_of
from common.run.identity import Config
from common.run.runfolder import RunFolder, requested_checkpoints
from common.run.settings import RunSettings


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
