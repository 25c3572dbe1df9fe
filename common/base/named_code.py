"""Import what a flag names as FILE.py:NAME or package.module:NAME. Only the command line may name code."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from common.base.errors import UserError, first_few


def import_named(spec: str, flag: str) -> tuple[Callable[..., Any], ModuleType]:
    """The callable and its module. An exception in the user's own code keeps its traceback."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise UserError(f"{flag} {spec} names no function. Write FILE.py:NAME or package.module:NAME.")
    is_file = source.endswith(".py") or "/" in source
    module = _import_file(Path(source).expanduser(), flag) if is_file else _import_module(source, flag)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if callable(value) and inspect.getmodule(value) is module]
        raise UserError(
            f"{source} has no {name}. Give {flag} one of its functions: {first_few(own, 10) or 'none yet'}."
        )
    function = getattr(module, name)
    if not inspect.isroutine(function) and hasattr(function, "state_dict") and not inspect.isclass(function):
        raise UserError(f"{spec} is a model that is already built. Give {flag} a function or a class that builds it.")
    if not callable(function):
        raise UserError(f"{spec} is a {type(function).__name__}. Give {flag} a function that returns it.")
    return function, module


def takes(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _import_file(path: Path, flag: str) -> ModuleType:
    if not (path.is_file() and path.suffix == ".py"):
        raise UserError(f"There is no Python file {path.absolute()}. Give {flag} FILE.py:NAME.")
    path = path.resolve()
    # Under its own name if that is free, so that the files beside it get the same module when they import it.
    for name in (path.stem, str(path)):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem not in sys.modules else None
    name = path.stem if found and found.origin and Path(found.origin).resolve() == path else str(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str, flag: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:  # as with `python -m`
        sys.path.append(str(Path.cwd()))
    try:
        if all(map(str.isidentifier, name.split("."))):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    raise UserError(f"There is no module {name}. Install it, or give {flag} a file, as FILE.py:NAME.")
