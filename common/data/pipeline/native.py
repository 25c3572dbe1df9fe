"""The loader without DALI: worker processes decode to uint8, and the device normalises a batch at a time."""

import atexit
import ctypes
import gc
import signal
import sys
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing import connection
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from common.base.errors import UserError
from common.base.signals import STOP_SIGNALS
from common.data.loader import Batch
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import Care, EncodedBatch, Feeder
from common.data.sources.encoded import decode_with_pillow

Job = tuple[int, np.ndarray, np.ndarray]  # an epoch, and the samples of one batch with their copy numbers
Decoded = tuple[torch.Tensor, torch.Tensor, dict[int, str]]  # uint8 images, labels, and the bad files met
_Result = tuple[Batch, dict[int, str]]  # the same with the images of all views in one tensor, and any indices
_PR_SET_PDEATHSIG = 1
_SECONDS_TO_END = 3  # for a worker that is asked to
_FULL_SHARED_MEMORY = ("No space left on device", "</torch_")  # the second starts the names of torch's files there


class NativeLoader:
    def __init__(
        self,
        feeder: Feeder,
        device: torch.device,
        workers: int,
        *,
        channels_last: bool = False,
        pin: bool = True,
    ) -> None:
        self.sampler, self.bad_files, self._decoder = feeder.sampler, feeder.bad_files, _Decoder(feeder)
        self._device = device
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        mean, std = torch.tensor([feeder.preprocessing.mean, feeder.preprocessing.std]).view(2, 3, 1, 1)
        self._scale, self._shift = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._jobs: list[Job] = []
        self._loader = DataLoader(
            self._decoder,
            batch_size=None,
            sampler=self._jobs,
            num_workers=workers,
            pin_memory=pin and device.type == "cuda",
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=die_with_parent,
            generator=torch.Generator(),  # or it would draw from the model's generator
        )

    def use(self, feeder: Feeder) -> None:
        """Go on with other files or sizes, between two epochs."""
        if feeder is not self._decoder.feeder:
            self.close()  # the workers have copies of the old one
            self.sampler, self.bad_files, self._decoder.feeder = feeder.sampler, feeder.bad_files, feeder

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        self._jobs[:] = [(epoch, *rows) for rows in self.sampler.batches_with_copies(epoch, start)]
        if self._loader._iterator is None:
            atexit.register(self.close)  # Python's own way to end workers is a SIGTERM, which these block
        for pixels, *targets in self._on_device(self._decoded()):
            yield *map(self._normalised, pixels.chunk(self._decoder.feeder.views)), *targets

    def close(self) -> None:
        atexit.unregister(self.close)
        workers: Any = self._loader._iterator
        if workers is not None:
            killer = threading.Timer(_SECONDS_TO_END, lambda: [worker.kill() for worker in workers._workers])
            killer.start()  # Python would wait for a stuck worker for ever
            workers._shutdown_workers()
            killer.cancel()
            self._loader._iterator = None

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        images = pixels.to(torch.float32, memory_format=self._layout)
        return torch.addcmul(self._shift, images, self._scale, out=images)

    def _decoded(self) -> Iterator[_Result | UserError]:
        try:
            with _forking_workers():
                batches = iter(self._loader)
            yield from batches
        except (RuntimeError, OSError, EOFError) as error:
            workers = getattr(self._loader._iterator, "_workers", [])
            ended = connection.wait([worker.sentinel for worker in workers], timeout=1)  # its sockets close first
            codes = [worker.join() or worker.exitcode for worker in workers if worker.sentinel in ended]
            if -signal.SIGBUS in codes or any(words in str(error) for words in _FULL_SHARED_MEMORY):
                raise UserError(
                    "/dev/shm is too small for the batches of the loader's workers. Enlarge it (in Docker, with "
                    "--shm-size=8g), lower --workers, or use --workers 0 or --dali, which do without it."
                ) from error
            if not codes:
                raise
            how = signal.strsignal(-codes[0]) if codes[0] < 0 else f"exit status {codes[0]}"
            raise UserError(
                f"A worker of the loader has died ({how}), most likely for lack of memory. Lower --workers or ask "
                "for more memory, and run the command again to continue from the last checkpoint."
            ) from error

    def _on_device(self, decoded: Iterator[_Result | UserError]) -> Iterator[Batch]:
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

    def _start_copy(self, batch: _Result | UserError | None) -> Batch | None:
        if isinstance(batch, UserError):
            raise batch
        if batch is None:
            return None
        self.bad_files.add(batch[1])
        with torch.cuda.stream(self._copy_stream):
            return tuple(tensor.to(self._device, non_blocking=True) for tensor in batch[0])


class _Decoder(Dataset[_Result | UserError]):
    def __init__(self, feeder: Feeder) -> None:
        self.feeder = feeder

    def __getitem__(self, job: Job) -> _Result | UserError:
        try:
            tensors, bad = _decode(self.feeder, *job)
        except UserError as error:
            return error  # raised here, DataLoader would wrap it in a traceback
        if get_worker_info():  # the queue would do this on a thread, where a failure loses the batch and hangs the run
            tensors = tuple(tensor.share_memory_() for tensor in tensors)
        return tensors, bad


def decode_batch(feeder: Feeder, epoch: int, samples: np.ndarray) -> Decoded:
    (pixels, labels, *_), bad = _decode(feeder, epoch, samples)
    return pixels, labels, bad


def _decode(feeder: Feeder, epoch: int, samples: np.ndarray, copies: np.ndarray | None = None) -> _Result:
    batch = feeder.read(epoch, samples, copies=copies)
    try:
        pixels = _pixels(batch, feeder.preprocessing)
    except Exception:  # a file that is damaged behind a sound header
        batch = feeder.read(epoch, samples, Care.DECODE, copies)
        pixels = _pixels(batch, feeder.preprocessing)
    return (pixels, *map(torch.from_numpy, feeder.targets(batch))), batch.bad


def _pixels(batch: EncodedBatch, preprocessing: Preprocessing) -> torch.Tensor:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
    size = preprocessing.size
    plans = list(zip(*(column.tolist() for column in batch.plan), strict=True))
    squares: list[Any] = [None] * len(plans)
    for number, file in enumerate(batch.files):
        image = decode_with_pillow(file, preprocessing.exif_rotate)
        for row in range(number, len(plans), len(batch.files)):  # its views
            (top, left), (height, width), resized, (y, x), flip = plans[row]
            crop = image if (width, height) == image.size else image.crop((left, top, left + width, top + height))
            box = torch.from_numpy(np.asarray(crop))[None].permute(0, 3, 1, 2)
            # torch's uint8 resize is several times faster than Pillow's.
            box = torch.nn.functional.interpolate(box, resized, mode=preprocessing.interpolation, antialias=True)
            square = box[0, :, y : y + size, x : x + size]
            if batch.augment:
                square = batch.augment.apply(square, row, preprocessing.mean)
            squares[row] = (square.flip(2) if flip else square).permute(1, 2, 0)
    # In a worker, `default_collate` stacks straight into shared memory.
    pixels = default_collate(squares) if squares else torch.empty(0, size, size, 3, dtype=torch.uint8)
    return pixels.permute(0, 3, 1, 2)


@contextmanager
def _forking_workers() -> Iterator[None]:
    # Workers inherit the mask. Launchers signal the whole process group, and the rank must outlive that.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    on_child_exit = signal.getsignal(signal.SIGCHLD)
    gc.freeze()  # a worker that collects its parent's garbage can hang, on a DALI pipeline for one
    try:
        yield
    finally:
        gc.unfreeze()
        # torch's handler reports a dead worker from any line, even amid a save. Without it, asking for a batch does.
        if signal.getsignal(signal.SIGCHLD) is not on_child_exit:
            signal.signal(signal.SIGCHLD, on_child_exit or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def die_with_parent(_worker: int) -> None:
    """A worker that outlived its rank would hold the rank's sockets open, and hide its death from its peers."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
