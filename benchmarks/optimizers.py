"""mL-BFGS's step against the two-loop recursion, and each optimizer's way to a fixed accuracy with LeNet."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import copy
import math
import multiprocessing
import time
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.harness import default_device, interleaved_medians, print_hardware, print_ratios, scratch_run, seconds
from common.base.errors import UserError
from common.checkpoint.pacer import SavePolicy
from common.checkpoint.state import map_tensors
from common.cli.optimizers import build_kfac, build_optimizer
from common.cli.tasks import open_task
from common.data.loader import Batch
from common.models.small import small_stem_resnet
from common.optim.mlbfgs import BlockMLBFGS
from common.optim.precision import Precision
from common.run.loop import Run
from common.tasks.task import Task
from testbed.two_loop import TwoLoopSlimBlock
from trainer_multi import parse_args, train_one_epoch

PAIRS = 10
SEEDS, TUNING_SEED = (1, 2, 3), 0
VALIDATE_EVERY = 50
# Each optimizer gets six tries: three constant rates with each of two values of its most telling other flag.
GRIDS = {
    "SGD": ((0.02, 0.05, 0.1), ("--momentum 0.9", "--momentum 0.8")),
    "ADAM": ((0.001, 0.003, 0.006), ("--wd 0.0001", "--wd 0.05")),
    "SLIM": ((0.02, 0.05, 0.1), ("--update-freq 50 --grad-clip 0.05", "--update-freq 50 --grad-clip 1")),
    "SLIMBLOCK": ((0.02, 0.05, 0.1), ("--update-freq 50 --lbfgs-damping 0.2", "--update-freq 50 --lbfgs-damping 0.01")),
    "KFAC": ((0.005, 0.01, 0.02), ("--kfac-update-freq 20 --damping 0.1", "--kfac-update-freq 20 --damping 0.01")),
}


class Outcome(NamedTuple):
    steps: float  # infinite if the accuracy was not reached
    seconds: float  # without validation
    state_mb: float


def step_time(rounds: int) -> dict[str, float]:
    """ResNet-18's 11M parameters in a block for each stage, with a full history. No timed step forms a pair."""
    ours_model = small_stem_resnet("resnet18", 10).to(default_device())
    models = {"ours": ours_model, "two_loop": copy.deepcopy(ours_model)}
    blocks = {
        name: [list(part.parameters()) for part in model.children() if list(part.parameters())]
        for name, model in models.items()
    }
    ours = BlockMLBFGS(ours_model.parameters(), blocks["ours"], 1e-3, weight_decay=1e-4, update_freq=1, history=PAIRS)
    baseline = TwoLoopSlimBlock(blocks["two_loop"], 1e-3, update_freq=1, history=PAIRS)
    for _ in range(PAIRS + 1):
        for own, twin in zip(*(model.parameters() for model in models.values()), strict=True):
            own.grad = own.detach() + 0.01 * torch.randn_like(own)
            twin.grad = own.grad.clone()
        ours.step()
        baseline.step()
    ours.param_groups[0]["update_freq"] = baseline.update_freq = 10**9
    times = interleaved_medians(
        {"ours": partial(seconds, ours.step), "two_loop": partial(seconds, baseline.step)}, rounds
    )
    copies = ours.memory_bytes() / sum(parameter.nbytes for parameter in ours_model.parameters())
    print(f"A step: ours {1e3 * times['ours']:.1f} ms, two-loop {1e3 * times['two_loop']:.1f} ms; {copies:.0f} copies")
    return {"mlbfgs_vs_two_loop": times["ours"] / times["two_loop"]}


class Race:
    """A training loader that validates between steps, and ends the run at the goal or after `most_steps`."""

    class Over(Exception):
        pass

    def __init__(self, task: Task, run: Run, precision: Precision, goal: float, most_steps: float) -> None:
        self.sampler, self._loader = task.train.sampler, task.train
        self.has_arrived, self.validation_seconds = False, 0.0
        self._top1 = lambda: task.evaluate(run, precision)["top1"]
        self._progress, self._goal, self._most_steps = run.progress, goal, most_steps

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        for batch in self._loader.epoch(epoch, start):
            if self._progress.global_step and self._progress.global_step % VALIDATE_EVERY == 0:
                started = time.perf_counter()
                self.has_arrived = self._top1() >= self._goal
                self.validation_seconds += time.perf_counter() - started
                if self.has_arrived or self._progress.global_step >= self._most_steps:
                    raise Race.Over
            yield batch

    def close(self) -> None:
        pass


def race(options: argparse.Namespace, flags: str, seed: int, most_steps: float) -> Outcome:
    torch.set_num_threads(1)
    common = ["--dataset", "mnist", "--data", str(options.data), "-b", "128", "--hist-sz", "10", "--seed", str(seed)]
    args, _, _ = parse_args([*common, *flags.split()])
    with scratch_run(seed=seed, print_freq=100, saving=SavePolicy(every=0)) as run, open_task(args, run, ()) as task:
        precision = Precision("fp32", run.world.device)
        optimizer, kfac = build_optimizer(args, task.model), build_kfac(args, task.model, precision)
        task.train = track = Race(task, run, precision, options.accuracy, most_steps)
        started = time.perf_counter()
        with suppress(Race.Over, UserError):  # the latter if it diverges
            while True:
                train_one_epoch(run, task, task.model, optimizer, precision, lambda _: args.lr, kfac)
                run.progress.epoch, run.progress.position = run.progress.epoch + 1, 0
        took = time.perf_counter() - started - track.validation_seconds
    sizes = [kfac.memory_bytes() if kfac else 0]
    map_tensors(optimizer.state_dict(), lambda _, tensor: sizes.append(tensor.nbytes))
    steps, took = (run.progress.global_step, took) if track.has_arrived else (math.inf, math.inf)
    return Outcome(steps, took, sum(sizes) / 1e6)


def tune(options: argparse.Namespace, name: str) -> str:
    """A try ends once it cannot beat the best so far."""
    steps: dict[str, float] = {}
    for flags in (f"--optimizer {name} --lr {lr} {other}" for other in GRIDS[name][1] for lr in GRIDS[name][0]):
        steps[flags] = race(options, flags, TUNING_SEED, min([options.most_steps, *steps.values()])).steps
        print(f"  {flags}: {steps[flags] if math.isfinite(steps[flags]) else 'slower'}", flush=True)
    return min(steps, key=steps.__getitem__)


def steps_to_accuracy(options: argparse.Namespace) -> dict[str, float]:
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        best = dict(zip(options.optimizers, pool.map(partial(tune, options), options.optimizers), strict=True))
    # The timed runs have the machine to themselves, and take turns.
    rounds = [{name: race(options, flags, seed, options.most_steps) for name, flags in best.items()} for seed in SEEDS]
    steps, times = {}, {}
    for name, flags in best.items():
        outcomes = [one_round[name] for one_round in rounds]
        steps[name], times[name] = median(one.steps for one in outcomes), median(one.seconds for one in outcomes)
        print(f"{flags}: steps {[one.steps for one in outcomes]}, {times[name]:.1f} s, {outcomes[0].state_mb:.2f} MB")
    others = [name for name in best if name != "SGD" and math.isfinite(steps[name] + steps["SGD"])]
    return {
        f"{name.lower()}_{unit}_vs_sgd": values[name] / values["SGD"]
        for name in others
        for unit, values in (("steps", steps), ("seconds", times))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of Fashion-MNIST's idx files; without it, only the step")
    parser.add_argument("--accuracy", type=float, default=87.0)
    parser.add_argument("--most-steps", type=int, default=3000)
    parser.add_argument("--optimizers", nargs="+", choices=GRIDS, default=list(GRIDS), help="SGD is always among them")
    parser.add_argument("--jobs", type=int, default=2, help="processes for the tuning, which is not timed")
    parser.add_argument("--rounds", type=int, default=15, help="for the step")
    options = parser.parse_args()
    options.optimizers = list(dict.fromkeys(["SGD", *options.optimizers]))
    print_hardware(default_device())
    ratios = step_time(options.rounds)
    print_ratios(**ratios, **(steps_to_accuracy(options) if options.data else {}))


if __name__ == "__main__":
    main()
