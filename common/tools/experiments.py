"""Runs as the seeds of experiments, each named for what sets it apart from the others."""

import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.base.errors import UserError, first_few
from common.cli.idle import as_typed
from common.cli.optimizers import OPTIMIZERS, chosen_optimizer
from common.cli.own_methods import is_own
from common.cli.sync import SYNCS
from common.tools.conditions import (
    CIRCUMSTANCES,
    KEYWORD_PREFIXES,
    Conditions,
    as_text,
    conditions_of,
    differing,
    identity,
    setting,
)
from common.tools.runs import RunRecord

UNSAID = "Unless its name says otherwise, a row has:"
_METHODS_OFF = {"low_rank": False, "optimizer": "sgd", "sync": "allreduce", "recipe": "standard", "script": None}
_FIRST = ("script", "dataset", "data", "arch", "recipe", "low_rank", "optimizer", "sync", "overlap")
_ON_BY_DEFAULT = ("push_sum", "full_rank_warmup", "end_epoch_validation")
_PATHS = ("data", "init_from", "val_labels", "train_labels")
_MARKS = ("code_changes", "changes", "never_acted", "left_out")  # a row is always named for these
_NAMED_BY_VALUE = ("script", "dataset", "arch", "sync", "precision", "code_changes", "changes", "never_acted")
_WORDS = {
    ("low_rank", "false"): "full rank",
    **{("sync", name): choice.title for name, choice in SYNCS.items()},
    ("data", "null"): "generated data",
    ("ranks", "1"): "1 rank",
}
_PHRASES = {
    "recipe": "{} recipe",
    "ranks": "{} ranks",
    "epochs": "{} epochs",
    "fr_warmup_epoch": "switch at epoch {}",
    "left_out": "{} image(s) left out",
}


@dataclass
class Experiment:
    name: str
    flags: str  # all that sets it apart, as `lr=0.1 sync=gossip`
    runs: list[RunRecord]
    conditions: Conditions
    method: str = ""  # the name that it shares with the rows that differ only in tuned flags
    winner: str = ""  # the values that a sweep has chosen for it


def find_experiments(
    runs: Sequence[RunRecord], names: Mapping[Path, str], ignored: Collection[str]
) -> tuple[list[Experiment], list[str]]:
    """With notes on their names. `names` are the user's, by a run of the experiment."""
    all_conditions, ignored = conditions_of(runs), [name.replace("-", "_") for name in ignored]
    marks = ["code_changes"] * ("code" in ignored)
    known = {name for one in (*all_conditions, *(run.config["flags"] for run in runs)) for name in one}
    if unknown := [name for name in ignored if name not in known]:
        choices = first_few([name for name in differing(all_conditions) if name != "seed"], 30) or "nothing"
        raise UserError(f"--ignore {unknown[0]} names nothing that these runs have. They differ in: {choices}.")
    groups: dict[Hashable, tuple[Conditions, list[RunRecord]]] = {}
    for run, one in zip(runs, all_conditions, strict=True):
        one = {name: value for name, value in one.items() if name not in ("seed", *ignored, *marks)}
        groups.setdefault(identity(one), (one, []))[1].append(run)

    distinct = [one for one, _ in groups.values()]
    found, notes = name_experiments(distinct)
    varying, experiments = differing(distinct), []
    for name, (one, members) in zip(found, groups.values(), strict=True):
        flags = " ".join(f"{flag}={as_text(one[flag])}" for flag in varying if flag in one)
        experiments.append(Experiment(name, flags, members, one))
    _rename(experiments, names)
    return experiments, notes + [f"Ignored, by request: {', '.join(ignored)}."] * bool(ignored)


def find_baseline(experiments: Sequence[Experiment]) -> Experiment:
    """The first with the fewest methods on, and then with the fewest flags off their defaults."""
    varying = differing([one.conditions for one in experiments])

    def novelty(one: Experiment) -> tuple[float, int]:
        is_on = [setting(one.conditions, name) not in (None, off) for name, off in _METHODS_OFF.items()]
        changed = one.runs[0].config["training_flags"].keys() & varying
        return sum(is_on) - (one.conditions.get("optimizer") == "adamw") / 2, len(changed)

    return min(experiments, key=novelty)


def row_holding(folder: Path, experiments: Sequence[Experiment], flag: str) -> int:
    below = folder.resolve()
    rows = [n for n, one in enumerate(experiments) if any(r.path.resolve().is_relative_to(below) for r in one.runs)]
    if not folder.exists():
        raise UserError(f"{flag} {folder} does not exist. Give the folder of one of the runs.")
    if len(rows) != 1:
        raise UserError(f"{flag} {folder} holds runs of {len(rows)} rows. Give the folder of one of the runs.")
    return rows[0]


def seeds_of(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Those that count. A run on its way would pull the mean down, and a seed's second run would count it twice."""

    def progress(run: RunRecord) -> tuple[bool, int]:
        return run.is_finished, max((line["epoch"] for line in run.events("val")), default=-1)

    runs = [run for run in runs if not run.has_diverged] or runs
    furthest = max(map(progress, runs))
    newest_last = sorted(runs, key=lambda run: run.config.get("started", ""))
    return list({run.seed: run for run in newest_last if progress(run) == furthest}.values())


def remarks_on(experiment: Experiment) -> str:
    """What a reader of the row alone must know."""
    runs, seeds = experiment.runs, seeds_of(experiment.runs)
    all_seeds, scored = {run.seed for run in runs}, {run.seed for run in seeds if not run.has_diverged}
    diverged = {run.seed for run in runs if run.has_diverged} - {run.seed for run in seeds if run.is_finished}
    behind, lacking = all_seeds - scored - diverged, max(run.left_out for run in seeds)
    idle = dict.fromkeys(as_typed(flag, run.config["flags"]) for run in seeds for flag in run.idle)
    copies = max(run.config.get("validation_copies", 0) for run in seeds)
    remarks = {
        "diverged" if len(all_seeds) == 1 else f"{len(diverged)} of {len(all_seeds)} seeds diverged": diverged,
        f"{len(behind)} of {len(all_seeds)} seeds unfinished": behind,
        f"{lacking:,} image(s) left out": lacking,
        f"scored on {copies:,} copies of training images": copies,
        f"{', '.join(idle)} never acted": idle,
        "its sync counted no bytes, and may never have acted": any(run.counted_no_bytes for run in seeds),
        "changed midway": any(run.changes or run.code_changes for run in seeds),
    }
    return "; ".join(remark for remark, holds in remarks.items() if holds)


def warnings_of(experiment: Experiment, target: float | None) -> list[str]:
    name, seeds, warnings = experiment.name, seeds_of(experiment.runs), []
    for run in experiment.runs:
        if run.code_changes:
            warnings.append(f"No one version of the code gives the result of {run.path}: {run.code_changes}.")
        if run.changes:
            warnings.append(f"{run.path} was changed while it ran: {run.changes}.")
        if run.left_out:
            warnings.append(f"The score of {run.path} lacks {run.left_out:,} unreadable image(s).")
        for flag, reason in run.idle.items():
            warnings.append(f"{as_typed(flag, run.config['flags'])} never acted in {run.path}: {reason}.")
        if dropped := run.config.get("dropped_flags"):
            flags = (each if " " in each else f"--{each.replace('_', '-')}" for each in dropped)
            warnings.append(f"No effect in {run.path}: {', '.join(flags)}.")
        if run.state == "failed":
            warnings.append(f"{run.path} has failed: {run.failure}")
        if run.has_diverged:
            warnings.append(f"{run.path} has diverged, and has no score.")
        elif not any(run is seed for seed in seeds):
            is_repeat = run.is_finished or any(run.seed == seed.seed for seed in seeds)
            why = f"repeats seed {run.seed}" if is_repeat else "is unfinished"
            warnings.append(f'The row "{name}" leaves out {run.path}, which {why}.')
    if len(scripts := sorted({run.config["script"] for run in experiment.runs})) > 1:
        warnings.append(f'The row "{name}" counts {", ".join(scripts)} as equal. That holds unless you edited one.')
    if target is not None:
        if missed := [run.path for run in seeds if not run.first_to_reach(target)]:
            warnings.append(f'The row "{name}" has no time to {target:g}, as it is not reached by {first_few(missed)}.')
        elif any(run.reaches_at_full_rank(target) for run in seeds):
            warnings.append(f'The row "{name}" reaches {target:g} before its switch to low rank.')
    return warnings


def warnings_between(runs: Sequence[RunRecord]) -> list[str]:
    of_gpts = [(run.config, run.events("val")) for run in runs if "token_kind" in run.config]
    scored = {(config["vocab_size"], lines[-1]["samples"]) for config, lines in of_gpts if lines}
    return ["The runs were not all scored on the same tokens, so their losses do not compare."] * (len(scored) > 1)


def _rename(experiments: list[Experiment], names: Mapping[Path, str]) -> None:
    given: dict[int, str] = {}
    for folder, name in names.items():
        row = row_holding(folder, experiments, "--name")
        if not name.strip() or name in given.values() or row in given:
            raise UserError(f'--name "{name}" is empty, or repeats a name or a row. Give each row one name of its own.')
        given[row] = name
    taken = set(given.values())
    for number, experiment in enumerate(experiments):
        name, copies = experiment.name, 1
        while number not in given and name in taken:
            name = f"{experiment.name} ({(copies := copies + 1)})"
        experiment.name = given.get(number, name)
        taken.add(experiment.name)


def name_experiments(experiments: Sequence[Conditions]) -> tuple[list[str], list[str]]:
    """A name for each, and notes on what the names leave unsaid."""
    experiments = _with_short_methods(_with_short_paths(experiments))
    varying = sorted(differing(experiments), key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))
    parts: list[dict[str, str]] = [{} for _ in experiments]
    usual = []
    for name in varying:
        if name in CIRCUMSTANCES:
            continue
        values = [one[name] for one in experiments if name in one]
        unsaid = _unsaid(name, values)
        common = [value for value in unsaid if value and values.count(value) > len(experiments) / 2]
        usual += [_words(name, value) + " where that applies" * (len(values) < len(experiments)) for value in common]
        for one, words in zip(experiments, parts, strict=True):
            if name in one and one[name] not in unsaid:
                words[name] = _words(name, one[name])

    # Rows that would share a name get more words, until they do not.
    for name in sorted(varying, key=lambda name: name not in CIRCUMSTANCES):
        said, namesakes = [tuple(words.values()) for words in parts], defaultdict(list)
        for one, so_far in zip(experiments, said, strict=True):
            namesakes[so_far].append(setting(one, name))
        for one, words, so_far in zip(experiments, parts, said, strict=True):
            if setting(one, name) is not None and any(value != one[name] for value in namesakes[so_far]):
                words[name] = _words(name, one[name])

    notes = [f"{UNSAID} {', '.join(usual)}."] if usual else []
    hidden = [name for name in varying if name in CIRCUMSTANCES and not any(name in words for words in parts)]
    if hidden := [name.replace("_", " ") for name in hidden if name != "low_rank_layers"]:
        notes.append(f"The rows also differ in: {', '.join(hidden)}.")
    first = experiments[0]
    own = [_words(kind, first[kind]) for kind in ("optimizer", "sync") if is_own(str(first.get(kind)))]
    alone = ", ".join([str(first.get("script") or first.get("arch") or "run"), *own])
    return [", ".join(words.values()) or ("baseline" if varying else alone) for words in parts], notes


def _unsaid(name: str, values: list[Any]) -> list[Any]:
    """The values that no name mentions: a switch's default, or else what most rows have."""
    if name.startswith(KEYWORD_PREFIXES):  # a row without the keyword has its default, so each row names its own
        return []
    if name != "low_rank" and all(isinstance(value, bool) for value in values):
        return [name in _ON_BY_DEFAULT]
    most = [value for value in values if values.count(value) > len(values) / 2][:1]
    if name == "script":
        return [None]
    if name in _METHODS_OFF:  # a method that is on is always named
        return most if most == [_METHODS_OFF[name]] else []
    return most if most and name not in _MARKS else [None, [], ""] * (name != "data")


def _words(name: str, value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text, flag = " ".join(map(as_text, value)) if isinstance(value, list) else as_text(value), name.replace("_", " ")
    if name.startswith(KEYWORD_PREFIXES):
        return f"{flag.partition('.')[2]} {text}"
    if name in ("optimizer", "sync") and is_own(text):
        return text.removeprefix(":")
    if (name, text) in _WORDS:
        return _WORDS[name, text]
    if value is True:
        return flag
    if setting({name: value}, name) is None:
        return f"no {flag}"
    if name == "optimizer":
        return chosen_optimizer(text).title
    if name in ("ranks", "epochs") and value == 1:
        return f"1 {name[:-1]}"
    return text if name in _NAMED_BY_VALUE else _PHRASES[name].format(text) if name in _PHRASES else f"{flag} {text}"


def _with_short_methods(experiments: list[Conditions]) -> list[Conditions]:
    """A user's own optimizer or sync as :NAME, unless another one or one of ours has that name."""
    ours = {word.lower() for table in (OPTIMIZERS, SYNCS) for key in table for word in (key, table[key].title)}
    for kind in ("optimizer", "sync"):
        specs = {one[kind] for one in experiments if is_own(str(one.get(kind)))}
        names = [spec.rpartition(":")[2] for spec in specs]
        short = {spec: f":{name}" for spec, name in zip(specs, names, strict=True) if names.count(name) == 1}
        for one in experiments:
            if (name := short.get(one.get(kind))) and name[1:].lower() not in ours:
                one[kind] = name
    return experiments


def _with_short_paths(experiments: Sequence[Conditions]) -> list[Conditions]:
    """Without the folder that all of a flag's paths share."""
    short = [dict(one) for one in experiments]
    for name in _PATHS:
        having = [one for one in short if one.get(name)]
        paths = [one[name] if isinstance(one[name], list) else [one[name]] for one in having]
        shared = ""
        with suppress(ValueError):  # there are none, or an older run has a relative one
            shared = os.path.commonpath([os.path.dirname(path) for some in paths for path in some])
        for one, some in zip(having, paths, strict=True):
            one[name] = [os.path.relpath(path, shared) if shared else path for path in some]
    return short
