"""One WebDataset shard, whose bytes depend only on its samples and settings."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from common.base.errors import UserError
from common.base.files import durable_file
from common.data.pipeline.feeder import reason_of
from common.data.sources.source import ImageSource
from common.tools.shrink import shrunk


class Shard(NamedTuple):
    file: Path
    split: str
    samples: np.ndarray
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


def write_shard(shard: Shard, source: ImageSource) -> list[str]:
    """Returns the bad files that it met. They keep their places, so that the samples keep their numbers."""
    bad, width = [], len(str(len(source.labels)))  # keys of one width sort as their numbers do
    with whole_file(shard.file) as file, tarfile.open(fileobj=file, mode="w:", format=tarfile.USTAR_FORMAT) as tar:
        for sample in shard.samples.tolist():
            content, fault = _picture(shard, source, sample)
            bad += [f"{source.path(sample)} ({fault})"] if fault else []
            for suffix, data in (
                ("cls", b"%d" % source.labels[sample]),
                (_suffix(content, source.path(sample)), content),
            ):
                header = tarfile.TarInfo(f"{sample:0{width}}.{suffix}")  # its time and owner are 0
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
    return bad


def _picture(shard: Shard, source: ImageSource, sample: int) -> tuple[bytes, str]:
    try:
        content = source.read(sample)
    except ValueError as error:  # a broken link, or a file over the limit
        return b"", reason_of(error)
    except OSError as error:
        raise UserError(
            f"Cannot read the image {source.path(sample)}: {reason_of(error)}. Mend that, and run the command again."
        ) from None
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
