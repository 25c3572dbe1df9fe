"""DALI's two graphs, the overlap of batches, and whose fault a failure is."""

import io
import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from common.base.errors import UserError
from common.data.pipeline import dali
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.dali import DaliLoader, define_pipeline, pipeline_inputs
from common.data.pipeline.feeder import BadFiles
from common.data.pipeline.native import NativeLoader
from tests.data.pipeline.test_loaders import CPU, feeder_for, levels, picture
from tests.helpers import needs_dali

pytestmark = [needs_dali, pytest.mark.smoke]
GPU = torch.device("cuda", 0)


def use_graph(monkeypatch, **changes):
    monkeypatch.setattr(dali, "define_pipeline", lambda *given, **named: define_pipeline(*given, **named | changes))


def first_epoch(feeder, device=CPU, **options):
    with closing(DaliLoader(feeder, device, 1, **options)) as loader:
        return list(loader.epoch(0))


def write_photos(root, **options):
    (root / "a").mkdir()
    rotated = Image.Exif()
    rotated[0x0112] = 6
    for number, shape in enumerate([(375, 500), (500, 333), (257, 259), (90, 61), (301, 999), (200, 300)]):
        picture(*shape, number).save(
            root / f"a/{number}.jpg", quality=90, exif=rotated if number % 2 else b"", **options
        )
    picture(80, 120).save(root / "a/lossless.png")
    return root


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("exif_rotate", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0"])
def test_decoding_whole_images_gives_the_pixels_of_decoding_regions(
    tmp_path, monkeypatch, train, exif_rotate, subsampling
):
    feeder = feeder_for(write_photos(tmp_path, subsampling=subsampling), train=train)
    feeder = replace(feeder, preprocessing=Preprocessing(exif_rotate=exif_rotate))
    regions = levels(first_epoch(feeder))[0]
    use_graph(monkeypatch, whole_images=True)
    whole = levels(first_epoch(feeder))[0]
    # Where colour is subsampled, the decoder of a region lacks the neighbours of its outermost columns.
    inner = slice(8, -8) if train and subsampling == "4:2:0" else slice(None)
    assert torch.equal(whole[..., inner], regions[..., inner])
    with closing(NativeLoader(feeder, CPU, 0)) as native:
        assert (whole - levels(native.epoch(0))[0]).abs().mean(dim=(1, 2, 3)).max() < 0.5


@pytest.mark.parametrize(
    ("versions", "is_sound"),
    [(["0.8.0.22"], True), (["0.9.0.20"], False), (["0.8.0", "0.9.0"], False), (["1.0"], False), ([], False)],
)
def test_the_gpu_decodes_regions_only_with_a_codec_known_to_be_good(tmp_path, monkeypatch, versions, is_sound):
    for cuda, version in zip((12, 13), versions, strict=False):
        (about := tmp_path / f"nvidia_nvimgcodec_cu{cuda}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: nvidia-nvimgcodec-cu{cuda}\nVersion: {version}\n")
    installed = dali.distributions
    monkeypatch.setattr(dali, "distributions", lambda name: installed(name=name, path=[str(tmp_path)]))
    graph = define_pipeline(Preprocessing(), 4, 1, device_id=None, on_gpu=True, channels_last=True).serialize()
    assert b"mixed" in graph and (b"ImageSlice" in graph) == is_sound


@pytest.mark.parametrize("whole_images", [False, True])
@pytest.mark.parametrize("train", [False, True])
def test_the_gpu_graphs_are_well_formed_and_stay_on_the_gpu(train, whole_images):
    options = {"train": train, "whole_images": whole_images, "fp16": True}
    pipeline = define_pipeline(Preprocessing(), 4, 1, device_id=None, on_gpu=True, channels_last=True, **options)
    graph = pipeline.serialize()
    assert (b"jpeg_fancy_upsampling" in graph, b"preallocate_width_hint" in graph) == (not train, train)
    assert [output.device for output in pipeline._graph_outputs] == ["gpu"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_batches_in_the_autocast_type_are_what_autocast_would_make(images, dtype):
    feeder = feeder_for(images / "val", 40, 32)
    for (narrow, _), (wide, _) in zip(first_epoch(feeder, dtype=dtype), first_epoch(feeder), strict=True):
        assert narrow.dtype == dtype and torch.equal(narrow, wide.to(dtype))


def test_the_next_batch_is_in_the_pipeline_before_this_one_is_taken_out(images, monkeypatch):
    from nvidia.dali import Pipeline

    calls = []
    with closing(DaliLoader(feeder_for(images / "val", 20, 32), CPU, 1)) as loader:
        for name, letter in (("schedule_run", "+"), ("outputs", "-")):
            real = getattr(Pipeline, name)
            monkeypatch.setattr(Pipeline, name, lambda *given, r=real, c=letter: calls.append(c) or r(*given))
        list(loader.epoch(0))
    assert "".join(calls) == "++-+-+--"


@pytest.mark.parametrize(("views", "largest_batch"), [(1, 0), (2, 30)])
def test_every_pipelines_first_batch_is_a_full_one_also_on_a_resume(images, monkeypatch, views, largest_batch):
    from nvidia.dali import Pipeline

    sizes, feed = [], Pipeline.feed_input

    def watched(pipeline, name, values):
        if not hasattr(pipeline, "was_fed"):
            sizes.append(len(values))
        pipeline.was_fed = True
        feed(pipeline, name, values)

    monkeypatch.setattr(Pipeline, "feed_input", watched)
    feeder = replace(feeder_for(images / "val", 25, 32), views=views)
    with closing(DaliLoader(feeder, CPU, 1, largest_batch=largest_batch)) as loader:
        assert [len(batch[-1]) for batch in loader.epoch(0, 75)] == [5]
        loader._build()  # as after a damaged file
    assert sizes == [views * max(25, largest_batch)] * 2


def damaged_png():
    file = io.BytesIO()
    picture(40, 40).save(file, "PNG")
    return file.getvalue()[:60] + bytes(200) + file.getvalue()[260:]


@pytest.mark.parametrize("place", range(6))
def test_a_damaged_file_in_any_batch_costs_only_itself_even_after_an_abandoned_epoch(tmp_path, place):
    (tmp_path / "a").mkdir()
    for number in range(6):
        picture(40, 40, number).save(tmp_path / f"a/{number}.png")
    feeder = replace(feeder_for(tmp_path, 1, 28, train=False), bad_files=BadFiles(6, 0.5))
    sound = levels(first_epoch(feeder))[0]
    (tmp_path / f"a/{place}.png").write_bytes(damaged_png())
    with closing(DaliLoader(feeder, CPU, 1)) as loader:
        first_pipeline = weakref.ref(loader._pipeline)
        with closing(loader.epoch(0)) as abandoned:
            next(abandoned)
        assert torch.equal(levels(loader.epoch(0))[0], sound[np.arange(6) != place])
        assert first_pipeline() is None  # on a GPU it would hold on to its memory
    assert list(feeder.bad_files.reasons) == [place]


@pytest.mark.parametrize(
    "is_failing",
    [
        pytest.param(lambda files: len({file.tobytes() for file in files}) > 1, id="on batches"),
        pytest.param(lambda files: files[0].tobytes().startswith(b"\xff\xd8") and len(files[0]) < 3000, id="on photos"),
        pytest.param(lambda files: True, id="always"),
    ],
)
def test_a_failure_that_no_file_causes_is_shown_and_ends_the_run(images, monkeypatch, is_failing):
    def impossible_crops(batch, size):
        inputs = pipeline_inputs(batch, size)
        return inputs | ({"position_x": inputs["position_x"] + 5} if is_failing(inputs["files"]) else {})

    monkeypatch.setattr(dali, "pipeline_inputs", impossible_crops)
    with pytest.raises(UserError, match=r"DALI's CPU pipeline failed: .*anchor") as error:
        first_epoch(feeder_for(images / "val", 20, 32))
    assert "Stacktrace" not in str(error.value)


def test_running_out_of_memory_says_so(images, monkeypatch):
    def enormous(batch, size):
        inputs = pipeline_inputs(batch, size)
        return inputs | ({"resized": np.full_like(inputs["resized"], 2**23)} if len(set(batch.files)) > 1 else {})

    monkeypatch.setattr(dali, "pipeline_inputs", enormous)
    with pytest.raises(UserError, match=r"(?s)out of memory.*Lower --batch-size"):
        first_epoch(feeder_for(images / "val", 20, 32))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_gpus_training_graph_gives_the_native_loaders_crops(tmp_path, dtype):
    feeder = feeder_for(write_photos(tmp_path, subsampling="4:4:4"))
    batches = first_epoch(feeder, GPU, dtype=dtype, channels_last=True)
    assert all(images.is_cuda and images.dtype == dtype for images, _ in batches)
    with closing(NativeLoader(feeder, CPU, 0)) as native:
        assert (levels(batches)[0] - levels(native.epoch(0))[0]).abs().mean(dim=(1, 2, 3)).max() < 2


@pytest.mark.cuda
@pytest.mark.whole_gpu
def test_rebuilding_the_pipeline_takes_no_more_gpu_memory(tmp_path):
    (write_photos(tmp_path) / "a/damaged.png").write_bytes(damaged_png())
    feeder, free = replace(feeder_for(tmp_path), bad_files=BadFiles(8, 0.5)), []
    with closing(DaliLoader(feeder, GPU, 2)) as loader:
        for epoch in range(15):  # each rebuilds it twice or more
            list(loader.epoch(epoch))
            free.append(torch.cuda.mem_get_info()[0])
    assert free[4] - free[-1] < 2**28, free
