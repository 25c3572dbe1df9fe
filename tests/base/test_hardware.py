"""Drivers that do not suit torch, and the flags that choose kernels."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

from common.base import hardware
from common.base.errors import UserError
from tests.helpers import (
    COMPILED_TEST,
    TINY,
    assert_same_weights,
    only_error,
    parse_args,
    require_compiled,
    start,
    train,
    weights,
)
from tests.testbed.jobs import ROOT, Job

needs_cuda_13_without_gpu = pytest.mark.skipif(
    not (shutil.which("gcc") and (torch.version.cuda or "").startswith("13")) or torch.cuda.is_available(),
    reason="needs gcc, a CUDA 13 build of torch, and no GPU",
)


def driver(folder, version, start=0):
    """The variables that put a driver library of that version in front of the system's."""
    source = f"int cuDriverGetVersion(int *v) {{ *v = {version}; return 0; }} int cuInit(int f) {{ return {start}; }}"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", folder / "libcuda.so.1"], input=source.encode(), check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@needs_cuda_13_without_gpu
def test_an_old_driver_stops_the_script(tmp_path):
    command = [sys.executable, "train_imagenet.py", "--test"]
    done = subprocess.run(command, cwd=ROOT, env=driver(tmp_path, 12040), capture_output=True, text=True)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr
    assert all(words in done.stderr for words in ("CUDA up to 12.4", "driver 580", "whl/cu126", "--device cpu"))


@needs_cuda_13_without_gpu
@pytest.mark.parametrize(
    ("version", "start", "visible", "words"),
    [
        (11080, 0, "0", "to 525 or newer"),
        (13000, 803, "0", "CUDA does not start"),
        (12040, 100, "0", None),  # a node without a GPU
        (12040, 0, "", None),
    ],
)
def test_other_drivers(tmp_path, monkeypatch, version, start, visible, words):
    driver(tmp_path, version, start)
    monkeypatch.setattr(hardware, "_DRIVER_LIBRARY", str(shutil.move(tmp_path / "libcuda.so.1", tmp_path / "other.so")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if words is None:
        assert hardware.count_gpus() == 0
    else:
        with pytest.raises(UserError, match=words):
            hardware.count_gpus()


def test_a_gpu_that_is_older_than_torchs_kernels_or_only_emulates_bf16(monkeypatch):
    v100 = {
        "get_arch_list": lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "get_device_capability": lambda _: (7, 0),
        "get_device_name": lambda _: "V100",
        "is_bf16_supported": lambda including_emulation=True: including_emulation,
    }
    for name, function in v100.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert not hardware.has_bf16(torch.device("cuda"))
    with pytest.raises(UserError, match=r"no kernels for the V100.*cu126"):
        hardware.require_kernels(torch.device("cuda"))


def with_bf16(_rank):
    from common.cli import flags

    flags.has_bf16 = lambda _: True


def test_by_default_a_run_takes_bf16_where_there_is_one_and_keeps_its_type(few_images, tmp_path):
    flags = ["--epochs", 1, "--iters", 4]
    for name, first, second in (("bf16", with_bf16, None), ("fp32", None, with_bf16)):
        train(few_images, tmp_path / name, *flags, "--precision", name, "--max-steps", 2)
        assert f"--precision {name}, as it began" in train(few_images, tmp_path / name, *flags, prepare=second)
        auto = tmp_path / f"auto-{name}"
        train(few_images, auto, *flags, "--max-steps", 2, prepare=first)
        train(few_images, auto, *flags, "--max-steps", 1, "--precision", name)
        assert f"this run is in {name}" in train(few_images, auto, *flags, "--precision", "auto", prepare=second)
        assert_same_weights(auto, tmp_path / name)
        assert json.loads((auto / "config.json").read_text())["precision"] == name
    assert "was auto and is now fp32" in only_error(
        start(few_images, tmp_path / "auto-bf16", *flags, "--precision", "fp32")
    )

    torch.save(weights(tmp_path / "bf16"), tmp_path / "foreign.pt")
    for name, source in (("bf16", tmp_path / "auto-bf16"), ("fp32", tmp_path / "foreign.pt")):
        output = train(few_images, tmp_path / f"scored-{name}", "-e", "--init-from", source, prepare=with_bf16)
        assert f"this evaluation is in {name}" in output


@pytest.mark.parametrize("script", ["train_imagenet", "train_lowrank", "train_gossip", "trainer_multi"])
def test_only_the_standard_recipe_defaults_to_auto(script):
    own, standard = (parse_args(flags, script)[0].precision for flags in ([], ["--recipe", "standard"]))
    assert (own, standard) == ("auto" if script == "train_imagenet" else "fp32", "auto")


def test_fp32_beside_the_default_gets_its_own_run(images, tmp_path, monkeypatch, launch):
    monkeypatch.chdir(tmp_path)
    for flags in (["--precision", "fp32"], []):
        assert "Resuming" not in launch("--data", images, *TINY, "-b", 8, "--max-steps", 1, *flags)


def test_a_later_precision_wins_over_a_recipes():
    recipe = f"@{ROOT / 'recipes/classic.args'}"
    assert parse_args([recipe, "--amp"])[0].precision == "fp16"
    assert parse_args([recipe, "--precision", "fp32"])[0].precision == "fp32"


def report_kernels(_rank):
    from common.run.loop import Run

    begin = Run.begin

    def reporting(*given, **named):
        print(f"matmul {torch.backends.cuda.matmul.allow_tf32}, tuning {torch.backends.cudnn.benchmark}.")
        begin(*given, **named)

    Run.begin = reporting


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dataset mnist", "matmul True, tuning True."),
        ("--dataset mnist --tf32 False", "matmul False, tuning True."),
        ("--dataset mnist --optimizer SLIM", "matmul False, tuning True."),
        ("--dataset an4", "matmul True, tuning False."),
    ],
)
def test_tf32_and_autotuning(flags, expected):
    assert (
        expected
        in Job("trainer_multi.py", ["--test", "--max-steps", 1, *flags.split()], prepare=report_kernels).succeed()
    )


def require_mode(mode, rank):
    require_compiled(rank)
    real = torch.compile
    torch.compile = lambda model, **options: real(model, **options) if options["mode"] == mode else None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_cuda_graphs_mode_compiles_and_learns(device):
    flags = [*COMPILED_TEST, "--compile-mode", "reduce-overhead", "--device", device]
    job = Job("train_imagenet.py", flags, prepare=partial(require_mode, "reduce-overhead"))
    assert "The test passed" in job.succeed(timeout=400)


def test_cuda_graphs_refuse_accumulation(capsys):
    with pytest.raises(SystemExit):
        parse_args(["--compile-mode", "max-autotune", "--nsteps-update", "2"], "trainer_multi")
    assert "max-autotune-no-cudagraphs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "other"), [("reduce-overhead", "default"), ("max-autotune", "max-autotune-no-cudagraphs")]
)
def test_cuda_graphs_refuse_decoding_on_the_gpu(capsys, mode, other):
    flags = ["--dali", "--device", "cuda", "--compile-mode", mode]
    with pytest.raises(SystemExit):
        parse_args(flags)
    assert f"use --compile-mode {other}, or --dali-cpu" in capsys.readouterr().err
    for way_out in (["--compile-mode", other], ["--dali-cpu"], ["--device", "cpu"]):
        assert parse_args([*flags, *way_out])[0].compile
