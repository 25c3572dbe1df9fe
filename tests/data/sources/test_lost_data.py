"""Pixels and files that could go missing without a word."""

import io
import os
import shutil
import struct
import zlib
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from common.base.errors import UserError
from common.data.pipeline.encoded import decode_with_pillow
from common.data.sources.folders import Folder, in_class_folders
from tests.data.pipeline.test_loaders import CPU, both_loaders, feeder_for, levels, picture
from tests.data.sources.test_index import listing, touch
from tests.data.sources.test_messy_folders import save, tolerant

RAMP = np.linspace(0, 1, 400).reshape(20, 20)


def encoded(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def deep_colour_png(values):
    """Pillow cannot write one."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 20, 20, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    "write",
    [
        lambda values: encoded(Image.fromarray(values)),
        lambda values: encoded(Image.fromarray(values), "TIFF"),
        lambda values: b"P6 20 20 65535 " + values.repeat(3).astype(">u2").tobytes(),
        deep_colour_png,
    ],
)
def test_sixteen_bits_that_would_go_black_are_a_bad_file(write):
    for top in (255, 3900):
        with pytest.raises(ValueError, match="full range"):
            decode_with_pillow(write((RAMP * top).astype(np.uint16)))
    assert decode_with_pillow(write((RAMP * 65535).astype(np.uint16))).getextrema() == ((0, 255),) * 3


def test_a_narrow_range_is_bad_only_if_levels_are_lost():
    with pytest.raises(ValueError, match="29000 to 30000"):
        decode_with_pillow(encoded(Image.fromarray((29000 + 1000 * RAMP).astype(np.uint16))))
    faint = (100 + 5 * RAMP).astype(np.uint16)
    assert (np.asarray(decode_with_pillow(encoded(Image.fromarray(faint * 257))))[..., 0] == faint).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_picture_in_the_alpha_channel_is_drawn(mode, ink):
    alpha = (255 * RAMP).astype(np.uint8)
    if mode == "P":
        (image := Image.fromarray(alpha)).putpalette([ink] * 768)
        content = encoded(image, transparency=bytes(range(256)))
    else:
        (image := Image.new(mode, (20, 20), (ink,) * len(mode))).putalpha(Image.fromarray(alpha))
        content = encoded(image)
    assert (np.asarray(decode_with_pillow(content))[..., 1] == (alpha if ink else 255 - alpha)).all()


def test_alpha_over_a_picture_is_dropped():
    (image := picture(20, 20)).putalpha(Image.fromarray((255 * RAMP).astype(np.uint8)))
    assert decode_with_pillow(encoded(image)).tobytes() == picture(20, 20).tobytes()


@both_loaders
def test_a_png_with_a_large_profile(tmp_path, kind):
    save(tmp_path / "a/slide.png", Image.new("RGB", (9, 9), "red"), "PNG", icc_profile=bytes(3_000_000))
    with closing(kind(feeder_for(tmp_path, size=7, train=False), CPU, 0)) as loader:
        assert levels(loader.epoch(0))[0][0, :, 3, 3].tolist() == [255, 0, 0]


def test_files_that_the_listing_passes_over_are_counted(tmp_path, caplog):
    touch(tmp_path, "a/1.jpg", "a/2.GIF", "a/deep/3.gif", "a/4", "a/1.json", "a/Thumbs.db")
    os.mkfifo(tmp_path / "a/pipe.png")
    (tmp_path / "a/loop.jpg").symlink_to("loop.jpg")
    (tmp_path / "b").symlink_to("unmounted")
    caplog.set_level("INFO", "common")
    assert listing(Folder(tmp_path).images().index) == [("a/1.jpg", 0), ("a/loop.jpg", 0)]
    assert "not used: 2 .gif, 1 .json, 1 without ending, 1 .db, 1 named pipe, 1 broken link." in caplog.text
    with pytest.raises(UserError, match="b is a broken link"):
        in_class_folders(Folder(tmp_path).images())


def test_endless_folders(tmp_path):
    touch(tmp_path, "a/" + "d/" * 120 + "1.jpg")
    with pytest.raises(UserError, match="a has folders over 100 levels deep"):
        Folder(tmp_path).images()


@both_loaders
@pytest.mark.parametrize("is_link", [False, True])
def test_a_file_that_vanishes_is_not_replaced(images, tmp_path, kind, is_link):
    data = shutil.copytree(images / "val", tmp_path / "data")
    victim = data / "hue1/003.jpg"
    if is_link:
        victim = victim.rename(tmp_path / "target")
        (data / "hue1/003.jpg").symlink_to(victim)
    feeder = tolerant(feeder_for(data, 40, 14))
    victim.unlink()
    with closing(kind(feeder, CPU, 0)) as loader, pytest.raises(UserError, match=r"hue1/003\.jpg.*Bring it back"):
        list(loader.epoch(0))
