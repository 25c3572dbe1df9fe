"""What folders are taken to mean, in training and in check_data alike."""

import logging
from pathlib import Path

import numpy as np
import pytest

from common.base.distributed import World
from common.base.errors import UserError
from common.base.seeding import Stream, derive, random_bits
from common.data.image_data import LoaderOptions, Validation
from common.data.pipeline.crops import Preprocessing
from common.data.resident import open_small_images
from common.data.sources.classes import numbered_classes_warning
from common.data.sources.folders import ImageFolder, hold_out
from common.data.sources.index import FolderIndex
from common.data.sources.splits import open_splits
from tests.data.sources.test_messy_folders import opened, save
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
        ("train test", "splits, not classes: test, train"),
        ("Val/cat Val/dog Test/cat Test/dog", None),  # which check_data takes for data to evaluate on
    ],
)
def test_folders_that_cannot_be_classes_are_refused(tmp_path, capsys, folders, words):
    fill(tmp_path, folders)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError) as error:
        open_splits([tmp_path], HALF, World())
    assert (words or "splits, not classes") in str(error.value)
    status, report, _ = check(capsys, tmp_path)
    assert bool(status) == bool(words) and (words or "only --evaluate") in report and "--val-split" not in report


@pytest.mark.parametrize(
    ("folders", "is_suspect"),
    [
        ("seg_train seg_test", True),
        ("fold1/cat fold1/dog fold2/cat fold2/dog", True),
        ("bus train", False),
        ("valid invalid", False),
        ("n01/images n02/images", False),
    ],
)
def test_folders_that_look_like_splits_are_warned_of(tmp_path, capsys, caplog, folders, is_suspect):
    fill(tmp_path, folders)
    open_splits([tmp_path], HALF, World())
    assert ("look like splits" in caplog.text) == is_suspect
    assert check(capsys, tmp_path)[0] == is_suspect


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
    assert "0, 1, 10, 11, 2" in numbered_classes_warning(sorted(map(str, range(12))))
    assert not any(map(numbered_classes_warning, (["0", "1", "9"], ["02", "10"], ["10", "2", "cat"])))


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
