"""Names for experiments, from what differs between them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from common.tools.conditions import CIRCUMSTANCES, Conditions, as_text, differing, setting

_METHODS_OFF = {"low_rank": False, "optimizer": "sgd", "sync": "allreduce", "recipe": "standard", "script": None}
_FIRST = ("script", "dataset", "data", "arch", "recipe", "low_rank", "optimizer", "sync", "overlap")
_ON_BY_DEFAULT = ("push_sum", "full_rank_warmup", "end_epoch_validation")
_PATHS = ("data", "init_from", "val_labels", "train_labels")
_MARKS = ("code_changes", "changes", "never_acted", "left_out")  # a row is always named for these
_NAMED_BY_VALUE = ("script", "dataset", "arch", "sync", "precision", "code_changes", "changes", "never_acted")
_WORDS = {
    ("low_rank", "false"): "full rank",
    ("sync", "allreduce"): "all-reduce",
    ("sync", "powersgd"): "PowerSGD",
    ("sync", "local"): "local SGD",
    ("sync", "slowmo"): "SlowMo",
    ("sync", "diloco"): "DiLoCo",
    ("optimizer", "adamw"): "AdamW",
    ("optimizer", "muon"): "Muon",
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


def name_experiments(experiments: Sequence[Conditions]) -> tuple[list[str], list[str]]:
    """A name for each, and notes on what the names leave unsaid."""
    experiments = _with_short_paths(experiments)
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
        said = [[*words.values()] for words in parts]
        for one, words, so_far in zip(experiments, parts, said, strict=True):
            namesakes = [other for other, theirs in zip(experiments, said, strict=True) if theirs == so_far]
            if setting(one, name) is not None and any(setting(other, name) != one[name] for other in namesakes):
                words[name] = _words(name, one[name])

    notes = [f"Unless its name says otherwise, a row has: {', '.join(usual)}."] if usual else []
    hidden = [name for name in varying if name in CIRCUMSTANCES and not any(name in words for words in parts)]
    if hidden := [name.replace("_", " ") for name in hidden if name != "low_rank_layers"]:
        notes.append(f"The rows also differ in: {', '.join(hidden)}.")
    alone = str(experiments[0].get("script") or experiments[0].get("arch") or "run")
    return [", ".join(words.values()) or ("baseline" if varying else alone) for words in parts], notes


def _unsaid(name: str, values: list[Any]) -> list[Any]:
    """The values that no name mentions: a switch's default, or else what most rows have."""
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
    if (name, text) in _WORDS:
        return _WORDS[name, text]
    if value is True:
        return flag
    if setting({name: value}, name) is None:
        return f"no {flag}"
    if name == "optimizer":
        return text.upper()
    if name in ("ranks", "epochs") and value == 1:
        return f"1 {name[:-1]}"
    return text if name in _NAMED_BY_VALUE else _PHRASES[name].format(text) if name in _PHRASES else f"{flag} {text}"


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
