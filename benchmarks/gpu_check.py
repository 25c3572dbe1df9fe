"""Run the CUDA tests and short benchmarks on this machine's GPUs, and print a report. It needs no data or network."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import os
import signal
import subprocess
import tempfile
import time
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import default_device, print_hardware
from common.base.hardware import has_bf16
from common.tasks.synthetic import write_mnist

ROOT = Path(__file__).resolve().parents[1]
SECONDS_IN_ALL = 570
LEAST_SECONDS = 30  # that the earlier checks leave for each later one


def write_photos(folder: Path) -> None:
    """Of ImageNet's usual size, in pixels and in bytes."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(32):
        coarse = Image.fromarray(random.integers(0, 256, (94, 125, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)


def checks(scratch: Path, is_rehearsal: bool, has_dali: bool) -> dict[str, list[object]]:
    write_photos(scratch / "photos")
    write_mnist(scratch)
    photos, threads = ["--data", scratch / "photos"], min(8, os.cpu_count() or 1)
    workers = ["-n", 4] if find_spec("xdist") and not is_rehearsal else []
    step = ["--steps", 2, "--rounds", 1] if is_rehearsal else ["--steps", 40, "--batch-size", 128]
    loading = ["--threads", threads, "--large-images", 0, "--rounds", 1 if is_rehearsal else 3]
    full_gpt = ["--default-size", "--steps", 10, "--rounds", 3, *["--precision", "bf16"] * has_bf16(default_device())]
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m"]
    return {
        "CUDA tests": [*pytest, "cuda and not whole_gpu and not two_gpus", *workers],
        **({"--sync-bn, 2 GPUs": [*pytest, "two_gpus"]} if torch.cuda.device_count() > 1 or is_rehearsal else {}),
        **({"JPEG hardware": ["benchmarks/decoder_share.py", *photos]} if has_dali else {}),
        **({"DALI's GPU memory": [*pytest, "whole_gpu"]} if has_dali else {}),
        "ResNet-50's step": ["benchmarks/train_step.py", "--only", "model", *photos, *step, *["--dali"] * has_dali],
        "loaders": ["benchmarks/loader.py", *photos, *loading],
        "checkpoint stall": ["benchmarks/checkpoint.py", "--only", "stall"],
        "GPT's step": ["benchmarks/gpt.py", *(step if is_rehearsal else full_gpt)],
        "mL-BFGS step": ["benchmarks/mlbfgs_step.py"],
        "small images": ["benchmarks/small_images.py", "--data", scratch],
    }


def run_check(arguments: list[object], seconds: float) -> tuple[str, str]:
    """The verdict and the output."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(max(1, seconds)) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return verdict, log.read().strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="go through the checks even without a GPU")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.rehearse):
        raise SystemExit("error: torch sees no GPU. Check nvidia-smi, or add --rehearse to try this on the CPU.")
    if not (find_spec("pytest") and find_spec("hypothesis")):
        raise SystemExit(
            "error: the CUDA tests need two packages. Where there is a network: pip install pytest hypothesis"
        )
    print_hardware(default_device())
    has_dali = bool(find_spec("nvidia") and find_spec("nvidia.dali"))
    print(
        f"{torch.cuda.device_count()} GPU(s); {'with DALI' if has_dali else 'without DALI, whose checks are left out'}"
    )
    if torch.cuda.device_count() == 1:
        print("--sync-bn needs two GPUs, so its check is left out")
    deadline, verdicts = time.monotonic() + SECONDS_IN_ALL, []
    with tempfile.TemporaryDirectory() as scratch:
        planned = checks(Path(scratch), not torch.cuda.is_available(), has_dali)
        for number, (name, arguments) in enumerate(planned.items(), 1):
            started = time.monotonic()
            verdict, output = run_check(arguments, deadline - started - LEAST_SECONDS * (len(planned) - number))
            lines = output.splitlines()
            rates = [
                line for line in lines[:-1] if line.endswith(("images/s", "tokens/s")) or line.startswith("The JPEG")
            ]
            shown = "\n    ".join([*lines[-1:], *rates] if verdict == "ok" else lines[-30:])
            print(f"{name:17} {verdict} in {time.monotonic() - started:.0f} s: {shown}", flush=True)
            verdicts.append(verdict)
    sys.exit(set(verdicts) != {"ok"})


if __name__ == "__main__":
    main()
