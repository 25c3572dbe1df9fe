"""The DALI loader. It takes files and draws from our feeder, so it resumes like the native loader."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from common.data.augment import MAGNITUDES, OPERATIONS, Augmentation, erased_colour
from common.data.crops import Preprocessing
from common.data.feeder import Care, EncodedBatch, Feeder
from common.data.loader import Batch, map_ahead, threads_on
from common.errors import UserError

_BATCHES_AHEAD = 2


class DaliLoader:
    """Reader threads feed one thread that runs the pipeline, which serves every epoch, image size and batch size."""

    def __init__(
        self,
        feeder: Feeder,
        device: torch.device,
        threads: int,
        *,
        channels_last: bool = False,
        decode_on_cpu: bool = False,
        largest_batch: int = 0,
    ) -> None:
        self.use(feeder)
        self._device, self._channels_last = device, channels_last
        self._threads = max(1, threads)
        self._on_gpu = device.type == "cuda" and not decode_on_cpu
        self._define_pipeline = partial(
            define_pipeline,
            feeder.preprocessing,
            max(largest_batch, self.sampler.batch_size),
            self._threads,
            device_id=device.index if self._on_gpu else None,
            on_gpu=self._on_gpu,
            channels_last=channels_last,
            augmentation=feeder.augmentation,
        )
        self._build()
        self._readers = ThreadPoolExecutor(self._threads, "dali-reader")  # several, to hide a disk's latency
        self._runner = threads_on(device, 1, "dali-runner")
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def use(self, feeder: Feeder) -> None:
        """Go on with other files or sizes, between two epochs."""
        self._feeder, self.sampler, self.bad_files = feeder, feeder.sampler, feeder.bad_files

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        with (
            closing(self.encoded_batches(epoch, start)) as encoded,
            closing(map_ahead(self._runner, partial(self._decode, epoch), encoded, _BATCHES_AHEAD)) as decoded,
        ):
            for batch, bad in decoded:
                self.bad_files.add(bad)
                if self._copy_stream is not None:
                    for tensor in batch:
                        tensor.record_stream(torch.cuda.current_stream(self._device))
                yield batch

    def encoded_batches(self, epoch: int, start: int = 0) -> Generator[EncodedBatch, None, None]:
        """What the pipeline is fed."""
        read = partial(self._feeder.read, epoch)
        return map_ahead(self._readers, read, self.sampler.batches(epoch, start), self._threads)

    def close(self) -> None:
        self._runner.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)

    def _build(self) -> None:
        self._pipeline = self._define_pipeline()
        try:
            self._pipeline.build()
        except RuntimeError as error:
            raise pipeline_error(error, self._on_gpu) from error

    def _decode(self, epoch: int, batch: EncodedBatch) -> tuple[Batch, dict[int, str]]:
        try:
            return self._run(batch), batch.bad
        except RuntimeError:
            self._build()  # a damaged file ends the pipeline, and DALI does not say which one it was
        # One at a time, so that a sample's fate never depends on the others in its batch.
        decoded, bad = zip(*(self._decode_alone(epoch, sample) for sample in batch.samples[:, None]), strict=True)
        with self._copying():
            joined = tuple(map(torch.cat, zip(*decoded, strict=True)))
        return joined, {sample: reason for reasons in (batch.bad, *bad) for sample, reason in reasons.items()}

    def _decode_alone(self, epoch: int, sample: np.ndarray) -> tuple[Batch, dict[int, str]]:
        for care in Care:
            batch = self._feeder.read(epoch, sample, care)
            try:
                return self._run(batch), batch.bad
            except RuntimeError as error:
                self._build()
                failure = error
        raise pipeline_error(failure, self._on_gpu) from failure

    @contextmanager
    def _copying(self) -> Iterator[None]:
        with torch.cuda.stream(self._copy_stream):
            yield
        if self._copy_stream is not None:
            self._copy_stream.synchronize()  # only this thread waits

    def _run(self, batch: EncodedBatch) -> Batch:
        plan, size = batch.plan, self._feeder.preprocessing.size
        if not batch.files:
            return torch.empty(0, 3, size, size, device=self._device), torch.empty(0, device=self._device).long()
        position = (plan.offset / np.maximum(plan.resized - size, 1)).astype(np.float32)  # in shares of the slack
        (output,) = self._pipeline.run(
            files=[np.frombuffer(content, np.uint8) for content in batch.files],
            corner=plan.corner,
            extent=plan.extent,
            resized=plan.resized.astype(np.float32),
            size=np.full(plan.resized.shape, size, np.float32),
            position_y=position[:, 0].copy(),
            position_x=position[:, 1].copy(),
            flip=plan.flip,
            **(batch.augment._asdict() if batch.augment else {}),
        )
        with self._copying():
            images = torch.from_dlpack(output.as_tensor()).to(self._device)
            labels = torch.from_numpy(batch.labels).to(self._device)
        return images.permute(0, 3, 1, 2) if self._channels_last else images, labels


def define_pipeline(
    preprocessing: Preprocessing,
    batch_size: int,
    threads: int,
    *,
    device_id: int | None,
    on_gpu: bool,
    channels_last: bool,
    augmentation: Augmentation | None = None,
) -> Any:
    """The graph that carries out a `CropPlan` and an `AugmentPlan`, for training and validation alike."""
    try:
        from nvidia.dali import fn, pipeline_def, types
    except ImportError as error:
        raise UserError(
            f"--dali needs NVIDIA DALI, which cannot be imported ({error}). On Linux, run "
            "`pip install nvidia-dali-cuda120` (nvidia-dali-cuda130 for CUDA 13), or leave out --dali."
        ) from error
    is_augmented = augmentation not in (None, Augmentation())

    def graph() -> Any:
        images = fn.decoders.image_slice(
            fn.external_source(name="files", no_copy=True),
            fn.external_source(name="corner"),
            fn.external_source(name="extent"),
            axis_names="HW",
            device="mixed" if on_gpu else "cpu",
            output_type=types.RGB,
            adjust_orientation=preprocessing.exif_rotate,
        )
        images = fn.resize(
            images, size=fn.external_source(name="resized"), interp_type=types.INTERP_LINEAR, antialias=True
        )
        if is_augmented:
            images = _augmented(images, preprocessing)
        return fn.crop_mirror_normalize(
            images,
            crop=fn.external_source(name="size"),
            crop_pos_y=fn.external_source(name="position_y"),
            crop_pos_x=fn.external_source(name="position_x"),
            mirror=fn.external_source(name="flip"),
            mean=[255 * value for value in preprocessing.mean],
            std=[255 * value for value in preprocessing.std],
            output_layout="HWC" if channels_last else "CHW",
            dtype=types.FLOAT,
        )

    # The dynamic executor gives each run new memory, so that torch can keep a batch without copying it.
    return pipeline_def(graph, enable_conditionals=is_augmented)(
        batch_size=batch_size, num_threads=threads, device_id=device_id, prefetch_queue_depth=1, exec_dynamic=True
    )


def _augmented(images: Any, preprocessing: Preprocessing) -> Any:
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug.core import select, signed_bin
    from nvidia.dali.auto_aug.trivial_augment import get_trivial_augment_wide_suite

    suite = {operation.name: operation for operation in get_trivial_augment_wide_suite()}
    images = select(
        [suite[name] for name in OPERATIONS],
        fn.external_source(name="operation"),
        images,
        magnitude_bin=signed_bin(fn.external_source(name="magnitude"), fn.external_source(name="negated")),
        num_magnitude_bins=MAGNITUDES,
        fill_value=0,
        interp_type=types.INTERP_LINEAR,
    )
    return fn.erase(
        images,
        anchor=fn.cast(fn.external_source(name="erase_corner"), dtype=types.FLOAT),
        shape=fn.cast(fn.external_source(name="erase_extent"), dtype=types.FLOAT),
        axis_names="HW",
        fill_value=erased_colour(preprocessing.mean),
    )


def pipeline_error(error: Exception, on_gpu: bool) -> UserError:
    reason = " ".join(str(error).split())[:400]
    if not on_gpu:
        return UserError(f"DALI's CPU pipeline failed: {reason}\nLeave out --dali to use the native loader.")
    return UserError(
        f"DALI's GPU pipeline failed: {reason}\nThis torch is built for CUDA {torch.version.cuda}. With CUDA 13, "
        "run `pip uninstall nvidia-dali-cuda120` and `pip install nvidia-dali-cuda130`. Or decode on the CPU "
        "with --dali_cpu, or leave out --dali to use the native loader."
    )
