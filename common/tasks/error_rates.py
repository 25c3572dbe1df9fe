"""From a speech model's output to words, and the edits between two texts."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np


def decode_greedily(best: Sequence[int], labels: Sequence[str]) -> str:
    """`best` is each frame's most likely label. Repeats merge, and then blanks (0) go."""
    return " ".join("".join(labels[label] for label, _ in groupby(best) if label).split())


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Levenshtein's, a row of its table at a time."""
    guessed, places = np.array(list(hypothesis), object), np.arange(len(hypothesis) + 1)
    row = places
    for item in reference:
        without_insertions = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (guessed != item))])
        row = np.minimum.accumulate(without_insertions - places) + places
    return int(row[-1])


def count_errors(reference: str, hypothesis: str) -> list[int]:
    """Word edits, words, character edits and characters. Spaces count as characters."""
    words = reference.split()
    return [edit_distance(words, hypothesis.split()), len(words), edit_distance(reference, hypothesis), len(reference)]
