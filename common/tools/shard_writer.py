"""One WebDataset shard, whose bytes depend only on its samples and settings."""

import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from common.base.errors import UserError
from common.base.files import durable_file
from common.data.pipeline.feeder import reason_of
from common.data.sources.index import ImageSource
from common.data.sources.tar_index import Tar, list_tar
from common.data.sources.trained_images import ORIGIN, ORIGINS, origin
from common.tools.shrink import shrunk


class Shard(NamedTuple):
    file: Path
    split: str
    samples: np.ndarray
    first_row: int  # in the pack's `ORIGINS`
    short_side: int | None  # None copies the pictures
    quality: int | None


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """`durable_file`, but a failure to write stays an `OSError`: its message speaks of runs and checkpoints."""
    try:
        with durable_file(path) as file:
            yield file
    except UserError as error:
        raise (error.__cause__ if isinstance(error.__cause__, OSError) else error) from None


def is_current(shard: Shard, source: ImageSource) -> bool:
    """Whether it is whole, and made of the pictures as they are now. One with a bad file is always written again."""
    with suppress(OSError, UserError):
        rows = np.fromfile(shard.file.with_name(ORIGINS), ORIGIN, len(shard.samples), offset=_offset(shard))
        if len(rows) == len(list_tar(Tar(0, shard.file), None).labels) == len(shard.samples):
            pairs = zip(shard.samples.tolist(), rows.tolist(), strict=True)
            return all(origin(source, one, _read(source, one)[0], "")[1:] == row[1:] for one, row in pairs)
    return False


def write_shard(shard: Shard, source: ImageSource) -> list[str]:
    """Returns the bad files that it met. They keep their places, so that the samples keep their numbers."""
    bad, rows, width = [], [], len(str(len(source.labels)))  # keys of one width sort as their numbers do
    shard.file.unlink(missing_ok=True)  # or after a kill, the new origins could vouch for it
    with whole_file(shard.file) as file, tarfile.open(fileobj=file, mode="w:", format=tarfile.USTAR_FORMAT) as tar:
        for sample in shard.samples.tolist():
            original, fault = _read(source, sample)
            content, fault = (original, fault) if fault else _picture(shard, original)
            bad += [f"{source.path(sample)} ({fault})"] if fault else []
            names = [f"{sample:0{width}}.{suffix}" for suffix in ("cls", _suffix(content, source.path(sample)))]
            for name, data in zip(names, (b"%d" % source.labels[sample], content), strict=True):
                header = tarfile.TarInfo(name)  # its time and owner are 0
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
            row = origin(source, sample, original, f"{shard.file.name.rpartition('-')[0]}/{names[1]}")
            rows.append((0, 0, 0) if fault else row)
        with open(os.open(shard.file.with_name(ORIGINS), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as origins:
            origins.seek(_offset(shard))
            origins.write(np.array(rows, ORIGIN).tobytes())
    return bad


def _offset(shard: Shard) -> int:
    return shard.first_row * ORIGIN.itemsize


def _read(source: ImageSource, sample: int) -> tuple[bytes, str]:
    try:
        return source.read(sample), ""
    except ValueError as error:  # a broken link, or a file over the limit
        return b"", reason_of(error)
    except OSError as error:
        raise UserError(
            f"Cannot read the image {source.path(sample)}: {reason_of(error)}. Mend that, and run the command again."
        ) from None


def _picture(shard: Shard, content: bytes) -> tuple[bytes, str]:
    if not (shard.short_side and shard.quality):
        return content, ""
    try:
        return shrunk(content, shard.short_side, shard.quality) or content, ""
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many kinds
        return content, reason_of(error)


def _suffix(content: bytes, path: object) -> str:
    """timm looks for these three, and Pillow goes by the content. ImageNet's one PNG is named .JPEG, and stays so."""
    if str(path).lower().endswith((".jpg", ".jpeg")):
        return "jpg"
    return "png" if content.startswith(b"\x89PNG") else "webp" if content[8:12] == b"WEBP" else "jpg"
