"""WAV files, and the spectrograms that DeepSpeech takes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from common.base.errors import UserError, importing

RATE = 16_000
WINDOW, HOP = 320, 160  # 20 ms and 10 ms
FULL_SCALE = 2**15  # in these units log1p compresses; from -1 to 1 it would be nearly linear
MAX_SECONDS = 600
_UNKNOWN_SIZE = 2**30  # a program that writes to a pipe cannot know the size, and claims more bytes than this
_MAX_FLOAT = 8  # full scale is 1, which filters overshoot a little

Count = TypeVar("Count", int, torch.Tensor)


def output_frames(frames: Count) -> Count:
    """What DeepSpeech's first convolution leaves of them."""
    return (frames + 1) // 2


def count_samples(path: Path) -> int:
    """At RATE, from the header. Only floats are read, to check them."""
    with _opened(path) as file:
        blocks = file.blocks(2**16) if file.subtype in ("FLOAT", "DOUBLE") else ()
        if not all(np.abs(block).max() <= _MAX_FLOAT for block in blocks):
            raise UserError(f"{path} has samples that are NaN or far outside -1 to 1. Scale them, and save it again.")
        return _converted_length(file)


def read_wav(path: Path) -> torch.Tensor:
    """One channel at RATE and in 16-bit units, from any rate and channels."""
    with _opened(path) as file:
        channels = file.read(file.frames, "float32", always_2d=True) * FULL_SCALE
        signal, length = torch.from_numpy(channels.mean(axis=1)), _converted_length(file)
    if len(signal) != length:
        signal = torch.fft.irfft(torch.fft.rfft(signal, norm="forward"), length, norm="forward")
    return signal


def count_frames(samples: int, hop: int = HOP) -> int:
    return 1 + samples // hop


def spectrogram(signal: torch.Tensor, hop: int = HOP, gain_db: float = 0.0) -> torch.Tensor:
    """By frequency and time, normalised. A longer `hop` raises the tempo and keeps the pitch."""
    signal = (signal * 10 ** (gain_db / 20)).clamp(-FULL_SCALE, FULL_SCALE)
    spectrum = torch.stft(
        signal, WINDOW, hop, window=torch.hamming_window(WINDOW), pad_mode="constant", return_complex=True
    )
    levels = spectrum.abs().log1p()
    return (levels - levels.mean()) / levels.std().clamp(min=1e-5)


def _converted_length(file: Any) -> int:
    return max(1, round(file.frames * RATE / file.samplerate))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with importing("soundfile", path):
        import soundfile
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            # libsndfile reads what there is of a file that is cut short, and says so only in its log.
            sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
                raise ValueError("it is cut short")
            if not 0 < file.frames <= MAX_SECONDS * file.samplerate:
                raise ValueError(f"it is empty or longer than {MAX_SECONDS} s")
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"{path} is no whole audio file ({getattr(error, 'error_string', error)}). "
            "Convert it, as with: sox IN -r 16000 -c 1 -b 16 OUT.wav"
        ) from error
