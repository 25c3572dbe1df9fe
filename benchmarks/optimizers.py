"""Each optimizer's steps and time to a common accuracy, after equal tuning, against the better of SGD and AdamW.

Steps are counted in runs that share the machine, and kept in --out. A step is then timed with the machine to itself.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import json
import math
import multiprocessing
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.harness import (
    default_device,
    interleaved_medians,
    multi_epoch,
    print_hardware,
    print_ratios,
    scratch_run,
    seconds,
)
from benchmarks.mlbfgs_step import step_time
from common.base.errors import UserError
from common.checkpoint.pacing import SavePolicy
from common.checkpoint.state import map_tensors
from common.cli import multi
from common.cli.optimizers import build_optimizers
from common.cli.tasks import open_task
from common.data.loader import Batch
from common.optim.precision import Precision
from common.run.loop import Run
from common.tasks.task import Task
from trainer_multi import build_parser

SEEDS, TUNING_SEED = (1, 2, 3), 0
VALIDATE_EVERY = 25
PERIOD = 20  # steps between K-FAC's decompositions and between mL-BFGS's pairs, so that a timing holds one of each
HISTORY = 10
CASES = {"resnet20": ("cifar10", 50.0), "lenet": ("mnist", 87.0)}  # the data set, and the accuracy to reach
_DECAYS, _MLBFGS = (1e-4, 1e-3, 0.01, 0.1, 1, 10), f"--update-freq {PERIOD} --hist-sz {HISTORY}"
# The rate to start from; the most telling other flag, its values and the one to start from; flags that stay.
SEARCHES: dict[str, tuple[float, str, Sequence[float], float, str]] = {
    "SGD": (0.05, "--momentum", (0, 0.6, 0.8, 0.9, 0.95, 0.975, 0.99), 0.9, ""),
    "ADAM": (0.004, "--wd", _DECAYS, 0.01, ""),
    "MUON": (0.008, "--wd", _DECAYS, 0.01, ""),
    "SOAP": (0.008, "--wd", _DECAYS, 0.01, ""),
    "KFAC": (
        0.025,
        "--damping",
        (1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1),
        0.03,
        f"--kfac-update-freq {PERIOD}",
    ),
    "SLIM": (0.05, "--grad-clip", (0.003, 0.0125, 0.05, 0.2, 0.8, 3.2, 12.8), 0.2, _MLBFGS),
    "SLIMBLOCK": (0.2, "--lbfgs-damping", (0.002, 0.01, 0.05, 0.2, 0.5, 0.9), 0.2, _MLBFGS),
}


class Trainer:
    """The script's own loop at a constant rate. It stands in for the training loader, to act between steps."""

    class Paused(Exception):
        pass

    def __init__(self, args: argparse.Namespace, run: Run, task: Task, precision: Precision) -> None:
        self._args, self._run, self._task, self._loader = args, run, task, task.train
        self._precision = precision
        self._optimizer, self._kfac = build_optimizers(args, task.model, None, self._precision, decay_1d=False)
        self.sampler, self._pause_at = task.train.sampler, 0
        task.train = self

    def advance(self, steps: int) -> None:
        run, task, progress = self._run, self._task, self._run.progress
        self._pause_at = progress.global_step + steps
        with suppress(Trainer.Paused):
            while True:
                multi_epoch(run, task, self._optimizer, self._precision, self._args.lr, self._kfac)
                progress.epoch, progress.position = progress.epoch + 1, 0

    def top1(self) -> float:
        return self._task.evaluate(self._run, self._precision, "val", self._task.model)["top1"]

    def state_mb(self) -> float:
        sizes = [self._kfac.memory_bytes() if self._kfac else 0]
        map_tensors(self._optimizer.state_dict(), lambda _, tensor: sizes.append(tensor.nbytes))
        return sum(sizes) / 1e6

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        for batch in self._loader.epoch(epoch, start):
            if self._run.progress.global_step == self._pause_at:
                raise Trainer.Paused
            yield batch

    def close(self) -> None:
        pass


@contextmanager
def open_trainer(options: argparse.Namespace, flags: str, seed: int) -> Iterator[Trainer]:
    torch.set_num_threads(1)
    flags += f" --dataset {CASES[options.model][0]} -a {options.model} -b 128 --precision {options.precision}"
    flags += f" --image-size {options.image_size}"
    args, _, _ = multi.parse(
        build_parser(), [*flags.split(), "--channels-last", "--seed", str(seed), "--data", str(options.data)]
    )
    with scratch_run(seed=seed, print_freq=100, saving=SavePolicy(every=0)) as run:
        precision = Precision(args.precision, run.world.device)
        with open_task(args, run, (), precision) as task:
            yield Trainer(args, run, task, precision)


def steps_to_accuracy(options: argparse.Namespace, flags: str, seed: int, fewer_than: float = math.inf) -> float:
    """Infinite if it takes too many, or diverges."""
    with open_trainer(options, flags, seed) as trainer, suppress(UserError):
        for steps in range(VALIDATE_EVERY, int(min(fewer_than, options.most_steps + 1)), VALIDATE_EVERY):
            trainer.advance(VALIDATE_EVERY)
            if trainer.top1() >= options.accuracy:
                return steps
    return math.inf


def climb(values: Sequence[float], start: float, steps_with: Callable[[float], float]) -> float:
    """From `start` to a value that neither neighbour beats."""
    best = values.index(start)
    for direction in (1, -1):
        while 0 <= best + direction < len(values) and steps_with(values[best]) > steps_with(values[best + direction]):
            best += direction
    if best in (0, len(values) - 1):
        print(f"  {values[best]:g} is at the edge of its values", flush=True)
    return values[best]


def tuned_steps(options: argparse.Namespace, name: str) -> dict[str, Any]:
    """First the rate, by factors of two, then the other flag. A try ends once it cannot beat the best so far."""
    case = f"{options.model}-{options.image_size}px-{options.precision}-{options.accuracy:g}in{options.most_steps}"
    file = options.out / f"{case}-{name}.json"
    if not file.exists():
        rate, flag, values, value, fixed = SEARCHES[name]
        tries: dict[str, float] = {}

        def steps_with(rate: float, value: float) -> float:
            if (flags := f"--optimizer {name} --lr {rate:g} {flag} {value:g} {fixed}".strip()) not in tries:
                tries[flags] = steps_to_accuracy(options, flags, TUNING_SEED, min(tries.values(), default=math.inf))
                print(f"  {flags}: {tries[flags] if math.isfinite(tries[flags]) else 'no faster'}", flush=True)
            return tries[flags]

        rate = climb([rate * 2.0**power for power in range(-6, 7)], rate, partial(steps_with, value=value))
        climb(values, value, partial(steps_with, rate))
        best = min(tries, key=tries.__getitem__)
        steps = [steps_to_accuracy(options, best, seed) for seed in SEEDS]
        file.write_text(json.dumps({"flags": best, "tries": tries, "steps": steps}))
    return json.loads(file.read_text())


def time_steps(options: argparse.Namespace, flags: dict[str, str]) -> tuple[dict[str, float], dict[str, float]]:
    """The seconds of a step, and the megabytes of state."""
    with ExitStack() as stack:
        trainers = {name: stack.enter_context(open_trainer(options, own, TUNING_SEED)) for name, own in flags.items()}
        for name, trainer in trainers.items():
            trainer.advance(PERIOD * HISTORY * name.startswith("SLIM"))  # to fill the history
        periods = {name: partial(seconds, partial(trainer.advance, PERIOD)) for name, trainer in trainers.items()}
        times = {name: took / PERIOD for name, took in interleaved_medians(periods, options.rounds).items()}
        return times, {name: trainer.state_mb() for name, trainer in trainers.items()}


def time_to_accuracy(options: argparse.Namespace) -> dict[str, float]:
    options.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        found = dict(zip(options.optimizers, pool.map(partial(tuned_steps, options), options.optimizers), strict=True))
    step_seconds, state = time_steps(options, {name: result["flags"] for name, result in found.items()})
    steps = {name: median(result["steps"]) for name, result in found.items()}
    times = {name: steps[name] * step_seconds[name] for name in found}
    for name, result in found.items():
        print(
            f"{result['flags']}: best of {len(result['tries'])}, steps {result['steps']}, "
            f"{1e3 * step_seconds[name]:.1f} ms each, {times[name]:.1f} s, {state[name]:.2f} MB"
        )
    baseline = min(times["SGD"], times["ADAM"])
    reached = [name for name in found if math.isfinite(times[name] + baseline)]
    ratios = {f"{name.lower()}_seconds_vs_best_baseline": times[name] / baseline for name in reached}
    for name in (name for name in reached if name != "SGD" and math.isfinite(steps["SGD"])):
        ratios[f"{name.lower()}_steps_vs_sgd"] = steps[name] / steps["SGD"]
        ratios[f"{name.lower()}_seconds_vs_sgd"] = times[name] / times["SGD"]
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="Fashion-MNIST for lenet, CIFAR-10 for resnet20; without it, only mlbfgs_step.py")
    add("--model", choices=CASES, default="lenet")
    add("--accuracy", type=float, help="(default: by the model)")
    add("--image-size", type=int, default=32, help="16 makes resnet20's steps about four times cheaper")
    add("--precision", choices=("fp32", "bf16"), default="fp32")
    add("--most-steps", type=int, default=3000)
    add("--optimizers", nargs="+", choices=SEARCHES, default=[*SEARCHES], help="SGD and ADAM are always among them")
    add("--out", type=Path, default=Path("runs/optimizers"))
    add("--jobs", type=int, default=2, help="processes that count steps")
    add("--rounds", type=int, default=5, help="for the time of a step")
    options = parser.parse_args()
    options.accuracy = options.accuracy or CASES[options.model][1]
    options.optimizers = [*dict.fromkeys([*options.optimizers, "SGD", "ADAM"])]
    print_hardware(default_device())
    print_ratios(**(time_to_accuracy(options) if options.data else step_time(options.rounds)))


if __name__ == "__main__":
    main()
