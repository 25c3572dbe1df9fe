"""What a script opens: loaders whose batches are a function of seed, epoch and sample."""

from common.data.image_data import ImageData
from common.data.loader import Loader

# fmt: off
__all__ = [
    "ImageData", "Loader",
]
# fmt: on
