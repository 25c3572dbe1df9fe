import json
import sys
import wave
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.base.distributed import World
from common.base.errors import UserError
from common.tasks.audio import (
    LABELS,
    Utterance,
    count_samples,
    output_frames,
    read_labels,
    read_utterances,
    read_wav,
    spectrogram,
)
from common.tasks.speech import SimilarLengthSampler, SpeechLoader
from common.tasks.synthetic import write_wav
from tests.helpers import SAVED_FORMS

CLEAN = "my clips/a.wav,my clips/a.txt\nb.wav,b.txt\n"
MANIFESTS = {
    "clean": CLEAN,
    "header": "AN4, a part\nwav_filename,transcript_filename\n" + CLEAN,
    "semicolons": "sep=;\nwav;text;\n" + CLEAN.replace(",", ";").replace("\n", ";\n;;\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "my clips/a.wav , my clips/a.txt \n# a note\n b.wav, b.txt\n",
    "quotes": '"my clips/a.wav","my clips/a.txt"\n"b.wav","b.txt"\n',
    "backslashes": CLEAN.replace("/", "\\"),
    "absolute": "{0}/my clips/a.wav,{0}/my clips/a.txt\n{0}/b.wav,{0}/b.txt\n",
}


def tone(rate=16_000, seconds=0.5):
    return 9000 * np.sin(2 * np.pi * 1000 * np.arange(int(rate * seconds)) / rate)


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "my clips").mkdir()
    for name, text in (("my clips/a", "IT'S ON\n"), ("b", "NO\n")):
        write_wav(tmp_path / f"{name}.wav", tone())
        (tmp_path / f"{name}.txt").write_text(text)
    (tmp_path / "an4_train_manifest.csv").write_text(CLEAN)
    return tmp_path


@pytest.mark.parametrize("layout", MANIFESTS)
def test_manifests_as_people_save_them(clips, layout):
    for save in SAVED_FORMS.values():
        (clips / "an4_train_manifest.csv").write_bytes(save(MANIFESTS[layout].format(clips)))
        (clips / "my clips/a.txt").write_bytes(save(" it\N{RIGHT SINGLE QUOTATION MARK}s  On\n"))
        expected = [(clips / "my clips/a.wav", "IT'S ON", 8000), (clips / "b.wav", "NO", 8000)]
        assert read_utterances(clips, "train", LABELS) == expected


def test_cmus_layout_and_own_labels(tmp_path):
    (tmp_path / "wav/x").mkdir(parents=True)
    (tmp_path / "etc").mkdir()
    for name in "ab":
        write_wav(tmp_path / f"wav/x/{name}.wav", tone())
    (tmp_path / "etc/an4_test.fileids").write_text("x/a\nx/b\n")
    (tmp_path / "etc/an4_test.transcription").write_text("N O (b)\n<s> ON </s> (a)\n")
    (tmp_path / "labels.json").write_text('["_", "n", "o", " "]')
    assert [utterance.text for utterance in read_utterances(tmp_path, "val", read_labels(tmp_path))] == ["on", "n o"]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("b.wav", None, r"b\.wav: No such file"),
        ("b.txt", None, r"b\.txt: No such file"),
        ("b.txt", b"NO 5", r"'5' in .*b\.txt is not among the labels"),
        ("b.txt", b"A" * 14, "14 characters are too many"),
        ("b.wav", b"NIST_1A\n   1024\n", r"b\.wav is no whole audio"),
        ("b.wav", 5000, r"b\.wav is no whole audio file \(it is cut short"),
        ("an4_train_manifest.csv", b"b.wav,b.txt\nb.wav\n", "expected the paths"),
    ],
)
def test_a_problem_is_reported_with_file_and_line(clips, file, content, words):
    old = (clips / file).read_bytes()
    (clips / file).unlink()
    if content:
        (clips / file).write_bytes(old[:content] if isinstance(content, int) else content)
    with pytest.raises(UserError, match=rf"an4_train_manifest\.csv, line 2: .*{words}"):
        read_utterances(clips, "train", LABELS)


@pytest.mark.parametrize(
    ("rate", "channels", "width"), [(16_000, 1, 1), (8000, 1, 2), (44_100, 2, 2), (48_000, 2, 3), (16_000, 1, 4)]
)
def test_other_wav_files_are_converted(tmp_path, rate, channels, width):
    signal = np.outer(tone(rate), [1.5, 0.5] if channels == 2 else [1]) * 256.0 ** (width - 2) + 128 * (width == 1)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(b"".join(round(value).to_bytes(width, "little", signed=width > 1) for value in signal.flat))
    assert count_samples(tmp_path / "a.wav") == 8000
    np.testing.assert_allclose(read_wav(tmp_path / "a.wav"), tone(), atol=129 if width == 1 else 2)


def test_the_spectrogram_equals_numpys():
    signal = np.random.RandomState(0).normal(0, 3000, 4000)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(signal, 160), 320)[::160]
    levels = np.log1p(np.abs(np.fft.rfft(frames * np.hamming(321)[:-1]))).T
    np.testing.assert_allclose(
        spectrogram(torch.tensor(signal).float()), (levels - levels.mean()) / levels.std(ddof=1), atol=1e-3
    )


def test_tempo_varies_keeps_the_pitch_and_leaves_room_for_the_transcript(clips):
    utterances = [Utterance(clips / "b.wav", text, 8000) for text in ("NO", "AB" * 13) for _ in range(30)]
    with closing(SpeechLoader(utterances, LABELS, 60, 1, World(), 0, train=True)) as loader:
        ((spectrograms, frames, _, characters),) = loader.epoch(0)
    assert 44 <= frames.min() < 47 and 56 < frames.max() <= 59
    assert (output_frames(frames) >= characters).all()
    assert (spectrograms[:, :, 10].argmax(dim=1) == 1000 // 50).all()


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=90), st.integers(1, 12), st.integers(0, 5))
def test_the_order_has_each_utterance_once(lengths, block, epoch):
    sampler = SimilarLengthSampler(len(lengths), 1, lengths=tuple(lengths), block=block)
    assert sorted(sampler.order(epoch)) == list(range(len(lengths)))


def test_batches_have_similar_lengths_and_change_with_the_epoch():
    lengths = np.random.RandomState(0).randint(100, 600, 403)
    sampler = SimilarLengthSampler(403, 4, lengths=tuple(lengths), block=4)
    batches = list(sampler.batches(0))
    assert sum(lengths[batch].max() * len(batch) for batch in batches) < 1.08 * lengths.sum()
    assert len({frozenset(batch) for batch in batches} & {frozenset(batch) for batch in sampler.batches(1)}) < 5


def test_another_batch_size_goes_on_with_the_utterances_not_yet_seen(clips):
    utterances = [Utterance(clips / "b.wav", letter, 8000 + 100 * number) for number, letter in enumerate(LABELS[2:22])]
    first, second = (SpeechLoader(utterances, LABELS, size, 1, World(), 0, train=True) for size in (4, 6))
    with closing(first), closing(second):
        before = list(first.epoch(0))[:2]
        second.load_state_dict(first.state_dict())
        seen = torch.cat([batch[2] for batch in (*before, *second.epoch(0, 8))])
    assert sorted(seen.flatten().tolist()) == list(range(2, 22))


@pytest.mark.parametrize("row", ["b.wav,", "b.flac,b.txt"])
def test_a_bad_first_row_is_not_taken_for_a_header(clips, row):
    (clips / "an4_train_manifest.csv").write_text(f"{row}\n{CLEAN}")
    with pytest.raises(UserError, match="line 1: "):
        read_utterances(clips, "train", LABELS)


@pytest.mark.parametrize("root", ["{}/my clips", "my clips"])
def test_a_json_manifest(clips, root):
    samples = [{"wav_path": f"{name}.wav", "transcript_path": f"{name}.txt"} for name in ("a", clips / "b")]
    (clips / "an4_val_manifest.json").write_text(json.dumps({"root_path": root.format(clips), "samples": samples}))
    assert read_utterances(clips, "val", LABELS) == read_utterances(clips, "train", LABELS)


json_keys = st.sampled_from(["root_path", "samples", "wav_path", "transcript_path"])
json_values = st.recursive(
    st.sampled_from([None, 1, "", "a.wav"]),
    lambda inner: st.lists(inner) | st.dictionaries(json_keys, inner),
    max_leaves=6,
)


@given(json_values, json_values, st.integers(0, 1))
def test_a_wrong_json_manifest_is_named(tmp_path_factory, samples, whole, cut):
    folder = tmp_path_factory.mktemp("speech")
    for content in ({"samples": samples}, whole):
        (folder / "an4_val_manifest.json").write_text(json.dumps(content)[cut:])
        with pytest.raises(UserError, match=r"an4_val_manifest\.json"):
            read_utterances(folder, "val", LABELS)


def test_empty_transcripts_are_counted_and_refused_if_there_are_no_others(clips, caplog):
    (clips / "b.txt").write_text(" \n")
    assert [utterance.text for utterance in read_utterances(clips, "train", LABELS)] == ["IT'S ON", ""]
    assert "1 of 2 transcripts" in caplog.text and "b.wav" in caplog.text
    (clips / "my clips/a.txt").write_text("")
    with pytest.raises(UserError, match=r"2 of 2 transcripts .* are empty"):
        read_utterances(clips, "train", LABELS)


@pytest.mark.parametrize(
    "kind", ["WAV FLOAT", "WAV DOUBLE", "WAV ULAW", "WAVEX PCM_24", "RF64 PCM_16", "FLAC PCM_16", "NIST PCM_16"]
)
def test_other_kinds_of_audio_are_read_through_soundfile(tmp_path, kind):
    container, subtype = kind.split()
    signal = np.outer(tone(48_000), [1.5, 0.5]) / 2**15
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", signal, 48_000, subtype, format=container)
    assert count_samples(tmp_path / "a.wav") == 8000
    np.testing.assert_allclose(read_wav(tmp_path / "a.wav"), tone(), atol=200 if subtype == "ULAW" else 2)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000], ids=["ffmpeg", "sox"])
def test_a_file_that_was_written_to_a_pipe(clips, monkeypatch, size):
    pytest.importorskip("soundfile")
    content = bytearray((clips / "b.wav").read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    (clips / "piped.wav").write_bytes(content)
    assert torch.equal(read_wav(clips / "piped.wav"), read_wav(clips / "b.wav"))
    monkeypatch.setitem(sys.modules, "soundfile", None)  # as if it were not installed
    with pytest.raises(UserError, match=r"piped\.wav .*pip install soundfile"):
        read_wav(clips / "piped.wav")


@pytest.mark.parametrize(
    ("scale", "size", "words"), [(2**-15, 5000, "cut short"), (1, None, "outside -1 to 1"), (np.nan, None, "NaN")]
)
def test_bad_floats_are_refused_before_training(tmp_path, scale, size, words):
    pytest.importorskip("soundfile").write(file := tmp_path / "a.wav", tone() * scale, 16_000, "FLOAT")
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(UserError, match=words):
        count_samples(file)
