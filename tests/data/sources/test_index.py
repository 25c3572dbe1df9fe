import os
import shutil
import time

import pytest
from torchvision.datasets import ImageFolder

from common.data.sources import index
from common.data.sources.index import load_index
from tests.tars import open_val_folder


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listing(found):
    return [(os.fsdecode(found.name(sample)), int(found.labels[sample])) for sample in range(len(found))]


def test_same_samples_and_labels_as_torchvision(tmp_path):
    touch(tmp_path, "b/2.JPEG", "b/10.png", "b/notes.txt", "a b/x y.jpg", "a b/deep/z.webp", "猫/一.jpg", "loose.jpg")
    expected = [(os.path.relpath(path, tmp_path), label) for path, label in ImageFolder(tmp_path).samples]
    assert sorted(listing(load_index(tmp_path))) == sorted([*expected, ("loose.jpg", -1)])


def test_litter_and_loops_are_ignored_and_empty_classes_keep_their_label(tmp_path):
    touch(tmp_path, ".ipynb_checkpoints/1.jpg", "__MACOSX/b/1.jpg", "a/Thumbs.db", "b/._1.jpg", "b/1.jpg")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert listing(load_index(tmp_path)) == [("b/1.jpg", 1)]


def test_validation_takes_its_labels_from_the_training_classes(tmp_path):
    touch(tmp_path, "c/1.jpg", "a/1.jpg")
    assert listing(open_val_folder(tmp_path, ["a", "b", "c"]).index) == [("a/1.jpg", 0), ("c/1.jpg", 2)]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "_MIN_FILES_TO_CACHE", 0)
    monkeypatch.setattr(index, "_CLOCK_TICK_NS", 20_000_000)
    touch(tmp_path / "data", "a/1.jpg", "a/deep/2.jpg", "b/3.jpg")
    time.sleep(0.05)
    load_index(tmp_path / "data")
    return tmp_path / "data"


def test_a_second_launch_does_not_scan(cached, monkeypatch):
    monkeypatch.setattr(os, "scandir", None)
    assert listing(load_index(cached)) == [("a/1.jpg", 0), ("a/deep/2.jpg", 0), ("b/3.jpg", 1)]


@pytest.mark.parametrize(
    "change",
    [
        lambda root: touch(root, "a/deep/4.jpg"),
        lambda root: touch(root, "0/4.jpg"),
        lambda root: (root / "b/3.jpg").rename(root / "b/4.jpg"),
        lambda root: shutil.rmtree(root / "b"),
    ],
)
def test_the_cache_notices_changes(cached, change):
    before = load_index(cached).fingerprint()
    change(cached)
    assert load_index(cached).fingerprint() != before


def test_the_cache_remembers_what_was_passed_over(cached, monkeypatch):
    touch(cached, "a/1.gif")
    (cached / "b/link.jpg").symlink_to("nowhere")
    time.sleep(0.05)
    load_index(cached)
    monkeypatch.setattr(os, "scandir", None)
    assert (load_index(cached).ignored, load_index(cached).broken_links) == ({".gif": 1}, ["b/link.jpg"])


def test_a_damaged_or_unwritable_cache_only_costs_time(cached, monkeypatch, caplog):
    (cache,) = (cached.parent / "cache").rglob("*.npz")
    cache.write_bytes(cache.read_bytes()[:200])
    assert len(load_index(cached)) == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert len(load_index(cached)) == 3
    assert "Set XDG_CACHE_HOME" in caplog.text
