"""What a user has changed on purpose while a run was under way. The run records it, and the report marks it."""

from collections.abc import Mapping
from typing import Any

_FLAGS = ("epochs", "batch_size", "global_batch", "dali", "dali_cpu")


def changes_between(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """In words, from the records of two launches in a row."""
    old, new = before["flags"], after["flags"]
    pairs = {f"--{name.replace('_', '-')}": (old[name], new.get(name)) for name in _FLAGS if name in old}
    pairs["ranks"] = (before["world_size"], after["world_size"])
    changes = [f"{name} {_text(a)} -> {_text(b)}" for name, (a, b) in pairs.items() if a != b]
    if is_other_validation(before, after):
        changes.append("other validation data")
    return [f"{change} at step {after.get('first_step', 0)}" for change in changes]


def is_other_validation(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Other files or labels, or other images under the same names. False if one of the two has none."""
    old, new = before.get("val_fingerprint"), after.get("val_fingerprint")
    return None not in (old, new) and (old != new or are_other_images(before, after, "val_content_sample"))


def are_other_images(before: Mapping[str, Any], after: Mapping[str, Any], sample: str) -> bool:
    """By the digests under the key `sample`. A few may differ, since a user may replace bad files."""
    pairs = [*zip(before.get(sample) or (), after.get(sample) or (), strict=False)]
    return sum(old != new for old, new in pairs) > len(pairs) / 2


def _text(value: Any) -> str:
    return "on" if value is True else str(value or "off")
