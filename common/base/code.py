"""A run's code: `common/`, the script, what a flag names as FILE.py:NAME, and all of the user's that those import.

Only the command line may name code. A checkpoint or a run folder never does.
"""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from common.base.errors import UserError, first_few
from common.base.files import is_public

COMMON = Path(__file__).resolve().parents[1]
_LIBRARIES = ("common", "torch", "torchvision", "nvidia", "numpy", "PIL")  # also where they are built from source


def shipped_files() -> Path:
    """Beside `common/` in a checkout or a copy. An installation has them inside it, by pyproject.toml."""
    return installed if (installed := COMMON / "shipped").is_dir() else COMMON.parent


def import_named(spec: str, flag: str) -> tuple[Callable[..., Any], ModuleType]:
    """The callable and its module. An exception in the user's own code keeps its traceback."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise UserError(f"{flag} {spec} names no function. Write FILE.py:NAME or package.module:NAME.")
    is_file = source.endswith(".py") or "/" in source
    try:
        module = _import_file(Path(source).expanduser(), flag) if is_file else _import_module(source, flag)
    except SyntaxError as error:
        raise UserError(f"Line {error.lineno} of {error.filename} is not valid Python: {error.msg}. Mend it.") from None
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if callable(value) and inspect.getmodule(value) is module]
        raise UserError(
            f"{source} has no {name}. Give {flag} one of its functions or classes: {first_few(own, 10) or 'none yet'}."
        )
    function = getattr(module, name)
    if not inspect.isroutine(function) and hasattr(function, "state_dict") and not inspect.isclass(function):
        raise UserError(f"{spec} is an object that is already built. Give {flag} a function or a class that builds it.")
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
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # as `import` does
        raise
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


@dataclass(frozen=True)
class Code:
    files: Mapping[str, bytes] = field(default_factory=dict)  # the user's, by the paths that they are imported under
    public: frozenset[str] = frozenset()  # those of them that anyone may read
    script_file: str | None = None  # a notebook has none
    common: str | None = None  # its digest

    @property
    def digests(self) -> dict[str, str]:
        own = _digest(self.files[name] for name in sorted(self.files, key=lambda n: (n != self.script_file, n)))
        return {"the script": own, "common/": self.common} if self.common else {}

    @property
    def file_digests(self) -> dict[str, str]:
        return {name: file_digest(content) for name, content in self.files.items()}

    def edits_since(self, config: Mapping[str, Any], *, is_same_script: bool = True) -> list[str]:
        """The user's files that differ from a run's record. A module more or less shows in the one that imports it."""
        recorded = dict(config.get("code_files", {}))
        if is_same_script and self.script_file and config.get("script_file") in recorded:
            recorded[self.script_file] = recorded.pop(config["script_file"])  # the file may have another name by now
        edited = [name for name, digest in self.file_digests.items() if recorded.get(name, digest) != digest]
        return ["the script" if name == self.script_file else name for name in edited]

    def with_modules(self, names: Iterable[str]) -> "Code":
        """With the user's modules among these, and with all that they import, also inside their functions."""
        files, public, waiting, seen = dict(self.files), set(self.public), list(names), set()
        while waiting:
            if (name := waiting.pop()) in seen:
                continue
            seen.add(name)
            waiting.append(name.rpartition(".")[0])  # its package
            if not (path := _users_file(name)):
                continue
            key, content = _path_of_import(name, path), path.read_bytes()
            if "/" in name and files.get(key, content) != content:  # a flag names a file whose own name is taken
                key = f"{path.parent.name}/{key}"
            if key in files:
                continue
            files[key] = content
            public |= {key} if is_public(path) else set()
            waiting += _imports(files[key], name if path.stem == "__init__" else name.rpartition(".")[0])
        return replace(self, files=files, public=frozenset(public))


def calling_script() -> Mapping[str, Any]:
    """The globals of the module that has called into `common`."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("common", "contextlib"):
        frame = frame.f_back
    return frame.f_globals if frame else {}


def read_code(script: Mapping[str, Any], modules: Iterable[str]) -> Code:
    shared = (file for file in COMMON.rglob("*.py") if file.relative_to(COMMON).parts[0] not in ("tools", "shipped"))
    code = Code(common=_digest(file.read_bytes() for file in sorted(shared)))
    if not (path := Path(script.get("__file__") or "").resolve()).is_file():
        return code.with_modules(modules)
    content, public = path.read_bytes(), frozenset([path.name] * is_public(path))
    code = replace(code, files={path.name: content}, public=public, script_file=path.name)
    held = [value.__name__ for value in script.values() if inspect.ismodule(value)]  # as from `import_module`
    return code.with_modules([*_imports(content, script.get("__package__")), *held, *modules])


def loaded_since(count: int) -> list[str]:
    """The modules after the first `count`, which a set-up may have loaded by other means than `import`."""
    names = list(islice(reversed(sys.modules), max(0, len(sys.modules) - count)))
    return [name for name in names if not name.startswith("_")]  # as libraries name those that they generate


def require_unedited(edits: list[str], permission: str = "add --allow-edits") -> None:
    """Weights load into an edited model as long as their shapes fit."""
    if edits:
        raise UserError(
            f"The code has changed since the run ({first_few(edits)}), so its model or its data may not be what they "
            f"were. Use the version in the run's source/ folder, or if the edit changes neither, {permission}."
        )


def _imports(source: bytes, package: str | None) -> Iterator[str]:
    """The names that may be modules."""
    with suppress(SyntaxError, ValueError):  # then no import of it succeeds either
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)


def _users_file(name: str) -> Path | None:
    """Of a module that is loaded, or that an import would load. None for a library's."""
    top = name.partition(".")[0]
    if not name or top in _LIBRARIES:
        return None
    if name in sys.modules:
        places = [Path(getattr(sys.modules[name], "__file__", None) or "")]
    else:
        roots = [Path(p).parent for p in getattr(sys.modules[top], "__path__", ())] if top in sys.modules else sys.path
        stems = (Path(root, *name.split(".")) for root in roots)
        places = [place for stem in stems for place in (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))]
    path = next((place.resolve() for place in places if os.path.isfile(place)), None)
    if path is None or {"site-packages", "dist-packages"} & {*path.parts}:
        return None
    return None if path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) else path


def _path_of_import(name: str, path: Path) -> str:
    if "/" in name:
        return path.name
    folders = name.split(".") if path.stem == "__init__" else name.split(".")[:-1]
    return "/".join([*folders, path.name])


def file_digest(content: bytes) -> str:
    return _digest([content])


def _digest(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(contents).replace(b"\r\n", b"\n")).hexdigest()[:12]
