import gzip
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import functional

from common.base.distributed import World
from common.base.errors import UserError
from common.data import resident
from common.data.image_data import LoaderOptions, Validation
from common.data.pipeline.crops import Preprocessing
from common.data.resident import (
    CIFAR_STATISTICS,
    MNIST_STATISTICS,
    LabelledImages,
    ResidentImages,
    open_small_images,
    read_cifar,
    read_mnist,
)
from common.data.sampler import Sampler
from common.tasks.synthetic import write_cifar, write_mnist

CIFAR_PREPROCESSING = Preprocessing(32, 32, mean=CIFAR_STATISTICS[0], std=CIFAR_STATISTICS[1])


def whole_epoch(loader, *position):
    return [torch.cat(parts) for parts in zip(*loader.epoch(*position), strict=True)]


def test_mnist_equals_torchvisions_packed_or_not(tmp_path):
    write_mnist(tmp_path)
    (raw := tmp_path / "other/MNIST/raw").mkdir(parents=True)
    for file in tmp_path.glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    theirs = datasets.MNIST(tmp_path / "other", train=False)
    expected = torch.stack([functional.to_tensor(functional.resize(image, [32])) for image, _ in theirs])
    for root in (tmp_path, tmp_path / "other"):
        preprocessing = Preprocessing(32, 32, mean=MNIST_STATISTICS[0], std=MNIST_STATISTICS[1])
        images, labels = whole_epoch(
            open_small_images("mnist", [root], preprocessing, LoaderOptions(64), World(), 0).val, 0
        )
        assert torch.equal(labels, theirs.targets)
        torch.testing.assert_close(images * 0.3081 + 0.1307, expected, rtol=0, atol=1.01 / 255)


@pytest.mark.parametrize(
    "damage",
    [
        lambda packed: packed[:-20],
        lambda packed: gzip.decompress(packed)[:-1],
        lambda packed: gzip.decompress(packed) + b"\0",
        lambda packed: b"\0\0\x08\x03" + b"\xff" * 12,
        lambda packed: b"<html>",
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, damage):
    write_mnist(tmp_path)
    file = tmp_path / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=r"t10k-images-idx3-ubyte\.gz is missing, cut short or damaged"):
        read_mnist(tmp_path, World())


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_equals_torchvisions(tmp_path, monkeypatch, name, protocol):
    write_cifar(name, tmp_path)
    for file in tmp_path.glob("*/*"):
        file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes()), protocol))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)  # it knows the real files' checksums
    theirs, ours = getattr(datasets, name.upper())(tmp_path), read_cifar(name, tmp_path, World())
    assert (ours.classes, ours.train.labels.tolist()) == (theirs.classes, theirs.targets)
    assert np.array_equal(ours.train.pixels, theirs.data.transpose(0, 3, 1, 2))


def test_a_batch_as_python_2_pickled_it(tmp_path):
    write_cifar("cifar10", tmp_path)
    pixels = bytes(range(256)) * 12
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x0c\x00\x00" + pixels + b"tb"
    )
    content = b"\x80\x02}(U\x04data" + array + b"U\x06labels]K\x07au."
    assert pickle.loads(content, encoding="latin1")["data"].tobytes() == pixels
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(content)
    val = read_cifar("cifar10", tmp_path, World()).val
    assert (val.pixels.tobytes(), val.labels.tolist()) == (pixels, [7])


def test_a_batch_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_cifar("cifar10", tmp_path)
    (tmp_path / "cifar-10-batches-py/data_batch_2").write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(UserError, match=r"data_batch_2.*asks to run posix\.mkdir"):
        read_cifar("cifar10", tmp_path, World())
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_training_image_is_one_of_torchvisions_crops_whatever_its_batch(device):
    pixels = np.random.RandomState(0).randint(0, 256, (1, 3, 32, 32), np.uint8).repeat(3000, axis=0)
    images = LabelledImages(pixels, np.arange(3000))

    def loader(*dealing, **options):
        return ResidentImages(
            images, Sampler(3000, *dealing), CIFAR_PREPROCESSING, torch.device(device), padding=4, **options
        )

    augmented, labels = whole_epoch(loader(100), 1)
    assert sorted(labels.tolist()) == list(range(3000))
    assert torch.equal(whole_epoch(loader(7, 1, 2, channels_last=True), 1, 200)[0], augmented[201::2])
    padded = functional.normalize(functional.pad(torch.from_numpy(pixels[0]), [4]) / 255, *CIFAR_STATISTICS)
    crops = [functional.crop(padded, top, left, 32, 32) for top in range(9) for left in range(9)]
    possible = torch.stack([*crops, *map(functional.hflip, crops)]).flatten(1)
    nearest = torch.cdist(augmented.cpu().flatten(1), possible).argmin(dim=1)
    torch.testing.assert_close(augmented.cpu().flatten(1), possible[nearest])
    assert len(nearest.unique()) == 2 * 81


def test_cifar_from_folders_leaves_out_a_bad_file(images, tmp_path, caplog):
    for split, name in (("train", "Train"), ("val", "test")):
        shutil.copytree(images / split, tmp_path / name)
    Image.new("RGB", (32, 32), (10, 20, 30)).save(tmp_path / "test/hue0/000.jpg", "PNG")
    (tmp_path / "test/hue7/009.jpg").write_text("not found")
    data = open_small_images(
        "cifar10", [tmp_path], Preprocessing(32, 32, mean=(0, 0, 0), std=(1, 1, 1)), LoaderOptions(9), World(), 0
    )
    pixels, labels = whole_epoch(data.val, 0)
    assert labels.bincount().tolist() == [10] * 7 + [9] and "hue7/009.jpg" in caplog.text
    assert (255 * pixels[0, :, 5, 5]).round().tolist() == [10, 20, 30]


def write_test_batch(root, data, protocol=4):
    batch = pickle.dumps({"data": data, "labels": [0, 1, 2, 3]}, protocol)
    write_cifar("cifar10", root)
    (root / "cifar-10-batches-py/test_batch").write_bytes(batch)


ARRAY_LAYOUTS = {
    "column-major": lambda pixels: np.asfortranarray(pixels.reshape(4, -1)),
    "column-major images": np.asfortranarray,
    "channels last": lambda pixels: pixels.transpose(0, 2, 3, 1).copy(),
    "a transposed view": lambda pixels: pixels.transpose(0, 2, 3, 1),
}


@pytest.mark.parametrize("layout", ARRAY_LAYOUTS)
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_home_made_batch_keeps_its_pixels(tmp_path, layout, protocol):
    pixels = np.random.RandomState(0).randint(0, 256, (4, 3, 32, 32), np.uint8)
    write_test_batch(tmp_path, ARRAY_LAYOUTS[layout](pixels), protocol)
    assert np.array_equal(read_cifar("cifar10", tmp_path, World()).val.pixels, pixels)


@pytest.mark.parametrize(("shape", "dtype", "words"), [((3072, 4), np.uint8, "shape"), ((4, 3072), np.int8, "uint8")])
def test_a_batch_of_the_right_size_and_another_meaning_is_refused(tmp_path, shape, dtype, words):
    write_test_batch(tmp_path, np.zeros(shape, dtype))
    with pytest.raises(UserError, match=f"test_batch is no batch of cifar10 .*{words}"):
        read_cifar("cifar10", tmp_path, World())


@pytest.mark.parametrize(
    ("read", "file"),
    [
        (read_mnist, "emnist-letters-train-images-idx3-ubyte"),
        (read_mnist, "raw/qmnist-train-images-idx3-ubyte.gz"),
        (partial(read_cifar, "cifar10"), "data_batch_1.bin"),
        (partial(read_cifar, "cifar100"), "data_batch_1"),
    ],
)
def test_nothing_is_downloaded_beside_other_files_or_into_a_mistyped_path(tmp_path, monkeypatch, read, file):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(resident, "download_and_extract_archive", offline)
    monkeypatch.setattr(resident.datasets.MNIST, "download", offline)
    monkeypatch.chdir(tmp_path)
    for folder, words in ((tmp_path, "Cannot download"), (Path("data"), "Cannot download"), (Path("dat"), "no folder")):
        with pytest.raises(UserError, match=words):
            read(folder, World())
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(UserError, match=f"but other files: {file.partition('/')[0]}"):
        read(tmp_path, World())
    assert not Path("dat").exists()


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_a_split_of_the_sets_own_files_needs_no_test_images(tmp_path, name):
    write_mnist(tmp_path) if name == "mnist" else write_cifar(name, tmp_path)
    how = Preprocessing(32, 32, mean=(0,), std=(1,))

    def samples(loader):
        return {(image.numpy().tobytes(), int(label)) for image, label in zip(*whole_epoch(loader, 0), strict=True)}

    def opened(seed, validation):
        options = LoaderOptions(8, validation=validation)
        return open_small_images(name, [tmp_path], how, options, World(), seed, augments=False)

    everything = samples(opened(0, Validation()).train)
    for file in (*tmp_path.rglob("t10k*"), *tmp_path.rglob("test_batch")):
        file.write_bytes(b"damaged")
    data, same, other = (opened(n, Validation(split=0.25, split_seed=seed)) for n, seed in enumerate((0, 0, 1)))
    train, val = samples(data.train), samples(data.val)
    assert not train & val and train | val == everything and len(val) == pytest.approx(len(everything) / 4, abs=10)
    assert samples(same.val) == val != samples(other.val)
