"""Image files as bytes: their sizes without decoding, and their pixels through Pillow."""

import io
import struct

import numpy as np
from PIL import Image

_JPEG_START = b"\xff\xd8"
_PNG_START = b"\x89PNG\r\n\x1a\n"
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN = 0xDA
_PNG_GREY, _PNG_RGB = 0, 2


def plain_image(content: bytes) -> tuple[bytes, tuple[int, int]]:
    """The file in a form that every decoder reads alike, with its height and width.

    Ordinary JPEG and PNG files pass through. The rare others (CMYK, alpha, 16 bits, GIF, ...) become bitmaps.
    """
    if shape := _jpeg_shape(content) or _png_shape(content):
        return content, shape
    image, bitmap = decode_with_pillow(content), io.BytesIO()
    image.save(bitmap, "BMP")
    return bitmap.getvalue(), (image.height, image.width)


def decode_with_pillow(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content))
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _jpeg_shape(content: bytes) -> tuple[int, int] | None:
    if not content.startswith(_JPEG_START):
        return None
    position = 2
    while position + 10 <= len(content):
        lead, marker, length = struct.unpack_from(">BBH", content, position)
        if lead != 0xFF or marker in (0xFF, _START_OF_SCAN):
            break
        if marker in _HUFFMAN_FRAMES:
            bits, height, width, channels = struct.unpack_from(">BHHB", content, position + 4)
            return _checked(height, width) if bits == 8 and channels in (1, 3) else None
        position += 2 + length
    return None


def _png_shape(content: bytes) -> tuple[int, int] | None:
    if not content.startswith(_PNG_START) or len(content) < 26:
        return None
    width, height, bits, colour = struct.unpack_from(">IIBB", content, 16)
    return _checked(height, width) if bits == 8 and colour in (_PNG_GREY, _PNG_RGB) else None


def _checked(height: int, width: int) -> tuple[int, int] | None:
    """Leave empty and huge images to Pillow, which refuses those above 179 million pixels."""
    return (height, width) if 0 < height * width <= 89_000_000 else None
