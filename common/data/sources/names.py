"""The names of splits and of classes: what a name stands for, and labels by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from common.base.errors import UserError, first_few

UNNAMED = ""  # in place of a split's word
_RARE_WORDS = ("dev", "eval", "holdout")  # for validation, where a name has no other word
WORDS = {  # by preference
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "test", "testing", *_RARE_WORDS),
}
SPLIT_OF = {word: split for split, words in WORDS.items() for word in words}
MAX_LABEL = 1_000_000
_MISSING = re.compile(r"|NA|<NA>|(?i:nan|null|#?n/a)|#[A-Z/0]+[!?]")  # as R, pandas, SQL and Excel write it
_BOXES = re.compile(r"(\D\S*)( \d+){4}( \1( \d+){4})*")  # Kaggle's ImageNet has them in the class's own cell
_WHOLE_NUMBER = re.compile(r"(-?)0*([0-9]{1,18})(\.0+)?")


def split_word(name: str) -> str:
    """As `val` in `imagenet_val2017` or `ValSet`. With words of both splits, as in `train_val`, there is none."""
    words = [re.sub("(set|data)$", "", word.lower()) for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    train, val = (next((word for word in each if word in words), UNNAMED) for each in WORDS.values())
    return UNNAMED if train and val and val not in _RARE_WORDS else train or val


def choose_splits(names: Iterable[str], where: object) -> dict[str, str]:
    """One name for `train` and one for `val`, where there is any. A bare word goes before a name that holds one."""
    names = sorted(set(names), reverse=True)  # so that lower case wins
    chosen = {}
    for split, words in WORDS.items():
        bare = [name for word in words for name in names if name.lower() == word]
        worded = [[name for name in names if split_word(name) == word] for word in words]
        if len(found := bare[:1] or next(filter(None, worded), [])) > 1:
            raise UserError(
                f"Several in {where} could be the {split} split: {first_few(found[::-1])}. Name those that you mean: "
                "--data TRAIN VAL."
            )
        if found:
            chosen[split] = found[0]
    return chosen


def plain(name: str) -> str:
    """macOS keeps the accents of a file's name apart from their letters, and editors do not."""
    return unicodedata.normalize("NFC", name)


def as_number(text: str) -> str | None:
    """Without the zeros that a spreadsheet drops in front, and those that pandas adds behind."""
    if "e+" in text.lower() and re.fullmatch(r"[0-9]\.[0-9]+[eE]\+0[0-5]", text):  # as numpy writes labels
        text = str(float(text))
    return (number := _WHOLE_NUMBER.fullmatch(text)) and number[1] + number[2]


def class_in(cell: str) -> str:
    if boxes := _BOXES.fullmatch(cell):
        return plain(boxes[1])
    return ("." in cell and as_number(cell)) or plain(cell)


def fault_of(name: str, names: set[str]) -> str | None:
    """Why a cell names no single class, as the end of a sentence. `names` are all in its column."""
    words = [*filter(None, re.split(r"[ ,;|+]+", name))]
    if _MISSING.fullmatch(name) or (name == "-1" and "0" in names):
        return "no class. Give it one, or remove the row. If that is a class's name, spell it otherwise"
    is_list = "\n" in name or re.fullmatch(r"[\[({].*[\])}]", name) or re.search(r"[;|]|( \d+){4}", name)
    are_classes = all(word in names or re.fullmatch(r"[\d.]+", word) for word in words)
    if is_list or (len(words) > 1 and (are_classes or " ".join(words[::-1]) in names)):
        return "several classes. Give each image one. If that is one class's name, join its words with _"
    return None


def classes_of(names: set[str], where: object) -> list[str]:
    """Sorted, and numbers by their value."""
    words = [name.split() for name in names]
    if len({*map(len, words)}) > 1 and len(names) > len({word for each in words for word in each}):
        raise UserError(
            f"The classes in {where} combine a few words, as {max(sorted(names), key=len)!r} does, so images have "
            "several. Give each one class. If these are single classes, join their words with _."
        )
    require_distinct(sorted(names), where)
    are_numbers = all(name.isdecimal() for name in names)
    return sorted(names, key=lambda name: (float(name) if are_numbers else 0, name))


def require_distinct(classes: Sequence[str], where: object) -> None:
    """Single letters may differ in their case alone, as in sets of handwriting."""
    spelled: dict[str, str] = {}
    for name in classes:
        key = " ".join(unicodedata.normalize("NFKC", name).strip(" .").split()) or name
        key = as_number(key) or (key if len(key) == 1 else key.casefold())
        if (first := spelled.setdefault(key, name)) != name:
            raise UserError(
                f"{first!r} and {name!r} in {where} would be two classes. If they are one, spell them alike. If they "
                "are two, let their names differ in more than letter case, spaces or zeros."
            )


def positions_in(classes: list[str], found: list[str], *, are_numbers: bool = False) -> np.ndarray:
    """Of each name that was `found`, or -1. Bare numbers are names where the classes are numbers, else positions."""
    if found == classes:
        return np.arange(len(found), dtype=np.int32)
    label_of: dict[str | None, int] = {plain(name): label for label, name in enumerate(classes)}
    if are_numbers and not all(name in label_of for name in found):
        are_names = all(name.isdecimal() for name in classes)
        label_of = {as_number(name) if are_names else str(label): label for label, name in enumerate(classes)}
        found = [as_number(name) or name for name in found]
    elif twice := [name for name, count in Counter(map(plain, found)).items() if count > 1 and name in label_of]:
        raise UserError(f"Two classes are named {twice[0]!r}, so labels cannot go by name. Rename one of them.")
    return np.array([label_of.get(plain(name), -1) for name in found], np.int32)


def labels_by_name(
    found: list[str], labels: np.ndarray, classes: list[str], where: object, *, are_numbers: bool = False
) -> np.ndarray:
    """Turn `labels`, which are positions in `found`, into positions in `classes`."""
    relabel = positions_in(classes, found, are_numbers=are_numbers).astype(labels.dtype)
    if unknown := [found[label] for label in np.unique(labels) if relabel[label] < 0]:
        fix = "A number is a position among them, from 0" if are_numbers else "Labels go by name"
        raise UserError(
            f"{where} has classes that the training data lacks: {first_few(unknown)}. The {len(classes):,} training "
            f"classes are {first_few(classes, 10)}. {fix}, so correct these, or move them out."
        )
    return relabel[labels]


def in_order(classes: list[str], order: str) -> list[str]:
    """For weights that bring no names. `order` is text, number or ask, and matters for folders like 0, 1, 10, 2."""
    by_number = sorted(classes, key=float) if all(name.isdecimal() for name in classes) else classes
    if order == "ask" and by_number != classes:
        raise UserError(
            f"The class folders are numbers that sort otherwise as text ({first_few(classes)}), and the weights do not "
            "say in which order they were trained. Add --class-order number if folder N is their class N, or "
            "--class-order text if they were trained on such folders."
        )
    return {"number": by_number, "text": sorted(classes)}.get(order, classes)


def describe_classes(classes: list[str]) -> str:
    return f"Classes, from label 0: {first_few(classes, 10)}."
