"""WAV files, and the spectrograms that DeepSpeech takes."""

import wave
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from common.base.errors import UserError

RATE = 16_000
WINDOW, HOP = 320, 160  # 20 ms and 10 ms
FULL_SCALE = 2**15  # in these units log1p compresses; from -1 to 1 it would be nearly linear
MAX_SECONDS = 600

Count = TypeVar("Count", int, torch.Tensor)


def output_frames(frames: Count) -> Count:
    """What DeepSpeech's first convolution leaves of them."""
    return (frames + 1) // 2


def count_samples(path: Path) -> int:
    """At RATE, from the header."""
    with _opened(path) as file:
        return _converted_length(file)


def read_wav(path: Path) -> torch.Tensor:
    """One channel at RATE, from PCM of 8 to 32 bits with any rate and channels."""
    with _opened(path) as file:
        width, length = file.getsampwidth(), _converted_length(file)
        frames = np.frombuffer(file.readframes(file.getnframes()), np.uint8).reshape(-1, file.getnchannels(), width)
    widened = np.zeros((*frames.shape[:2], 4), np.uint8)
    widened[..., 4 - width :] = frames ^ 0x80 if width == 1 else frames  # only 8 bits are unsigned
    signal = torch.from_numpy(widened.view("<i4")[..., 0].astype(np.float32).mean(axis=1) / 2**16)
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


def _converted_length(file: wave.Wave_read) -> int:
    return max(1, round(file.getnframes() * RATE / file.getframerate()))


@contextmanager
def _opened(path: Path) -> Iterator[wave.Wave_read]:
    try:
        with wave.open(str(path)) as file:
            if not 0 < file.getnframes() <= MAX_SECONDS * file.getframerate() or file.getsampwidth() > 4:
                raise wave.Error(f"it is empty, wider than 32 bits or longer than {MAX_SECONDS} s")
            file.setpos(file.getnframes() - 1)
            if len(file.readframes(1)) < file.getsampwidth() * file.getnchannels():
                raise wave.Error("it is cut short")
            file.rewind()
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (wave.Error, EOFError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{path} is no whole PCM WAV file ({str(error) or 'it is cut short'}). "
            "Convert it, as with: sox IN -r 16000 -c 1 -b 16 OUT.wav"
        ) from error
