import shutil

import pytest

from common.tools import check_data
from tests.helpers import file_contents


def check(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        check_data.main(list(map(str, arguments)))
    return exit.value.code, *capsys.readouterr()


def test_sound_data(images, capsys):
    status, report, progress = check(capsys, images)
    assert not status and "No problems." in report and "decoded 640 of 640" in progress
    assert ["80", "10", "hue3"] in [line.split() for line in report.splitlines()]
    assert "640 images in 8 classes, 80 each" in report
    assert "--val-split" in check(capsys, images / "val")[1]


def test_every_problem_is_reported_and_nothing_changes(images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "val/hue7").rename(data / "val/Hue 7")
    (data / "train/empty").mkdir()
    shutil.copy(data / "train/hue0/000.jpg", data / "train/loose.jpg")
    (data / "train/hue0/IMG_1.HEIC").write_text("a phone's own format")
    for name in ("train/hue1/003.jpg", "val/hue2/004.jpg"):
        (data / name).write_bytes((data / name).read_bytes()[:-300])
    before = file_contents(tmp_path)
    status, report, _ = check(capsys, data)
    expected = (
        "lacks: Hue 7",
        "without images here: empty",
        "1 .heic",
        "hue1/003.jpg",
        "hue2/004.jpg",
        "5 problem(s).",
    )
    assert status and all(words in report for words in expected), report
    assert file_contents(tmp_path) == before


def test_a_missing_folder(tmp_path, capsys):
    missing = tmp_path / "nowhere"
    assert f"Found no training folder: {missing} does not exist" in check(capsys, missing)[0]
    assert f"{tmp_path / 'a/train'} does not exist" in check(capsys, tmp_path / "a/train", tmp_path / "a/val")[0]
