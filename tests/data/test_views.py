"""Copies, views and indices, in the native, DALI and resident loaders alike."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

from common.base.distributed import World
from common.base.errors import UserError
from common.data.image_data import LoaderOptions
from common.data.images import open_image_data
from common.data.pipeline import native
from common.data.pipeline.crops import Augmentation, Preprocessing, Stage
from common.data.resident import open_small_images
from common.data.sources.folders import ImageFolder
from common.tasks.synthetic import write_cifar
from tests.data.pipeline.test_dali import damaged_png
from tests.data.pipeline.test_loaders import CPU, both_loaders, feeder_for, picture
from tests.data.test_small_sets import whole_epoch
from tests.helpers import needs_dali

every_loader = pytest.mark.parametrize("kind", ["native", pytest.param("dali", marks=needs_dali), "resident"])


def write_classes(root):
    """Each image is a class of its own, so its label tells which file was read."""
    for split in ("train", "val"):
        for number in range(24):
            (root / f"{split}/{number:02}").mkdir(parents=True)
            picture(40, 40, number + 24 * (split == "val")).save(root / f"{split}/{number:02}/image.png")
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("classes"))


@contextmanager
def opened(kind, root, batch_size=8, **changes):
    options = replace(LoaderOptions(batch_size, workers=0, dali=kind == "dali", max_bad_share=0.2), **changes)
    if kind == "resident":
        yield open_small_images("cifar10", [root], Preprocessing(32, 32), options, World(), 0)
    else:
        with open_image_data([root], Preprocessing(32, 32), options, World(), 0) as data:
            yield data


@every_loader
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_first_view_is_the_plain_batch_and_validation_stays_plain(root, kind, channels_last):
    with opened(kind, root, 10, channels_last=channels_last) as data:
        plain, plain_labels = whole_epoch(data.train, 1)
    with opened(kind, root, 10, channels_last=channels_last, views=3, indices=True) as data:
        *views, labels, indices = whole_epoch(data.train, 1)
        batch, *_ = data.train.epoch(0)
        assert {len(batch) for batch in data.val.epoch(0)} == {2}
        assert indices.tolist() == data.train.sampler.order(1).tolist() and indices.dtype == torch.int64
        assert data.train_size == 24 and data.train_path(indices[0]) == str(root / f"train/{labels[0]:02}/image.png")
        with pytest.raises(UserError, match="from 0 to 23"):
            data.train_path(24)
    assert len(views) == 3 and torch.equal(views[0], plain) and torch.equal(labels, plain_labels)
    assert all(view.is_contiguous(memory_format=torch.channels_last) == channels_last for view in batch[:3])
    loss = (batch[0] * torch.ones(1, requires_grad=True)).sum()
    batch[1].zero_()
    loss.backward()  # a change to one view is none to another


@every_loader
def test_all_copies_and_views_differ_and_do_not_depend_on_batch_workers_or_start(root, kind):
    options = {"repeats": 3, "views": 2, "indices": True, "augmentation": Augmentation(False, 0.5, (1, 9))}
    with opened(kind, root, 24, **options) as data:
        whole = whole_epoch(data.train, 1)
        assert sorted(whole_epoch(data.val, 0)[1].tolist()) == list(range(24))
    assert whole[3].view(8, 3).unique(dim=1).shape == (8, 1) and len(whole[3].unique()) == 8
    assert len(torch.cat(whole[:2]).unique(dim=0)) >= (46 if kind == "resident" else 48)  # it has only 162 crops
    with opened(kind, root, 5, workers=2, **options) as data:
        torch.testing.assert_close(whole_epoch(data.train, 1, 7), [part[7:] for part in whole], rtol=0, atol=0)


@both_loaders
def test_a_rank_gets_its_rows_of_a_single_ranks_batches(root, kind):
    def epoch(batch_size, **ranks):
        feeder = replace(feeder_for(root / "train", batch_size, 32, repeats=4, **ranks), views=2, indices=True)
        with closing(kind(feeder, CPU, 0)) as loader:
            return whole_epoch(loader, 2)

    torch.testing.assert_close(epoch(4, rank=1, world_size=3), [part[1::3] for part in epoch(24)], rtol=0, atol=0)


@every_loader
def test_an_index_names_the_file_that_was_used_in_place_of_a_bad_one(tmp_path, kind):
    write_classes(tmp_path)
    options = {"repeats": 2, "views": 2, "indices": True}
    with opened(kind, tmp_path, **options) as data:
        sound = whole_epoch(data.train, 0)
    bad = sound[3][[2, 10]]
    (tmp_path / f"train/{bad[0]:02}/image.png").write_bytes(b"no image")
    (tmp_path / f"train/{bad[1]:02}/image.png").write_bytes(damaged_png())  # found only in decoding
    with opened(kind, tmp_path, **options) as data:
        batches = whole_epoch(data.train, 0)
        paths = [data.train_path(index) for index in batches[3]]
    assert paths == [str(tmp_path / f"train/{label:02}/image.png") for label in batches[2]]
    assert not torch.isin(batches[2], bad).any()
    if kind != "resident":  # which leaves bad files out at the start
        rest = ~torch.isin(sound[3], bad)
        torch.testing.assert_close([part[rest] for part in batches], [part[rest] for part in sound], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["native", pytest.param("dali", marks=needs_dali)])
def test_views_share_one_read_and_in_the_native_loader_one_decode(root, kind, monkeypatch):
    reads, decodes, read, decode = [], [], ImageFolder.read, native.decode_boxes
    monkeypatch.setattr(ImageFolder, "read", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr(native, "decode_boxes", lambda *given: decodes.append(1) or decode(*given))
    with opened(kind, root, views=3) as data:
        reads.clear()  # those that look for photos on their side
        assert len(whole_epoch(data.train, 0)) == 4
    assert (len(reads), len(decodes)) == (24, 24 if kind == "native" else 0)


def test_a_path_follows_the_stages_folder(tmp_path):
    write_classes(write_classes(tmp_path) / "small")
    with opened("native", tmp_path, stages=(Stage(0, train_suffix="/small"), Stage(1)), last_epoch=1) as data:
        for epoch, folder in enumerate([tmp_path / "small", tmp_path]):
            data.begin_epoch(epoch)
            assert data.train_path(3) == str(folder / "train/03/image.png")


def test_the_place_of_an_image_in_cifars_own_files(tmp_path):
    write_cifar("cifar10", tmp_path)
    with opened("resident", tmp_path) as data:
        assert data.train_path(3) == f"{tmp_path}, training image 3"


@pytest.mark.parametrize("views", [0, -1, 1.5])
def test_views_are_a_count(views):
    with pytest.raises(UserError, match="1 or more"):
        LoaderOptions(8, views=views)
