"""What a run needs to know from the command line, and how that differs from the record of an earlier launch.

A run is its resolved training flags, its data and its code. The report marks what a user changes midway.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from common.base.code import Code
from common.base.distributed import PEER_TIMEOUT
from common.base.errors import UserError, first_few
from common.base.files import content_digest
from common.checkpoint.pacing import SavePolicy

Config = Mapping[str, Any]
_LABELS = ("classes", "vocabulary", "labels")  # what a model's outputs stand for


class FlagRoles(NamedTuple):
    """The names of flags, by what they mean to a run."""

    defining: tuple[str, ...] = ()  # at their defaults or not
    result: tuple[str, ...] = ()  # they may change while it runs, but change its result or its speed
    marked: tuple[str, ...] = ()  # a change of these in a run is recorded
    # A run in a folder that the user names may change these. Without one, each command has a run of its own.
    of_default_folder: tuple[str, ...] = ()
    data: str = ""
    length: str = ""
    automatic: Mapping[str, tuple[str, ...]] = {}  # the values that `auto` may stand for, which the run records
    weights: tuple[str, ...] = ()  # given, and they supply first weights
    typed: tuple[str, ...] = ()  # on the command line itself, and not in an @FILE
    dropped: tuple[str, ...] = ()  # given, but without effect


@dataclass(frozen=True)
class RunSettings:
    script: str
    model_name: str
    epochs: int
    flags: dict[str, Any] = field(default_factory=dict)  # all of them, as JSON values
    # Those that define the run and are not at their defaults, so that a newly added flag changes nothing.
    training_flags: dict[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    objections: tuple[str, ...] = ()  # they refuse a new run; one that is under way could not change its flags
    roles: FlagRoles = field(default_factory=FlagRoles)
    fitted_flags: dict[str, Any] = field(default_factory=dict)  # the values that did not fit the run's length

    output_dir: Path | None = None
    resume: Path | None = None
    fresh: bool = False
    allow_edits: bool = False
    test: bool = False
    evaluate: bool = False

    seed: int = 0
    deterministic: bool = False
    device: str = "auto"
    gpu: int | None = None  # of a single process
    backend: str | None = None
    port: int | None = None  # where the launcher names none
    peer_timeout: float = PEER_TIMEOUT

    start_epoch: int = 0
    max_steps: int | None = None
    print_freq: int = 10
    tensorboard: bool = False
    wandb: bool = False
    profile: bool = False
    barrier: bool = False  # after each step
    saving: SavePolicy = field(default_factory=SavePolicy)
    faster_loading: str = ""  # what to try if the run waits for data
    tf32: bool | None = None
    built_from: dict[str, Any] = field(default_factory=dict)  # what `load_model` must know of the model
    evaluated: dict[str, Any] = field(default_factory=dict)  # the config of the run whose weights --evaluate scores
    named_modules: tuple[str, ...] = ()  # that the flags point to, and that are part of the run's code
    known_modules: int = sys.maxsize  # how many were loaded before the flags were read
    named_paths: dict[str, Path] = field(default_factory=dict)  # by the defining flag that names each
    notes: tuple[str, ...] = ()  # said at the start
    set_flags: Callable[[dict[str, Any]], None] = lambda _: None  # gives the script a continued run's own values
    # `start_run` fills these in.
    code: Code = field(default_factory=Code)
    named_files: dict[str, str] = field(default_factory=dict)  # the digests of those paths that are files

    @property
    def default_output_dir(self) -> Path:
        model = self.model_name.replace(":", "/").rpartition("/")[2]  # of timm/NAME or FILE.py:NAME
        own = [self.training_flags, *map(self.flags.get, self.roles.of_default_folder)]
        digest = hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:8]
        return Path("runs", self.script, f"{model}-{digest}")


def other_run(config: Config, settings: RunSettings) -> dict[str, str]:
    """In words, each thing that makes this launch another run. A default that an edit has changed counts too."""
    if config["script"] != settings.script:
        return {"script": f"it was trained by {config['script']}"}
    settings = with_flags(settings, own_values(config, settings))
    # A flag that only one side has counts only where it is not at its default.
    resolved = config["flags"].keys() & settings.roles.defining
    return other_flags(config, settings, resolved | config["training_flags"].keys() | settings.training_flags.keys())


def own_values(config: Config, settings: RunSettings) -> dict[str, Any]:
    """The flags for which this launch would take the run's values in place of its own."""
    own = former_defaults(config, settings.flags, settings.roles.typed)
    # In a folder that the user names, `auto` and the value that it stands for there are the same run.
    for name, values in settings.roles.automatic.items() if settings.output_dir or settings.resume else ():
        asked_for = {config["flags"].get(name), settings.flags.get(name)}
        if config.get(name) in values and asked_for == {"auto", config[name]}:
            own[name] = config["flags"][name]
    # Nor does another --epochs change what was fitted to the first one.
    for name in {*config.get("fitted_flags", ()), *settings.fitted_flags}.difference(settings.roles.typed):
        asked = config.get("fitted_flags", {}).get(name, config["flags"].get(name))
        if asked == settings.fitted_flags.get(name, settings.flags.get(name)):
            own |= {name: config["flags"][name]} if config["flags"][name] != settings.flags[name] else {}
    return own


def with_flags(settings: RunSettings, values: dict[str, Any]) -> RunSettings:
    return replace(settings, flags=settings.flags | values, training_flags=settings.training_flags | values)


def other_flags(config: Config, settings: RunSettings, names: Iterable[str]) -> dict[str, str]:
    old, new = config["flags"], settings.flags
    return {
        name: f"--{name.replace('_', '-')} was {_as_typed(old.get(name))} and is now {_as_typed(new.get(name))}"
        for name in sorted(names)
        if not is_same(old.get(name), new.get(name))
    }


def other_conditions(config: Config, settings: RunSettings, ranks: int) -> list[str]:
    """What an unfinished run may change, but a finished one cannot answer for."""
    changes = [*other_flags(config, settings, config["flags"].keys() & settings.roles.result).values()]
    changes += [f"it had {config['world_size']} rank(s) and now has {ranks}"] * (config["world_size"] != ranks)
    return changes + [f"{part} has changed" for part in changed_code(config, settings)]


def edits_since(config: Config, settings: RunSettings) -> list[str]:
    """The user's code, and the files that flags name, where they are not what the run has recorded."""
    old = config.get("named_files", {})
    files = [f"the file of {flag}" for flag, digest in settings.named_files.items() if old.get(flag, digest) != digest]
    return settings.code.edits_since(config) + files


def changed_code(config: Config, settings: RunSettings) -> list[str]:
    """The edits, and an update of `common/`."""
    is_updated = config.get("code", {}).get("common/", settings.code.common) != settings.code.common
    return edits_since(config, settings) + ["common/"] * is_updated


def read_named_files(paths: Mapping[str, Path], own_folder: Path) -> dict[str, str]:
    """The digest of each that is a file, but not one that the run writes. A run's folder stands for its weights."""
    digests = {}
    for flag, path in paths.items():
        file = path / "weights.pt" if os.path.isdir(path) else path
        if os.path.isfile(file) and file.resolve().parent != own_folder.resolve():
            with suppress(OSError):  # whoever reads it says so
                digests[flag] = content_digest(file)
    return digests


def is_same(old: Any, new: Any) -> bool:
    """Two spellings of a path are the same value."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_same, old, new))
    with suppress(OSError, ValueError):
        return old == new or (isinstance(old, str) and isinstance(new, str) and os.path.samefile(old, new))
    return False


def require_same_labels(config: Config, details: Config, source: object) -> None:
    for key in _LABELS:
        if key in config and key in details and list(config[key]) != list(details[key]):
            transfer = "" if key == "vocabulary" else ", or start a new run from its weights with --init-from"
            raise UserError(
                f"{source} was trained with other {key} ({len(config[key]):,}: {first_few(config[key])}) than this "
                f"data has ({len(details[key]):,}: {first_few(details[key])}). Give it the data that it was trained "
                f"on{transfer}."
            )


def _as_typed(value: Any) -> str:
    return "unset" if value is None else json.dumps(value) if isinstance(value, list | dict) else str(value)


def former_defaults(config: Mapping[str, Any], flags: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """The run's own values of those `flags` that are at a default which is newer than the run."""
    changed = config.get("changed_defaults", {})
    return {name: config["flags"][name] for name in changed if name not in typed and flags.get(name) == changed[name]}


def changes_between(before: Mapping[str, Any], after: Mapping[str, Any], flags: Iterable[str]) -> list[str]:
    """In words, from the records of two launches in a row."""
    old, new = before["flags"], after["flags"]
    pairs = {f"--{name.replace('_', '-')}": (old[name], new.get(name)) for name in flags if name in old}
    pairs["ranks"] = (before["world_size"], after["world_size"])
    changes = [f"{name} {_text(a)} -> {_text(b)}" for name, (a, b) in pairs.items() if a != b]
    if is_other_validation(before, after):
        changes.append("other validation data")
    return [f"{change} at step {after.get('first_step', 0)}" for change in changes]


def is_other_validation(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Other files or labels, or other images under the same names. False if one of the two has none."""
    old, new = before.get("val_fingerprint"), after.get("val_fingerprint")
    return None not in (old, new) and (old != new or are_other_images(before, after, "val_content_sample"))


def are_other_images(before: Mapping[str, Any], after: Mapping[str, Any], sample: str) -> bool:
    """By the digests under the key `sample`. A few may differ, since a user may replace bad files."""
    pairs = [*zip(before.get(sample) or (), after.get(sample) or (), strict=False)]
    return sum(old != new for old, new in pairs) > len(pairs) / 2


def _text(value: Any) -> str:
    return "on" if value is True else str(value or "off")
