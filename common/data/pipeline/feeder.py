"""What both image loaders share: reading a batch's files, passing over bad ones, and planning what is done to them."""

import errno
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from common.base.console import EVERY_RANK
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.seeding import Stream, derive
from common.data.image_data import MAX_BAD_SHARE
from common.data.pipeline.cache import FileCache
from common.data.pipeline.crops import Augmentation, CropPlan, Preprocessing, centre_crops, random_crops
from common.data.pipeline.encoded import Shape, as_bitmap, decode_with_pillow, plain_image
from common.data.sampler import Sampler
from common.data.sources.index import ImageSource

if TYPE_CHECKING:
    from common.data.pipeline.augment import AugmentPlan, RandAugmentPlan

log = logging.getLogger(__name__)

_STAND_INS = 100  # to try for one bad image
# Other errors, such as a network disk's or a file that has vanished, may pass.
# Going on without the image could not be repeated.
_LASTING_ERRORS = (None, errno.EACCES, errno.EISDIR)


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


class Care(Enum):
    """How closely files are looked at. A loader whose decoder fails reads the files again with more care."""

    HEADERS = auto()
    DECODE = auto()
    CONVERT = auto()  # to bitmaps, for a file that only Pillow can decode


class EncodedBatch(NamedTuple):
    """The plans have a row for each file in the first view, then for each in the second, and so on."""

    samples: np.ndarray
    files: list[bytes]
    labels: np.ndarray
    plan: CropPlan
    augment: "AugmentPlan | RandAugmentPlan | None" = None
    bad: dict[int, str] = {}  # noqa: RUF012  # for `BadFiles.add`
    copies: np.ndarray = np.empty(0, np.int64)
    sources: np.ndarray = np.empty(0, np.int64)  # the samples, with the replacements of bad ones


@dataclass(frozen=True)
class Feeder:
    """In training another image stands in for a bad one, so that the ranks keep equal batches. Validation drops it."""

    folder: ImageSource
    sampler: Sampler
    preprocessing: Preprocessing
    cache: FileCache | None = None
    augmentation: Augmentation = field(default_factory=Augmentation)
    bad_files: BadFiles = None  # type: ignore[assignment]
    views: int = 1
    indices: bool = False  # whether a batch ends with its `sources`
    draft: bool = True  # whether the native loader may decode a training JPEG at a half, a quarter or an eighth

    def __post_init__(self) -> None:
        if self.bad_files is None:
            object.__setattr__(self, "bad_files", BadFiles(self.sampler.size))
        self.plan_augmentation(0, np.arange(1))  # so that its import fails before the run begins, if it does

    def read(
        self, epoch: int, samples: np.ndarray, care: Care = Care.HEADERS, copies: np.ndarray | None = None
    ) -> EncodedBatch:
        bad: dict[int, str] = {}
        found = [self._image_or_stand_in(epoch, sample, care, bad) for sample in samples.tolist()]
        kept = [image is not None for image in found]
        samples, copies = samples[kept], (np.zeros_like(samples) if copies is None else copies)[kept]
        sources, files, sizes = zip(*filter(None, found), strict=True) if len(samples) else ((), (), ())
        shapes, labels = np.array(sizes, np.int64).reshape(-1, 2), self.folder.labels[list(sources)].astype(np.int64)
        if self.sampler.train:
            ids = np.concatenate([self.sampler.draw_ids(samples, copies, view) for view in range(self.views)])
            plan = random_crops(np.tile(shapes, (self.views, 1)), ids, self.sampler.seed, epoch, self.preprocessing)
            augment = self.plan_augmentation(epoch, ids)
        else:
            plan, augment = centre_crops(shapes, self.preprocessing), None
        return EncodedBatch(samples, list(files), labels, plan, augment, bad, copies, np.array(sources, np.int64))

    def plan_augmentation(self, epoch: int, ids: np.ndarray) -> "AugmentPlan | RandAugmentPlan | None":
        if self.augmentation == Augmentation():
            return None
        from common.data.pipeline.augment import plan_augmentation, plan_rand_augment

        plan = plan_rand_augment if self.augmentation.rand_augment else plan_augmentation
        return plan(self.augmentation, ids, self.sampler.seed, epoch, self.preprocessing.size)

    def targets(self, batch: EncodedBatch) -> list[np.ndarray]:
        """What follows the images in a loader's batch."""
        return [batch.labels, batch.sources] if self.indices else [batch.labels]

    def unreadable(self, sample: int, error: Exception) -> UserError:
        is_gone = isinstance(error, FileNotFoundError)
        fix = "It was there when the files were listed. Bring it back" if is_gone else "Check the disk"
        return UserError(
            f"Cannot read the image {self.folder.path(sample)}: {reason_of(error)}. {fix}, and run the command again."
        )

    def _image_or_stand_in(
        self, epoch: int, sample: int, care: Care, bad: dict[int, str]
    ) -> tuple[int, bytes, Shape] | None:
        source = sample
        for attempt in range(_STAND_INS):
            try:
                return source, *self._image(source, care)
            except Exception as error:  # Pillow raises many kinds
                if isinstance(error, MemoryError) or getattr(error, "errno", None) not in _LASTING_ERRORS:
                    raise self.unreadable(source, error) from error
                bad[source] = f"{self.folder.path(source)} ({reason_of(error)})"
            if not self.sampler.train:
                return None
            source = derive(self.sampler.seed, Stream.STAND_IN, epoch, sample, attempt) % self.sampler.size
        raise too_many(bad, f"{_STAND_INS} in a row")

    def _image(self, sample: int, care: Care) -> tuple[bytes, Shape]:
        content, exif_rotate = self.cache.get(sample) if self.cache else None, self.preprocessing.exif_rotate
        if content is None:
            content = self.folder.read(sample)
            if self.cache:
                self.cache.put(sample, content)
        if care is Care.DECODE:
            decode_with_pillow(content)
        return (as_bitmap if care is Care.CONVERT else plain_image)(content, exif_rotate)


def reason_of(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error).partition(" <_io.")[0] or type(error).__name__
    return text.rstrip(".")
