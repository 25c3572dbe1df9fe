import io
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.transforms import functional

from common.base.distributed import World
from common.base.errors import UserError
from common.data.pipeline.cache import FileCache
from common.data.pipeline.crops import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from common.data.pipeline.dali import DaliLoader, pipeline_error
from common.data.pipeline.encoded import decode_boxes, plain_image
from common.data.pipeline.feeder import Feeder
from common.data.pipeline.native import NativeLoader
from common.data.sampler import Sampler
from common.data.sources.folders import Folder
from tests.helpers import needs_dali

CPU = torch.device("cpu")
both_loaders = pytest.mark.parametrize("kind", [NativeLoader, pytest.param(DaliLoader, marks=needs_dali)])


def picture(height, width, seed=0):
    coarse = np.random.RandomState(seed).randint(0, 256, (height // 6 + 1, width // 6 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number, shape in enumerate([(375, 500), (500, 333), (257, 259), (90, 61), (1200, 801), (256, 261), (301, 999)]):
        (root / str(number)).mkdir()
        picture(*shape, number).save(root / f"{number}/photo.jpg", quality=90)
    return root


def feeder_for(root, batch_size=3, size=224, cache=None, **options):
    folder = Folder(root).images()
    return Feeder(folder, Sampler(len(folder.index), batch_size, **options), Preprocessing(size, size * 8 // 7), cache)


def levels(batches):
    """An epoch's images from 0 to 255 again, and its labels."""
    images, labels = (torch.cat(part).cpu() for part in zip(*batches, strict=True))
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
    return (255 * (images * std + mean)).round(), labels.tolist()


def torchvision_validation(feeder):
    size, resize = feeder.preprocessing.size, feeder.preprocessing.val_resize
    steps = transforms.Compose([transforms.Resize(resize), transforms.CenterCrop(size), transforms.PILToTensor()])
    paths = map(feeder.folder.path, range(feeder.sampler.size))
    return torch.stack([steps(Image.open(path).convert("RGB")) for path in paths])


@both_loaders
@pytest.mark.parametrize("channels_last", [False, True])
def test_validation_pixels_are_within_one_level_of_torchvisions(photos, kind, channels_last):
    feeder = feeder_for(photos, train=False)
    with closing(kind(feeder, CPU, 0, channels_last=channels_last)) as loader:
        batches = list(loader.epoch(0))
    images, labels = levels(batches)
    assert labels == list(range(7))
    assert (images - torchvision_validation(feeder)).abs().max() <= 1
    assert batches[0][0].is_contiguous(memory_format=torch.channels_last) == channels_last


@both_loaders
def test_training_pixels_are_pillows_for_the_planned_crop(photos, kind):
    feeder = replace(feeder_for(photos, batch_size=7), draft=False)
    with closing(kind(feeder, CPU, 0)) as loader:
        images, labels = levels(loader.epoch(3))
    assert labels == feeder.sampler.order(3).tolist()
    plan = feeder.read(3, np.array(labels)).plan
    assert set(plan.flip) == {0, 1}
    for image, sample, corner, extent, flip in zip(images, labels, plan.corner, plan.extent, plan.flip, strict=True):
        crop = functional.resized_crop(Image.open(feeder.folder.path(sample)), *corner, *extent, [224, 224])
        difference = (image - functional.pil_to_tensor(functional.hflip(crop) if flip else crop)).abs()
        assert difference[:, 4:-4, 4:-4].max() <= 2  # at its edge, a decoder of the crop alone has less colour to go by


@given(st.data(), st.integers(1, 120), st.integers(1, 70), st.sampled_from(["L", "RGB"]), st.integers(1, 8))
def test_a_box_has_the_pixels_of_the_whole_jpeg(data, height, width, mode, orientation):
    file, exif, turns = io.BytesIO(), Image.Exif(), data.draw(st.booleans())
    exif[0x0112] = orientation
    options = {"subsampling": st.integers(0, 2), "progressive": st.booleans(), "restart_marker_rows": st.integers(0, 2)}
    picture(height, width).convert(mode).save(file, "JPEG", exif=exif, **data.draw(st.fixed_dictionaries(options)))
    whole = np.asarray((ImageOps.exif_transpose(Image.open(file)) if turns else Image.open(file)).convert("RGB"))
    (top, bottom), (left, right) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in whole.shape[:2]
    )
    (box,) = decode_boxes(file.getvalue(), [(top, left, bottom - top, right - left)], turns)
    assert np.array_equal(box, whole[top:bottom, left:right])


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str)
def test_a_damaged_jpeg_has_its_verdict_and_pixels_whatever_the_box(options):
    """Or it would depend on the rest of its batch whether it is passed over."""
    file, draws, refused = io.BytesIO(), np.random.RandomState(0), 0
    picture(320, 400).save(file, "JPEG", quality=98, **options)  # longer than the blocks that Pillow reads
    for _ in range(60):
        content, place = bytearray(file.getvalue()), draws.randint(1000, file.tell() - 50)
        content[place : place + 8] = b"\xff" + draws.bytes(7)
        try:
            whole = np.asarray(Image.open(io.BytesIO(content)))
        except OSError:
            refused += 1
            with pytest.raises(OSError):
                decode_boxes(bytes(content), [(0, 0, 40, 40)])
        else:
            assert np.array_equal(decode_boxes(bytes(content), [(0, 0, 40, 40)])[0], whole[:40, :40])
    assert 0 < refused < 60


def test_a_large_jpeg_is_decoded_smaller_for_training_and_shows_the_same_crop(tmp_path):
    (tmp_path / "a").mkdir()
    smooth, exif = picture(20, 27).resize((1301, 975), Image.Resampling.BICUBIC), Image.Exif()
    for exif[0x0112] in range(1, 9):
        smooth.save(tmp_path / f"a/{exif[0x0112]}.jpg", exif=exif, quality=95)
    smooth.save(tmp_path / "a/9.png")
    smooth.save(tmp_path / "a/10.jpg", "MPO", save_all=True, append_images=[smooth.reduce(4)])  # as phones write

    def epoch(size, *, train=True, **changes):
        feeder = replace(feeder_for(tmp_path, 10, train=train), preprocessing=Preprocessing(size, exif_rotate=True))
        with closing(NativeLoader(replace(feeder, **changes), CPU, 0)) as loader:
            ((first, *_),) = loader.epoch(0)
        return levels([(first, torch.zeros(1))])[0]

    for size in (40, 128):
        differences = (epoch(size) - epoch(size, draft=False)).abs().mean((1, 2, 3))
        assert (differences > 0).sum() == 9 and differences.max() < 2
    assert torch.equal(epoch(128, views=3), epoch(128))
    assert torch.equal(epoch(40, train=False), epoch(40, train=False, draft=False))


@both_loaders
def test_a_sample_is_bit_equal_in_any_batch_and_after_an_abandoned_epoch(images, kind):
    with closing(kind(feeder_for(images / "val", 16, 32), CPU, 0)) as loader:
        whole = torch.cat([batch for batch, _ in loader.epoch(1)])
    with closing(kind(feeder_for(images / "val", 5, 32, rank=1, world_size=2), CPU, 1)) as loader:
        with closing(loader.epoch(0)) as abandoned:
            next(abandoned)
        assert torch.equal(torch.cat([batch for batch, _ in loader.epoch(1, start=32)]), whole[33::2])


@both_loaders
def test_unusual_files(tmp_path, kind):
    (tmp_path / "a").mkdir()
    source, rotated = picture(40, 50), Image.Exif()
    rotated[0x0112] = 6
    forms = [("L", "JPEG"), ("CMYK", "JPEG"), ("RGB", "PNG"), ("L", "PNG"), ("RGBA", "PNG"), ("P", "GIF")]
    for mode, form in [*forms, ("RGB", "WEBP"), ("RGB", "BMP")]:
        source.convert(mode).save(tmp_path / f"a/{mode}-{form}.JPEG", form)
    source.save(tmp_path / "a/progressive.jpg", progressive=True, exif=rotated)
    source.resize((1, 1)).save(tmp_path / "a/speck.jpg")
    feeder = feeder_for(tmp_path, size=28, train=False)
    with closing(kind(feeder, CPU, 0)) as loader:
        assert (levels(loader.epoch(0))[0] - torchvision_validation(feeder)).abs().max() <= 2


@both_loaders
@pytest.mark.parametrize("kept", [0, 100, 0.5])
def test_a_bad_file_is_named(tmp_path, kind, kept):
    (tmp_path / "a").mkdir()
    for name in ("bad", "good"):
        picture(200, 200).save(tmp_path / f"a/{name}.jpg")
    content = (tmp_path / "a/bad.jpg").read_bytes()
    (tmp_path / "a/bad.jpg").write_bytes(content[: int(kept * len(content)) if kept < 1 else kept])
    with closing(kind(feeder_for(tmp_path, train=False), CPU, 1)) as loader, pytest.raises(UserError) as error:
        list(loader.epoch(0))
    assert "bad.jpg" in str(error.value) and "Traceback" not in str(error.value)


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from(["JPEG", "PNG", "GIF"]), st.binary(max_size=40))
def test_headers_give_pillows_size(height, width, form, comment):
    file = io.BytesIO()
    Image.new("RGB", (width, height)).save(file, form, comment=b"\xff\xc0\x00\x11\x08" + comment)
    assert plain_image(file.getvalue())[1] == (height, width)


def test_sixteen_bit_grey_is_not_white():
    file = io.BytesIO()
    Image.fromarray(np.full((4, 4), 100 << 8, np.uint16)).save(file, "PNG")
    assert Image.open(io.BytesIO(plain_image(file.getvalue())[0])).getpixel((0, 0)) == (100, 100, 100)


@both_loaders
def test_the_cache_keeps_the_first_files_read_and_serves_them(tmp_path, kind):
    (tmp_path / "a").mkdir()
    for number in range(12):
        picture(20, 20, number).save(tmp_path / f"a/{number}.jpg")
    with closing(FileCache(12, 6, World())) as cache:
        feeder = feeder_for(tmp_path, size=14, cache=cache)
        with closing(kind(feeder, CPU, 1)) as loader:
            first = levels(loader.epoch(0))[0]
            list(loader.epoch(1))
            for sample in feeder.sampler.order(0)[:6]:
                feeder.folder.path(sample).unlink()
            assert torch.equal(levels(loader.epoch(0))[0], first)
        assert cache.files == 6


def test_dali_errors_name_the_ways_out(photos, monkeypatch):
    message = str(pipeline_error(RuntimeError("dlopen libnppicc failed"), on_gpu=True))
    assert all(words in message for words in ("libnppicc", "--dali_cpu", "nvidia-dali-cuda130", "leave out --dali"))
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(UserError, match=r"pip install nvidia-dali-cuda120.*leave out --dali"):
        DaliLoader(feeder_for(photos), CPU, 1)


def test_the_native_loader_leaves_nothing_on_the_cpu(photos):
    with closing(NativeLoader(feeder_for(photos), torch.device("meta"), 0, channels_last=True)) as loader:
        assert {tensor.device.type for batch in loader.epoch(0) for tensor in batch} == {"meta"}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        (NativeLoader, {}, 0.5),
        pytest.param(DaliLoader, {"decode_on_cpu": True}, 0.5, marks=needs_dali),
        pytest.param(DaliLoader, {}, 2, marks=needs_dali),  # nvJPEG rounds in its own way
    ],
)
def test_loaders_on_a_gpu(photos, kind, options, tolerance):
    feeder = feeder_for(photos, train=False)
    with closing(kind(feeder, torch.device("cuda", 0), 2, channels_last=True, **options)) as loader:
        batches = list(loader.epoch(0))
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    assert (levels(batches)[0] - torchvision_validation(feeder)).abs().mean() < tolerance
