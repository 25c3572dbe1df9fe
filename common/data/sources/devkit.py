"""The validation labels in ImageNet's devkit. Its IDs count from 1, and are not positions among the sorted classes."""

import io
import os
import tarfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from common.base.errors import UserError, importing

DEVKIT, GROUND_TRUTH = "ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_validation_ground_truth.txt"
_META = "meta.mat"
_KAGGLE = "Or give --val-labels Kaggle's LOC_val_solution.csv."


def is_devkit(file: Path) -> bool:
    """The archive, or its text file of IDs."""
    return file.name == GROUND_TRUTH or file.name.endswith((".tar", ".tar.gz"))


def devkit_classes(file: Path, beside: Path) -> list[tuple[str, str]]:
    """Where it stands and a WNID for each image, in the order of their names."""
    try:
        files = _read_files(file, beside)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"Cannot read the devkit {file}: {error}. Download it again. {_KAGGLE}") from error
    if missing := {GROUND_TRUTH, _META} - files.keys():
        raise UserError(
            f"{file} does not give the classes without the devkit's data/{min(missing)}: the IDs are not positions "
            f"among the sorted classes. Put the whole {DEVKIT} in {beside}. {_KAGGLE}"
        )
    wnids, rows = _read_wnids(files[_META], file), []
    for line, number in enumerate(files[GROUND_TRUTH].decode(errors="replace").split(), 1):
        where = f"{file}, ID number {line}"
        if number not in wnids:
            raise UserError(f"{where}: {number[:40]!r} is no class of {_META}. Download the devkit again.")
        rows.append((where, wnids[number]))
    return rows


def _read_files(file: Path, beside: Path) -> dict[str, bytes]:
    if file.name != GROUND_TRUTH:
        return _read_members(file, (GROUND_TRUTH, _META))
    files = {GROUND_TRUTH: file.read_bytes()}
    if os.path.isfile(meta := file.with_name(_META)):
        return files | {_META: meta.read_bytes()}
    return files | (_read_members(beside / DEVKIT, [_META]) if os.path.isfile(beside / DEVKIT) else {})


def _read_members(archive: Path, names: Iterable[str]) -> dict[str, bytes]:
    with tarfile.open(archive) as tar:
        members = [(Path(member.name).name, member) for member in tar if member.isreg()]
        return {name: file.read() for name, member in members if name in names and (file := tar.extractfile(member))}


def _read_wnids(meta: bytes, file: Path) -> dict[str, str]:
    with importing("scipy", file):
        from scipy.io import loadmat
    try:
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        return {str(int(row[0])): str(row[1]) for row in synsets if not row[4]}  # those without children
    except Exception as error:  # scipy raises many kinds
        raise UserError(f"The {_META} of {file} is damaged ({error}). Download it again. {_KAGGLE}") from error
