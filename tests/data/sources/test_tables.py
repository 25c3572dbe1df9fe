"""Training labels from a table."""

import shutil
from pathlib import Path

import pytest

from common.base.errors import UserError
from tests.helpers import SAVED_FORMS
from tests.tars import files_under, opened, samples, write_tar

EXPECTED = [(b"train_images/1", 1), (b"train_images/2", 0), (b"train_images/3", 1)]


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.jpg").write_text(name)


@pytest.fixture
def kaggle(tmp_path):
    write_images(tmp_path / "data", *(f"{folder}_images/{n}" for folder in ("train", "test") for n in (1, 2, 3, 4)))
    return tmp_path / "data"


def with_table(root, text, *paths, **options):
    (root / "train.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return opened(*paths or [root], **{"val": False, "train_labels": root / "train.csv"} | options)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("id,breed\n3,dog\n1,dog\n2,cat\n", None),
        ("1.jpg dog\n2.jpg cat\n3.jpg dog\n3.jpg dog\n", None),
        ("dog;1.jpg\ncat;2.jpg\ndog;3.jpg\n", None),
        (",image_id,width,Label\n0,1.jpg,,dog\n1,2.jpg,7,cat\n2,3.jpg,7,dog\n", None),
        ("kind\tnote\tid\ndog\ta, b\t1\ncat\t\t2\ndog\t\t3\n", "kind"),
        (",0,1\n0,1.jpg,dog\n1,2.jpg,cat\n2,3.jpg,dog\n", None),
        ("# file,label\n1.0,dog\n#4,cat,\n2.0,cat\n003,dog\n", None),
        ("a,7,1.jpg,dog\nb,7,2.jpg,cat\nc,7,3.jpg,dog\n", "4"),
        ("/old/disk/train_images/1.jpg,dog\n./train_images/2.jpg,cat\ntrain_images\\3,dog\n", None),
    ],
)
def test_forms_of_a_table(kaggle, text, key):
    for save in SAVED_FORMS.values():
        classes, train, _ = with_table(kaggle, save(text), label_key=key)
        assert classes == ["cat", "dog"] and samples(train) == EXPECTED


def test_the_data_may_move_and_be_tarred(kaggle, tmp_path):
    text = "1,dog\n2,cat\n3,dog\n"
    fingerprint = with_table(kaggle, text).train.fingerprint()
    moved = shutil.move(kaggle, tmp_path / "moved")
    for path in (moved / "train_images", write_tar(moved / "all.tar", files_under(moved))):
        train = opened(path, val=False, train_labels=Path("train.csv")).train
        assert samples(train) == EXPECTED and train.fingerprint() == fingerprint


def test_numbers_sort_as_numbers_and_a_flat_folder_is_split_by_name(tmp_path):
    write_images(tmp_path, *map(str, range(120)))
    text = "".join(f"{number}.jpg,{number % 12}\n" for number in range(120))
    classes, train, val = with_table(tmp_path, text, val=True, split=0.2)
    assert classes == [*map(str, range(12))] and sorted(val.labels) == sorted([*range(12)] * 2)
    assert sorted(samples(train) + samples(val)) == sorted((b"%d" % number, number % 12) for number in range(120))
    assert samples(val) != samples(with_table(tmp_path, text, val=True, split=0.2, split_seed=1).val)
    fewer = with_table(tmp_path, text.partition("\n")[2], val=True, split=0.2).val
    assert len(set(samples(val)) - set(samples(fewer))) <= 1


def test_lists_of_paths(tmp_path):
    write_images(tmp_path, "b/1", "b/2", "a/1", "a/2", "c/1")
    (tmp_path / "val.txt").write_text("a/2.jpg\nb/2.jpg\n")
    classes, train, val = with_table(tmp_path, "b/1.jpg\na/1.jpg\n", val=True, labels_file=tmp_path / "val.txt")
    assert classes == ["a", "b"] and samples(train) + samples(val) == [
        (b"a/1", 0),
        (b"b/1", 1),
        (b"a/2", 0),
        (b"b/2", 1),
    ]
    (tmp_path / "val.txt").write_text("a/1.jpg 1\n")
    numbered = with_table(tmp_path, "b/1.jpg 0\na/2.jpg 1\n", val=True, labels_file=tmp_path / "val.txt")
    assert samples(numbered.val) == [(b"a/1", 1)]
    with pytest.raises(UserError, match="are training images too"):
        with_table(tmp_path, "b/1.jpg 0\na/1.jpg 1\n", val=True, labels_file=tmp_path / "val.txt")
    for row, words in (("1.jpg,x", "could be a/1.jpg, b/1.jpg"), ("c/2.jpg,x", "there is no image")):
        with pytest.raises(UserError, match=words):
            with_table(tmp_path, row)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("1,dog\n9,cat\n", {}, "line 2: there is no image '9'"),
        ("id,label\n1,dog\n2,\n", {}, "line 3: '' is no class"),
        ("1,dog\n2,cat\n1.jpg,cat\n", {}, "line 3: an earlier row"),
        ("id,weight\n1,0.5\n2,1.25\n", {}, "line 2: '1' has no class"),
        ("1,dog\n2,dog\n", {}, "one class only"),
        ("id,healthy,rust\n1,0,1\n2,1,0\n", {}, "several columns.*--label-key.*'healthy'"),
        ("id,kind\n1,dog\n2,cat\n", {"label_key": "breed"}, "no column 'breed'"),
        ("1,dog\n4,cat\n", {}, "line 2: '4' is only among the test images"),
        ("1,dog\n2,cat\n", {"val": True}, "--val-split 0.1"),
        ("", {}, "has no rows"),
        ("9,cat\n1,dog\n2,cat\n", {}, "line 1: there is no image '9'"),
        ("id,label\n1,dog\n2,NA\n", {}, "line 3: 'NA' is no class"),
        ("1,0\n2,#DIV/0!\n", {}, "line 2: .* is no class"),
        ("id,label\n" + "1,0\n2,1\n" * 5 + "3,about 1\n", {}, "line 12: 'about 1' is no number"),
        ("1,0.0e+00\n2,1.000e+00\n3,\N{FULLWIDTH DIGIT ONE}\n", {}, "would be two classes"),
        ("1,0\n2,1\n3,-1\n", {}, "line 3: '-1' is no class"),
        ("1.jpg 0 1 0 0 0\n2.jpg 1 0 0 0 0\n", {}, "0 and 1 for each class"),
        ("1,scab\n2,rust\n3,scab rust\n", {}, "line 3: .* several classes"),
        ("1,a b\n2,b a\n", {}, "several classes"),
        ("1,\"['a', 'b']\"\n2,['a']\n", {}, "several classes"),
        ("id,label\n1,a|b\n2,c\n", {}, "several classes"),
        ("id,label\n1,cat\n2,cat,dog\n3,dog\n", {}, "line 3 has 3 cells"),
        ("id,label,label2\n1,cat,\n2,dog,cat\n", {}, "several columns"),
        ('id,label,note\n1,cat,"a\n2,dog,b\n3,cat,c\n', {}, "line 2: a quotation mark"),
        ("1,Dog\n2,cat\n3,dog\n", {}, "'Dog' and 'dog'"),
        ("id,label,split\n1,dog,train\n2,cat,0\n", {}, "line 3: '0' in the column 'split'"),
        ("id,label,subset\n1,dog,tr\n2,cat,te\n", {}, "names no split"),
        ("id,label,is_valid\n1,dog,True\n2,cat,True\n3,cat,False\n", {}, "may mean sound"),
        ("id,label,set\n1,dog,test\n2,cat,test\n", {}, "marks no row as train"),
        ("train_images/1.jpg,dog\ntest_images/2.jpg,cat\n", {}, "add a column `split`"),
        ("a,b,label\n1,2,dog\n2,3,cat\n3,1,dog\n", {}, "several columns that name.*--file-key"),
        ("1,dog\n2,cat\n".encode("utf-16"), {}, "Save it as UTF-8"),
    ],
)
def test_tables_that_do_not_fit(kaggle, text, options, words):
    (kaggle / "train_images/4.jpg").unlink()
    with pytest.raises(UserError, match=words):
        with_table(kaggle, text, **options)


def test_a_flag_chooses_the_column_of_files(kaggle):
    assert samples(with_table(kaggle, "a,b,label\n2,1,dog\n3,2,cat\n1,3,dog\n", file_key="B").train) == EXPECTED


def test_a_column_of_splits_is_obeyed_and_the_rest_is_counted(tmp_path, caplog):
    caplog.set_level("INFO", "common")
    write_images(tmp_path, *"abcde")
    text = "name,label,part\na,0.0,Train\nb,1.0,train\nc,1.0,test\nd,0.0,val\ne,,test\n"
    classes, train, val = with_table(tmp_path, text, val=True)
    assert (classes, samples(train), samples(val)) == (["0", "1"], [(b"a", 0), (b"b", 1)], [(b"d", 0)])
    assert "Not used: 3 row(s) of other splits" in caplog.text


def test_a_column_of_splits_is_found_whatever_its_rhythm(tmp_path):
    write_images(tmp_path, *map(str, range(600)))
    text = "id,label,use\n" + "".join(f"{n},{n % 3},{'test' if n % 2 else 'train'}\n" for n in range(600))
    assert len(with_table(tmp_path, text).train.labels) == 300


def test_validation_rows_get_no_pixels_of_kaggles_test_images(kaggle):
    def val_of(*rows):
        text = "id,label,is_valid\n1,cat,0.0\n2,dog,0.0\n" + "".join(f"{row}\n" for row in rows)
        return [content for content, _ in samples(with_table(kaggle, text, val=True).val)]

    assert val_of("3,cat,1.0", "4,dog,1.0") == [b"train_images/3", b"train_images/4"]
    assert val_of("1,dog,1.0") == [b"test_images/1"]
    for rows in (["3,cat,1.0"], ["1,cat,1.0", "3,cat,1.0"]):
        with pytest.raises(UserError, match="may mean train_images/"):
            val_of(*rows)


def test_a_list_of_paths_at_two_depths_has_two_readings(tmp_path):
    write_images(tmp_path, "cat/day/1", "dog/night/2")
    with pytest.raises(UserError, match="Add a column of classes"):
        with_table(tmp_path, "cat/day/1.jpg\ndog/night/2.jpg\n")
