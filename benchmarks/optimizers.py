"""The cost of each optimizer's step against SGD's, or with --plan, each winner's time to a common score.

The sweep has tuned the methods and counted their steps. A step is timed here, with the machine to itself.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import argparse
import math
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median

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
from common.base.signals import running_tool
from common.checkpoint.pacing import SavePolicy
from common.cli import build_precision, multi
from common.cli.optimizers import build_optimizers
from common.cli.tasks import open_task
from common.data.loader import Batch
from common.optim.precision import Precision
from common.run.loop import Run
from common.tasks.synthetic import write_cifar
from common.tasks.task import Task
from common.tools.plan import read_plan
from common.tools.runs import RunRecord, read_runs
from trainer_multi import build_parser

PERIOD = 20  # steps between K-FAC's decompositions and between mL-BFGS's pairs, so that a timing holds one of each
HISTORY = 10
_MLBFGS = f"--lr 0.01 --update-freq {PERIOD} --hist-sz {HISTORY}"
STEPS = {
    "sgd": "--lr 0.01",
    "adamw": "",
    "muon": "",
    "soap": "",
    "kfac": f"--lr 0.01 --damping 0.03 --kfac-update-freq {PERIOD}",
    "slim": _MLBFGS,
    "slimblock": _MLBFGS,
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
        if args.optimizer.startswith("slim"):  # a step costs its most once the history is full
            self.advance(args.update_freq * args.hist_sz)

    def advance(self, steps: int) -> None:
        run, task, progress = self._run, self._task, self._run.progress
        self._pause_at = progress.global_step + steps
        with suppress(Trainer.Paused):
            while True:
                multi_epoch(run, task, self._optimizer, self._precision, self._args.lr, self._kfac)
                progress.epoch, progress.position = progress.epoch + 1, 0

    def epoch(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        for batch in self._loader.epoch(epoch, start):
            if self._run.progress.global_step == self._pause_at:
                raise Trainer.Paused
            yield batch

    def close(self) -> None:
        pass


@contextmanager
def open_trainer(flags: Sequence[str]) -> Iterator[Trainer]:
    args, _, _ = multi.parse(build_parser(), flags)
    with scratch_run(print_freq=100, saving=SavePolicy(every=0)) as run:
        precision = build_precision(args, run)
        with open_task(args, run, (), precision) as task:
            yield Trainer(args, run, task, precision)


def time_steps(flags: Mapping[str, Sequence[str]], rounds: int) -> dict[str, float]:
    with ExitStack() as stack:
        trainers = {name: stack.enter_context(open_trainer(own)) for name, own in flags.items()}
        periods = {name: partial(seconds, partial(trainer.advance, PERIOD)) for name, trainer in trainers.items()}
        return {name: took / PERIOD for name, took in interleaved_medians(periods, rounds).items()}


def step_costs(options: argparse.Namespace) -> dict[str, float]:
    """ResNet-20 at batch 128, on generated images."""
    with tempfile.TemporaryDirectory() as data:
        write_cifar("cifar10", Path(data))
        case = f"--dataset cifar10 -a resnet20 -b 128 --channels-last --image-size {options.image_size}"
        flags = {
            name: [*f"{case} --precision {options.precision} --optimizer {name} {STEPS[name]}".split(), "--data", data]
            for name in dict.fromkeys(["sgd", *options.optimizers])
        }
        times = time_steps(flags, options.rounds)
    print(", ".join(f"{name} {1e3 * took:.0f} ms" for name, took in times.items()))
    return {f"{name}_step_vs_sgd": took / times["sgd"] for name, took in times.items() if name != "sgd"}


def flags_of(run: RunRecord) -> list[str]:
    """For trainer_multi.py, at the learning rate that the run had after scaling."""
    words = [word for word in run.config["command"][1:] if not word.startswith("--output-dir=")]
    return ["--recipe", run.config["flags"]["recipe"], *words, "--lr", str(run.summary()["peak_lr"])]


def time_to_score(options: argparse.Namespace) -> dict[str, float]:
    """Against the faster of SGD and AdamW. Without --target, the score is the better one's at its end."""
    finals = options.plan.with_suffix("") / "final"
    seeds = {method.name: read_runs([finals / method.name]) for method in read_plan(options.plan).methods}
    baselines = [name for name, runs in seeds.items() if runs[0].config["flags"]["optimizer"] in ("sgd", "adamw")]
    if not baselines or not all(run.is_finished for runs in seeds.values() for run in runs):
        raise SystemExit(f"error: {options.plan} needs SGD or AdamW among its methods, and its sweep must be finished.")
    sign = seeds[baselines[0]][0].sign
    best_end = sign * max(median(sign * run.last_score for run in seeds[name]) for name in baselines)
    target = best_end if options.target is None else options.target
    step_seconds, times = time_steps({name: flags_of(runs[0]) for name, runs in seeds.items()}, options.rounds), {}
    for name, runs in seeds.items():
        steps = [(run.first_to_reach(target) or {"global_step": math.inf})["global_step"] for run in runs]
        times[name] = median(steps) * step_seconds[name]
        print(f"{name}: {steps} steps to {target:.4g}, {1e3 * step_seconds[name]:.1f} ms each, {times[name]:.1f} s")
    baseline = min(times[name] for name in baselines)
    reached = [name for name in times if math.isfinite(times[name] + baseline)]
    return {f"{name}_seconds_vs_best_baseline": times[name] / baseline for name in reached}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--plan", type=Path, help="of a finished sweep, whose runs had one rank")
    add("--target", type=float, metavar="SCORE", help="with --plan (default: where the better of SGD and AdamW ends)")
    add("--optimizers", nargs="+", type=str.lower, choices=STEPS, default=[*STEPS], help="without --plan")
    add("--image-size", type=int, default=32, help="without --plan")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help="without --plan")
    add("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_hardware(default_device())
    with running_tool():
        print_ratios(**(time_to_score(options) if options.plan else step_costs(options)))


if __name__ == "__main__":
    main()
