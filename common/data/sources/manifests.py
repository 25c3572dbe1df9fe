"""The utterances of AN4, or of any speech in its layouts: manifests, or CMU's etc/ and wav/."""

import json
import logging
import os
import re
import string
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from common.base.errors import UserError, first_few
from common.base.files import read_lines, read_text
from common.data.sources.audio import HOP, count_frames, count_samples, output_frames
from common.data.sources.tables import EXISTS, HAS_ENDING, IS_WHOLE, read_table

log = logging.getLogger(__name__)

LABELS = ["_", "'", *string.ascii_uppercase, " "]  # the first is CTC's blank
LAYOUT = """--data-dir takes a folder with an4_train_manifest.csv and an4_val_manifest.csv, whose rows are the paths
of a WAV file and of its transcript, with deepspeech.pytorch's an4_*_manifest.json, or with CMU's etc/ and wav/.
To try the script without data, add --test."""
_AUDIO = (".wav", ".wave", ".flac", ".sph", ".raw", ".mp3", ".ogg", ".opus", ".m4a")  # a row of these is no header
_CMU_LINE = re.compile(r"(.*?)\(([^()]+)\)")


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
