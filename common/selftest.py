"""What --test means for a classifier: a preset to start from, and the verdict."""

from typing import Any

from common.errors import UserError
from common.launchers import detect_launch

GLOBAL_BATCH = 64


def image_preset() -> dict[str, Any]:
    """The same global batch on any number of ranks, so that the run learns alike on all of them."""
    try:
        ranks = detect_launch().size
    except UserError:  # `start_run` reports it
        ranks = 1
    return {"image_size": 32, "batch_size": max(2, GLOBAL_BATCH // ranks), "workers": 1, "print_freq": 5}


def verdict(top1: float, classes: int) -> str:
    chance = 100 / classes
    needed = min(3 * chance, (100 + chance) / 2)
    if not top1 >= needed:
        raise UserError(
            f"The test failed: top-1 is {top1:.1f}%, and {needed:.1f}% is needed where chance is {chance:.1f}%. "
            "If you gave flags beside --test, try it without them."
        )
    return f"The test passed: top-1 is {top1:.1f}%, where chance is {chance:.1f}%."
