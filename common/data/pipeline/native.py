"""The loader without DALI: worker processes decode to uint8, and the device normalises a batch at a time."""

import warnings
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from common.data.loader import Batch, Workers
from common.data.pipeline.encoded import decode_boxes
from common.data.pipeline.feeder import Care, EncodedBatch, Feeder

_Result = tuple[Batch, dict[int, str]]  # uint8 images of all views in one tensor, their targets, and the bad files met


class NativeLoader:
    left_out = 0  # files of the split that are not among its samples

    def __init__(
        self,
        feeder: Feeder,
        device: torch.device,
        workers: int,
        *,
        channels_last: bool = False,
        pin: bool = True,
    ) -> None:
        self.sampler, self.bad_files, self._feeder = feeder.sampler, feeder.bad_files, feeder
        self._device = device
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        mean, std = torch.tensor([feeder.preprocessing.mean, feeder.preprocessing.std]).view(2, 3, 1, 1)
        self._scale, self._shift = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._workers = Workers(
            lambda job: decode_batch(self._feeder, *job), workers, pin=pin and device.type == "cuda"
        )

    def use(self, feeder: Feeder) -> None:
        """Go on with other files or sizes, between two epochs."""
        if feeder is not self._feeder:
            self.close()  # the workers have copies of the old one
            self.sampler, self.bad_files, self._feeder = feeder.sampler, feeder.bad_files, feeder

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        jobs = ((epoch, *rows) for rows in self.sampler.batches_with_copies(epoch, start))
        for pixels, *targets in self._on_device(self._workers.map(jobs)):
            yield *map(self._normalised, pixels.chunk(self._feeder.views)), *targets

    def close(self) -> None:
        self._workers.close()

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        if self._device.type != "cpu":
            images = pixels.to(torch.float32, memory_format=self._layout)
            return torch.addcmul(self._shift, images, self._scale, out=images)
        images = _on_huge_pages(pixels.shape, self._layout).copy_(pixels)
        # The kernel uses vector instructions only if the constants are repeated along a row.
        row = (1, 3, 1, images.shape[3])
        shift, scale = (each.expand(row).contiguous(memory_format=self._layout) for each in (self._shift, self._scale))
        return torch.addcmul(shift, images, scale, out=images)

    def _on_device(self, decoded: Iterator[_Result]) -> Iterator[Batch]:
        """Copy each batch on a side stream, while the model works on the one before."""
        upcoming = self._start_copy(next(decoded, None))
        while batch := upcoming:
            if self._copy_stream is not None:
                compute_stream = torch.cuda.current_stream(self._device)
                compute_stream.wait_stream(self._copy_stream)
                for tensor in batch:
                    tensor.record_stream(compute_stream)
            upcoming = self._start_copy(next(decoded, None))
            yield batch

    def _start_copy(self, batch: _Result | None) -> Batch | None:
        if batch is None:
            return None
        self.bad_files.add(batch[1])
        with torch.cuda.stream(self._copy_stream):
            return tuple(tensor.to(self._device, non_blocking=True) for tensor in batch[0])


def _on_huge_pages(shape: torch.Size, layout: torch.memory_format) -> torch.Tensor:
    """An empty batch of floats. numpy asks for huge pages; mapping torch's small ones takes longer than the copy."""
    memory = np.empty(shape.numel() + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # aligned as torch's own, since a kernel's rounding may depend on that
    strides = torch.empty(shape, memory_format=layout, device="meta").stride()
    return torch.from_numpy(memory[start : start + shape.numel()]).as_strided(shape, strides)


def decode_batch(feeder: Feeder, epoch: int, samples: np.ndarray, copies: np.ndarray | None = None) -> _Result:
    batch = feeder.read(epoch, samples, copies=copies)
    try:
        pixels = _pixels(batch, feeder)
    except Exception:  # a file that is damaged behind a sound header
        batch = feeder.read(epoch, samples, Care.DECODE, copies)
        pixels = _pixels(batch, feeder)
    return (pixels, *map(torch.from_numpy, feeder.targets(batch))), batch.bad


def _decoded_boxes(batch: EncodedBatch, feeder: Feeder) -> Iterator[tuple[int, np.ndarray]]:
    """With each one's row of the plan. A box is decoded at the smallest scale that leaves it the pixels of its crop."""
    plan, files = batch.plan, len(batch.files)
    boxes = np.concatenate([plan.corner, plan.extent], axis=1).tolist()
    room = (plan.extent // plan.resized).min(axis=1).clip(1, 8 if feeder.sampler.train and feeder.draft else 1)
    scales = (2 ** np.log2(room).astype(int)).tolist()
    for number, file in enumerate(batch.files):
        for scale in set(scales[number::files]):  # of its views
            rows = [row for row in range(number, len(boxes), files) if scales[row] == scale]
            pixels = decode_boxes(file, [boxes[row] for row in rows], feeder.preprocessing.exif_rotate, scale)
            yield from zip(rows, pixels, strict=True)


def _pixels(batch: EncodedBatch, feeder: Feeder) -> torch.Tensor:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
    preprocessing, size = feeder.preprocessing, feeder.preprocessing.size
    plans = list(zip(*(column.tolist() for column in batch.plan), strict=True))
    squares: list[Any] = [None] * len(plans)
    for row, decoded in _decoded_boxes(batch, feeder):
        _, _, resized, (y, x), flip = plans[row]
        box = torch.from_numpy(decoded)[None].permute(0, 3, 1, 2)
        # torch's uint8 resize is several times faster than Pillow's.
        box = torch.nn.functional.interpolate(box, resized, mode=preprocessing.interpolation, antialias=True)
        square = box[0, :, y : y + size, x : x + size]
        if batch.augment:
            square = batch.augment.apply(square, row, preprocessing.mean)
        squares[row] = (square.flip(2) if flip else square).permute(1, 2, 0)
    # In a worker, `default_collate` stacks straight into shared memory.
    pixels = default_collate(squares) if squares else torch.empty(0, size, size, 3, dtype=torch.uint8)
    return pixels.permute(0, 3, 1, 2)
