"""The images that a loader has had to pass over."""

import logging
from collections.abc import Mapping

from common.base.console import EVERY_RANK
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import MAX_BAD_SHARE

log = logging.getLogger(__name__)


class BadFiles:
    """Names each bad file once, and ends the run when they are more than `max_share` of the `total`."""

    def __init__(self, total: int, max_share: float = MAX_BAD_SHARE) -> None:
        self.reasons: dict[int, str] = {}  # by sample; each starts with the file's name
        self._total, self._max_share = total, max_share
        self._met: set[int] = set()

    def add(self, reasons: Mapping[int, str]) -> None:
        new = {sample: reason for sample, reason in reasons.items() if sample not in self.reasons}
        self._met.update(reasons)
        self._remember(new)
        for reason in new.values():
            log.warning(f"Passing over {reason}.", extra=EVERY_RANK)

    def tally(self, world: World) -> list[str]:
        """The bad files that any rank has met since the last tally. All ranks call this."""
        own, self._met = {sample: self.reasons[sample] for sample in self._met}, set()
        met = {sample: reason for reasons in world.gather(own) for sample, reason in reasons.items()}
        self._remember(met)
        return sorted(met.values())

    def _remember(self, reasons: Mapping[int, str]) -> None:
        self.reasons.update(reasons)
        if len(self.reasons) > self._max_share * self._total:
            raise too_many(self.reasons, f"{len(self.reasons):,} of {self._total:,}, over {100 * self._max_share:g}%")


def too_many(reasons: Mapping[int, str], how_many: str) -> UserError:
    return UserError(
        f"Too many images cannot be read ({how_many}): {first_few(reasons.values(), 3)}. List them with "
        "`python -m common.tools.check_data DIR` and replace them, or raise --max-bad-share. "
        "(Deleting them changes the file list, which takes a new run.)"
    )
