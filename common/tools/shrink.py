"""Making a picture smaller once, so that no epoch decodes pixels that it will not use."""

import io

from PIL import ExifTags, Image

from common.data.pipeline.encoded import decode_with_pillow, orientation


def shrunk(content: bytes, short_side: int, quality: int) -> bytes | None:
    """A JPEG file, or None if the picture is no larger than that. A bad file raises whatever Pillow does."""
    original = Image.open(io.BytesIO(content))
    if (shorter := min(original.size)) <= short_side:
        return None
    # Rounded and filtered as in validation, which at this size then has nothing left to resize.
    width, height = (side * short_side // shorter for side in original.size)
    image = decode_with_pillow(content, at_least=(height, width)).resize((width, height), Image.Resampling.BILINEAR)
    if original.format == "PNG":
        original.load()  # its EXIF may follow the pixels
    exif = Image.Exif()
    if (turn := orientation(original)) > 1:
        exif[ExifTags.Base.Orientation] = turn
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, exif=exif.tobytes() if turn > 1 else b"", comment=b"")
    return file.getvalue()
