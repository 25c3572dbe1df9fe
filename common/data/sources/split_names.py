"""Which of several names stands for the training data, and which for validation."""

import re
from collections.abc import Iterable

from common.base.errors import UserError, first_few

UNNAMED = ""  # in place of a split's word
_RARE_WORDS = ("dev", "eval", "holdout")  # for validation, where a name has no other word
WORDS = {  # by preference
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "test", "testing", *_RARE_WORDS),
}
SPLIT_OF = {word: split for split, words in WORDS.items() for word in words}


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
