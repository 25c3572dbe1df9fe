"""Whether --evaluate would score what the user means."""

import logging

from common.base.code import require_unedited
from common.base.errors import UserError
from common.checkpoint.store import Restored
from common.run.changes import is_other_validation
from common.run.identity import Config, is_same, require_same_labels
from common.run.settings import RunSettings

log = logging.getLogger(__name__)


def check_evaluation(restored: Restored | None, earlier: Config, settings: RunSettings, details: Config) -> None:
    require_same_labels(earlier, details, restored.path if restored else settings.flags.get("init_from"))
    if restored:
        log.info(f"Evaluating {restored.path}.")
    elif not (settings.weight_flags or details.get("brings_its_weights")):
        where = settings.output_dir or "this command's default folder"
        raise UserError(
            f"There is no checkpoint in {where}, so --evaluate would score random weights. Give the run's folder as "
            "--output-dir, or weights with --init-from or --pretrained."
        )
    if not settings.allow_edits:
        require_unedited(settings.code.edits_since(earlier, is_same_script=earlier.get("script") == settings.script))
    if is_other_validation(earlier, details) and is_same(earlier["flags"].get("data"), settings.flags.get("data")):
        if details.get("val_split_by_name") is False:
            raise UserError(
                "This run split its files by their positions, and files have come or gone since, so it has trained on "
                "many that are now held out. Restore the data as it was, or score other images: --data TRAIN VAL."
            )
        log.warning("The validation images or labels have changed since the run, so the score is not comparable.")
