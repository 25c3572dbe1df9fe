"""The images in a split's tar files, with WebDataset's labels. All ranks list them together, from the headers alone."""

import io
import json
import logging
import os
import re
import struct
import tarfile
from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from common.base.console import PROGRESS, Throttle
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.sources.index import (
    EXTENSIONS,
    SIDE_FILES,
    FolderIndex,
    ListingCache,
    is_hidden,
    is_image,
    kind_of,
    stamp,
)
from common.data.sources.names import MAX_LABEL, as_number
from common.data.sources.tar_files import Shards, are_classes

log = logging.getLogger(__name__)

LEFT_OUT, SIDE_IMAGE = -1, -2  # in place of a negative label, and of none
PLACE = np.dtype([("tar", "<i4"), ("offset", "<i8"), ("length", "<i4")])
_PLACE = struct.Struct("<iqi")
_MAX_HEADER_BYTES = 2**20
_USUAL = {ending[1:] for ending in EXTENSIONS}
_WRITE_AGAIN = "Write the shard again"
_SORTED = "If it is elsewhere in the shard, put the members in order, as `tar --sort=name` does. Otherwise add it"
_NO_LABEL = f"has no .cls or .json file next to its image. {_SORTED}"
_UNPAIRED = f"has images and labels that their names do not pair. {_WRITE_AGAIN}, as KEY.jpg and KEY.cls"
_APART = f"has no image next to its label. {_SORTED}"
_MAX_PADDING = 2**22  # tar fills up its last record with zeros
_BUFFER = 4096  # Python's default is the file system's block, which on cluster disks would take in all the images
_METADATA = re.compile(r"(^|/)__[^/]*__$")  # WebDataset's own
_COMPRESSED = {b"\x1f\x8b": "gunzip", b"BZh": "bunzip2", b"\xfd7zXZ": "unxz", b"(\xb5/": "unzstd", b'\4"M\x18': "unlz4"}
_BYTES_AT_ONCE = 2**22  # between ranks, where each message is copied three times
_NAMES_AT_ONCE = 10_000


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
    key: str  # up to the first dot of its last part
    stem: str  # up to the last one
    kind: str  # what follows that
    offset: int
    size: int


@dataclass
class Members:
    """Of one tar or of several, in flat buffers: a million tuples would take ten times the memory."""

    names: bytearray = field(default_factory=bytearray)
    name_lengths: array = field(default_factory=lambda: array("i"))
    labels: array = field(default_factory=lambda: array("i"))
    places: bytearray = field(default_factory=bytearray)
    folders: list[str] = field(default_factory=list)  # an empty one may be a class
    ignored: Counter[str] = field(default_factory=Counter)
    lost: Counter[tuple[int, str]] = field(default_factory=Counter)  # as in `FolderIndex`, by tar and folder
    inner_tars: list[Tar] = field(default_factory=list)
    flat_tars: int = 0  # how many have an image outside any folder
    cls_files: int = 0
    labelled: int = 0  # by JSON: 2 for a label with its image, and 1 for one alone, which may describe the whole set
    side_files: int = 0  # of an image's own name, such as its caption
    faults: list[str] = field(default_factory=list)  # each tar's first that matters if these are WebDataset samples

    def extend(self, other: "Members") -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


def list_tar(tar: Tar, label_key: str | None) -> Members:
    """The images of an inner tar are named as if it were extracted into a folder of its name."""
    found = Members()
    folder = tar.inner[: -len(".tar")]
    try:
        with open(tar.file, "rb", buffering=_BUFFER) as file:
            for _, group in groupby(_regular_files(file, tar, folder, found), key=lambda member: member.key):
                _add_group(found, [*group], file, tar, label_key)
    except OSError as error:
        raise UserError(f"Cannot read {tar}: {error.strerror or error}. Check the disk and the permissions.") from error
    if folder:
        found.folders.append(folder)
    if found.inner_tars and (folder or len(found.inner_tars) <= len(found.labels)):  # stray ones among images
        found.ignored[".tar"], found.inner_tars = len(found.inner_tars), []
    return found


def _regular_files(file: BinaryIO, tar: Tar, folder: str, found: Members) -> Iterator[_Member]:
    own_folder = folder.rpartition("/")[2] + "/"
    for header in _headers(file, tar):
        name = header.name.lstrip("/")
        while name.startswith("./"):
            name = name[2:]
        if not name or any(map(is_hidden, name.split("/"))) or _METADATA.search(name):
            found.ignored["hidden"] += header.isreg()
            continue
        if folder:
            name = f"{folder}/{(name + '/').removeprefix(own_folder)}".rstrip("/")
        if header.isdir():
            found.folders.append(name)
        elif not header.isreg() or header.issparse():
            found.ignored["link to an image" if name.lower().endswith(EXTENSIONS) else "link or special file"] += 1
        elif name.lower().endswith(".tar"):
            found.inner_tars.append(Tar(tar.number, tar.file, name, header.offset_data, header.size))
        else:
            parent, slash, last = name.rpartition("/")
            stem, _, kind = name.rpartition(".") if "." in last else (name, "", "")
            key = parent + slash + last.partition(".")[0]
            yield _Member(name, key, stem, kind.lower(), header.offset_data, header.size)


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
        f"of {end - tar.start:,}. Copy or download it again, and do not join tar files with cat."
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


def _add_group(found: Members, group: list[_Member], file: BinaryIO, tar: Tar, label_key: str | None) -> None:
    """`group` are neighbours whose names are equal up to the first dot. WebDataset takes them for one sample."""
    kinds = [member.kind for member in group]
    label_kind = "json" if label_key or "cls" not in kinds else "cls"
    sources = [member for member in group if member.kind == label_kind]
    images = [member for member in group if member.kind in _USUAL]
    if len(images) < len(group) and not (label_kind == "cls" and len(images) >= len(sources)):  # else none is read
        images = [member for member in group if _is_image(member, file)]
    label_of: dict[_Member, int] = {}
    fault = _NO_LABEL if images and not sources else ""
    if group[0].key.startswith("__") and re.match(r"__[^/]*__/", group[0].key):  # WebDataset's own notes
        fault = ""
    elif sources:
        label_of, fault = _pairs(found, sources, images, file, label_key)
        if len({member.name.lower() for member in group}) < len(group):
            fault = f"has two .{Counter(kinds).most_common(1)[0][0]} files. {_WRITE_AGAIN}"
    if fault and not found.faults:
        found.faults = [f"{tar}: the sample {group[0].stem} {fault.replace('.cls or ', '') if label_key else fault}"]
    found.side_files += bool(images) and ("json" in kinds or "txt" in kinds)
    for image in images:
        name = os.fsencode(image.name)
        found.flat_tars |= b"/" not in name
        found.names += name
        found.name_lengths.append(len(name))
        found.labels.append(label_of.get(image, SIDE_IMAGE))
        found.places += _PLACE.pack(tar.number, image.offset, min(image.size, 2**31 - 1))
    for member in {*group}.difference(images, sources if label_of else ()):
        found.ignored[kind_of(member.name)] += 1
        if not (images or member.name.lower().endswith(SIDE_FILES)):
            found.lost[tar.number, member.name.rpartition("/")[0]] += 1


def _pairs(
    found: Members, sources: list[_Member], images: list[_Member], file: BinaryIO, label_key: str | None
) -> tuple[dict[_Member, int], str]:
    """The images that have a label, and what is wrong with the others, to complete the words "the sample KEY"."""
    label_of, fault = {}, ""
    for source, image in zip(sources, _images_of(sources, images), strict=True):
        found.cls_files += source.kind == "cls"
        try:
            value = _value(source, file, label_key)
            if as_number(value) or value not in source.name.split("/")[:-1]:  # else it repeats its class folder
                found.labelled += 2 if image else 1
            if image:
                label_of[image] = _label(value)
            else:
                fault = fault or (_UNPAIRED if images else _APART)
        except ValueError as error:
            fault = fault or (str(error) if image else "")
    stems = {image.stem for image in label_of}
    for parts in (image.stem.split(".") for image in images if image not in label_of):
        if not any(".".join(parts[:end]) in stems for end in range(1, len(parts) + 1)):  # as `1.mask.png` by `1.jpg`
            fault = fault or _NO_LABEL
    return label_of, fault


def _images_of(sources: list[_Member], images: list[_Member]) -> Sequence[_Member | None]:
    """For each label, the image of its name, or the only one of its key, as `a.input.jpg` for `a.output.cls`."""
    if len(sources) == len(images) == 1:
        return images
    stems = Counter(image.stem for image in images)  # of several with one, as beside its mask, the JPEG is the photo
    by_stem = {image.stem: image for image in images if stems[image.stem] == 1 or image.kind in ("jpg", "jpeg")}
    keys = Counter(member.stem.rpartition(".")[0] for member in (*sources, *images))
    by_key = {key: image for image in images if keys[key := image.stem.rpartition(".")[0]] == 2 and key}
    return [by_stem.get(source.stem) or by_key.get(source.stem.rpartition(".")[0]) for source in sources]


def _is_image(member: _Member, file: BinaryIO) -> bool:
    def opened() -> BinaryIO:
        file.seek(member.offset)
        return io.BytesIO(file.read(min(member.size, _MAX_HEADER_BYTES)))

    return is_image(member.name, opened)


def _value(member: _Member, file: BinaryIO, label_key: str | None) -> str:
    file.seek(member.offset)
    text = file.read(min(member.size, _MAX_HEADER_BYTES)).decode("utf-8-sig", "replace")
    if member.kind == "cls":
        return text.strip()
    try:
        fields = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"has a .json file that holds no JSON object. {_WRITE_AGAIN}") from None
    if (key := label_key or "label") not in fields:
        raise ValueError(f"has no field {key!r} in its .json file. Give --label-key one of {first_few(fields, 10)}")
    return str(fields[key]).strip()


def _label(value: str) -> int:
    if not (number := as_number(value)) or int(number) > MAX_LABEL:
        raise ValueError(
            f"has the label {value[:40]!r}, which is no whole number up to {MAX_LABEL:,}. {_WRITE_AGAIN}, or "
            "name another field with --label-key"
        )
    return max(int(number), LEFT_OUT)


@dataclass(frozen=True, eq=False, kw_only=True)
class TarIndex(FolderIndex):
    """WebDataset samples are in stored order. Other images have the names and the order of the extracted files."""

    places: np.ndarray
    sizes: list[int]  # of the tar files
    folders: list[str]
    is_labelled: bool
    has_cls: bool
    has_side_files: bool
    fault: str  # of a WebDataset sample
    repeated: str  # says which name occurs twice


def load_tar_index(shards: Shards, label_key: str | None, world: World) -> TarIndex:
    files, is_pack = shards.files, bool(shards.agreed("pack"))
    sizes = world.from_main(lambda: _sizes(shards))
    cached = ListingCache([*map(str, files)], sizes, label_key, is_pack)
    listing = (world.is_main and cached.read()) or {}
    if world.from_main(lambda: not listing):
        stamps = {str(file): stamp(str(file)) for file in files if world.is_main}
        members = _list_together([Tar(number, file) for number, file in enumerate(files)], label_key, world, Members())
        _list_together(world.from_main(lambda: sorted(members.inner_tars)), label_key, world, members)
        if world.is_main:
            cached.write(listing := _arranged(members, files, is_pack), stamps)
    return TarIndex(**_from_main(listing, world) if world.size > 1 else listing, sizes=sizes)


def _sizes(shards: Shards) -> list[int]:
    if missing := [file for file in shards.files if not os.path.exists(file)]:
        listed = shards.listed.get(missing[0])
        raise UserError(
            f"{len(missing):,} of {len(shards.files):,} tar file(s) are missing: "
            f"{first_few(missing, 3)}. {f'{listed.info_file} lists them. ' if listed else ''}Fetch them, or give "
            "--data a pattern of those that are there."
        )
    if pipes := [file for file in shards.files if not os.path.isfile(file)]:
        raise UserError(f"{pipes[0]} is no regular file, so it cannot be read by byte offset. Save it as one.")
    return [*map(os.path.getsize, shards.files)]


def _list_together(tars: list[Tar], label_key: str | None, world: World, members: Members) -> Members:
    """Each rank lists one tar at a time, and rank 0 adds them to `members`."""
    progress = Throttle()
    for first in range(0, len(tars), world.size):
        turn = tars[first : first + world.size]
        own = list_tar(turn[world.rank], label_key) if world.rank < len(turn) else Members()
        for part in world.gather(own) if len(turn) > 1 else [own]:
            if world.is_main:
                members.extend(part)
        if progress.is_due():
            log.info(f"Listed {first + len(turn):,} of {len(tars):,} tar files.", extra=PROGRESS)
    return members


def _arranged(members: Members, files: list[Path], is_pack: bool) -> dict[str, Any]:
    """It empties `members`, whose memory would otherwise count twice."""
    offsets = np.zeros(len(members.labels) + 1, np.int64)
    np.cumsum(members.name_lengths, out=offsets[1:])
    index = FolderIndex([], np.array(members.labels, np.int32), np.frombuffer(members.names, np.uint8), offsets)
    places = np.frombuffer(members.places, PLACE)
    folders, repeated = sorted({*members.folders}), ""
    is_flat = 2 * members.flat_tars >= len(files)
    del members.names, members.name_lengths, members.labels, members.places, offsets
    is_labelled = members.labelled > 1 or members.cls_files > 0
    is_class_each = not (is_labelled or members.side_files) and is_flat and are_classes(files)
    if is_class_each:
        folders = [file.stem for file in files]
        index = _in_folders(index, places["tar"], folders)
    lost: Counter[str] = Counter()
    for (tar, folder), count in members.lost.items():
        lost[f"{files[tar].stem}/{folder}".rstrip("/") if is_class_each else folder] += count
    if is_pack or not is_labelled:
        order, twins = _sorted_order(index)
        if twins:
            first, second = (files[places["tar"][sample]] for sample in twins)
            repeated = f"{os.fsdecode(index.name(twins[0]))} is in {first}, and again in {second}"
        places = places[order]
        index = index.subset(order)
    return vars(index) | {
        "places": places,
        "folders": folders,
        "ignored": dict(members.ignored.most_common()),
        "lost": dict(lost),
        "is_labelled": is_labelled,
        "has_cls": bool(members.cls_files),
        "has_side_files": bool(members.side_files),
        "fault": next(iter(members.faults), ""),
        "repeated": repeated,
    }


def _in_folders(index: FolderIndex, tars: np.ndarray, folders: list[str]) -> FolderIndex:
    prefixes = [os.fsencode(folder) + b"/" for folder in folders]
    names = bytearray()
    for sample, tar in enumerate(tars):
        names += prefixes[tar] + index.name(sample)
    added = np.array([len(prefix) for prefix in prefixes])[tars].cumsum()
    index.offsets[1:] += added
    return FolderIndex([], index.labels, np.frombuffer(names, np.uint8), index.offsets)


def _sorted_order(index: FolderIndex) -> tuple[np.ndarray, tuple[int, int] | None]:
    """The order of a walk through sorted folders, and two samples of one name.

    Names are first sorted into buckets, so that only one bucket's are Python objects at a time.
    """

    def key(sample: int) -> str:
        return os.fsdecode(index.name(sample)).replace("/", "\0")

    borders = sorted(map(key, range(0, len(index), _NAMES_AT_ONCE)))
    buckets = np.fromiter((bisect(borders, key(sample)) for sample in range(len(index))), np.int32, len(index))
    order, twins = np.argsort(buckets, kind="stable"), None
    for bucket in np.split(order, np.bincount(buckets).cumsum()[:-1]):
        named = sorted((key(sample), sample) for sample in bucket.tolist())
        bucket[:] = [sample for _, sample in named]
        twins = twins or next(((a[1], b[1]) for a, b in zip(named, named[1:], strict=False) if a[0] == b[0]), None)  # noqa: RUF007
    return order, twins


def _from_main(listing: dict[str, Any], world: World) -> dict[str, Any]:
    arrays = {name: value for name, value in listing.items() if isinstance(value, np.ndarray)}
    facts = world.from_main(lambda: {name: listing[name] for name in listing.keys() - arrays})
    shapes = world.from_main(lambda: {name: (len(values), values.dtype) for name, values in arrays.items()})
    for name, shape in shapes.items():
        values = arrays.setdefault(name, np.empty(*shape))
        for piece in np.array_split(values, 1 + values.nbytes // _BYTES_AT_ONCE):
            piece[:] = world.from_main(piece.copy)
    return facts | arrays
