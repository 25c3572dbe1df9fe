"""The DALI loader. It takes files and crops from our feeder, so it resumes like the native loader."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from common.data.crops import Preprocessing
from common.data.encoded import decode_with_pillow
from common.data.feeder import EncodedBatch, Feeder
from common.data.loader import Batch
from common.errors import UserError

In = TypeVar("In")
Out = TypeVar("Out")
_BATCHES_AHEAD = 2


class DaliLoader:
    """Reader threads feed one thread that runs the pipeline, which is built once and serves every epoch."""

    def __init__(
        self,
        feeder: Feeder,
        device: torch.device,
        threads: int,
        *,
        channels_last: bool = False,
        decode_on_cpu: bool = False,
    ) -> None:
        self.sampler = feeder.sampler
        self._feeder, self._device, self._channels_last = feeder, device, channels_last
        self._threads = max(1, threads)
        on_gpu = device.type == "cuda" and not decode_on_cpu
        self._pipeline = define_pipeline(
            feeder.preprocessing,
            self.sampler.batch_size,
            self._threads,
            device_id=device.index if on_gpu else None,
            on_gpu=on_gpu,
            channels_last=channels_last,
        )
        self._on_gpu = on_gpu
        try:
            self._pipeline.build()
        except RuntimeError as error:
            raise pipeline_error(error, on_gpu) from error
        self._readers = ThreadPoolExecutor(self._threads, "dali-reader")  # several, to hide a disk's latency
        self._runner = ThreadPoolExecutor(1, "dali-runner")
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        with (
            closing(self.encoded_batches(epoch, start)) as encoded,
            closing(_map_ahead(self._runner, self._decode, encoded, _BATCHES_AHEAD)) as decoded,
        ):
            for batch in decoded:
                if self._copy_stream is not None:
                    for tensor in batch:
                        tensor.record_stream(torch.cuda.current_stream(self._device))
                yield batch

    def encoded_batches(self, epoch: int, start: int = 0) -> Generator[EncodedBatch, None, None]:
        """What the pipeline is fed."""
        read = partial(self._feeder.read, epoch)
        return _map_ahead(self._readers, read, self.sampler.batches(epoch, start), self._threads)

    def close(self) -> None:
        self._runner.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def _decode(self, batch: EncodedBatch) -> Batch:
        plan = batch.plan
        slack = plan.resized - self._feeder.preprocessing.size
        position = (plan.offset / np.maximum(slack, 1)).astype(np.float32)  # DALI counts it in shares of the slack
        try:
            (output,) = self._pipeline.run(
                files=[np.frombuffer(content, np.uint8) for content in batch.files],
                corner=plan.corner,
                extent=plan.extent,
                resized=plan.resized.astype(np.float32),
                position_y=position[:, 0].copy(),
                position_x=position[:, 1].copy(),
                flip=plan.flip,
            )
        except RuntimeError as error:
            raise self._explain(error, batch) from error
        with torch.cuda.stream(self._copy_stream):
            images = torch.from_dlpack(output.as_tensor()).to(self._device)
            labels = torch.from_numpy(batch.labels).to(self._device)
        if self._copy_stream is not None:
            self._copy_stream.synchronize()  # only this thread waits
        return images.permute(0, 3, 1, 2) if self._channels_last else images, labels

    def _explain(self, error: RuntimeError, batch: EncodedBatch) -> UserError:
        """DALI does not name a bad file, so look for one."""
        for sample, content in zip(batch.samples, batch.files, strict=True):
            try:
                decode_with_pillow(content)
            except Exception as reason:
                return self._feeder.unreadable(sample, reason)
        return pipeline_error(error, self._on_gpu)


def define_pipeline(
    preprocessing: Preprocessing,
    batch_size: int,
    threads: int,
    *,
    device_id: int | None,
    on_gpu: bool,
    channels_last: bool,
) -> Any:
    """The graph that carries out a `CropPlan`, for training and validation alike."""
    try:
        from nvidia.dali import Pipeline, fn, types
    except ImportError as error:
        raise UserError(
            f"--dali needs NVIDIA DALI, which cannot be imported ({error}). On Linux, run "
            "`pip install nvidia-dali-cuda120` (nvidia-dali-cuda130 for CUDA 13), or leave out --dali."
        ) from error

    # The dynamic executor gives each run new memory, so that torch can keep a batch without copying it.
    pipeline = Pipeline(batch_size, threads, device_id, prefetch_queue_depth=1, exec_dynamic=True)
    with pipeline:
        images = fn.decoders.image_slice(
            fn.external_source(name="files", no_copy=True),
            fn.external_source(name="corner"),
            fn.external_source(name="extent"),
            axis_names="HW",
            device="mixed" if on_gpu else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,  # like Pillow and torchvision, ignore EXIF rotation
        )
        images = fn.resize(
            images, size=fn.external_source(name="resized"), interp_type=types.INTERP_LINEAR, antialias=True
        )
        images = fn.crop_mirror_normalize(
            images,
            crop=(preprocessing.size, preprocessing.size),
            crop_pos_y=fn.external_source(name="position_y"),
            crop_pos_x=fn.external_source(name="position_x"),
            mirror=fn.external_source(name="flip"),
            mean=[255 * value for value in preprocessing.mean],
            std=[255 * value for value in preprocessing.std],
            output_layout="HWC" if channels_last else "CHW",
            dtype=types.FLOAT,
        )
        pipeline.set_outputs(images)
    return pipeline


def pipeline_error(error: Exception, on_gpu: bool) -> UserError:
    reason = " ".join(str(error).split())[:400]
    if not on_gpu:
        return UserError(f"DALI's CPU pipeline failed: {reason}\nLeave out --dali to use the native loader.")
    return UserError(
        f"DALI's GPU pipeline failed: {reason}\nThis torch is built for CUDA {torch.version.cuda}. With CUDA 13, "
        "run `pip uninstall nvidia-dali-cuda120` and `pip install nvidia-dali-cuda130`. Or decode on the CPU "
        "with --dali_cpu, or leave out --dali to use the native loader."
    )


def _map_ahead(
    pool: ThreadPoolExecutor, function: Callable[[In], Out], items: Iterable[In], ahead: int
) -> Generator[Out, None, None]:
    """`pool.map`, but never more than `ahead` items in front of the consumer."""
    pending: deque[Future[Out]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])
