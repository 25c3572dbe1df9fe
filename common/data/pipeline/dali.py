"""The DALI loader. It takes files and draws from our feeder, so it resumes like the native loader."""

import io
import logging
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.base.console import EVERY_RANK
from common.base.errors import UserError
from common.data.loader import Batch, map_ahead, threads_on
from common.data.pipeline.crops import random_crops
from common.data.pipeline.dali_graph import define_pipeline, gpu_decodes_regions, pipeline_inputs
from common.data.pipeline.feeder import Care, EncodedBatch, Feeder

log = logging.getLogger(__name__)

_BATCHES_AHEAD = 2
_IN_PIPELINE = 2  # one is decoded while the one before is resized and normalised
_PROBE_SIDE = 256
_ODD_FILES = 3  # that only Pillow decodes; where they are more, and most of a batch, the fault is DALI's


class DaliLoader:
    """Reader threads feed one thread that runs the pipeline, which serves every epoch, image size and batch size."""

    left_out = 0  # files of the split that are not among its samples

    def __init__(
        self,
        feeder: Feeder,
        device: torch.device,
        threads: int,
        *,
        channels_last: bool = False,
        decode_on_cpu: bool = False,
        largest_batch: int = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.use(feeder)
        self._device, self._channels_last, self._dtype = device, channels_last, dtype
        self._threads = max(1, threads)
        self._on_gpu = device.type == "cuda" and not decode_on_cpu
        self._largest_batch = max(largest_batch, self.sampler.batch_size)
        self._define_pipeline = partial(
            define_pipeline,
            feeder.preprocessing,
            self._largest_batch * feeder.views,
            self._threads,
            device_id=device.index if self._on_gpu else None,
            on_gpu=self._on_gpu,
            channels_last=channels_last,
            augmentation=feeder.augmentation,
            train=self.sampler.train,
            whole_images=self._on_gpu and not (self.sampler.train and gpu_decodes_regions()),
            fp16=dtype == torch.float16 and self._on_gpu,
            queue_depth=_IN_PIPELINE,
        )
        self._running: EncodedBatch | None = None  # in the pipeline, ahead of its turn
        self._converted: set[object] = set()
        self._build()
        self._readers = ThreadPoolExecutor(self._threads, "dali-reader")  # several, to hide a disk's latency
        self._runner = threads_on(device, 1, "dali-runner")
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def use(self, feeder: Feeder) -> None:
        """Go on with other files or sizes, between two epochs."""
        self._feeder, self.sampler, self.bad_files = feeder, feeder.sampler, feeder.bad_files

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        with closing(self.encoded_batches(epoch, start)) as encoded:
            jobs: Iterator[Any] = pairwise(chain(encoded, [None]))
            with closing(map_ahead(self._runner, lambda job: self._decode(epoch, *job), jobs, _BATCHES_AHEAD)) as done:
                for batch, bad in done:
                    self.bad_files.add(bad)
                    if self._copy_stream is not None:
                        for tensor in batch:
                            tensor.record_stream(torch.cuda.current_stream(self._device))
                    yield batch

    def encoded_batches(self, epoch: int, start: int = 0) -> Generator[EncodedBatch, None, None]:
        """What the pipeline is fed."""
        read, jobs = partial(self._feeder.read, epoch), self.sampler.batches_with_copies(epoch, start)
        return map_ahead(self._readers, lambda job: read(job[0], copies=job[1]), jobs, self._threads)

    def close(self) -> None:
        self._runner.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self._drop_pipeline()

    def _drop_pipeline(self) -> None:
        # In this order: the pipeline reads the files of a running batch in place.
        self._pipeline: Any = None
        self._running = None

    def _build(self) -> None:
        """A new pipeline, tried on a sound JPEG. If it fails on that, none of the user's files is at fault."""
        self._drop_pipeline()  # its memory serves the new one
        self._pipeline = self._define_pipeline()
        # The decoder fixes from its first batch how many images of each go to the GPU's JPEG hardware.
        probes = [_probe(self._feeder, size) for size in (self._largest_batch, *[1] * (_IN_PIPELINE - 1))]
        try:
            self._pipeline.build()
            # DALI's first run takes a whole queue of batches, and each later one takes a single batch.
            for probe in probes:
                self._feed(probe)
            self._pipeline.schedule_run()
            for _ in range(_IN_PIPELINE):
                self._pipeline.outputs()
        except (RuntimeError, MemoryError) as error:
            raise pipeline_error(error, self._on_gpu) from error

    def _decode(self, epoch: int, batch: EncodedBatch, following: EncodedBatch | None) -> tuple[Batch, dict[int, str]]:
        try:
            return self._run(batch, following), batch.bad
        except (RuntimeError, MemoryError) as error:
            failure = pipeline_error(error, self._on_gpu)  # without the traceback, which holds the old pipeline
        self._build()  # a damaged file ends the pipeline, and DALI does not say which one it was
        # One at a time, so that a sample's fate never depends on the others in its batch.
        decoded, bad, converted = [], dict(batch.bad), 0
        for sample, copy in zip(batch.samples[:, None], batch.copies[:, None], strict=True):
            alone, reasons, is_converted = self._decode_alone(epoch, sample, copy)
            decoded.append(alone)
            bad, converted = bad | reasons, converted + is_converted
            if converted > max(_ODD_FILES, len(decoded) / 2):
                raise failure
        if bad == batch.bad and not converted:  # no file is at fault
            raise failure
        with self._copying():
            return tuple(map(torch.cat, zip(*decoded, strict=True))), bad

    def _decode_alone(self, epoch: int, sample: np.ndarray, copy: np.ndarray) -> tuple[Batch, dict[int, str], bool]:
        """The sample, the bad files that it met, and whether Pillow had to decode it."""
        for care in Care:
            batch = self._feeder.read(epoch, sample, care, copy)
            try:
                decoded = self._run(batch)
            except (RuntimeError, MemoryError) as error:
                failure = pipeline_error(error, self._on_gpu)
            else:
                if care is Care.CONVERT and (path := self._feeder.folder.path(sample.item())) not in self._converted:
                    self._converted.add(path)
                    log.warning(f"DALI cannot decode {path}, so Pillow does, slowly.", extra=EVERY_RANK)
                return decoded, batch.bad, care is Care.CONVERT
            self._build()
        raise failure

    @contextmanager
    def _copying(self) -> Iterator[None]:
        with torch.cuda.stream(self._copy_stream):
            yield
        if self._copy_stream is not None:
            self._copy_stream.synchronize()  # only this thread waits

    def _feed(self, batch: EncodedBatch) -> None:
        for name, values in pipeline_inputs(batch, self._feeder.preprocessing.size).items():
            self._pipeline.feed_input(name, values)

    def _start(self, batch: EncodedBatch) -> None:
        self._running = batch
        self._feed(batch)
        self._pipeline.schedule_run()

    def _run(self, batch: EncodedBatch, following: EncodedBatch | None = None) -> Batch:
        """The pipeline starts on `following` before it has finished `batch`."""
        if not batch.files:
            images = torch.empty(0, 3, *[self._feeder.preprocessing.size] * 2, dtype=self._dtype, device=self._device)
            return images, torch.empty(0, device=self._device).long()
        if self._running is not batch:
            self._discard_running()
            self._start(batch)
        self._running = None
        if following and following.files:
            self._start(following)
        (output,) = self._pipeline.outputs()
        with self._copying():
            images = torch.from_dlpack(output.as_tensor()).to(self._dtype).to(self._device)
            targets = [torch.from_numpy(values).to(self._device) for values in self._feeder.targets(batch)]
        images = images.permute(0, 3, 1, 2) if self._channels_last else images
        # After `chunk`, autograd would take a change in place to one view for a change to all.
        return *(images.unsafe_chunk(self._feeder.views) if self._feeder.views > 1 else [images]), *targets

    def _discard_running(self) -> None:
        """An epoch that was left early leaves a batch behind, perhaps with a damaged file."""
        if self._running is not None:
            try:
                self._pipeline.outputs()
            except RuntimeError:
                self._build()


def _probe(feeder: Feeder, size: int) -> EncodedBatch:
    file, samples, ids = io.BytesIO(), np.arange(size), np.arange(size * feeder.views)
    Image.radial_gradient("L").resize((_PROBE_SIDE, _PROBE_SIDE)).convert("RGB").save(file, "JPEG")
    plan = random_crops(np.full((len(ids), 2), _PROBE_SIDE), ids, 0, 0, feeder.preprocessing)
    return EncodedBatch(samples, [file.getvalue()] * size, samples, plan, feeder.plan_augmentation(0, ids))


def pipeline_error(error: Exception, on_gpu: bool) -> UserError:
    # DALI wraps the cause in the place of the operator, and follows it with a C++ stack.
    cause = str(error).partition("Stacktrace")[0].partition("Current pipeline")[0].rpartition("encountered:")[2]
    reason = " ".join(cause.split())[:600] or type(error).__name__
    if isinstance(error, MemoryError) or any(
        words in reason.lower() for words in ("out of memory", "bad_alloc", "allocate")
    ):
        return UserError(f"DALI is out of memory: {reason}\nLower --batch-size or --workers, or leave out --dali.")
    if not on_gpu:
        return UserError(f"DALI's CPU pipeline failed: {reason}\nLeave out --dali to use the native loader.")
    return UserError(
        f"DALI's GPU pipeline failed: {reason}\nThis torch is built for CUDA {torch.version.cuda}. With CUDA 13, "
        "run `pip uninstall nvidia-dali-cuda120` and `pip install nvidia-dali-cuda130`. Or decode on the CPU "
        "with --dali_cpu, or leave out --dali to use the native loader."
    )
