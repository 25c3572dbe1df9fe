"""Image files as bytes: their sizes without decoding, and their pixels through Pillow."""

import io
import re
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

MAX_PIXELS = 178_956_970  # Pillow's own limit
MAX_ASPECT_RATIO = 500  # validation enlarges an image until its shorter side fits
# Pillow refuses a PNG with over 1 MB of colour profile or XMP, as scanners and editors write them.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # which begins at half of MAX_PIXELS

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_PPM_HEADER = re.compile(rb"P6\n(\d{1,6}) (\d{1,6})\n255\n")
_DEEP_COLOUR = re.compile(r"(RGB|LA).?;16|'RGB', 65535")  # in the arguments of Pillow's decoder
_FEW_LEVELS = 16  # of 256: what is left of a 12-bit sensor's values
_RESCALE = "scale the values to the full range, or save it with 8 bits"
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN = 0xDA
_PNG_GREY, _PNG_RGB = 0, 2
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Shape = tuple[int, int]  # height and width
Box = tuple[int, int, int, int]  # top, left, height and width


def plain_image(content: bytes, exif_rotate: bool = False) -> tuple[bytes, Shape]:
    """The file in a form that every decoder reads alike, and the shape that it decodes to.

    Ordinary, whole JPEG and PNG files pass through. The rare others (CMYK, alpha, 16 bits, GIF, ...) become bitmaps.
    """
    if shape := _jpeg_shape(content):
        is_sideways = exif_rotate and orientation(Image.open(io.BytesIO(content))) >= 5
        return content, _checked(*(shape[::-1] if is_sideways else shape))
    if (shape := _png_shape(content) or _ppm_shape(content)) and not (exif_rotate and b"eXIf" in content):
        return content, _checked(*shape)
    return as_bitmap(content, exif_rotate)


def as_bitmap(content: bytes, exif_rotate: bool = False) -> tuple[bytes, Shape]:
    pixels = np.asarray(decode_with_pillow(content, exif_rotate))
    return bitmap(pixels), (pixels.shape[0], pixels.shape[1])


def bitmap(pixels: np.ndarray) -> bytes:
    """A PPM file of rows of RGB bytes."""
    return b"P6\n%d %d\n255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()


def decode_with_pillow(content: bytes, exif_rotate: bool = False, *, at_least: Shape | None = None) -> Image.Image:
    """With `at_least`, a JPEG is decoded at a half, a quarter or an eighth of its size where that is enough."""
    image = Image.open(io.BytesIO(content))
    _checked(image.height, image.width)
    if at_least:
        image.draft(None, at_least[::-1])
    is_deep_colour = any(_DEEP_COLOUR.search(str(tile[3])) for tile in image.tile)  # `load` keeps the high bytes
    image.load()
    turn = _TURNS.get(orientation(image)) if exif_rotate else None
    rgb = image if image.mode == "RGB" else _to_rgb(image)
    if is_deep_colour and np.asarray(rgb).max() < _FEW_LEVELS:
        raise ValueError(f"it uses at most 12 of its 16 bits, and is black in 8; {_RESCALE}")
    return rgb if turn is None else rgb.transpose(turn)


def decode_boxes(content: bytes, boxes: Sequence[Box], exif_rotate: bool = False, scale: int = 1) -> list[np.ndarray]:
    """Rows of RGB bytes from a `plain_image`. A JPEG gives them `scale` times smaller: 1, 2, 4 or 8."""
    if (frame := _jpeg_frame(content)) is None:
        image, scale = decode_with_pillow(content, exif_rotate), 1
    else:
        image = _top_of_jpeg(content, frame, max(top + height for top, _, height, _ in boxes), exif_rotate, scale)
    pixels = []
    for top, left, height, width in boxes:
        edges: Any = tuple((edge + scale // 2) // scale for edge in (left, top, left + width, top + height))
        pixels.append(np.asarray(image if edges == (0, 0, *image.size) else image.crop(edges)))
    return pixels


def _top_of_jpeg(content: bytes, frame: int, rows: int, exif_rotate: bool, scale: int) -> Image.Image:
    """At least its first `rows`. The decoder stops where the header says that the image ends."""
    height, width = struct.unpack_from(">HH", content, frame + 1)
    rows += 16  # a row's colour needs the next block
    if rows < height:
        with suppress(OSError):  # whether a damaged file can be used is for a whole decoding to say
            image = Image.open(io.BytesIO(content[: frame + 1] + struct.pack(">H", rows) + content[frame + 3 :]))
            if not ("progressive" in image.info or (exif_rotate and orientation(image) > 1)):
                image.decodermaxblock = len(content)  # so that it also looks through the rest for damage
                image.draft(None, (width // scale, rows // scale))
                image.load()
                return image if image.mode == "RGB" else _to_rgb(image)
    return decode_with_pillow(content, exif_rotate, at_least=(height // scale, width // scale))


def _to_rgb(image: Image.Image) -> Image.Image:
    """Like `convert`, but never wipes the picture out."""
    if image.mode[0] in "IF":  # `convert` would clip these to white or black
        if not (image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))):
            raise ValueError("it has 32 bits a value, and no known range; save it with 8 or 16")
        values = np.asarray(image)
        high = (values >> 8).astype(np.uint8)
        # Stretching each image by its own range would make up contrast, and lose the brightness that tells them apart.
        if np.ptp(high) < _FEW_LEVELS and len(np.unique(values)) >= 2 * len(np.unique(high)):
            raise ValueError(
                f"its 16-bit values, {values.min()} to {values.max()}, are nearly one grey in 8; {_RESCALE}"
            )
        return Image.fromarray(high).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    *colours, alpha = np.array(rgba.getextrema())
    if np.ptp(colours, axis=1).max() < _FEW_LEVELS <= np.ptp(alpha):  # a drawing that lies in the alpha channel alone
        paper = Image.new("RGBA", image.size, "white" if np.mean(colours) < 128 else "black")
        rgba = Image.alpha_composite(paper, rgba)
    return rgba.convert("RGB")


def orientation(image: Image.Image) -> int:
    """EXIF's, where 1 is upright. Pillow's `getexif` would also read XMP, which DALI does not."""
    exif = Image.Exif()
    with suppress(Exception):  # damaged metadata is no reason to lose the photo
        exif.load(image.info["exif"])
        if exif[ExifTags.Base.Orientation] in _TURNS:
            return int(exif[ExifTags.Base.Orientation])
    return 1


def _jpeg_shape(content: bytes) -> Shape | None:
    if (frame := _jpeg_frame(content)) is None:
        return None
    bits, height, width, channels = struct.unpack_from(">BHHB", content, frame)
    # A decoder of the crop alone may not notice that the file is cut short.
    is_whole = content.rfind(_JPEG_END, frame) > 0
    return (height, width) if is_whole and bits == 8 and channels in (1, 3) else None


def _jpeg_frame(content: bytes) -> int | None:
    """The place of its bits a value, height, width and channels."""
    if not content.startswith(_JPEG_START):
        return None
    position = 2
    while position + 10 <= len(content):
        lead, marker, length = struct.unpack_from(">BBH", content, position)
        if lead != 0xFF or marker in (0xFF, _START_OF_SCAN):
            break
        if marker in _HUFFMAN_FRAMES:
            return position + 4
        position += 2 + length
    return None


def _png_shape(content: bytes) -> Shape | None:
    if not (content.startswith(_PNG_START) and content.endswith(_PNG_END)) or len(content) < 26:
        return None
    width, height, bits, colour = struct.unpack_from(">IIBB", content, 16)
    return (height, width) if bits == 8 and colour in (_PNG_GREY, _PNG_RGB) else None


def _ppm_shape(content: bytes) -> Shape | None:
    header = _PPM_HEADER.match(content)
    if header and len(content) == header.end() + 3 * int(header[1]) * int(header[2]):
        return int(header[2]), int(header[1])
    return None


def _checked(height: int, width: int) -> Shape:
    if not 0 < height * width <= MAX_PIXELS or max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise ValueError(
            f"it has {width} x {height} pixels, and the limits are {MAX_PIXELS:,} pixels and {MAX_ASPECT_RATIO} to 1"
        )
    return height, width
