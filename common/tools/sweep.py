"""Give every method the same number of trials, run the winners on fresh seeds, and make the report.

A plan is a text file such as this. C*F is an axis: C, and C times or over F, again and again.

    run:   python train_imagenet.py --data DIR --epochs 8
    tune:  --val-split 0.1
    sgd:   --lr 0.1*2 --wd 5e-4*4
    muon:  --optimizer muon --lr 0.008*2 --wd 0.1*4

The runs go in a folder named like the plan without its suffix. Repeat the call to continue.
"""

import argparse
import math
import os
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, zip_longest
from pathlib import Path
from typing import NamedTuple

from common.base.code import file_digest, shipped_files
from common.base.console import format_duration, printable
from common.base.errors import UserError, first_few
from common.base.files import durable_file
from common.base.signals import Stop, catch_stop_signals, end_process, running_tool
from common.cli.parser import find_args_file, path, positive_int, read_args_file
from common.data.loader import die_with_parent
from common.run.folder import RunFolder
from common.tools.experiments import UNSAID, find_experiments
from common.tools.plan import MOST_TRIALS, Axis, Method, Plan, Point, best_of, neighbours, read_plan, search
from common.tools.report import add_display_flags, write_report
from common.tools.runs import RunRecord, read_run
from common.tools.tuning import Trial, Tuning, merit

_ARRAY_JOB = Path("slurm/array.sbatch")
# The keys of config.json, or of its flags, in which trials must agree for the comparison to be fair.
_EQUAL_IN_TRIALS = {
    "length": ("epochs", "iters", "epoch_tokens"),
    "data": ("train_fingerprint", "val_fingerprint", "val_tokens"),
}


class Job(NamedTuple):
    folder: Path
    words: list[str]  # with the seed, and without the folder, which may move

    @property
    def words_file(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.words")


@dataclass
class Outcome:
    """How far a method has come."""

    method: Method
    trials: dict[Point, RunRecord] = field(default_factory=dict)
    winner: Point | None = None  # none while trials are due, or if all have diverged
    finals: list[RunRecord] = field(default_factory=list)
    due: list[Job] = field(default_factory=list)

    @property
    def untried_neighbours(self) -> list[Point]:
        return [point for point in neighbours(self.winner or ()) if self.method.has(point) and point not in self.trials]

    @property
    def lowest_axes(self) -> list[Axis]:
        """Those of whole numbers that end at the winner, which a rate's author will not have meant."""
        places = zip(self.method.axes, self.winner or (), strict=False)
        return [axis for axis, exponent in places if axis.is_whole and axis.value(exponent - 1) is None]

    def describe(self, point: Point) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.method.values(point).items())


class Sweep:
    """Its only state is the run folders, from which `replay` finds what is due."""

    def __init__(self, plan: Plan, folder: Path, trials: int, seeds: int, allow_edits: bool) -> None:
        self.plan, self.folder, self.allow_edits = plan, folder, allow_edits
        self._trials, self._seeds = trials, seeds
        self._ended: dict[Path, RunRecord] = {}

    def replay(self, method: Method) -> Outcome:
        outcome = Outcome(method)

        def trial(point: Point) -> Job:
            words = [*self.plan.run, *method.words_at(point), *self.plan.tune, "--seed", "0"]
            return Job(self.folder / "tune" / method.name / _folder_name(method, point), words)

        def merit_at(point: Point) -> float | None:
            if run := self.result_of(trial(point)):
                outcome.trials[point] = run
                _require_score(run)
            return merit(run.last_score, run.sign) if run else None

        merits, due = search(method, self._trials, merit_at)
        _require_other_flags(outcome.trials.values())
        outcome.due = [*map(trial, due)]
        if due or (merits and max(merits.values()) == -math.inf):
            return outcome
        outcome.winner = winner = best_of(method, merits)
        folder = self._final_folder(method, _folder_name(method, winner))
        for seed in range(1, self._seeds + 1):
            job = Job(folder / f"seed-{seed}", [*self.plan.run, *method.words_at(winner), "--seed", str(seed)])
            if run := self.result_of(job):
                outcome.finals.append(run)
            else:
                outcome.due.append(job)
        return outcome

    def result_of(self, job: Job) -> RunRecord | None:
        """None while it is due. An exit status says little, so only the folder counts."""
        folder = RunFolder(job.folder)
        if job.folder not in self._ended and folder.config.exists():
            run = read_run(folder)
            if run.events("train") or run.has_diverged or folder.holds_training():
                _require_same_words(job, run)
                if not self.allow_edits:
                    _require_same_code(job, run)
            # The last validation comes before the checks that end a run, and before its weights.
            is_saved = any(line["epoch"] >= run.config["flags"].get("epochs", 0) for line in run.events("checkpoint"))
            if run.has_diverged or (run.is_finished and (is_saved or folder.weights.exists())):
                self._ended[job.folder] = run
        return self._ended.get(job.folder)

    def command(self, job: Job) -> list[str]:
        """Also records the job's words, so it is called before the job starts."""
        job.folder.parent.mkdir(parents=True, exist_ok=True)
        with durable_file(job.words_file) as file:
            file.write(os.fsencode(shlex.join(_spelled_out(job.words))) + b"\n")
        return [*job.words, *["--allow-edits"] * self.allow_edits, f"--output-dir={job.folder}"]

    def _final_folder(self, method: Method, winner: str) -> Path:
        """More trials may find another winner. The seeds of the last then wait in replaced/, in case it wins again."""
        final, replaced = self.folder / "final" / method.name, self.folder / "replaced" / method.name
        record = final / "winner"
        if record.exists() and (former := record.read_text().strip()) != winner:
            if any(RunFolder(run).is_claimed() for run in final.iterdir()):
                raise UserError(f"{method.name} has a new winner, but a job of the last runs in {final}. Let it end.")
            replaced.mkdir(parents=True, exist_ok=True)
            final.rename(replaced / former)
            self._ended = {folder: run for folder, run in self._ended.items() if folder.parent != final}
            print(f"{method.name} has a new winner. The seeds of the last are now in {printable(replaced / former)}.")
        if not final.exists() and (replaced / winner).exists():
            (replaced / winner).rename(final)
        if not record.exists():
            final.mkdir(parents=True, exist_ok=True)
            with durable_file(record) as file:
                file.write(f"{winner}\n".encode())
        return final


def _folder_name(method: Method, point: Point) -> str:
    return ",".join(f"{name}={value}" for name, value in method.values(point).items()) or "untuned"


def _spelled_out(words: Sequence[str], open_files: tuple[str, ...] = ()) -> Iterator[str]:
    """With each @FILE's flags in its place, since an edit of that file makes another run."""
    for word in words:
        inner = None
        if word.startswith("@") and word not in open_files:
            with suppress(UserError, ValueError):  # the script says so, or takes the word as a flag's value
                inner = read_args_file(find_args_file(word[1:]))
        yield from [word] if inner is None else _spelled_out(inner, (*open_files, word))


def _require_same_words(job: Job, run: RunRecord) -> None:
    """A run that has ended is not started again, so it cannot object by itself."""
    now = shlex.join(_spelled_out(job.words))
    then = os.fsdecode(job.words_file.read_bytes()).strip() if job.words_file.exists() else "(no record of its words)"
    # A job that was still queued when the plan changed has run the words of its own list.
    script = [place for place, word in enumerate(job.words) if Path(word).name == run.config["script_file"]][:1]
    ran = [word for word in run.config["command"] if word != "--allow-edits" and not word.startswith("--output-dir=")]
    if then == now and script and ran[script[0] + 1 - len(job.words) :] != job.words[script[0] + 1 :]:
        then = shlex.join(ran)
    if then != now:
        raise UserError(
            f"The plan now gives other words for {job.folder}.\n  It ran:  {then}\n  Now:     {now}\n"
            "Undo the edit, or keep it under a new name: the method's if only its line has changed, else the plan's."
        )


def _require_same_code(job: Job, run: RunRecord) -> None:
    """The user's files are looked for beside those that the words name."""
    named = (word.rpartition("=")[2].rpartition(".py")[0] for word in _spelled_out(job.words) if ".py" in word)
    places = {Path(), *(Path(name).expanduser().parent for name in named)}
    for name, digest in run.config.get("code_files", {}).items():
        files = [place / name for place in places if os.path.isfile(place / name)]
        if files and all(file_digest(file.read_bytes()) != digest for file in files):
            raise UserError(
                f"{files[0]} has changed since {job.folder} ran, so that result is of other code. To tune anew, give "
                "the method or the plan a new name. If the edit changes no result so far, add --allow-edits."
            )


def _require_other_flags(trials: Iterable[RunRecord]) -> None:
    """Another spelling of an axis's flag, or an @FILE, may follow the axis and overrule it."""
    seen: dict[str, Path] = {}
    for run in trials:
        flags = {name: value for name, value in run.config["flags"].items() if name != "output_dir"}
        if (twin := seen.setdefault(repr(flags), run.path)) != run.path:
            raise UserError(
                f"{twin} and {run.path} ran with the same flags, so a later flag or @FILE overrules an axis. "
                "Put the axis last, leave its flag out of `tune`, and give the method a new name."
            )


def _require_score(run: RunRecord) -> None:
    if not (run.has_diverged or (run.metric and run.events("val"))):
        raise UserError(
            f"{run.path} has no score. A trial must validate, and a script with metrics of its own must choose one "
            "with run.keep_best. Mend that, and give the plan a new name."
        )


def run_job(sweep: Sweep, job: Job) -> None:
    command = sweep.command(job)
    print(f"\n$ {printable(shlex.join(command))}", flush=True)
    with catch_stop_signals(watch_parent=False) as stops:
        try:
            process = subprocess.Popen(command, preexec_fn=partial(die_with_parent, 0))
        except OSError as error:
            raise UserError(
                f"Cannot start {command[0]}: {error.strerror}. The plan's run line must begin with a program, such as "
                "python or torchrun. No shell reads it, so set a variable with `env NAME=VALUE python`."
            ) from None
        while process.poll() is None and stops.reason != Stop.SIGTERM:  # a terminal signals the run too
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        process.terminate()
        process.wait()
    if stops.reason:
        print(f"The sweep is stopped by {stops.reason.cause}. Repeat the call to continue.", flush=True)
        end_process(stops.reason)
    if not (run := sweep.result_of(job)):
        raise UserError(
            f"This run has failed or was stopped:\n  {shlex.join(command)}\n"
            "Its output above says why. Mend that, and repeat the call to continue."
        )
    if run.has_diverged:
        print("That run has diverged, which counts as the worst score. The sweep goes on.")


def list_jobs(sweep: Sweep, due: Sequence[Job]) -> None:
    """Into a new file, since the tasks of an earlier array may not have read their lines yet."""
    idle = [job for job in due if not RunFolder(job.folder).is_claimed()]
    if len(idle) < len(due):
        print(f"{len(due) - len(idle)} run(s) are still running, and are not listed. Call again when they have ended.")
    if not idle:
        return
    lines = "".join(f"{shlex.join(sweep.command(job))}\n" for job in idle)
    file = next(file for number in count(1) if not (file := sweep.folder / f"round-{number}.txt").exists())
    with durable_file(file) as output:
        output.write(os.fsencode(lines))
    array_job = _ARRAY_JOB if _ARRAY_JOB.exists() else shipped_files() / _ARRAY_JOB
    print(f"{len(idle)} run(s) are due. Submit them with the command below, and call again when they have ended.")
    print(shlex.join(["sbatch", f"--array=1-{len(idle)}", str(array_job), str(file)]))


def print_trials(outcome: Outcome) -> None:
    seconds = sum(run.seconds for run in outcome.trials.values())
    print(f"\n{outcome.method.name}: {len(outcome.trials)} trial(s) in {format_duration(seconds)}")
    width = max(len(outcome.describe(point)) for point in outcome.trials)
    for point, run in outcome.trials.items():
        score = "diverged" if math.isnan(run.last_score) else f"{printable(run.metric)} {run.last_score:.5g}"
        print(f"  {outcome.describe(point):{width}}  {score}{'  <- the winner' * (point == outcome.winner)}")


def report(sweep: Sweep, outcomes: Sequence[Outcome], args: argparse.Namespace) -> None:
    tuned = [outcome for outcome in outcomes if outcome.trials]
    for outcome in tuned:
        print_trials(outcome)
    print()
    if not (finals := [run for outcome in outcomes for run in outcome.finals]):
        raise UserError("All trials have diverged, so no seeds were run. Lower the rates at the centres of the axes.")
    found, notes = find_experiments(finals, {}, ["code"] * sweep.allow_edits)
    experiments = []
    for outcome in outcomes:
        method, folders = outcome.method.name, {run.path for run in outcome.finals}
        mark = ", not tuned" if tuned and not outcome.trials else ""
        if outcome.untried_neighbours or outcome.lowest_axes:
            mark = ", at the edge"
        # Seeds that other code or data has come between are rows of their own.
        parts = [(one, runs) for one in found if (runs := [run for run in one.runs if run.path in folders])]
        for number, (one, runs) in enumerate(parts, 1):
            name = method + mark + f" ({number})" * (len(parts) > 1)
            winner = outcome.describe(outcome.winner or ())
            experiments.append(replace(one, name=name, runs=runs, method=method, winner=winner))
    notes, warnings = [note for note in notes if not note.startswith(UNSAID)], _warnings(outcomes)
    tuning = None
    if trials := [run for outcome in tuned for run in outcome.trials.values()]:
        notes.append(f"Each tuned method had {len(tuned[0].trials)} trial(s) on seed 0, which is not in this table.")
        if any(run.events("test") for run in finals):
            notes.append("Validation chose the winners, so report the test column.")
        elif sweep.plan.tune and _were_tuned_elsewhere(finals, trials):
            notes.append("No trial saw this validation data, so last is a test figure, and best is not.")
        else:
            warnings.append(
                "The winners were chosen on the data that scores them, so this table has no test figure. For images, "
                "add `tune: --val-split 0.1` to a new plan, and leave it out of `run`. For text, add a test file."
            )
        if len(tuned[0].trials) > 1:
            scored = next((run for run in trials if run.metric), finals[0])
            tuning = Tuning(scored.metric, scored.sign, {one.method.name: _as_trials(one) for one in tuned})
    write_report(experiments, tuning, sweep.folder / "report", args, notes, warnings)


def _as_trials(outcome: Outcome) -> list[Trial]:
    return [
        Trial({name: float(value) for name, value in outcome.method.values(point).items()}, run.last_score)
        for point, run in outcome.trials.items()
    ]


def _were_tuned_elsewhere(finals: Sequence[RunRecord], trials: Sequence[RunRecord]) -> bool:
    """Two splits of the same training images may overlap, and a trial has trained on the rest."""
    of_finals, of_trials = ({run.config.get("val_fingerprint") for run in runs} - {None} for runs in (finals, trials))
    return not (of_finals & of_trials or any(run.config["flags"].get("val_split") for run in finals))


def _warnings(outcomes: Sequence[Outcome]) -> list[str]:
    warnings = []
    for outcome in outcomes:
        if outcome.winner is None:
            warnings.append(f"All trials of {outcome.method.name} have diverged, so it has no seeds and no row.")
        if untried := [f"({outcome.describe(point)})" for point in outcome.untried_neighbours]:
            warnings.append(
                f"The winner of {outcome.method.name} is at the edge, since no trial had {first_few(untried, 6)}. "
                "Raise --trials, which gives all methods more."
            )
        for axis in outcome.lowest_axes:
            warnings.append(
                f"The winner of {outcome.method.name} has the lowest whole value of {axis.name}. If that may be a "
                f"fraction, write {axis.centre}.0*{axis.factor}."
            )
    trials = [run for outcome in outcomes for run in outcome.trials.values()]
    records = [run.config["flags"] | run.config for run in trials]
    for what, keys in _EQUAL_IN_TRIALS.items():
        if len({tuple(map(record.get, keys)) for record in records}) > 1:
            warnings.append(f"The trials differ in their {what}, so the methods were not tuned alike.")
    if len({run.metric for run in trials} - {""}) > 1:
        warnings.append("The trials differ in their metric, so their scores do not compare.")
    return warnings


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m common.tools.sweep", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("plan", type=path, metavar="PLAN", help="the plan's file")
    add("--trials", type=positive_int, default=13, metavar="N", help="for each method (default: %(default)s)")
    add("--seeds", type=positive_int, default=3, metavar="N", help="for each winner (default: %(default)s)")
    add("--list", action="store_true", help="run nothing, and write the commands that are due for a Slurm job array")
    add("--allow-edits", action="store_true", help="keep the runs so far, although your code has changed")
    add_display_flags(parser)
    args = parser.parse_args(argv)
    if args.trials > MOST_TRIALS:
        parser.error(f"--trials is at most {MOST_TRIALS}")
    with running_tool():
        plan = read_plan(args.plan)
        if not (args.plan.suffix and str(args.plan).isprintable()):
            raise UserError(f"The runs go in a folder named like {args.plan} without its suffix. Name it like my.plan.")
        sweep = Sweep(plan, args.plan.with_suffix(""), args.trials, args.seeds, args.allow_edits)
        try:
            _advance(sweep, args)
        except OSError as error:
            raise UserError(f"Cannot use {error.filename}: {error.strerror}. Check it, or move the plan.") from None


def _advance(sweep: Sweep, args: argparse.Namespace) -> None:
    while True:
        outcomes = [*map(sweep.replay, sweep.plan.methods)]
        # The methods take turns, so that a busy hour of the machine slows them alike.
        due = [job for jobs in zip_longest(*(outcome.due for outcome in outcomes)) for job in jobs if job]
        if not due:
            return report(sweep, outcomes, args)
        if args.list:
            return list_jobs(sweep, due)
        for job in due:
            if not sweep.result_of(job):
                run_job(sweep, job)


if __name__ == "__main__":
    main()
