"""The loop's own cost: train_imagenet.py's step against a textbook one, on a model that costs nearly nothing."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import ResidentLoader, imagenet_epoch, interleaved_medians, seconds, sgd
from common.base.distributed import data_parallel
from common.optim.precision import Precision
from common.run.settings import RunSettings
from common.run.startup import start_run
from common.sync.all_reduce import AllReduce
from tests.testbed.jobs import Job

LR, STEPS, ROUNDS = 0.01, 500, 21


def tiny_step_ratio(ranks: int) -> float:
    """Our time over the textbook's. On the CPU, whatever the machine has: it is the host's time that is measured."""
    with TemporaryDirectory() as folder:
        Job(_measure, [Path(folder)], ranks).succeed(timeout=600)
        times = json.loads(Path(folder, "times.json").read_text())
    steps = ", ".join(f"{name} {1e6 * took / STEPS:,.0f} µs" for name, took in times.items())
    print(f"A tiny step on {ranks} rank(s): {steps}", flush=True)
    return times["ours"] / times["textbook"]


def _tiny_model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.ReLU(), nn.Linear(16, 8))


def _measure(folder: Path) -> None:
    # With the script's defaults: a line every 10 steps, to the terminal and both logs, and tuned checkpoints.
    with start_run(RunSettings("benchmark", "tiny", epochs=1, output_dir=folder / "run", device="cpu")) as run:
        world, model, plain_model = run.world, _tiny_model(), _tiny_model()
        loader = ResidentLoader(torch.randn(8, 3, 4, 4), STEPS, world)
        optimizer, precision = sgd(model, LR), Precision("fp32", world.device)
        run.register(model=model, optimizer=optimizer, precision=precision)
        run.begin({})
        sync = AllReduce(model, data_parallel(model, world))

        def ours() -> None:
            run.progress.position = 0
            imagenet_epoch(run, loader, sync, optimizer, precision, LR)

        plain_optimizer = torch.optim.SGD(plain_model.parameters(), LR, 0.9, weight_decay=1e-4, fused=True)
        if world.size > 1:
            plain_model = DistributedDataParallel(plain_model, gradient_as_bucket_view=True)

        def textbook() -> None:
            total_loss = 0.0
            for images, labels in loader.epoch(0):
                loss = nn.functional.cross_entropy(plain_model(images), labels)
                plain_optimizer.zero_grad()
                loss.backward()
                plain_optimizer.step()
                total_loss += loss.item()

        times = interleaved_medians({"ours": partial(seconds, ours), "textbook": partial(seconds, textbook)}, ROUNDS)
        if world.is_main:
            (folder / "times.json").write_text(json.dumps(times))
