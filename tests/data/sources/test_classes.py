"""What folders are taken to mean, in training and in check_data alike."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

from common.base.distributed import World
from common.base.errors import UserError
from common.base.seeding import Stream, derive, random_bits
from common.data.image_data import LoaderOptions, Validation
from common.data.pipeline.crops import Preprocessing
from common.data.resident import open_small_images
from common.data.sources.folders import ImageFolder, hold_out
from common.data.sources.index import FolderIndex
from common.data.sources.names import in_order
from common.data.sources.splits import open_splits
from tests.data.sources.test_messy_folders import opened, save
from tests.tars import files_under, write_tar
from tests.tools.test_check_data import check

HALF = Validation(split=0.5)


def fill(root, folders):
    for folder in folders.split():
        for number in range(2):
            save(root / folder / f"{number}.jpg", quality=50 + len(folder))


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        ("Pets/Cat Pets/Dog", "Pets (Cat, Dog), point --data there"),
        ("train/cat", "one class only, cat"),
        ("train/train train/test train/bus", "splits, not classes: test, train"),
        ("cat/train cat/test dog/train dog/test", "cat holds splits (test, train)"),
        ("fold1/cat fold1/dog fold2/cat fold2/dog", "may be classes or splits"),
        ("bus train/steam train/electric", "may be classes or splits"),
        ("Cat cat dog", "'Cat' and 'cat'"),
    ],
)
def test_folders_that_cannot_be_classes_are_refused(tmp_path, capsys, folders, words):
    fill(tmp_path, folders)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError) as error:
        open_splits([tmp_path], HALF, World())
    assert words in str(error.value)
    status, report, _ = check(capsys, tmp_path)
    assert status and words in report and "--val-split" not in report


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat seg_pred", "cat dog"),
        ("train/cat/day train/cat/night train/dog/day train/dog/night", "cat dog"),
        ("bus train", "bus train"),
        ("bullet_train car test_tube", "bullet_train car test_tube"),
        ("TrainSet/a TrainSet/b eval/a", "a b"),
        ("bullet_train freight_train", "bullet_train freight_train"),
        ("valid invalid", "invalid valid"),
        ("n01/images n02/images", "n01 n02"),
        ("A a", "A a"),
    ],
)
def test_folders_that_have_one_reading(tmp_path, capsys, folders, classes):
    fill(tmp_path, folders)
    assert open_splits([tmp_path], HALF, World()).classes == classes.split()
    assert not check(capsys, tmp_path)[0]


def test_paths_are_never_taken_against_their_names(tmp_path):
    fill(tmp_path, "train/a train/bb val/a val/bb test/a test/bb")
    train, val, test = (tmp_path / name for name in ("train", "val", "test"))
    assert [one.root for one in open_splits([test, train, val], Validation(), World())[1:]] == [train, val]
    for paths in ([test, train], [val, train], [test, val], [tmp_path / "other", train], [test, tmp_path / "trainval"]):
        with pytest.raises(UserError, match="against their names"):
            open_splits(paths, Validation(), World())
    for name in ("train_a", "train_b"):
        shutil.copytree(train, tmp_path / name)
    shutil.rmtree(train)
    with pytest.raises(UserError, match="could be the train split: train_a, train_b"):
        open_splits([tmp_path], Validation(), World())


@pytest.mark.parametrize("is_tarred", [False, True])
def test_any_picture_is_used_and_no_class_loses_its_own(tmp_path, is_tarred):
    def read(**how):
        tar = is_tarred and write_tar(tmp_path / "all.tar", sorted(files_under(data).items()))
        return open_splits([tar or data], Validation(**how), World())

    fill(data := tmp_path / "data", "train/a train/b val/a val/bb")
    (data / "val/bb").rename(data / "val/b")
    for name, form in {"x.jfif": "JPEG", "y.gif": "GIF", "z": "PNG"}.items():
        save(data / "train/b" / name, form=form)
    for name in ("val/a/7.heic", "val/a/0.heic", "val/a/notes.txt"):  # the second has been converted
        (data / name).write_text("no picture")
    assert (len(read().train.labels), read().val.left_out, len(read(as_released=True).train.labels)) == (7, 1, 4)
    (data / "train/c").mkdir()
    (data / "train/c/1.heic").write_text("no picture")
    with pytest.raises(UserError, match=r"'c' in .* 0 image.*1 file"):
        read()
    assert read(as_released=True).classes == ["a", "b", "c"]


@pytest.mark.parametrize("is_tarred", [False, True])
def test_thumbnails_are_no_images_and_a_score_shows_the_loose_ones_that_it_lacks(tmp_path, is_tarred):
    fill(data := tmp_path / "data", "train/a train/bb val/a val/bb train/a/@eaDir/0.jpg train/#recycle @eaDir/x")
    save(data / "val/unsorted.jpg")
    classes, train, val = open_splits(
        [write_tar(tmp_path / "all.tar", files_under(data)) if is_tarred else data], Validation(), World()
    )
    assert (classes, len(train.labels), len(val.labels), val.left_out) == (["a", "bb"], 4, 4, 1)


@pytest.mark.parametrize("is_named", [False, True])
def test_tiny_imagenet_as_it_is_shipped(tmp_path, is_named):
    fill(tmp_path, "train/n01/images train/n02/images val/images")
    (labels := tmp_path / "val/val_annotations.txt").write_text("0.jpg\tn02\t0\t3\t9\t9\n1.jpg\tn01\t0\t3\t9\t9\n")
    val = open_splits([tmp_path], Validation(labels if is_named else None), World()).val
    assert val.labels.tolist() == [1, 0] and val.path(0) == tmp_path / "val/images/0.jpg"


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize(("classes", "expected"), [(None, [0, 0, 1, 1]), (["dog", "ant", "cat"], [2, 2, 0, 0])])
def test_evaluation_needs_no_training_folder_and_labels_by_name(tmp_path, caplog, is_resident, classes, expected):
    fill(tmp_path, "val/cat val/dog")
    caplog.set_level(logging.INFO, "common")
    if is_resident:
        options = LoaderOptions(4, train=False, classes=classes, validation=Validation(by_position=True))
        data = open_small_images("cifar10", [tmp_path], Preprocessing(32, 32), options, World(), 0)
        ((_, labels),) = data.val.epoch(0)
    else:
        with opened(tmp_path, train=False, classes=classes) as data:
            ((_, labels),) = data.val.epoch(0)
    assert labels.tolist() == expected and data.classes == (classes or ["cat", "dog"])
    assert f"from label 0: {', '.join(data.classes)}." in caplog.text


@pytest.mark.parametrize(("folders", "validation"), [("val/cat", Validation()), ("cat", HALF)])
def test_a_runs_classes_allow_a_subset_but_no_stranger(tmp_path, folders, validation):
    fill(tmp_path, folders)
    assert set(open_splits([tmp_path], validation, World(), train=False, classes=["ant", "cat"]).val.labels) == {1}
    with pytest.raises(UserError, match=r"lacks: cat\. .* are ant, bee"):
        open_splits([tmp_path], validation, World(), train=False, classes=["ant", "bee"])
    with pytest.raises(UserError, match="one class only"):
        open_splits([tmp_path], validation, World(), train=False)


def test_numbers_that_sort_differently_as_text():
    as_text = sorted(map(str, range(12)))
    assert in_order(as_text, "number") == [*map(str, range(12))] and in_order(as_text, "text") == as_text
    with pytest.raises(UserError, match=r"0, 1, 10, 11, 2.*--class-order"):
        in_order(as_text, "ask")
    for classes in (["0", "1", "9"], ["02", "10"], ["10", "2", "cat"]):
        assert in_order(classes, "ask") == classes


def held_out(numbers, prefix="a", **options):
    names = [f"{prefix}/{number}.jpg".encode() for number in numbers]
    index = FolderIndex.of([prefix], np.zeros(len(names), np.int32), names)
    val = hold_out(ImageFolder(Path(), index), 0.2, 3, **options)[1]
    return {int(val.path(sample).stem) for sample in range(len(val.labels))}


def test_a_file_more_or_less_moves_at_most_one_other_across_the_split():
    whole = held_out(range(50))
    assert held_out(range(49, -1, -1), prefix="renamed") == whole
    for gone in range(50):
        assert len((held_out(set(range(50)) - {gone}) ^ whole) - {gone}) <= 1


def test_the_split_by_position_is_the_releases():
    first = np.argsort(random_bits(derive(3, Stream.SPLIT), np.arange(50)))[:10]
    assert held_out(range(50), by_position=True) == set(first.tolist()) != held_out(range(50))
