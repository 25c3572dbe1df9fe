"""From the bytes of images to batches."""
