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
    if len({before.get("val_fingerprint"), after.get("val_fingerprint")} - {None}) > 1:
        changes.append("other validation data")
    return [f"{change} at step {after.get('first_step', 0)}" for change in changes]


def _text(value: Any) -> str:
    return "on" if value is True else str(value or "off")
