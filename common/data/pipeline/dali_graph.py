"""The DALI graph that carries out a `CropPlan` and an `AugmentPlan`, for training and validation alike."""

from importlib.metadata import distributions
from typing import Any

import numpy as np

from common.base.errors import UserError
from common.data.pipeline.augment import OPERATIONS, erased_colour
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.feeder import EncodedBatch
from common.data.pipeline.policy import MAGNITUDES, Augmentation

# With 0.9, decoding a region on the GPU is reported to fail or to crash: github.com/NVIDIA/nvImageCodec/issues/55.
_CODECS_WITH_SOUND_REGIONS = ("0.8.",)
# The sizes that NVIDIA gives for ImageNet's largest images, so that the decoder never allocates in mid-run.
_GPU_DECODER_HINTS = {
    "device_memory_padding": 211_025_920,
    "host_memory_padding": 140_544_512,
    "preallocate_width_hint": 5980,
    "preallocate_height_hint": 6430,
}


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
        from common.data.pipeline.rand_augment import dali_rand_augment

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
