"""Folders of images as people have them."""

import io
import os
import shutil
import unicodedata
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from common.base.distributed import World
from common.base.errors import UserError
from common.data.image_data import LoaderOptions, Validation
from common.data.images import open_image_data
from common.data.pipeline.crops import Preprocessing, Stage
from common.data.pipeline.dali import DaliLoader
from common.data.pipeline.encoded import decode_with_pillow
from common.data.pipeline.feeder import BadFiles
from common.data.sources.folders import ImageFolder, hold_out
from common.data.sources.index import FolderIndex
from common.data.sources.layout import find_splits
from tests.data.pipeline.test_loaders import CPU, both_loaders, feeder_for, levels, picture
from tests.helpers import SAVED_FORMS, needs_dali
from tests.tars import open_val_folder

both_options = pytest.mark.parametrize("dali", [False, pytest.param(True, marks=needs_dali)])


@contextmanager
def opened(root, **options):
    with open_image_data([root], Preprocessing(16, 16), LoaderOptions(4, 0, **options), World(), 0) as data:
        yield data


def save(path, image=None, form="JPEG", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or picture(20, 20)).save(path, form, **options)


@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        ("Train VAL", "Train VAL"),
        ("training Validation test", "training Validation"),
        ("train test valid", "train valid"),
        ("train Test", "train Test"),
    ],
)
def test_names_of_the_splits(tmp_path, present, chosen):
    for name in present.split():
        (tmp_path / name).mkdir()
    assert [place.path.name for place in find_splits([tmp_path], Validation(), World())[:2]] == chosen.split()


@both_options
def test_names_links_and_clutter(tmp_path, dali, caplog):
    names = ["a b/IMG 1.JPG", "a b/deep/er/x.Png", "café/é.jpeg", "猫/写真.webp"]
    for split, spelling in (("train", "NFC"), ("Valid", "NFD")):
        for number, name in enumerate(names, 1):
            save(
                tmp_path / split / unicodedata.normalize(spelling, name),
                Image.new("L", (9 + (split == "train"),) * 2, 50 * number),
                "PNG",
            )
        for clutter in (".ipynb_checkpoints/x.jpg", "__MACOSX/a b/._x.jpg", "a b/._IMG 1.JPG", "a b/Thumbs.db"):
            (tmp_path / split / clutter).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / split / clutter).write_text("clutter")
        (tmp_path / split / "link").symlink_to(tmp_path / split / "猫")
    (tmp_path / "train/b empty").mkdir()
    with opened(tmp_path, dali=dali) as data:
        pixels, labels = levels(data.val.epoch(0))
        assert sorted(levels(data.train.epoch(0))[1]) in ([0, 0, 2, 3], [0, 0, 2, 4], [0, 0, 3, 4], [0, 2, 3, 4])
    assert data.classes == ["a b", "b empty", "café", "link", "猫"] and "keep their labels: b empty" in caplog.text
    assert (pixels[:, 0, 0, 0].tolist(), labels) == ([50, 100, 150, 200, 200], [0, 0, 2, 3, 4])


@both_loaders
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation_gives_what_a_viewer_shows(tmp_path, kind, train, form):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save(tmp_path / f"tagged/a/{orientation}.jpg", picture(60, 90), form, exif=exif, quality=95, subsampling=0)
        upright = ImageOps.exif_transpose(Image.open(tmp_path / f"tagged/a/{orientation}.jpg"))
        save(tmp_path / f"upright/a/{orientation}.jpg", upright, "BMP")
    results = []
    for name in ("tagged", "upright"):
        feeder = replace(feeder_for(tmp_path / name, 8, 28, train=train), draft=False)  # which a bitmap does not have
        with closing(
            kind(replace(feeder, preprocessing=replace(feeder.preprocessing, exif_rotate=True)), CPU, 0)
        ) as loader:
            results.append(levels(loader.epoch(0))[0])
    assert (results[0] - results[1]).abs().max() <= 2


def test_photos_on_their_side_are_turned_upright(tmp_path, caplog):
    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(3):
        save(tmp_path / f"train/{number}/x.jpg", exif=exif)
    with caplog.at_level("INFO", "common"), opened(tmp_path, val=False, detects_rotation=True) as data:
        assert "3 of 3 images" in caplog.text and data.preprocessing.exif_rotate


@pytest.fixture(scope="module")
def with_bad_files(tmp_path_factory):
    """Image n is in class n. Those from 10 on are bad."""
    root = tmp_path_factory.mktemp("bad")
    for number in range(18):
        save(root / f"{number:02}/x.jpg", picture(200, 200, number), "PNG" if number in (15, 16) else "JPEG")
    jpeg, png = (root / "00/x.jpg").read_bytes(), (root / "15/x.jpg").read_bytes()
    size_at = jpeg.index(b"\xff\xc0") + 5
    bad = [b"", jpeg[:100], jpeg[:-300], b"<html>", jpeg[:size_at] + b"\xf0\x00" * 2 + jpeg[size_at + 4 :]]
    for number, content in enumerate([*bad, png[:-300], png[:100] + bytes(2000) + png[2100:]], 10):
        (root / f"{number}/x.jpg").write_bytes(content)
    (root / "17/x.jpg").unlink()
    (root / "17/x.jpg").symlink_to("nowhere")
    return root


def tolerant(feeder):
    return replace(feeder, bad_files=BadFiles(feeder.sampler.size, max_share=0.5))


@both_loaders
def test_validation_leaves_bad_files_out_and_names_them(with_bad_files, kind, caplog):
    with closing(kind(tolerant(feeder_for(with_bad_files, 4, 28, train=False)), CPU, 1)) as loader:
        for _ in range(2):
            assert levels(loader.epoch(0))[1] == list(range(10))
            assert len(loader.bad_files.tally(World())) == 8
    assert all(caplog.text.count(f"{number}/x.jpg") == 1 for number in range(10, 18))


@both_loaders
def test_in_training_the_same_images_stand_in_whatever_the_batch(with_bad_files, kind):
    with closing(kind(tolerant(feeder_for(with_bad_files, 6, 28)), CPU, 0)) as loader:
        list(loader.epoch(0))  # what it learns here must not matter
        images, labels = levels(loader.epoch(1))
    good = [(label, sample) for label, sample in zip(labels, loader.sampler.order(1), strict=True) if sample < 10]
    assert max(labels) < 10 and all(label == sample for label, sample in good)
    with closing(kind(tolerant(feeder_for(with_bad_files, 3, 28, rank=1, world_size=2)), CPU, 0)) as loader:
        assert torch.equal(levels(loader.epoch(1))[0], images[1::2])


@both_loaders
def test_too_many_bad_files_end_the_run(with_bad_files, kind):
    with closing(kind(feeder_for(with_bad_files, 18, 28), CPU, 0)) as loader, pytest.raises(UserError) as error:
        list(loader.epoch(0))
    assert all(words in str(error.value) for words in ("8 of 18, over 5%", "x.jpg", "--max-bad-share"))


def test_a_disks_passing_error_is_not_passed_over(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/x.jpg").write_bytes(b"")
    feeder = feeder_for(tmp_path, train=False)

    class FailingDisk(ImageFolder):
        def read(self, sample):
            raise OSError(5, os.strerror(5))

    with pytest.raises(UserError, match=r"x\.jpg: Input/output error"):
        replace(feeder, folder=FailingDisk(tmp_path, feeder.folder.index)).read(0, np.array([0]))


LABELS = {
    "kaggle": "ImageId,PredictionString\nv_2,n01 1 2 3 4 n01 5 6 7 8\nv_1,n02 9 9 9 9\nv_3,n02 1 1 1 1\n",
    "names": "val/v_1.JPEG;n02\nval/v_2.JPEG;n01\nval/v_3.JPEG;n02\n",
    "positions": "v_1.JPEG 1\nv_2.JPEG 0\nv_3.JPEG 1\n",
    "pandas": ",file,label\n0,v_1.JPEG,n02\n1,v_2.JPEG,n01\n2,v_3.JPEG,n02\n",
    "class first": "label,file\nn02,v_1.JPEG\nn01,v_2.JPEG\nn02,v_3.JPEG\n",
    "quoted": '"file"\t"class"\n"v_1.JPEG"\t"n02"\n"v_2.JPEG"\t"n01"\n"v_3.JPEG"\t"n02"\n',
}


@pytest.fixture
def flat(tmp_path):
    for number in (1, 2, 3):
        save(tmp_path / f"ILSVRC/Data/CLS-LOC/val/v_{number}.JPEG")
    return tmp_path / "ILSVRC/Data/CLS-LOC/val"


@pytest.mark.parametrize("layout", LABELS)
def test_a_flat_folder_with_labels(tmp_path, flat, layout):
    for write in SAVED_FORMS.values():
        (tmp_path / "LOC_val_solution.csv").write_bytes(write(LABELS[layout]))
        folder = open_val_folder(flat, ["n01", "n02"])
        assert (folder.labels.tolist(), folder.path(2)) == ([1, 0, 1], flat / "v_3.JPEG")
    assert len(os.listdir(flat)) == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "--val-labels FILE: Kaggle's LOC_val_solution.csv"),
        ("v_1,n01\nv_2,n03\nv_3,n01", "line 2: 'n03' is not a class"),
        ("v_1,1\nv_2,2\nv_3,1", "line 2: '2' is not a class.*from 0 to 1"),
        ("v_9.JPEG,n01\nv_1.JPEG,n01", "line 1: there is no image"),
        ("490\n361\n171\n", "may be the IDs of ImageNet's devkit"),
        ("v_1,n01\nv_2,n01", r"no row for v_3\.JPEG"),
        ("file,n01,n02\nv_1,1,0\nv_2,0,1\nv_3,1,0", "several columns.*--label-key"),
        ("v_1 n01 toy\nv_2 n01\nv_3 n02", "line 1: 'n01 toy' is not a class"),
        ("v_1,n01\nv_1,n02", "line 2: an earlier row"),
    ],
)
def test_labels_that_do_not_fit(tmp_path, flat, text, words):
    (tmp_path / "rows.csv").write_text(text or "")
    with pytest.raises(UserError, match=words):
        open_val_folder(flat, ["n01", "n02"], text and tmp_path / "rows.csv")


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(lambda counts: max(counts) > 1),
    st.floats(0.01, 0.99),
    st.integers(0, 9),
)
def test_a_held_out_share_is_stratified_and_apart(counts, share, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    index = FolderIndex.of(list(map(str, counts)), labels, [b"c/%d" % sample for sample in range(len(labels))])
    train, val = hold_out(ImageFolder(None, index), share, seed)
    samples = [[int(part.index.name(sample)[2:]) for sample in range(len(part.labels))] for part in (train, val)]
    assert sorted(samples[0] + samples[1]) == list(range(len(labels)))
    assert (labels[samples[1]] == val.labels).all()
    for count, held in zip(counts, np.bincount(val.labels, minlength=len(counts)), strict=True):
        assert abs(held - share * count) < 1 and (0 < held < count if count > 1 else held == 0)


def test_the_split_depends_on_its_seed_and_takes_bare_class_folders(images):
    fingerprints = []
    for seed in (0, 0, 1):
        with opened(images / "train", validation=Validation(split=0.25, split_seed=seed)) as data:
            assert (data.train.sampler.size, data.val.sampler.size) == (480, 160)
            fingerprints.append(data.fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@both_options
def test_stages_equal_loaders_that_were_built_for_them(images, tmp_path, dali):
    for root in ("data", "data-sz/small"):
        for split in ("train", "val"):
            shutil.copytree(images / split, tmp_path / root / split, ignore=shutil.ignore_patterns("0[1-9]*"))
    shutil.copy(images / "train/hue0/000.jpg", tmp_path / "data-sz/small/train/hue0/more.jpg")
    stages = (Stage(1, 24, 27, 9, 0.5, "-sz/small"), Stage(3, 8))
    with opened(tmp_path / "data", dali=dali, stages=stages, last_epoch=3) as data:
        for epoch, root, size, preprocessing in (
            (0, "data", 4, Preprocessing(16, 16)),
            (2, "data-sz/small", 9, Preprocessing(24, 27, (0.5, 1))),
        ):
            data.begin_epoch(epoch)
            with open_image_data([tmp_path / root], preprocessing, LoaderOptions(size, 0, dali), World(), 0) as built:
                for name in ("train", "val"):
                    torch.testing.assert_close(
                        *(list(one.loaders[name].epoch(epoch)) for one in (data, built)), rtol=0, atol=0
                    )


@both_options
def test_hdf5_equals_the_same_images_in_folders(tmp_path, dali):
    h5py = pytest.importorskip("h5py")
    pixels = np.stack([picture(30, 40, number) for number in range(6)])
    (tmp_path / "packed").mkdir()
    with h5py.File(file := tmp_path / "packed/imagenet-shuffled.hdf5", "w") as content:
        for split in ("train", "val"):
            content[f"{split}_img"], content[f"{split}_labels"] = pixels, np.arange(6, dtype=np.int16) // 2
            for number, image in enumerate(pixels):
                save(tmp_path / f"{split}/{number // 2}/{split}{number}.png", Image.fromarray(image), "PNG")
    options = LoaderOptions(4, 2, dali)
    with (
        open_image_data([file.parent], Preprocessing(16, 16), options, World(), 0) as packed,
        opened(tmp_path, dali=dali) as plain,
    ):
        assert packed.classes == plain.classes
        for name in ("train", "val"):
            torch.testing.assert_close(*(list(one.loaders[name].epoch(1)) for one in (packed, plain)), rtol=0, atol=0)
    (cut := tmp_path / "cut.hdf5").write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(UserError, match=r"cut\.hdf5 is cut short"), opened(cut):
        pass


@both_loaders
def test_sixteen_bits_and_data_after_the_image(tmp_path, kind):
    save(tmp_path / "a/1.png", Image.fromarray(np.full((9, 9), 100 << 8, np.uint16)), "PNG")
    Image.new("L", (9, 9), 200).save(motion_photo := io.BytesIO(), "JPEG")
    (tmp_path / "a/2.jpg").write_bytes(motion_photo.getvalue() + b"a phone's video")
    with closing(kind(feeder_for(tmp_path, size=7, train=False), CPU, 0)) as loader:
        assert levels(loader.epoch(0))[0][:, 1, 3, 3].tolist() == [100, 200]


@pytest.mark.parametrize(
    ("classes", "names"), [(["oak", "oak leaf"], ["oak leaf", "oak", "oak"]), (["01", "02", "03"], "211")]
)
def test_class_names_with_spaces_or_zeros_in_front(flat, classes, names):
    (flat / "val_labels.txt").write_text("".join(f"v_{number}.JPEG {name}\n" for number, name in enumerate(names, 1)))
    assert open_val_folder(flat, classes).labels.tolist() == [1, 0, 0]


def test_a_class_named_train_and_images_outside_the_classes(tmp_path, caplog):
    for name in ("bus/1", "bus/2", "train/1", "train/2", "loose"):
        save(tmp_path / f"{name}.jpg")
    with opened(tmp_path, validation=Validation(split=0.5)) as data:
        assert data.classes == ["bus", "train"] and "no class folder, and are not used: loose.jpg" in caplog.text


def test_deep_grey_is_scaled_or_refused():
    assert decode_with_pillow(b"P5 1 1 65535 " + bytes([100, 0])).getpixel((0, 0)) == (100, 100, 100)
    for kind in (np.int32, np.float32):
        Image.fromarray(np.ones((2, 2), kind)).save(file := io.BytesIO(), "TIFF")
        with pytest.raises(ValueError, match="32 bits"):
            decode_with_pillow(file.getvalue())


@needs_dali
def test_a_files_fate_under_dali_does_not_depend_on_its_batch(with_bad_files, tmp_path):
    for name in ("00", "01", "02", "16"):
        shutil.copytree(with_bad_files / name, tmp_path / name)
    content = (tmp_path / "01/x.jpg").read_bytes()
    (tmp_path / "01/x.jpg").write_bytes(content[:-2] + b"\xff\xc4\x00\x03\xff" + content[-2:])  # decoders differ on it
    results = []
    for batch_size in (1, 4):
        with closing(DaliLoader(tolerant(feeder_for(tmp_path, batch_size, 28, train=False)), CPU, 1)) as loader:
            results.append(levels(loader.epoch(0)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
