"""WAV files, and the spectrograms that DeepSpeech takes."""

import re
import wave
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from common.base.errors import UserError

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
    """At RATE, from the header."""
    with _opened(path) as audio:
        return audio.converted_length


def read_wav(path: Path) -> torch.Tensor:
    """One channel at RATE and in 16-bit units, from any rate and channels."""
    with _opened(path) as audio:
        signal, length = torch.from_numpy(audio.read().mean(axis=1)), audio.converted_length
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


class _Audio(NamedTuple):
    frames: int
    rate: int
    read: Callable[[], np.ndarray]  # float32 in 16-bit units, by frame and channel

    @property
    def converted_length(self) -> int:
        return max(1, round(self.frames * RATE / self.rate))


@contextmanager
def _opened(path: Path) -> Iterator[_Audio]:
    try:
        with ExitStack() as stack:
            try:
                audio = _open_pcm(path, stack)
            except wave.Error as refusal:
                audio = _open_with_soundfile(path, stack, refusal)
            if not 0 < audio.frames <= MAX_SECONDS * audio.rate:
                raise ValueError(f"it is empty or longer than {MAX_SECONDS} s")
            yield audio
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (EOFError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{path} is no whole PCM WAV file ({str(error) or 'it is cut short'}). "
            "Convert it, as with: sox IN -r 16000 -c 1 -b 16 OUT.wav"
        ) from error


def _open_pcm(path: Path, stack: ExitStack) -> _Audio:
    file = stack.enter_context(wave.open(str(path)))  # noqa: SIM115
    channels, width, rate, frames, *_ = file.getparams()
    if width > 4 or not 0 < frames * channels * width < _UNKNOWN_SIZE:
        raise wave.Error("its header gives no length, or more than 32 bits")
    file.setpos(frames - 1)
    if len(file.readframes(1)) < width * channels:
        raise EOFError
    file.rewind()

    def read() -> np.ndarray:
        samples = np.frombuffer(file.readframes(frames), np.uint8).reshape(-1, channels, width)
        widened = np.zeros((*samples.shape[:2], 4), np.uint8)
        widened[..., 4 - width :] = samples ^ 0x80 if width == 1 else samples  # only 8 bits are unsigned
        return widened.view("<i4")[..., 0].astype(np.float32) / 2**16

    return _Audio(frames, rate, read)


def _open_with_soundfile(path: Path, stack: ExitStack, refusal: wave.Error) -> _Audio:
    try:
        import soundfile
    except (ImportError, OSError) as error:  # OSError: libsndfile is missing
        raise UserError(
            f"{path} is no plain PCM WAV file ({refusal}). For other kinds of audio, run: pip install soundfile"
        ) from error
    file = stack.enter_context(soundfile.SoundFile(path))
    # libsndfile reads what there is of a file that is cut short, and says so only in its log.
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
        raise EOFError
    if file.subtype in ("FLOAT", "DOUBLE"):
        if not all(np.abs(block).max() <= _MAX_FLOAT for block in file.blocks(2**16)):
            raise UserError(f"{path} has samples that are NaN or far outside -1 to 1. Scale them, and save it again.")
        file.seek(0)
    return _Audio(file.frames, file.samplerate, lambda: file.read(file.frames, "float32", always_2d=True) * FULL_SCALE)
