"""The code of a run: the script, the files that its flags name, those beside them that they import, and `common/`."""

import hashlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

_COMMON = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Code:
    files: Mapping[str, bytes] = field(default_factory=dict)  # the user's, by their paths from the script's folder
    digests: Mapping[str, str] = field(default_factory=dict)

    def changes_from(self, config: Mapping[str, Any]) -> list[str]:
        """Nothing, where the run has not recorded its code."""
        return [part for part, digest in self.digests.items() if config.get("code", {}).get(part, digest) != digest]


def calling_script() -> Mapping[str, Any]:
    """The globals of the module that has called into `common`."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("common", "contextlib"):
        frame = frame.f_back
    return frame.f_globals if frame else {}


def read_code(script: Mapping[str, Any], named_modules: Iterable[ModuleType]) -> Code:
    if not (files := _with_neighbours(script)):  # a notebook, or `python -c`
        return Code()
    for module in named_modules:
        if not _is_in_library(Path(getattr(module, "__file__", None) or sys.prefix).resolve()):
            for name, content in _with_neighbours(vars(module)).items():
                files[name if files.get(name, content) == content else f"named-{len(files)}/{name}"] = content
    modules = (file for file in _COMMON.rglob("*.py") if file.relative_to(_COMMON).parts[0] not in ("tools", "shipped"))
    shared = (file.read_bytes() for file in sorted(modules))
    return Code(files, {"the script": _digest(files.values()), "common/": _digest(shared)})


def _with_neighbours(namespace: Mapping[str, Any]) -> dict[str, bytes]:
    """A module's file, and those that it imports from its own folder."""
    path = Path(namespace.get("__file__") or "").resolve()
    if not path.is_file():
        return {}
    modules = (value if inspect.ismodule(value) else inspect.getmodule(value) for value in namespace.values())
    imported = {Path(file).resolve() for module in modules if (file := getattr(module, "__file__", None))}
    beside = [file for file in imported - {path} if path.parent in file.parents and not _is_in_library(file)]
    return {str(file.relative_to(path.parent)): file.read_bytes() for file in [path, *sorted(beside)] if file.is_file()}


def _is_in_library(file: Path) -> bool:
    return bool({_COMMON, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()} & {*file.parents})


def _digest(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(contents).replace(b"\r\n", b"\n")).hexdigest()[:12]
