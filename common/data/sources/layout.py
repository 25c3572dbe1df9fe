"""The one decision of which paths hold the training images, and which the validation images."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.data.image_data import Validation
from common.data.sources.folders import Folder
from common.data.sources.index import ARCHIVE, PACK_INFO, UNFINISHED_PACK_INFO, URL, is_archive, visible_names
from common.data.sources.names import SPLIT_OF, UNNAMED, choose_splits, split_word

if TYPE_CHECKING:  # only a run on tar files imports their readers
    from common.data.sources.tar_files import Shards

log = logging.getLogger(__name__)

LAYOUT = """--data takes a folder laid out like this, or the two paths TRAIN VAL:
    DIR/train/cat/001.jpg    DIR/val/cat/101.jpg
    DIR/train/dog/002.jpg    DIR/val/dog/102.jpg
With only DIR/train/, or only DIR/cat/ and DIR/dog/, add --val-split 0.1. --evaluate needs only DIR/val/.
Name tar files for their split, as train-0001.tar. For labels in a table, see --train-labels.
To try the script without data, add --test."""
_PATTERN = re.compile(rf"^({URL.pattern})|[*?{{]|::")
_PICKED = re.compile(r"\{|::")  # a pattern that names each of its files


class Layout(NamedTuple):
    train: Folder | None
    val: Folder | None
    is_named: bool = True  # False where no name says what `train` is, so that it may as well be scored
    unused: tuple[Folder, ...] = ()  # tar files of other splits


def find_splits(paths: Sequence[Path], how: Validation, world: World, *, must_be_clear: bool = True) -> Layout:
    """For folders, tar files and parquet files. No two splits are joined, and none is taken against its name.

    Unless it `must_be_clear`, or where a table picks the images, any images of a folder count, whatever its layout.
    """
    takes_any = bool(how.train_labels) or not must_be_clear
    sources = world.from_main(lambda: _sources(paths, how, takes_any))
    places = {name: _place(source, how, world, must_be_clear) for name, source in sources.items()}
    train, val = places.pop("train", None), places.pop("val", None)
    is_named, whole = bool(train or val), train or (None if val else places.pop(UNNAMED, None))
    if whole and whole.is_archived and whole.path.suffix == ".parquet":  # which has no folders
        train = whole
    elif whole and not val:
        inner = {}
        with suppress(*[UserError] * takes_any):
            inner = split_folders(whole, by_name_alone=bool(how.train_labels or how.as_released))
        used, around = {one.path.name for one in inner.values()}, _unwrapped(whole) if inner else whole
        if inner and not takes_any and (others := [name for name in around.folders if name not in used]):
            log.info(f"Folders in {around} that are not used: {first_few(others)}.")
        train, val = (inner.get("train"), inner.get("val")) if inner else (whole, None)
        is_named |= bool(inner)
        train = whole if how.train_labels else train  # the table picks its images
    if places and must_be_clear:
        log.info(f"Files of other splits, which are not used: {first_few(places.values())}.")
    return Layout(train, val, is_named, tuple(places.values()))


def split_folders(place: Folder, *, by_name_alone: bool = False) -> dict[str, Folder]:
    """Its folders `train` and `val`, if its folders are splits and not classes. They may lie within one more."""
    place = _unwrapped(place)
    names = place.folders
    worded = [name for name in names if split_word(name)]
    bare = [name for name in worded if name.lower() in SPLIT_OF]
    nested = [name for name in worded[:10] if place.inner(name).folders]
    # One such name among others may be a class, as CIFAR-100's `train` is.
    are_splits = (
        len({name.lower() for name in bare}) > 1
        or len({name.lower().replace(split_word(name), "") for name in worded}) < len({*map(split_word, worded)})
        or (len({*map(split_word, worded)}) > 1 and 2 * len(worded if worded == names else nested) >= len(names))
        or (by_name_alone and {*nested} & {*bare})
        or ((nested or bare) and not any(place.inner(name).has_images for name in names if name not in worded))
    )
    return {split: place.inner(name) for split, name in choose_splits(worded, place).items()} if are_splits else {}


def _unwrapped(place: Folder) -> Folder:
    while (only := only_folder(place)) and not split_word(only) and place.inner(only).folders:
        place = place.inner(only)
    return place


def only_folder(place: Folder) -> str | None:
    """The one that has images, if there is no other."""
    return found[0] if len(found := _two_with_images(place)) == 1 else None


def _two_with_images(place: Folder) -> list[str]:
    """The first of its folders that have any, which is enough to tell one from several."""
    return [*islice((name for name in place.folders if place.inner(name).has_images), 2)]


def narrowed(place: Folder, split: str, classes: list[str] | None, how: Validation) -> Folder:
    """Where a split's class folders or flat images lie, without the folders that archives put around them."""
    while True:
        name, names = only_folder(place), place.folders
        if not name and (all(map(split_word, names)) or sum(each.lower() in SPLIT_OF for each in names) > 1):
            name = choose_splits(names, place).get(split) if len({*map(split_word, names)} - {UNNAMED}) > 1 else None
        if not name or name in (classes or ()):
            return place
        inner, is_wrapper = place.inner(name), place.is_archived or split_word(name) or name == place.path.name
        if not inner.folders:  # flat, as Tiny ImageNet's val/images, or a class
            is_wrapper = split == "val" and bool(is_wrapper or how.labels_file or name == "images")
        if not is_wrapper or (place.has_loose_images and not inner.folders):
            return place
        place = inner


def is_pattern(path: Path) -> bool:
    return not os.path.exists(path) and bool(_PATTERN.search(str(path)))


def _place(source: "Path | Shards", how: Validation, world: World, needs_labels: bool) -> Folder:
    if isinstance(source, Path):
        return Folder(source, world)
    from common.data.sources.tars import TarFolder, Tars

    label_key = None if how.train_labels or how.labels_file else how.label_key  # else it is a column
    tars = Tars(source, label_key, world, is_strict=not how.as_released, needs_labels=needs_labels)
    return TarFolder(tars.name, world, tars=tars)


def _sources(paths: Sequence[Path], how: Validation, takes_any: bool) -> "dict[str, Path | Shards]":
    """By `train`, `val` and `UNNAMED`, or by the word of a split that is not used."""
    if len(paths) > 2:  # as a shell makes of DIR/*
        paths = [path for path in paths if not os.path.isfile(path) or is_archive(path)] or paths
    folders = [path for path in paths if not _means_archives(path, how, in_splits=len(paths) == 1 and not takes_any)]
    if len(paths) == 1:
        return {UNNAMED: paths[0]} if folders else _archives(paths, how)
    if len(paths) > 2 and not folders:
        return _archives(paths, how)
    if len(paths) > 2:
        by_name = {path.name: path for path in folders}
        if len(by_name) < len(paths) or "train" not in (chosen := choose_splits(by_name, "--data")):
            raise UserError(f"--data got {len(paths)} paths. Quote a path that has spaces.\n{LAYOUT}")
        return {**{split: by_name.pop(name) for split, name in chosen.items()}, **by_name}
    found = [{UNNAMED: path} if path in folders else _archives([path], how, is_part=True) for path in paths]
    words = [
        split_word(path.resolve().name if path in folders else path.name) or "".join(each) * (len(each) == 1)
        for path, each in zip(paths, found, strict=True)
    ]
    if not folders and words[0] == words[1] and (words[0] or how.split) and len(found[0]) == len(found[1]) == 1:
        return _archives(paths, how)
    first, second = map(SPLIT_OF.get, words)
    is_swapped = first == "val" and (second == "train" or (second and words[0] == "test" != words[1]))
    # DIR/* puts them in the order of the alphabet, and one name is then enough to tell.
    are_siblings = paths[0].absolute().parent == paths[1].absolute().parent
    if is_swapped or (are_siblings and (first, second) in ((None, "train"), ("val", None))):
        raise UserError(
            f"Two paths are TRAIN and VAL, so this would train on {paths[0]} and validate on {paths[1]}, against their "
            "names. Give the training data first, or the folder that holds both."
        )
    return {
        split: each.get(split) or each.get(UNNAMED) or next(iter(each.values()))
        for split, each in zip(("train", "val"), found, strict=True)
    }


def _archives(paths: Sequence[Path], how: Validation, *, is_part: bool = False) -> "dict[str, Path | Shards]":
    """`is_part` of two paths, so that one file of many may be meant."""
    from common.data.sources.tar_files import find_archives, require_no_gaps, require_one_set

    if not (groups := find_archives(paths)):
        raise UserError(f"Found no tar files of images in {first_few(paths)}. Check the path.\n{LAYOUT}")
    chosen = choose_splits(groups, first_few(paths))
    if "train" not in chosen and UNNAMED in groups:
        chosen["train" if chosen else UNNAMED] = UNNAMED
    is_picked = all(_PICKED.search(str(path)) for path in paths) or (len(paths) == 1 and os.path.isfile(paths[0]))
    for word in () if is_picked or how.as_released else chosen.values():
        require_no_gaps(groups[word], () if is_part else groups.values())
        if not is_part or os.path.isdir(paths[0]):
            require_one_set(groups[word])
    splits = {split: groups.pop(word) for split, word in chosen.items()}
    return {**splits, **{f"unused {word}": shards for word, shards in groups.items()}}


def _means_archives(path: Path, how: Validation, *, in_splits: bool) -> bool:
    """Extracted images win over tar files that lie beside them, if they lie `in_splits` or in class folders."""
    if not os.path.isdir(path):
        return is_archive(path) or is_pattern(path)
    folder = Folder(path)
    splits = [folder.inner(name) for name in folder.folders if name.lower() in SPLIT_OF]
    if any(each.has_images for each in (splits if in_splits else [folder])):
        return False
    names = [name for place in (folder, folder.inner("data"), *splits) for name in visible_names(place.path)]
    archives = [name for name in names if ARCHIVE.search(name) or name in (PACK_INFO, UNFINISHED_PACK_INFO)]
    if not archives:
        deeper = chain(path.glob("*/*"), path.glob("*/*/*"))
        return not folder.has_images and any(ARCHIVE.search(file.name) for file in deeper)
    if not how.split and any(map(split_word, archives)):
        return True
    return len(_two_with_images(folder)) < 2
