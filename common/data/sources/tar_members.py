"""The images in one tar file, and their labels if it is a WebDataset shard. Only headers and labels are read."""

import json
import os
import re
import struct
import tarfile
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from common.base.errors import UserError
from common.data.sources.index import EXTENSIONS, SIDE_FILES

MAX_LABEL = 1_000_000
# In place of a label: a negative one, none, and the mark of an image that is not its sample's first.
LEFT_OUT, NO_LABEL, SIDE_IMAGE = -1, -2, -3
PLACE = np.dtype([("tar", "<i4"), ("offset", "<i8"), ("length", "<i4")])
_PLACE = struct.Struct("<iqi")
_MAX_LABEL_BYTES = 2**20
_MAX_PADDING = 2**22  # tar fills up its last record with zeros
_BUFFER = 4096  # Python's default is the file system's block, which on cluster disks would take in all the images
_SKIPPED = re.compile(r"(^|/)(\.|__MACOSX(/|$)|__[^/]*__$)")
_COMPRESSED = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
    b"\x04\x22\x4d\x18": "unlz4",
}


class Tar(NamedTuple):
    """A file, or a tar within it."""

    number: int
    file: Path
    inner: str = ""
    start: int = 0
    length: int | None = None

    def __str__(self) -> str:
        return str(self.file / self.inner)


class _Member(NamedTuple):
    name: str
    key: str
    suffix: str
    offset: int
    size: int


@dataclass
class Members:
    """Of one tar or of several, in flat buffers: a million tuples would take ten times the memory."""

    names: bytearray = field(default_factory=bytearray)
    name_lengths: array = field(default_factory=lambda: array("i"))
    labels: array = field(default_factory=lambda: array("i"))
    places: bytearray = field(default_factory=bytearray)
    folders: set[str] = field(default_factory=set)  # an empty one may be a class
    ignored: Counter[str] = field(default_factory=Counter)
    inner_tars: list[Tar] = field(default_factory=list)
    flat_tars: int = 0  # how many have an image outside any folder
    is_labelled: bool = False
    has_side_files: bool = False  # of an image's own name, such as its caption
    fault: str = ""  # the first that matters if these are WebDataset samples

    def extend(self, other: "Members") -> None:
        self.names += other.names
        self.name_lengths += other.name_lengths
        self.labels += other.labels
        self.places += other.places
        self.folders |= other.folders
        self.ignored += other.ignored
        self.inner_tars += other.inner_tars
        self.flat_tars += other.flat_tars
        self.is_labelled |= other.is_labelled
        self.has_side_files |= other.has_side_files
        self.fault = self.fault or other.fault


def list_tar(tar: Tar, label_key: str | None) -> Members:
    """The images of an inner tar are named as if it were extracted into a folder of its name."""
    found = Members()
    folder = tar.inner[: -len(".tar")]
    try:
        with open(tar.file, "rb", buffering=_BUFFER) as file:
            for _, run in groupby(_regular_files(file, tar, folder, found), key=lambda member: member.key):
                _add_sample(found, [*run], file, tar, label_key)
    except OSError as error:
        raise UserError(f"Cannot read {tar}: {error.strerror or error}. Check the disk and the permissions.") from error
    if folder:
        found.folders.add(folder)
    if found.inner_tars and (folder or len(found.inner_tars) <= len(found.labels)):  # stray ones among images
        found.ignored[".tar"], found.inner_tars = len(found.inner_tars), []
    return found


def _regular_files(file: BinaryIO, tar: Tar, folder: str, found: Members) -> Iterator[_Member]:
    own_folder = folder.rpartition("/")[2] + "/"
    for header in _headers(file, tar):
        name = header.name.lstrip("/")
        while name.startswith("./"):
            name = name[2:]
        if not name or _SKIPPED.search(name):
            continue
        if folder:
            name = f"{folder}/{(name + '/').removeprefix(own_folder)}".rstrip("/")
        if header.isdir():
            found.folders.add(name)
        elif not header.isreg() or header.issparse():
            found.ignored["link" if header.issym() or header.islnk() else "special file"] += 1
        elif name.lower().endswith(".tar"):
            found.inner_tars.append(Tar(tar.number, tar.file, name, header.offset_data, header.size))
        else:
            parent, slash, last = name.rpartition("/")
            stem, _, suffix = last.partition(".")
            yield _Member(name, parent + slash + stem, suffix.lower(), header.offset_data, header.size)


def _headers(file: BinaryIO, tar: Tar) -> Iterator[tarfile.TarInfo]:
    """`tarfile` ends in silence at a cut or damaged header, so this checks that the real end is there."""
    end = os.fstat(file.fileno()).st_size if tar.length is None else tar.start + tar.length
    position = file.seek(tar.start)
    try:
        archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115  # it owns no file
        while (header := archive.next()) and header.size >= 0 and archive.offset <= end:
            archive.members.clear()  # type: ignore[attr-defined]
            position = archive.offset
            yield header
    except (tarfile.TarError, ValueError, OverflowError, IndexError, MemoryError, RecursionError):
        pass
    file.seek(position)
    rest = file.read(min(end - position, _MAX_PADDING))
    has_end = rest.startswith(bytes(tarfile.BLOCKSIZE))
    # More headers or a long run of zeros are a hole, as a download that reserves the whole file leaves it.
    if has_end and b"ustar" not in rest and end - position <= _MAX_PADDING:
        return
    if position == tar.start:
        refuse_other_formats(tar, rest)
    raise UserError(
        f"{tar} is cut short or damaged: it is a sound tar file only up to byte {position - tar.start:,} "
        f"of {end - tar.start:,}. Copy or download it again."
    )


def refuse_other_formats(tar: Tar, start: bytes) -> None:
    if command := next((command for magic, command in _COMPRESSED.items() if start.startswith(magic)), None):
        raise UserError(
            f"{tar} is compressed, so its images cannot be read by byte offset. Decompress it to a plain .tar "
            f"with {command}; images are compressed already, so it will hardly grow."
        )
    if start.startswith(b"PAR1"):
        raise UserError(
            f"{tar} is a parquet file, which cannot be read an image at a time. Convert the data once, and give "
            f"--data the result: python -m common.tools.pack {tar.file.parent} OUT"
        )


def _add_sample(found: Members, run: list[_Member], file: BinaryIO, tar: Tar, label_key: str | None) -> None:
    """`run` are neighbours with one key."""
    by_suffix = {member.suffix: member for member in run}
    image = next((by_suffix[extension[1:]] for extension in EXTENSIONS if extension[1:] in by_suffix), None)
    label, fault = NO_LABEL, ""
    is_metadata = re.match(r"__[^/]*__/", run[0].key)
    if not is_metadata:
        try:
            label = _label(by_suffix, file, label_key)
        except ValueError as error:
            fault = str(error) if image or "cls" in by_suffix else ""
        if len(by_suffix) < len(run):
            fault = f"has two .{Counter(member.suffix for member in run).most_common(1)[0][0]} files"
        elif label != NO_LABEL and not image:
            fault = f"has no image ({' '.join(EXTENSIONS)}) next to its label"
        found.is_labelled |= "cls" in by_suffix or bool(image and label != NO_LABEL)
        found.has_side_files |= bool(image) and ("json" in by_suffix or "txt" in by_suffix)
    if fault and not found.fault:
        found.fault = f"{tar}: the sample {run[0].key} {fault}"
    for member in run:
        if member.name.lower().endswith(EXTENSIONS):
            name = os.fsencode(member.name)
            found.flat_tars |= b"/" not in name
            found.names += name
            found.name_lengths.append(len(name))
            found.labels.append(label if member is image and not is_metadata else SIDE_IMAGE)
            found.places += _PLACE.pack(tar.number, member.offset, min(member.size, 2**31 - 1))
        elif not member.name.lower().endswith((*SIDE_FILES, ".cls")):
            found.ignored[Path(member.name).suffix.lower() or "without extension"] += 1


def _label(by_suffix: dict[str, _Member], file: BinaryIO, label_key: str | None) -> int:
    """Raises a `ValueError` that completes the words "the sample KEY"."""
    member = by_suffix.get("json") if label_key else by_suffix.get("cls") or by_suffix.get("json")
    if member is None:
        raise ValueError(f"has no .json file with a field {label_key!r}" if label_key else "has no .cls or .json file")
    file.seek(member.offset)
    value: object = file.read(min(member.size, _MAX_LABEL_BYTES)).decode("utf-8-sig", "replace")
    if member.suffix == "json":
        try:
            fields = dict(json.loads(str(value)))
        except (ValueError, TypeError, RecursionError):
            raise ValueError("has a .json file that holds no JSON object") from None
        if (key := label_key or "label") not in fields:
            raise ValueError(f"has no field {key!r} in its .json file, only {[*fields][:10]}")
        value = fields[key]
    if not (number := re.fullmatch(r"\s*(-?[0-9]{1,18})(\.0)?\s*", str(value))):
        raise ValueError(f"has the label {str(value)[:40]!r}, which is no whole number")
    if int(number[1]) > MAX_LABEL:
        raise ValueError(f"has the label {number[1]}, and the limit is {MAX_LABEL:,}")
    return max(int(number[1]), LEFT_OUT)
