"""What --evaluate says where its score would not mean what the run's own did."""

import logging

from common.base.named_code import warn_of_edits
from common.checkpoint.store import Restored
from common.run.identity import Config, is_same, require_same_labels
from common.run.settings import RunSettings

log = logging.getLogger(__name__)


def check_evaluation(restored: Restored | None, earlier: Config, settings: RunSettings, details: Config) -> None:
    require_same_labels(earlier, details, restored.path if restored else settings.flags.get("init_from"))
    if restored:
        log.info(f"Evaluating {restored.path}.")
    elif not settings.weight_flags:
        log.warning("Found no checkpoint, so the weights are random. Give --init-from, --resume or --output-dir.")
    warn_of_edits(earlier, settings.code.files)
    old, new = earlier.get("val_fingerprint"), details.get("val_fingerprint")
    if None in (old, new) or old == new:
        return
    if settings.flags.get("val_split"):
        log.warning(
            "These are not the images and labels that the run held out. If it trained on some of them, the score "
            "is too high. For its own, give its data, --val-split and --split-seed."
        )
    elif is_same(earlier["flags"].get("data"), settings.flags.get("data")):
        log.warning("The validation images or labels have changed since the run, so the score is not comparable.")
