"""When --fresh means to start over, and when it is only part of a command that is run again."""

import logging
from contextlib import suppress

from common.base.launchers import Launch
from common.checkpoint.store import DamagedCheckpoint, list_checkpoints, read_checkpoint
from common.run.config import config_near
from common.run.identity import changed_code, other_flags, other_run
from common.run.runfolder import RunFolder
from common.run.settings import RunSettings

log = logging.getLogger(__name__)


def repeats_fresh(folder: RunFolder, settings: RunSettings, launch: Launch, is_same_job: bool) -> bool:
    """Whether this very command began the folder's run, so that running it again is a wish to continue."""
    config = config_near(folder.config)
    if not (config and config["flags"].get("fresh")) or other_run(config, settings):
        return False
    if launch.is_restart:
        return True
    is_other = other_flags(config, settings, ["data", "epochs", *settings.result_flags]) or changed_code(
        config, settings
    )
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
