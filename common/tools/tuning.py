"""Which rows are one method at several values of a flag, and the score at each of those."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from common.tools.conditions import CIRCUMSTANCES, Conditions, differing, identity
from common.tools.experiments import Experiment, name_experiments, seeds_of

_LEAST_VALUES = 3  # two values of a flag are more likely two methods
_NEVER_TUNED = (*CIRCUMSTANCES, "ranks", "epochs", "left_out")


class Trial(NamedTuple):
    values: dict[str, float]  # by the tuned flag
    score: float  # NaN if it has diverged


class Tuning(NamedTuple):
    metric: str
    sign: int  # makes a higher score better
    trials: dict[str, list[Trial]]  # by method


def find_tuning(experiments: Sequence[Experiment]) -> tuple[list[Experiment], Tuning | None]:
    """The experiments with their methods, each method's side by side and in the order of its values."""
    scores = {(run.metric, run.sign) for one in experiments for run in one.runs if run.metric}
    if len(scores) != 1 or not (tuned := _tuned_flags([one.conditions for one in experiments])):
        return [replace(one, method=one.name) for one in experiments], None
    groups = defaultdict(list)
    for one in experiments:
        groups[identity(_without(tuned, one.conditions))].append(one)
    names, _ = name_experiments([_without(tuned, some[0].conditions) for some in groups.values()])
    ordered, trials = [], {}
    for name, some in zip(names, groups.values(), strict=True):
        some.sort(key=lambda one: [*_numbers(tuned, one.conditions).values()])
        ordered += [replace(one, method=name) for one in some]
        trials[name] = [Trial(_numbers(tuned, one.conditions), score_of(one)) for one in some if _has_ended(one)]
    has_a_line = any(len(some) > 1 for some in trials.values())
    return ordered, Tuning(*scores.pop(), trials) if has_a_line else None


def score_of(experiment: Experiment) -> float:
    return fmean(run.last_score for run in seeds_of(experiment.runs))


def merit(score: float, sign: int) -> float:
    """Higher is better, and no score is the worst."""
    return -math.inf if math.isnan(score) else sign * score


def _has_ended(experiment: Experiment) -> bool:
    return all(run.is_finished or run.has_diverged for run in seeds_of(experiment.runs))


def _tuned_flags(experiments: Sequence[Conditions]) -> list[str]:
    """Those that take several numbers among experiments which differ in numbers alone."""
    varying = [name for name in differing(experiments) if name not in _NEVER_TUNED]
    numeric = [name for name in varying if any(_numbers([name], one) for one in experiments)]
    values: dict[tuple[str, Hashable], set[float]] = defaultdict(set)
    for one in experiments:
        others = identity(_without(numeric, one))
        for name, value in _numbers(numeric, one).items():
            values[name, others].add(value)
    tuned = {name for (name, _), some in values.items() if len(some) >= _LEAST_VALUES}
    return [name for name in numeric if name in tuned]


def _numbers(names: Sequence[str], conditions: Conditions) -> dict[str, float]:
    return {name: conditions[name] for name in names if type(conditions.get(name)) in (int, float)}


def _without(names: Sequence[str], conditions: Conditions) -> Conditions:
    return {name: value for name, value in conditions.items() if name not in names}
