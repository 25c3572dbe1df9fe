"""Tar files give the bytes and labels of the files that went into them."""

import gzip
import io
import json
import logging
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import Feeder
from common.data.sampler import Sampler
from common.data.sources import index, tar_index
from common.data.sources.labels import DEVKIT, GROUND_TRUTH
from common.tools.predict import find_pictures
from tests.helpers import file_contents
from tests.tars import files_under, opened, samples, shard, tar_bytes, write_tar, write_tar_of_tars
from tests.testbed.jobs import Job

CLASSES = ["a", "a b", "a-b", "empty", "train", "猫"]  # as paths, the first three sort otherwise
LONG = f"{'d' * 99}/{'e' * 95}.JPEG"
FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


@pytest.fixture
def folder(tmp_path):
    for split in ("train", "val"):
        for name in CLASSES:
            (tmp_path / "data" / split / name).mkdir(parents=True)
            for file in ("1.jpg", "1/é.png", "1.2.jpg", LONG, "._1.jpg", "notes.txt") if name != "empty" else ():
                (path := tmp_path / "data" / split / name / file).parent.mkdir(exist_ok=True)
                path.write_text(f"{split} {name} {file}")
    return tmp_path / "data"


def assert_same(splits, expected):
    assert splits.classes == expected.classes
    for source, other in zip(splits[1:], expected[1:], strict=True):
        assert samples(source) == samples(other) and source.fingerprint() == other.fingerprint()


def error_of(*paths, **options):
    with pytest.raises(UserError) as caught:
        opened(*paths, **options)
    return str(caught.value)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("layout", ["tar of tars", "class tars", "folders", "split folders", "one tar"])
def test_a_layout_with_class_names_equals_its_folder(folder, tmp_path, layout, format):
    tars = tmp_path / "tars"
    for split in ("train", "val"):
        if layout == "tar of tars":
            write_tar_of_tars(tars / f"ILSVRC2012_img_{split}.tar", folder / split, format)
        elif layout == "class tars":
            for name in CLASSES:
                write_tar(tars / split / f"{name}.tar", files_under(folder / split / name), format)
        elif layout != "one tar":
            prefix = "./" if layout == "folders" else f"{split}/"
            write_tar(tars / f"{split}.tar", {f"{prefix}empty": None, **files_under(folder / split, prefix)}, format)
    if layout == "one tar":
        write_tar(tars / "photos.tar", {"set/train/empty": None, **files_under(folder, "set/")}, format)
    before = file_contents(tars)
    assert_same(opened(tars), opened(folder))
    assert_same(opened(tars, split=0.3), opened(folder, split=0.3))
    assert samples(opened(tars, train=False).val) == samples(opened(folder).val)
    assert file_contents(tars) == before


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("format", ["gnu", "posix", "ustar"])
def test_files_from_the_tar_program(folder, tmp_path, format):
    os.link(folder / "val/a/1.jpg", folder / "val/a/again.jpg")
    command = ["tar", "-C", folder, f"--format={format}", "-cf"]
    subprocess.run([*command, tmp_path / "all.tar", "--hard-dereference", "."], check=True)
    assert_same(opened(tmp_path / "all.tar"), opened(folder))
    subprocess.run([*command, tmp_path / "links.tar", "."], check=True)
    assert "--hard-dereference" in error_of(tmp_path / "links.tar")


@given(st.sets(st.lists(st.text("a.-é 0", min_size=1, max_size=2), min_size=1, max_size=3).map(tuple), min_size=1))
def test_names_sort_as_in_a_walk_of_folders(paths):
    paths = list(paths)
    names = index.FolderIndex.of([], np.zeros(len(paths)), ["/".join(path).encode() for path in paths])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tar_index, "_NAMES_AT_ONCE", 3)
        order, twins = tar_index._sorted_order(names)
    assert [paths[sample] for sample in order] == sorted(paths) and not twins


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("place", ["", "split folders"])
def test_webdataset_and_flat(tmp_path, format, place):
    prefix = f"{'d' * 100}/{'é' * 45}"
    write_tar(tmp_path / ("train" * bool(place)) / "set-train-01.tar", shard([11, 2], prefix), format)
    write_tar(tmp_path / ("train" * bool(place)) / "set-train-00.tar", shard([10, 0, 1], prefix), format)
    write_tar(tmp_path / ("validation" * bool(place)) / "set-validation-0.tar", shard([12]), format)
    write_tar(tmp_path / "set-test-0.tar", shard([99]))
    classes, train, val = opened(tmp_path)
    assert classes == [str(number) for number in range(13)] and samples(val) == [(b"0000", 12)]
    assert samples(train) == [
        (f"{prefix}000{key}".encode(), label) for key, label in zip("01201", [10, 0, 1, 11, 2], strict=True)
    ]
    assert opened(tmp_path, train=False).classes == classes
    flat = write_tar(tmp_path / "flat/x.tar", {f"{prefix}b.JPEG": "b", f"{prefix}a.JPEG": "a"}, format)
    (tmp_path / "flat/val_labels.csv").write_text(f"{'é' * 45}a,3\n{'é' * 45}b,1\n")
    assert samples(opened(tmp_path / "**/set-train*" if place else tmp_path / "set-train*", flat).val) == [
        (b"a", 3),
        (b"b", 1),
    ]


def test_what_makes_a_sample(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    members = {
        "__meta__": "", "README.md": "", "./a.b.jpg": "other", "./a.png": "mask", "./a.JPG": "a", "./a.cls": " 1\r\n",
        "._b.cls": "", "b.json": '{"label": 0, "fine": 2}', "b.webp": "b", "c.cls": "-1", "c.jpg": "c",
    }  # fmt: skip
    file = write_tar(tmp_path / "train.tar", members)
    assert samples(opened(file, val=False).train) == [(b"a", 1), (b"b", 0)]
    assert "1 sample(s)" in caplog.text and "left out" in caplog.text
    assert [content for content, _ in samples(find_pictures([file], []))] == [b"a", b"b", b"c"]


def write_info(folder, lengths, **more):
    split = {"name": "train", "filenames": [*lengths], "shard_lengths": [*lengths.values()]}
    split |= {"num_samples": sum(lengths.values()), "alt_label": more.pop("alt_label", "")}
    (folder / "_info.json").write_text(json.dumps({"splits": {"train": split}, **more}))


def test_json_labels_and_the_info_file(tmp_path):
    for name in ("x0.tar", "x1.tar", "train-unlisted.tar"):
        labels = {f"{key}.json": json.dumps({"label": key, "alt": key - 1, "k": str(2 - key)}) for key in range(3)}
        write_tar(tmp_path / name, sorted({**labels, **{f"{key}.jpg": "" for key in range(3)}}.items()))
    write_info(tmp_path, {"x0.tar": 3, "x1.tar": 3}, classes=["p", "q", "r", "s"])
    assert opened(tmp_path, val=False).train.labels.tolist() == [0, 1, 2] * 2
    assert opened(tmp_path, val=False).classes == ["p", "q", "r", "s"]
    write_info(tmp_path, {"x0.tar": 2, "x1.tar": 3}, alt_label="alt")
    assert opened(tmp_path, val=False).train.labels.tolist() == [0, 1] * 2
    assert "x0.tar has 3 samples" in error_of(tmp_path, val=False, label_key="k")
    assert opened(tmp_path / "x1.tar", val=False, label_key="k").train.labels.tolist() == [2, 1, 0]
    assert "no field 'kk'" in error_of(tmp_path, val=False, label_key="kk")
    (tmp_path / "x0.tar").unlink()
    assert "missing: " + str(tmp_path / "x0.tar") in error_of(tmp_path, val=False)
    assert len(opened(tmp_path / "x*.tar", val=False).train.labels) == 2
    write_info(tmp_path, {"x1.tar": 3}, classes=["p", "q"])
    assert "names only 2 classes" in error_of(tmp_path, val=False)
    (tmp_path / "_info.json").write_text('{"splits": ')
    assert "Cannot use" in error_of(tmp_path)


def test_validation_shards_alone_are_scored_with_a_models_classes(tmp_path):
    write_tar(tmp_path / "val-0.tar", shard([2, 10]))
    write_info(tmp_path, {"not-fetched.tar": 5})
    file = tmp_path / "val-0.tar"
    assert len(opened(file, train=False).classes) == 11
    assert opened(file, train=False, classes=["00", "10", "02"]).val.labels.tolist() == [2, 1]
    assert opened(file, train=False, classes=[*"abcdefghijk"]).val.labels.tolist() == [2, 10]
    assert "lacks: 2, 10" in error_of(file, train=False, classes=["a", "b"])


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("k.jpg", "")], "k has no .cls or .json"),
        ([("k.cls", "1"), ("k.a.jpg", ""), ("k.b.jpg", "")], "do not pair"),
        ([("k.1.jpg", ""), ("k.1.cls", "1"), ("k.2.jpg", "")], "has no .cls or .json"),
        ([("k.cls", "1"), ("k.jpg", ""), ("k.JPG", "")], "k has two .jpg"),
        ([("k.cls", "1000001"), ("k.jpg", "")], "up to 1,000,000"),
        ([("k.cls", "cat"), ("k.jpg", "")], "'cat', which is no whole number"),
        ([("k.json", '{"label": true}'), ("k.jpg", "")], "no whole number"),
        ([("k.json", "[1"), ("k.jpg", "")], "no JSON object"),
        ([("k.cls", "1"), ("j.cls", "1"), ("k.jpg", ""), ("j.jpg", "")], "--sort=name"),
    ],
)
def test_a_bad_sample_is_named_with_its_shard(tmp_path, members, words):
    write_tar(tmp_path / "train-0.tar", shard([0, 1]))
    write_tar(tmp_path / "train-1.tar", members)
    message = error_of(tmp_path, val=False)
    assert "train-1.tar: the sample" in message and words in message
    assert find_pictures([tmp_path], ["0", "1"]).truth.max() == -1  # they can be labelled all the same


def test_an_offset_past_4_gib(tmp_path):
    with (tmp_path / "train.tar").open("wb") as file:
        header = tarfile.TarInfo("hole.bin")
        header.size = 2**32 + 512
        file.write(header.tobuf())
        file.seek(header.size, os.SEEK_CUR)
        file.write(tar_bytes(shard([0, 1])))
    assert samples(opened(tmp_path, val=False).train) == [(b"0000", 0), (b"0001", 1)]


def test_which_paths_are_which_split(folder, tmp_path):
    train = [write_tar(tmp_path / f"s/train-{number:02}.tar", shard([0, 1], f"{number}-")) for number in range(3)]
    val = write_tar(tmp_path / "s/val-00.tar", shard([1]))
    pattern = tmp_path / "s/train-{00..02}.tar"
    for paths in ([pattern, val], [val, *train[::-1]], [f"{pattern}::{val}"], [tmp_path / "s/*"]):
        assert_same(opened(*map(type(val), paths)), opened(tmp_path / "s"))
    assert len(opened(*train[:2], val=False).train.labels) == 4
    assert "--val-split" in error_of(*train[:2])
    held_out = opened(*train, split=0.4)
    assert sorted(samples(held_out.train) + samples(held_out.val)) == sorted(samples(opened(tmp_path / "s").train))
    assert "train-03.tar" in error_of(tmp_path / "s/train-{00..03}.tar", val)
    train[1].unlink()
    for paths in ([tmp_path / "s"], [tmp_path / "s/train-*", val], [train[0], train[2], val]):
        assert "s: train-01. Fetch" in error_of(*paths)
    assert len(opened(tmp_path / "s/train-{00,02}.tar", val).train.labels) == 4
    assert "against their names" in error_of(val, train[0])
    a, b = (
        write_tar_of_tars(tmp_path / "a.tar", folder / "train"),
        write_tar_of_tars(tmp_path / "b.tar", folder / "val"),
    )
    for paths in ([a, b], [a, folder / "val"], [folder / "train", b]):
        assert_same(opened(*paths), opened(folder))
    assert samples(opened(b, train=False).val) == samples(opened(folder).val)


def test_extracted_images_win_over_tar_files_beside_them(folder):
    expected = samples(opened(folder).train)
    for name in ("train.tar", "train/a.tar", "val.tar.gz"):
        (folder / name).write_text("never read")
    assert samples(opened(folder).train) == samples(opened(folder / "train", folder / "val").train) == expected
    (folder / "val/backup_train.tar").write_text("never read")
    shutil.rmtree(folder / "val/train")
    assert opened(folder / "val", split=0.3).train


def test_what_cannot_be_meant(tmp_path):
    images = {"1.jpg": "", "2.jpg": ""}
    assert "--train-labels" in error_of(write_tar(tmp_path / "flat/train.tar", images), val=False)
    for number in range(2):  # shards, not a class each
        write_tar(tmp_path / f"bare/shard-00{number}.tar", {f"{number}.jpg": ""})
        write_tar(tmp_path / f"captions/0000{number}.tar", {f"{number}.jpg": "", f"{number}.txt": "a cat"})
    assert "--label-key" in error_of(tmp_path / "bare", val=False) + error_of(tmp_path / "captions", val=False)
    assert "one class only" in error_of(write_tar(tmp_path / "one/train.tar", shard([3, 3])), val=False)
    assert "Found no images" in error_of(write_tar(tmp_path / "none/train.tar", {"a/1.heic": ""}), val=False)
    for name in ("img_train.tar", "img_train_t3.tar"):
        write_tar(tmp_path / "twice" / name, {"a/1.jpg": "", "b/1.jpg": ""})
    assert "may be of several" in error_of(tmp_path / "twice", val=False)
    assert "and again in" in error_of(tmp_path / "twice/{img_train,img_train_t3}.tar", val=False)
    assert len(find_pictures([tmp_path / "twice/{img_train,img_train_t3}.tar"], []).truth) == 4


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("train-0-of-3 train-1-of-3", "train-2"),
        ("train-1-of-3 train-2-of-3 train-3-of-3", None),
        ("train-0-of-1-5d1f train-0-of-2 train-1-of-2", "two exports"),
        ("00000 00001 00003", "00002"),
        ("train0 train2", "train1"),
        ("train-2 train-3", "train-0, train-1"),
        ("train-0 train-1000 train-2000", None),
        ("train-20240101 train-20240307", None),
        ("train-0 train_extra-0", "may be of several"),
        ("en/train-0 de/train-0", "several sets"),
    ],
)
def test_a_set_of_shards_is_whole_and_one(tmp_path, names, words):
    for name in names.split():
        write_tar(tmp_path / f"{name}.tar", shard([0, 1]))
    if words:
        assert words in error_of(tmp_path, val=False)
    else:
        assert len(opened(tmp_path, val=False).train.labels) == 2 * len(names.split())


def test_an_unfinished_download_is_a_missing_shard(tmp_path):
    for name in ("train-0.tar", "train-1.tar.part"):
        write_tar(tmp_path / name, shard([0, 1]))
    assert "unfinished download" in error_of(tmp_path, val=False)


def test_folders_in_keys_that_may_be_splits_or_classes_are_refused(tmp_path):
    joined = write_tar(tmp_path / "a.tar", shard([0, 1], "s/train/") | shard([0, 1], "s/test/"))
    assert "several splits" in error_of(joined, split=0.5)
    for names, field, words in ((("cat", "dog"), "label", "give different classes"), (("b00", "b01"), "kind", "parts")):
        members = dict.fromkeys(names)
        for name in (f"{folder}/{number}" for folder in names for number in range(2)):
            members |= {f"{name}.jpg": "", f"{name}.json": json.dumps({field: int(name[-1])})}
        assert words in error_of(file := write_tar(tmp_path / f"{field}.tar", members), val=False)
        assert opened(file, val=False, label_key=field).train.labels.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["0000{}", "shard-{}", "part{}", "{}"])
def test_numbered_shards_are_never_classes(tmp_path, name):
    for number in range(2):
        write_tar(tmp_path / f"{name.format(number)}.tar", {f"{number}.jpg": ""})
    assert "not in class folders" in error_of(tmp_path, val=False)


def test_a_shard_that_is_written_again_stops_its_readers(tmp_path):
    file = write_tar(tmp_path / "train.tar", shard([0, 1]))
    os.utime(file, (0, 0))
    source, unopened = opened(file, val=False).train, opened(file, val=False).train
    assert source.read(0) == b"0000"
    write_tar(file, shard([1, 0]))
    for one in (source, unopened):
        with pytest.raises(OSError, match="has changed"):
            one.read(0)


DAMAGE = {  # a sample takes four blocks of 512 bytes
    "cut in a header": lambda tar: tar[: 2048 + 100],
    "cut in data": lambda tar: tar[: 2048 + 1536 + 2],
    "cut between members": lambda tar: tar[:4096],
    "empty": lambda _: b"",
    "damaged header": lambda tar: tar[:2050] + b"?" + tar[2051:],
    "a hole": lambda tar: tar[:2048] + bytes(2048) + tar[4096:],
    "only reserved": lambda tar: tar[:2048] + bytes(2**23),
    "no tar": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("is_inner", [False, True])
def test_a_damaged_shard_is_named(tmp_path, damage, is_inner):
    sound = tar_bytes(shard([0, 1, 2]), tarfile.USTAR_FORMAT)
    files = {"train-0.tar": sound, "train-1.tar": DAMAGE[damage](sound), "train-2.tar": sound}
    if is_inner:
        write_tar(tmp_path / "train.tar", files)
    for name, content in () if is_inner else files.items():
        (tmp_path / name).write_bytes(content)
    message = error_of(tmp_path, val=False)
    assert ("train-1.tar is compressed" if damage == "gzip" else "train-1.tar is cut short or damaged") in message


def test_other_archives_count_only_as_shards(tmp_path):
    sound = write_tar(tmp_path / "train-0.tar", shard([0, 1])).read_bytes()
    for name in ("train-0.tar.gz", "bbox_train_v2.tar.gz"):
        (tmp_path / name).write_bytes(gzip.compress(sound))
    assert len(opened(tmp_path, val=False).train.labels) == 2
    assert "gunzip" in error_of(tmp_path / "train-0.tar.gz", val=False)
    (tmp_path / "train-1.tar.gz").write_bytes(gzip.compress(sound))
    assert "train-1.tar.gz is compressed" in error_of(tmp_path, val=False)


@pytest.mark.parametrize("was_open", [False, True])
def test_a_shard_that_shrinks_or_vanishes_is_no_bad_image(images, tmp_path, was_open):
    file = write_tar_of_tars(tmp_path / "train.tar", images / "val")
    source = opened(file, val=False).train
    feeder = Feeder(source, Sampler(80, 80), Preprocessing(32))
    if was_open:
        assert not feeder.read(0, np.arange(80)).bad
        assert samples(pickle.loads(pickle.dumps(source))) == samples(source)
        os.truncate(file, 5000)
    else:
        file.unlink()
    with pytest.raises(UserError, match=r"Cannot read the image .*train\.tar/hue0/000\.jpg"):
        feeder.read(0, np.arange(80))


def read_with_few_descriptors(folder, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    source = opened(folder, val=False).train
    for _ in range(2):
        assert [content for content, _ in samples(source)] == [b"%04d0000" % number for number in range(1100)]
    assert (len(os.listdir("/proc/self/fd")) > 1100) == (hard > 256)


def test_more_shards_than_open_files(tmp_path):
    for number in range(1100):
        write_tar(tmp_path / f"train-{number:04}.tar", shard([number % 2], f"{number:04}"), tarfile.USTAR_FORMAT)
    Job(read_with_few_descriptors, [tmp_path, 256]).succeed()
    if (hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) >= 2048:
        Job(read_with_few_descriptors, [tmp_path, hard]).succeed()


def test_a_second_launch_reads_no_header(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_CLOCK_TICK_NS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_tar_of_tars(tmp_path / "tars/train.tar", folder / "train")
    write_tar_of_tars(tmp_path / "tars/val.tar", folder / "val")
    first = opened(tmp_path / "tars")
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "open", None)
        assert_same(opened(tmp_path / "tars"), first)
    (folder / "val/a/1.jpg").rename(folder / "val/a/2.jpg")
    write_tar_of_tars(tmp_path / "tars/val.tar", folder / "val")
    assert_same(opened(tmp_path / "tars"), opened(folder))
    for cache in (tmp_path / "cache").rglob("*.npz"):
        cache.write_bytes(cache.read_bytes()[:200])
    assert_same(opened(tmp_path / "tars"), opened(folder))


@pytest.fixture
def imagenet(tmp_path):
    """Three classes, and validation images whose content is their class."""
    write_tar(
        tmp_path / "ILSVRC2012_img_train.tar", {f"n0{n}.tar": tar_bytes({f"n0{n}_1.JPEG": ""}) for n in (2, 1, 3)}
    )
    val = {f"ILSVRC2012_val_{number}.JPEG": name for number, name in ((3, "n03"), (1, "n02"), (4, "n01"), (2, "n01"))}
    write_tar(tmp_path / "ILSVRC2012_img_val.tar", val)
    return tmp_path


IMAGENET_VAL = [(b"n02", 1), (b"n01", 0), (b"n03", 2), (b"n01", 0)]


def test_one_class_a_line(imagenet):
    assert "--val-labels" in error_of(imagenet)
    for text in ("n02\nn01\nn03\nn01\n", "1\n0\n2\n0"):
        (imagenet / "labels.txt").write_text(text)
        assert samples(opened(imagenet, labels_file=imagenet / "labels.txt").val) == IMAGENET_VAL
    for text, words in (("n02\nn01", "has 2 lines"), ("1\n2\n1\n2", "devkit")):
        (imagenet / "labels.txt").write_text(text)
        assert words in error_of(imagenet, labels_file=imagenet / "labels.txt")


def test_the_devkit(imagenet, monkeypatch):
    savemat = pytest.importorskip("scipy.io").savemat
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    rows = [(1, "n03", "c", "", 0), (2, "n01", "a", "", 0), (3, "n02", "b", "", 0), (4, "n00", "all", "", 3)]
    savemat(meta := io.BytesIO(), {"synsets": np.array(rows, fields)[:, None]})
    (text := imagenet / GROUND_TRUTH).write_text("3\n2\n1\n2\n")
    assert "not positions" in error_of(imagenet, labels_file=text)
    members = {f"kit/data/{GROUND_TRUTH}": text.read_text(), "kit/data/meta.mat": meta.getvalue()}
    (imagenet / DEVKIT).write_bytes(gzip.compress(tar_bytes(members)))
    for labels_file in (None, text, imagenet / DEVKIT):
        assert samples(opened(imagenet, labels_file=labels_file).val) == IMAGENET_VAL
    assert samples(opened(imagenet / "ILSVRC2012_img_val.tar", train=False).val) == IMAGENET_VAL
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    assert "pip install scipy" in error_of(imagenet)
    os.truncate(imagenet / DEVKIT, 100)
    assert "Cannot read the devkit" in error_of(imagenet)


def test_shards_from_the_webdataset_writer(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(str(tmp_path / "set-train-%04d.tar"), maxcount=5, verbose=0) as writer:
        for number in range(12):
            sample = {"jpg": b"%d" % number, "cls": number, "json": {"parity": number % 2}, "txt": "a caption"}
            writer.write({"__key__": f"n0/é{number}", **sample})
    assert samples(opened(tmp_path, val=False).train) == [(b"%d" % number, number) for number in range(12)]
    assert opened(tmp_path, val=False, label_key="parity").train.labels.tolist() == [0, 1] * 6
