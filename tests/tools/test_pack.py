import io
import json
import os
import shutil
import signal
import sys
from functools import partial

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from common.base.errors import UserError
from common.tools import pack
from tests.helpers import events, file_contents, imagenet_flags, wait_for
from tests.tars import opened, samples, shard, write_tar
from tests.testbed.jobs import Job
from tests.tools.test_check_data import check


def run_pack(*arguments):
    pack.main([*map(str, arguments)])


def refusal(*arguments):
    with pytest.raises(SystemExit) as exit:
        run_pack(*arguments)
    return exit.value.code


@pytest.fixture(scope="module")
def packed(images, tmp_path_factory):
    before = file_contents(images)
    run_pack(images, out := tmp_path_factory.mktemp("packed"), "--shard-samples", 100, "-j", 2)
    assert file_contents(images) == before
    return out


def test_a_plain_pack_is_its_source(images, packed, tmp_path, capsys):
    run_pack(packed, tmp_path / "again")
    for splits in (opened(packed), opened(tmp_path / "again")):
        assert splits.classes == opened(images).classes
        assert [*map(samples, splits[1:])] == [*map(samples, opened(images)[1:])]
    status, report, _ = check(capsys, packed)
    assert not status and ["80", "10", "hue3"] in [line.split() for line in report.splitlines()]


def test_a_score_on_a_pack_shows_what_its_source_lacked(few_images, tmp_path, launch):
    source = shutil.copytree(few_images, tmp_path / "source")
    (source / "val/hue3/photo.heic").write_bytes(b"nothing that Pillow reads")
    run_pack(source, tmp_path / "pack", "-j", 1)
    run_pack(tmp_path / "pack", tmp_path / "again", "-j", 1)
    launch(*imagenet_flags(tmp_path / "again", tmp_path / "run", "--epochs", 1, "--iters", 1))
    assert events(tmp_path / "run", "val")[-1]["left_out"] == 1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_webdataset_reads_a_pack(images, packed):
    webdataset = pytest.importorskip("webdataset")
    split = json.loads((packed / "_info.json").read_text())["splits"]["train"]
    assert split.keys() == {"name", "num_samples", "filenames", "shard_lengths"}  # what timm asks for
    read = list(webdataset.WebDataset([str(packed / name) for name in split["filenames"]], shardshuffle=False))
    assert len({sample["cls"] for sample in read[:50]}) == 8
    read.sort(key=lambda sample: sample["__key__"])
    assert [(sample["jpg"], int(sample["cls"])) for sample in read] == samples(opened(images).train)


def stall_in_the_third_shard(_rank):
    picture = pack._picture

    def stalling(shard, content):
        if shard.file.name == "train-0002.tar":
            signal.pause()
        return picture(shard, content)

    pack._picture = stalling


def test_a_killed_pack_goes_on(images, packed, tmp_path):
    flags = [images, tmp_path, "--shard-samples", 100, "-j", 1]
    job = Job(run_pack, flags, prepare=stall_in_the_third_shard)
    wait_for((tmp_path / "train-0002.tar.tmp").exists, explain=lambda: job.output)
    job.processes[0].kill()  # the parent alone
    job.wait()
    with pytest.raises(UserError, match="is unfinished"):
        opened(tmp_path)
    assert "--short-side was unset" in refusal(*flags, "--short-side", 32)
    kept = (tmp_path / "train-0000.tar").stat().st_ino
    run_pack(*flags)
    assert file_contents(tmp_path) == file_contents(packed) and (tmp_path / "train-0000.tar").stat().st_ino == kept
    (tmp_path / "train-0003.tar").unlink()
    run_pack(*flags)
    assert file_contents(tmp_path) == file_contents(packed)


def test_no_stale_or_cut_shard_is_kept(few_images, tmp_path):
    data, flags = shutil.copytree(few_images, tmp_path / "data"), ["--shard-samples", 100, "--short-side", 16, "-j", 1]
    shutil.copy(data / "train/hue0/001.jpg", data / "train/hue0/000.jpg")
    (data / "val/hue0/000.jpg").write_text("no picture")
    run_pack(data, tmp_path / "pack", *flags)
    os.truncate(tmp_path / "pack/train-0002.tar", 3072)
    shutil.copytree(few_images, data, dirs_exist_ok=True)
    for out in ("pack", "anew"):
        run_pack(data, tmp_path / out, *flags)
    assert file_contents(tmp_path / "pack") == file_contents(tmp_path / "anew")


def test_ctrl_c_amid_a_fork_is_not_lost():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    reached = []
    with pytest.raises(KeyboardInterrupt), pack._interrupt_deferred():
        reached.append(signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, previous)
    assert reached


@pytest.mark.parametrize(("column", "marks"), [("split", ["train", "test"]), ("is_valid", [False, True])])
def test_parquet_in_a_configurations_folder_with_a_column_of_splits(tmp_path, column, marks):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    rows = [({"path": "", "bytes": b"%d" % n}, "ab"[n % 2], marks[n > 3]) for n in range(6)]
    (tmp_path / "set/plain").mkdir(parents=True)
    pandas.DataFrame(rows, columns=["img", "label", column]).to_parquet(tmp_path / "set/plain/all.parquet")
    run_pack(tmp_path / "set", tmp_path / "out", "-j", 1)
    classes, train, val = opened(tmp_path / "out")
    assert (classes, len(train.labels), samples(val)) == (["a", "b"], 4, [(b"4", 0), (b"5", 1)])
    (tmp_path / "set/plain/all.parquet").rename(tmp_path / "set/plain/train.parquet")
    held = [({"path": "", "bytes": b"9"}, "a")]
    pandas.DataFrame(held, columns=["img", "label"]).to_parquet(tmp_path / "set/plain/validation.parquet")
    run_pack(tmp_path / "set", tmp_path / "both", "-j", 1)
    _, train, val = opened(tmp_path / "both")
    assert (len(train.labels), samples(val)) == (4, [(b"9", 0)])


def test_refusals(images, packed, tmp_path):
    assert "never written to" in refusal(images, images / "train/packed")
    assert "other data" in refusal(images / "val", packed, "--shard-samples", 100)
    (tmp_path / "thesis.tex").touch()
    assert "holds other files: thesis.tex" in refusal(images, tmp_path)
    assert "Cannot write" in refusal(images, tmp_path / "thesis.tex/out")
    full = shutil.copytree(packed, tmp_path / "full")
    (full / "train-0001.tar").unlink()
    (full / "train-0001.tar.tmp").symlink_to("/dev/full")
    message = refusal(images, full, "--shard-samples", 100)
    assert "No space left" in message and "checkpoint" not in message


def encoded(size, format="JPEG", mode="RGB", turn=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = turn
    Image.linear_gradient("L").resize(size).convert(mode).save(file, format, exif=exif)
    return file.getvalue()


def test_shrinking(tmp_path, capsys):
    files = {
        "a/0.jpg": encoded((400, 250), turn=6),
        "a/1.png": encoded((50, 90), "PNG", "RGBA", turn=3),
        "a/2.jpg": encoded((99, 99), mode="CMYK"),
        "b/3.png": encoded((32, 500), "PNG"),
        "b/4.jpg": encoded((400, 250))[:-400],
    }
    members = {f"train/{name}": files[name] for name in files} | {f"val/{n[:2]}v{n[2:]}": files[n] for n in files}
    data = write_tar(tmp_path / "all.tar", members | {"val/a/first.jpg": encoded((9, 9))})
    run_pack(data, tmp_path / "small", "--short-side", 32)
    assert "all.tar/train/b/4.jpg" in capsys.readouterr().err
    _, train, val = opened(tmp_path / "small")
    originals = [*files.values()]
    assert [content for content, _ in samples(val)][1:] == originals and [train.read(3), train.read(4)] == originals[3:]
    for sample, size in enumerate([(32, 51), (32, 57), (32, 32)]):
        small, large = (Image.open(io.BytesIO(content)) for content in (train.read(sample), originals[sample]))
        assert small.format == "JPEG" and (small := ImageOps.exif_transpose(small)).size == size
        expected = ImageOps.exif_transpose(large).convert("RGB").resize(size)
        assert np.abs(np.asarray(small, int) - np.asarray(expected)).mean() < 3
    run_pack(data, tmp_path / "all", "--short-side", 32, "--resize-val", "--quality", 50)
    other = opened(tmp_path / "all", val=False)._replace(val=opened(tmp_path / "all", train=False).val)
    assert (
        other.val.read(1) == other.train.read(0) != train.read(0) and other.train.fingerprint() != train.fingerprint()
    )
    status, report, _ = check(capsys, tmp_path / "small")
    assert status and "train-0000.tar/4.jpg" in report


def test_sources_with_one_split(images, tmp_path, capsys):
    run_pack(images / "val", tmp_path / "held", "--val-split", 0.2)
    assert samples(opened(tmp_path / "held").val) == samples(opened(images / "val", split=0.2).val)
    run_pack(images / "val", tmp_path / "bare")
    assert "--val-split" in check(capsys, tmp_path / "bare")[1]
    run_pack(write_tar(tmp_path / "val.tar", shard([1, 0])), tmp_path / "val")
    assert samples(opened(tmp_path / "val", train=False).val) == [(b"0000", 1), (b"0001", 0)]
    (tmp_path / "list.txt").write_text("hue1/000.jpg\nhue0/001.jpg\n")
    run_pack(images / "val", tmp_path / "table", "--train-labels", tmp_path / "list.txt")
    assert opened(tmp_path / "table", val=False).classes == ["hue0", "hue1"]
    assert not check(capsys, images / "val", "--train-labels", tmp_path / "list.txt")[0]


def test_parquet_from_the_datasets_library(images, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    datasets = pytest.importorskip("datasets")
    classes, _, source = opened(images)
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=classes), name=datasets.Value("string")
    )
    rows = samples(source)

    def write(name, rows):
        columns = {"image": [{"bytes": content, "path": None} for content, _ in rows], "label": [n for _, n in rows]}
        table = datasets.Dataset.from_dict({**columns, "name": [f"x{n % 2}" for _, n in rows]}, features)
        table.to_parquet(tmp_path / f"hub/data/{name}.parquet", batch_size=7)

    write("train-00000-of-00002", rows[:30])
    write("train-00001-of-00002", [(b"", -1), *rows[30:]])
    write("validation-00000-of-00001", rows[::9])
    write("test-00000-of-00001", [(b"", -1)])
    hub, pack_hub = tmp_path / "hub", partial(refusal, tmp_path / "hub", tmp_path / "other")
    with pytest.raises(UserError, match=r"python -m common\.tools\.pack"):
        opened(hub)
    run_pack(hub, tmp_path / "out", "--shard-samples", 25)
    splits = opened(tmp_path / "out")
    assert splits.classes == classes and samples(splits.train) == rows and samples(splits.val) == rows[::9]
    run_pack(hub, tmp_path / "named", "--label-key", "name")
    assert opened(tmp_path / "named").classes == ["x0", "x1"]
    assert "one of image, label, name" in pack_hub("--label-key", "fine_label")
    (hub / "data/train-00001-of-00002.parquet").write_bytes(b"PAR1 cut short")
    assert "train-00001-of-00002.parquet is missing, cut short or damaged" in pack_hub()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in pack_hub()
