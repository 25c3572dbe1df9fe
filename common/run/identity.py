"""A run is its resolved training flags, its data and its code. Here a launch is compared with a run's record."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.base.errors import UserError, first_few
from common.base.files import content_digest
from common.run.settings import RunSettings
from common.run.upgrade import former_defaults

Config = Mapping[str, Any]
_LABELS = ("classes", "vocabulary", "labels")  # what a model's outputs stand for


def other_run(config: Config, settings: RunSettings) -> dict[str, str]:
    """In words, each thing that makes this launch another run. A default that an edit has changed counts too."""
    if config["script"] != settings.script:
        return {"script": f"it was trained by {config['script']}"}
    settings = with_flags(settings, own_values(config, settings))
    # A flag that only one side has counts only where it is not at its default.
    resolved = config["flags"].keys() & settings.defining_flags
    return other_flags(config, settings, resolved | config["training_flags"].keys() | settings.training_flags.keys())


def own_values(config: Config, settings: RunSettings) -> dict[str, Any]:
    """The flags for which this launch would take the run's values in place of its own."""
    own = former_defaults(config, settings.flags, settings.typed_flags)
    # In a folder that the user names, `auto` and the type that it stands for there are the same run.
    types, began_in = {config["flags"].get("precision"), settings.flags.get("precision")}, config.get("precision")
    if (settings.output_dir or settings.resume) and began_in in ("fp32", "bf16") and types == {"auto", began_in}:
        own["precision"] = config["flags"]["precision"]
    # Nor does another --epochs change what was fitted to the first one.
    for name in {*config.get("fitted_flags", ()), *settings.fitted_flags}.difference(settings.typed_flags):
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
    changes = [*other_flags(config, settings, config["flags"].keys() & settings.result_flags).values()]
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
            raise UserError(
                f"{source} was trained with other {key} ({len(config[key]):,}: {first_few(config[key])}) than this "
                f"data has ({len(details[key]):,}: {first_few(details[key])}). Give it the data that it was trained "
                "on, or start a new run from its weights with --init-from."
            )


def _as_typed(value: Any) -> str:
    return "unset" if value is None else json.dumps(value) if isinstance(value, list) else str(value)
