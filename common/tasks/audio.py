"""Speech on the disk: the utterances that manifests or CMU's etc/ and wav/ list, and their spectrograms."""

import json
import logging
import os
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from common.base.errors import UserError, first_few, importing
from common.base.files import read_lines, read_text
from common.data.sources.tables import EXISTS, HAS_ENDING, IS_WHOLE, read_table

log = logging.getLogger(__name__)

RATE = 16_000
WINDOW, HOP = 320, 160  # 20 ms and 10 ms
FULL_SCALE = 2**15  # in these units log1p compresses; from -1 to 1 it would be nearly linear
MAX_SECONDS = 600
_UNKNOWN_SIZE = 2**30  # a program that writes to a pipe cannot know the size, and claims more bytes than this
_MAX_FLOAT = 8  # full scale is 1, which filters overshoot a little

Count = TypeVar("Count", int, torch.Tensor)
LABELS = ["_", "'", *string.ascii_uppercase, " "]  # the first is CTC's blank
LAYOUT = """--data-dir takes a folder with an4_train_manifest.csv and an4_val_manifest.csv, whose rows are the paths
of a WAV file and of its transcript, with deepspeech.pytorch's an4_*_manifest.json, or with CMU's etc/ and wav/.
To try the script without data, add --test."""
_AUDIO = (".wav", ".wave", ".flac", ".sph", ".raw", ".mp3", ".ogg", ".opus", ".m4a")  # a row of these is no header
_CMU_LINE = re.compile(r"(.*?)\(([^()]+)\)")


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


class Utterance(NamedTuple):
    wav: Path
    text: str
    samples: int

    def fits(self, hop: int = HOP) -> bool:
        """CTC needs a frame for each character, and a blank one between two that are equal."""
        needed = len(self.text) + sum(first == second for first, second in pairwise(self.text))
        return needed <= output_frames(count_frames(self.samples, hop))


def read_labels(root: Path) -> list[str]:
    if not os.path.isfile(file := root / "labels.json"):
        return LABELS
    try:
        labels = list(json.loads(read_text(file)))
        if len(set(labels)) == len(labels) > 1 and all(len(label) == 1 for label in labels[1:]):
            return labels
    except (ValueError, TypeError, RecursionError):
        pass
    raise UserError(f"""{file} is not a JSON list of distinct characters. Write it as ["_", "A", " "], blank first.""")


def read_utterances(root: Path, split: str, labels: list[str]) -> list[Utterance]:
    """Of the split `train` or `val`. Every file is checked now, not when training meets it."""
    manifest = root / f"an4_{split}_manifest.csv"
    cmu = [at / f"etc/an4_{'train' if split == 'train' else 'test'}.fileids" for at in (root, root / "an4")]
    source = next((path for path in (manifest, *cmu, manifest.with_suffix(".json")) if os.path.isfile(path)), None)
    if source is None:
        raise UserError(f"There is no {manifest.absolute()}.\n{LAYOUT}")
    utterances = []
    rows = {".csv": _manifest_rows, ".json": _json_rows, ".fileids": _cmu_rows}[source.suffix]
    for where, wav, transcript in rows(source):
        try:
            utterance = Utterance(wav, _spelled(transcript, labels), count_samples(wav))
            if not utterance.fits():
                raise UserError(
                    f"{len(utterance.text)} characters are too many for the audio of {wav}. Check the pair."
                )
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        utterances.append(utterance)
    if not utterances:
        raise UserError(f"{source} lists no utterance.\n{LAYOUT}")
    if silent := [utterance.wav for utterance in utterances if not utterance.text]:
        problem = f"{len(silent):,} of {len(utterances):,} transcripts in {source} are empty"
        if len(silent) == len(utterances):  # an error rate would have no words to count
            raise UserError(f"{problem}. Export them again.")
        log.warning(f"{problem}, and are taken as silence: those of {first_few(silent, 3)}.")
    return utterances


def _manifest_rows(manifest: Path) -> Iterator[tuple[str, Path, Path | str]]:
    def match(cell: str) -> int:
        if not cell.lower().endswith(_AUDIO):
            return 0
        return HAS_ENDING + (EXISTS + IS_WHOLE) * os.path.exists(_located(cell, manifest.parent))

    table = read_table(manifest, match)
    first = table.file_column(match) if table.rows else 0
    for row in table.rows:
        if len(cells := row.cells[first : first + 2]) < 2 or not all(cells):
            raise UserError(
                f"{table.where(row)}: expected the paths of a WAV file and of its transcript, in this order."
            )
        yield table.where(row), _located(cells[0], manifest.parent), _located(cells[1], manifest.parent)


def _json_rows(manifest: Path) -> Iterator[tuple[str, Path, Path | str]]:
    try:
        content = json.loads(read_text(manifest))
        root = _located(content.get("root_path", ""), manifest.parent)
        for number, sample in enumerate(content["samples"], 1):
            wav, transcript = (_located(sample[key], root) for key in ("wav_path", "transcript_path"))
            yield f"{manifest}, sample {number}", wav, transcript
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{manifest} is no manifest of deepspeech.pytorch ({type(error).__name__}: {error}). Write it as "
            '{"root_path": "DIR", "samples": [{"wav_path": "a.wav", "transcript_path": "a.txt"}]}.'
        ) from error


def _located(path: str, folder: Path) -> Path:
    return folder / os.path.expanduser(path.replace("\\", "/"))


def _cmu_rows(fileids: Path) -> Iterator[tuple[str, Path, Path | str]]:
    transcription, transcripts = fileids.with_suffix(".transcription"), {}
    for where, line in read_lines(transcription):
        if not (match := _CMU_LINE.fullmatch(line)):
            raise UserError(f"{where}: expected words and then a name in brackets, as in `YES (an251-fash-b)`.")
        transcripts[match[2].strip().lower()] = where, re.sub("</?s>", " ", match[1], flags=re.IGNORECASE)
    for where, name in read_lines(fileids):
        if Path(name).name.lower() not in transcripts:
            raise UserError(f"{where}: {transcription} has no line for {Path(name).name}. Add one.")
        where, text = transcripts[Path(name).name.lower()]
        yield where, fileids.parents[1] / "wav" / f"{name}.wav", text


def _spelled(transcript: Path | str, labels: list[str]) -> str:
    """In the letter case that the labels have, with single spaces and plain apostrophes."""
    text = " ".join((read_text(transcript) if isinstance(transcript, Path) else transcript).split())
    allowed, spelled = set(labels[1:]), []
    for character in text:
        forms = (character, character.swapcase(), character.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
        if (form := next((form for form in forms if form in allowed), None)) is None:
            inside = f" in {transcript}" if isinstance(transcript, Path) else ""
            raise UserError(
                f"{character!r}{inside} is not among the labels. Spell it out, or list it in a labels.json."
            )
        spelled.append(form)
    return "".join(spelled)
