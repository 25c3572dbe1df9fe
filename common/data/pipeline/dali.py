"""The DALI loader, and its graph. It takes files and draws from our feeder, so it resumes like the native loader."""

import io
import logging
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from importlib.metadata import distributions
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.base.console import EVERY_RANK
from common.base.errors import UserError
from common.data.loader import Batch, map_ahead, threads_on
from common.data.pipeline.augment import OPERATIONS, dali_rand_augment, erased_colour
from common.data.pipeline.crops import MAGNITUDES, Augmentation, Preprocessing, random_crops
from common.data.pipeline.feeder import Care, EncodedBatch, Feeder

log = logging.getLogger(__name__)

_BATCHES_AHEAD = 2
_IN_PIPELINE = 2  # one is decoded while the one before is resized and normalised
_PROBE_SIDE = 256
_ODD_FILES = 3  # that only Pillow decodes; where they are more, and most of a batch, the fault is DALI's
# With 0.9, decoding a region on the GPU is reported to fail or to crash: github.com/NVIDIA/nvImageCodec/issues/55.
_CODECS_WITH_SOUND_REGIONS = ("0.8.",)
# The sizes that NVIDIA gives for ImageNet's largest images, so that the decoder never allocates in mid-run.
_GPU_DECODER_HINTS = {
    "device_memory_padding": 211_025_920,
    "host_memory_padding": 140_544_512,
    "preallocate_width_hint": 5980,
    "preallocate_height_hint": 6430,
}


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


def gpu_decodes_regions() -> bool:
    """Whether the installed nvImageCodec, which is DALI's decoder, is known to do that rightly."""
    names = (f"nvidia-nvimgcodec-cu{cuda}" for cuda in (12, 13))
    versions = [package.version for name in names for package in distributions(name=name)]
    return bool(versions) and all(version.startswith(_CODECS_WITH_SOUND_REGIONS) for version in versions)


def pipeline_inputs(batch: EncodedBatch, size: int) -> dict[str, Any]:
    plan, views = batch.plan, len(batch.plan.flip) // len(batch.files)
    position = (plan.offset / np.maximum(plan.resized - size, 1)).astype(np.float32)  # in shares of the slack
    return {
        "files": [np.frombuffer(content, np.uint8) for content in batch.files] * views,
        "corner": plan.corner,
        "extent": plan.extent,
        "resized": plan.resized.astype(np.float32),
        "size": np.full(plan.resized.shape, size, np.float32),
        "position_y": position[:, 0].copy(),
        "position_x": position[:, 1].copy(),
        "flip": plan.flip,
        **(batch.augment._asdict() if batch.augment else {}),
    }


def define_pipeline(
    preprocessing: Preprocessing,
    batch_size: int,
    threads: int,
    *,
    device_id: int | None,
    on_gpu: bool,
    channels_last: bool,
    augmentation: Augmentation | None = None,
    train: bool = True,
    whole_images: bool | None = None,
    fp16: bool = False,
    queue_depth: int = 1,
) -> Any:
    """`whole_images` crops after decoding. By default that is so only where decoding just the crop is not safe."""
    try:
        from nvidia.dali import fn, pipeline_def, types
    except ImportError as error:
        raise UserError(
            f"--dali needs NVIDIA DALI, which cannot be imported ({error}). On Linux, run "
            "`pip install nvidia-dali-cuda120` (nvidia-dali-cuda130 for CUDA 13), or leave out --dali."
        ) from error
    is_augmented = augmentation not in (None, Augmentation())
    if whole_images is None:
        whole_images = on_gpu and not gpu_decodes_regions()
    interpolation = types.INTERP_CUBIC if preprocessing.interpolation == "bicubic" else types.INTERP_LINEAR
    decoder: dict[str, Any] = {"output_type": types.RGB, "adjust_orientation": preprocessing.exif_rotate}
    if on_gpu:
        # Pillow and DALI's CPU decoder upsample colour in the fancy way, which published accuracies depend on.
        decoder |= {"device": "mixed", **(_GPU_DECODER_HINTS if train else {"jpeg_fancy_upsampling": True})}

    def graph() -> Any:
        files = fn.external_source(name="files", no_copy=True)
        box = fn.external_source(name="corner"), fn.external_source(name="extent")
        if whole_images:
            images = fn.slice(fn.decoders.image(files, **decoder), start=box[0], shape=box[1], axis_names="HW")
        else:
            images = fn.decoders.image_slice(files, *box, axis_names="HW", **decoder)
        images = fn.resize(images, size=fn.external_source(name="resized"), interp_type=interpolation, antialias=True)
        if is_augmented:
            images = _erased(_augmented(images, augmentation), preprocessing)
        return fn.crop_mirror_normalize(
            images,
            crop=fn.external_source(name="size"),
            crop_pos_y=fn.external_source(name="position_y"),
            crop_pos_x=fn.external_source(name="position_x"),
            mirror=fn.external_source(name="flip"),
            mean=[255 * value for value in preprocessing.mean],
            std=[255 * value for value in preprocessing.std],
            output_layout="HWC" if channels_last else "CHW",
            dtype=types.FLOAT16 if fp16 else types.FLOAT,
        )

    # The dynamic executor gives each run new memory, so that torch can keep a batch without copying it.
    return pipeline_def(graph, enable_conditionals=is_augmented)(
        batch_size=batch_size,
        num_threads=threads,
        device_id=device_id,
        prefetch_queue_depth=queue_depth,
        exec_dynamic=True,
    )


def _augmented(images: Any, augmentation: Augmentation | None) -> Any:
    if augmentation is not None and augmentation.rand_augment is not None:
        return dali_rand_augment(images, augmentation.rand_augment[0])
    return _trivial_augment(images)


def _trivial_augment(images: Any) -> Any:
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug.core import select, signed_bin
    from nvidia.dali.auto_aug.trivial_augment import get_trivial_augment_wide_suite

    suite = {operation.name: operation for operation in get_trivial_augment_wide_suite()}
    return select(
        [suite[name] for name in OPERATIONS],
        fn.external_source(name="operation"),
        images,
        magnitude_bin=signed_bin(fn.external_source(name="magnitude"), fn.external_source(name="negated")),
        num_magnitude_bins=MAGNITUDES,
        fill_value=0,
        interp_type=types.INTERP_LINEAR,
    )


def _erased(images: Any, preprocessing: Preprocessing) -> Any:
    from nvidia.dali import fn, types

    return fn.erase(
        images,
        anchor=fn.cast(fn.external_source(name="erase_corner"), dtype=types.FLOAT),
        shape=fn.cast(fn.external_source(name="erase_extent"), dtype=types.FLOAT),
        axis_names="HW",
        fill_value=erased_colour(preprocessing.mean),
    )
