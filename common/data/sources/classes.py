"""Whether class names can mean what they were read as, and labels by name."""

import logging
import re
import unicodedata
from pathlib import Path

import numpy as np

from common.base.errors import UserError, first_few
from common.data.sources.index import class_names

log = logging.getLogger(__name__)

SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|val(id|idation)?|test(ing)?)(?![a-z])", re.IGNORECASE)


def check_classes(root: Path, classes: list[str]) -> None:
    """Refuse, or warn of, folders in `root` that cannot be classes. `classes` are those that have images."""
    inner = [class_names(root / name) for name in classes[:2]]
    if len(classes) == 1:
        deeper = f"If the classes are in {root / classes[0]} ({first_few(inner[0])}), point --data there."
        raise UserError(
            f"{root} has images of one class only, {first_few(classes)}, so any model would score 100%. "
            + (deeper if len(inner[0]) > 1 else "Give each class a folder of its own.")
        )
    fix = "Give the folders that hold the class folders: --data TRAIN VAL."
    if len(splits := list(filter(SPLIT_WORD.fullmatch, classes))) > 1:  # `train` alone may be a class
        raise UserError(f"{root} holds splits, not classes: {first_few(splits)}. {fix}")
    if all(map(SPLIT_WORD.search, classes)) or (len(inner[0]) > 1 and inner[0] == inner[1]):
        log.warning(f"The folders in {root} are read as classes, but look like splits: {first_few(classes)}. {fix}")


def labels_by_name(found: list[str], labels: np.ndarray, classes: list[str], where: object) -> np.ndarray:
    """Turn `labels`, which are positions in `found`, into positions in `classes`."""
    if found == classes:
        return labels
    # The two lists may have come from systems that spell an accented letter in different ways.
    label_of = {unicodedata.normalize("NFC", name): label for label, name in enumerate(classes)}
    relabel = np.array([label_of.get(unicodedata.normalize("NFC", name), -1) for name in found], labels.dtype)
    if unknown := [found[label] for label in np.unique(labels) if relabel[label] < 0]:
        raise UserError(
            f"{where} has classes that the training data lacks: {first_few(unknown)}. The training classes are "
            f"{first_few(classes, 10)}. Labels go by name, so rename these, or move them out."
        )
    return relabel[labels]


def numbered_classes_warning(classes: list[str]) -> str | None:
    """What to say before weights from elsewhere are scored on folders like 0, 1, 10, 2. None if the order is safe."""
    if not all(name.isdecimal() for name in classes) or classes == sorted(classes, key=int):
        return None
    return (
        f"The class folders are numbers, and are labelled in their order as text: {first_few(classes)}. "
        "If the weights take folder N for class N, the accuracy is wrong. Then pad the names with zeros to one length."
    )


def describe_classes(classes: list[str]) -> str:
    return f"Classes, from label 0: {first_few(classes, 10)}."
