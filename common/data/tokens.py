"""Text as bytes, and the token files of nanoGPT and llm.c, mapped into memory and read in windows."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.seeding import Stream, derive, random_bits
from common.data.loader import Batch
from common.data.sampler import Sampler

IGNORED = -100  # as a target of cross_entropy
_SPLITS = {"train": ("train",), "val": ("valid", "val"), "test": ("test",)}
_LAYOUTS = {"bytes": ("{}.txt",), "raw": ("{}.bin",), "shards": ("*_{}_*.bin", "*_{}.bin")}
_HEADER, _TYPES = 1024, {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # llm.c's, by mark and version
_FOREIGN = {b"\x93NUMPY": "a .npy file", b"PK\3\4": "a zip or torch.save file", b"\x1f\x8b\x08": "gzipped"}
_MIB = 2**20


class TokenFile(NamedTuple):
    path: Path
    dtype: str
    length: int
    offset: int = 0
    held: np.ndarray | None = None  # tokens that are in memory already

    def tokens(self) -> np.ndarray:
        return _mapped(self.path, self.dtype, self.length, self.offset) if self.held is None else self.held

    def digest(self) -> bytes:
        """Of its length, and its first and last MiB."""
        tokens = self.tokens()
        ends = _MIB // tokens.itemsize if self.held is None else self.length
        return hashlib.sha256(b"%d " % self.length + tokens[:ends].tobytes() + tokens[-ends:].tobytes()).digest()


@lru_cache(8)  # a map keeps its file open, and a data set may have more files than a process may open
def _mapped(path: Path, dtype: str, length: int, offset: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, (length,))) if length else np.empty(0, dtype)


def find_token_files(root: Path) -> tuple[str, dict[str, list[TokenFile]]]:
    """The layout, and the files of `train`, `val` and perhaps `test`."""

    def paths(layout: str, split: str) -> list[Path]:
        patterns = (pattern.format(name) for pattern in _LAYOUTS[layout] for name in _SPLITS[split])
        return sorted({path for pattern in patterns for path in root.glob(pattern) if path.name[0] != "."})

    _mapped.cache_clear()
    found = [layout for layout in _LAYOUTS if paths(layout, "train")]
    if len(found) > 1:
        names = " and ".join(paths(layout, "train")[0].name for layout in found)
        raise UserError(f"{root} holds {names}, and either could be meant. Give each kind a folder of its own.")
    if not (found and paths(found[0], "val")):
        raise UserError(
            f"There is no {'validation' if found else 'training'} text in {root.absolute()}. --data takes a folder "
            "with train.txt and valid.txt, train.bin and val.bin, or *_train_*.bin and *_val_*.bin. "
            "To try the script without data, add --test."
        )
    files = {split: [_open(path, found[0]) for path in paths(found[0], split)] for split in _SPLITS}
    return found[0], {split: some for split, some in files.items() if some}


def _open(path: Path, layout: str) -> TokenFile:
    try:
        with path.open("rb") as file:
            size, start = path.stat().st_size, file.read(_HEADER if layout == "shards" else 2**16)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    kind = next((kind for mark, kind in _FOREIGN.items() if start.startswith(mark)), None)
    if layout == "bytes":
        if kind := "UTF-16" if start.startswith((b"\xff\xfe", b"\xfe\xff")) else kind:
            raise UserError(f"{path} is {kind}, so its bytes are not those of the text. Save it as plain UTF-8.")
        return TokenFile(path, "u1", size)
    mark, version, count = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
    if dtype := _TYPES.get((mark, version)):
        if size != (expected := _HEADER + count * np.dtype(dtype).itemsize):
            raise UserError(
                f"{path} has {size:,} bytes, and its header's {count:,} tokens take {expected:,}. "
                "It is cut or damaged: fetch or write it again."
            )
        return TokenFile(path, dtype, count, _HEADER)
    if layout == "shards" or mark in {known for known, _ in _TYPES}:
        raise UserError(
            f"{path} does not begin with llm.c's mark and version, 20240520 and 1 or 20240801 and 7. "
            "Fetch it again. Files of uint16 without a header are named train.bin and val.bin."
        )
    if kind := kind or _other_than_uint16(start) or ("cut within a token" if size % 2 else None):
        raise UserError(f"{path} is {kind}. Write it again, as tokens.astype('<u2').tofile(PATH) does.")
    return TokenFile(path, "<u2", size // 2)


def _other_than_uint16(start: bytes) -> str | None:
    """Either would train without an error, to a loss that means nothing."""
    if len(start) < 64:
        return None
    if min(start) >= ord("\t"):
        return "text, and not tokens"
    low, high = np.frombuffer(start, "<u2", len(start) // 4 * 2).reshape(-1, 2).max(0)
    return "of 32 or 64 bits a token, and not of 16" if high < 8 <= low else None


def fingerprint(files: Iterable[TokenFile]) -> str:
    parts = (bytes(Path(file.path.name)) + file.digest() for file in files)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


class Windows:
    """Window w of a file is its tokens wT to wT + T. The windows are numbered through all files.

    With `limit`, they cover the first so many targets, and the last of each file is padded with IGNORED.
    """

    def __init__(self, files: Sequence[TokenFile], length: int, vocab_size: int, limit: int | None = None) -> None:
        if max(file.length for file in files) <= length:
            raise UserError(
                f"{first_few([file.path for file in files], 1)} has {files[0].length:,} tokens, and one window takes "
                f"{length + 1:,}. Add text, or lower --num-steps."
            )
        self.length, self._files, self._vocab_size = length, files, vocab_size
        targets = np.array([max(0, file.length - 1) for file in files])
        self._targets = np.diff(targets.cumsum().clip(max=limit), prepend=0) if limit else targets - targets % length
        self._firsts = np.concatenate([[0], (-(-self._targets // length)).cumsum()])
        self.count, self.targets = int(self._firsts[-1]), int(self._targets.sum())

    def read(self, numbers: np.ndarray) -> np.ndarray:
        rows = np.full((len(numbers), self.length + 1), IGNORED, np.int64)
        places = self._firsts.searchsorted(numbers, "right") - 1
        for row, place, start in zip(rows, places, (numbers - self._firsts[places]) * self.length, strict=True):
            tokens = self._files[place].tokens()[start : min(start + self.length, self._targets[place]) + 1]
            row[: len(tokens)] = tokens
        self._require_known(rows.max(), self._files[places[rows.max(1).argmax()]])
        return rows

    def check_tokens(self) -> None:
        for file, targets in zip(self._files, self._targets, strict=True):
            self._require_known(file.tokens()[: targets + 1].max(initial=0) if targets else 0, file)

    def _require_known(self, token: int, file: TokenFile) -> None:
        """On the host, since a GPU's embedding would fail without a word of why."""
        if token >= self._vocab_size:
            raise UserError(
                f"{file.path} holds the token {token:,}, and the vocabulary has {self._vocab_size:,}. "
                "Give the size of its tokenizer as --vocab-size."
            )


def shuffled(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """What stands at each place in its key's order of range(count). It needs no table, so any count is cheap.

    A Feistel network permutes a power of four, and is repeated until it lands in range (Black and Rogaway, 2002).
    """
    half = ((count - 1).bit_length() + 1) // 2
    mask, values, waiting = 2**half - 1, places.astype(np.uint64), np.ones(len(places), bool)
    while waiting.any():
        left, right, key = values[waiting] >> half, values[waiting] & mask, keys[waiting]
        for turn in range(6):
            left, right = right, left ^ (random_bits(key + turn, right) & mask)
        values[waiting] = left << half | right
        waiting = values >= count
    return values.astype(np.int64)


@dataclass(frozen=True)
class TokenSampler(Sampler):
    """Its samples are tokens, which it deals in whole windows. It leaves none out, even if a rank then gets none."""

    window: int = 1

    @property
    def _smallest_batch(self) -> int:
        return 1

    def share(self, span: range) -> range:
        """Only its length means something."""
        return range(len(super().share(span[:: self.window])) * self.window)


class TrainingWindows:
    """Passes over the windows follow each other without end, and an epoch is the next `epoch_tokens` of them.

    Each pass has an order of its own, or without a `seed` the stored one. So there is no state to save.
    """

    def __init__(self, windows: Windows, epoch_tokens: int, batch_size: int, world: World, seed: int | None) -> None:
        length = windows.length
        self.sampler = TokenSampler(epoch_tokens, batch_size * length, world.rank, world.size, window=length)
        self._windows, self._world, self._seed = windows, world, seed

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        length, count, world = self._windows.length, self._windows.count, self._world
        for span in self.sampler.spans(start):
            places = (epoch * self.sampler.size + np.arange(span.start, span.stop, length)) // length
            # A rank that the last batch does not reach must still take the step. It repeats a window, at a weight of 0.
            passes, numbers = np.divmod(places[min(world.rank, len(places) - 1) :: world.size], count)
            if self._seed is not None:
                numbers = shuffled(numbers, count, random_bits(derive(self._seed, Stream.ORDER), passes))
            yield _on_device(self._windows.read(numbers), world.device)

    def close(self) -> None:
        pass


class EvaluationWindows:
    def __init__(self, windows: Windows, batch_size: int, world: World) -> None:
        windows.check_tokens()  # now, and not after an epoch
        self.sampler = Sampler(windows.count, batch_size, world.rank, world.size, train=False)
        self.windows, self._device = windows, world.device

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        for numbers in self.sampler.batches(epoch, start):
            yield _on_device(self.windows.read(numbers), self._device)

    def close(self) -> None:
        pass


def _on_device(rows: np.ndarray, device: torch.device) -> Batch:
    """The inputs and the targets, each contiguous, since a model may `view` them."""
    pair = torch.from_numpy(np.stack([rows[:, :-1].clip(min=0), rows[:, 1:]]))
    return (pair.pin_memory() if device.type == "cuda" else pair).to(device, non_blocking=True).unbind()
