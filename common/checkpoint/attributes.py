"""The state that a user's sync or optimizer keeps in its attributes, which would otherwise be lost at a resume."""

import inspect
import logging
from collections import deque
from collections.abc import Collection, Iterable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from common.base.errors import UserError
from common.checkpoint.state import PLAIN_TYPES, load_into

Saved = tuple[str, Any]  # the kind of a value, and its content
_STATELESS = (type, partial, Enum, Path, range, slice, logging.Logger, dist.ProcessGroup)


class Attributes:
    """Tensors, generators, objects with a state_dict, plain values that have changed, and containers of all these.

    `elsewhere` are objects that others save, such as parameters, in the same order in every launch. The attributes
    named in `skip` are left alone. Any other kind of value is refused if `is_strict`, and else left alone too.
    """

    def __init__(
        self, owner: object, device: torch.device, elsewhere: Iterable[object], skip: Collection[str], is_strict: bool
    ) -> None:
        self._owner, self._device, self._skip, self._is_strict = owner, device, skip, is_strict
        self._elsewhere = [owner, *elsewhere]
        self._places = {id(each): place for place, each in enumerate(self._elsewhere)}
        self._constants = {name: value for name, value in vars(owner).items() if _is_plain(value)}

    def state_dict(self) -> dict[str, Saved]:
        if self._is_strict and (names := self._names_on_parameters()):
            raise UserError(
                f"A tensor is kept on a parameter, as parameter.{min(names)}, which no checkpoint holds. "
                "Keep it in an optimizer's self.state[parameter], or in a dict of the sync."
            )
        values = {name: value for name, value in vars(self._owner).items() if name not in self._skip}
        # A constant is not saved, so that an edit of it counts.
        unchanged = {name for name, first in self._constants.items() if values.get(name) is first}
        return {name: self._saved(value, name) for name, value in values.items() if name not in unchanged}

    def load_state_dict(self, state: dict[str, Saved]) -> None:
        for name, saved in state.items():
            if saved[0] != "unsaved":
                setattr(self._owner, name, self._restored(saved, getattr(self._owner, name, None), name))

    def _names_on_parameters(self) -> set[str]:
        parameters = (each for each in self._elsewhere if isinstance(each, torch.nn.Parameter))
        return {name for each in parameters for name, value in vars(each).items() if torch.is_tensor(value)}

    def _saved(self, value: Any, attribute: str) -> Saved:
        if type(value) is int and value in self._places:  # as in `errors[id(parameter)]`
            return "id", self._places[value]
        if type(value) in PLAIN_TYPES:
            return "plain", value
        if id(value) in self._places:
            return "elsewhere", self._places[id(value)]
        if torch.is_tensor(value):
            return "tensor", value.detach()
        if isinstance(value, torch.Generator):
            return "generator", (value.get_state(), str(value.device))
        if isinstance(value, _STATELESS) or inspect.isroutine(value):
            return "unsaved", None
        if hasattr(value, "state_dict"):
            return "object", value.state_dict()
        if isinstance(value, dict):
            return "dict", [(self._saved(key, attribute), self._saved(item, attribute)) for key, item in value.items()]
        if type(value) in (list, tuple, deque):
            return type(value).__name__, [self._saved(item, attribute) for item in value]
        if self._is_strict:
            raise UserError(
                f"{type(self._owner).__name__}.{attribute} holds a {type(value).__name__}, which a checkpoint cannot "
                "save. Use tensors, numbers, lists and dicts, or give one of the two a state_dict and load_state_dict."
            )
        return "unsaved", None

    def _restored(self, saved: Saved, current: Any, attribute: str) -> Any:
        """In place where it can be, since other objects may hold the `current` one."""
        kind, content = saved
        if kind in ("plain", "unsaved"):
            return content if kind == "plain" else current
        if kind in ("elsewhere", "id"):
            return self._elsewhere[content] if kind == "elsewhere" else id(self._elsewhere[content])
        if kind == "tensor":
            if not (torch.is_tensor(current) and (current.shape, current.dtype) == (content.shape, content.dtype)):
                return content.to(self._device, copy=True)
            current.detach().copy_(content)
            return current
        if kind == "generator":
            return (current or torch.Generator(content[1])).set_state(content[0])
        if kind == "object":
            if not hasattr(current, "load_state_dict"):
                raise UserError(f"{type(self._owner).__name__}.{attribute} cannot be restored. Create it in __init__.")
            load_into(current, content, "The checkpoint")
            return current
        if kind == "dict":
            mapping = current if isinstance(current, dict) else {}
            keys = [self._restored(key, None, attribute) for key, _ in content]
            items = [self._restored(each[1], mapping.get(key), attribute) for key, each in zip(keys, content)]  # noqa: B905
            mapping.clear()
            mapping.update(zip(keys, items, strict=True))
            return mapping
        old = dict(enumerate(current)) if type(current).__name__ == kind else {}
        items = [self._restored(item, old.get(place), attribute) for place, item in enumerate(content)]
        if kind == "deque":
            return deque(items, getattr(current, "maxlen", None))
        return tuple(items) if kind == "tuple" else items


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TYPES or (type(value) is tuple and all(map(_is_plain, value)))
