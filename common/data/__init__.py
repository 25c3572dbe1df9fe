"""What a script opens: loaders whose batches are a function of seed, epoch and sample."""

from common.data.image_data import ImageData
from common.data.loader import Loader

__all__ = ["ImageData", "Loader"]
