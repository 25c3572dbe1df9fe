"""The error that a user can fix, which is shown as one message without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from common.base.console import printable

RERUN = "Run the same command again to continue from the last checkpoint."


class UserError(Exception):
    """A mistake in a flag, a file or the set-up. The message names the cause and the fix."""


class Diverged(UserError):
    """The run cannot learn any more. It logs a `diverged` line, and fails."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a `UserError`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space" if is_full else "Make the folder writable or choose another --output-dir"
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. {fix}, then run the command again. "
            "Earlier checkpoints are untouched."
        ) from error


@contextmanager
def importing(package: str, for_file: Path) -> Iterator[None]:
    """Turn a failure to import an optional package, or a library that it loads, into a `UserError`."""
    try:
        yield
    except (ImportError, OSError) as error:
        raise UserError(
            f"Reading {for_file} needs a package that is not installed. Run: pip install {package}"
        ) from error


@contextmanager
def naming_missing_files() -> Iterator[None]:
    """A paper's folder may lack the files of methods and formats that it was made without."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("common."):
            raise
        raise UserError(
            f"This needs {str(error.name).replace('.', '/')}.py, which this folder was made without. Copy that file "
            "from the training scripts. README.md lists any others that go with it."
        ) from None


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """List `names` in a message, without letting a long list bury it."""
    texts = [printable(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
