"""What a run needs to know from the command line, and which flags make it the same run."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from common.base.distributed import PEER_TIMEOUT
from common.checkpoint.pacer import SavePolicy
from common.run.code import Code


@dataclass(frozen=True)
class RunSettings:
    script: str
    model_name: str
    epochs: int
    flags: dict[str, Any] = field(default_factory=dict)  # all of them, as JSON values
    # Those that define the run and are not at their defaults, so that a newly added flag changes nothing.
    training_flags: dict[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    output_dir: Path | None = None
    resume: Path | None = None
    fresh: bool = False
    test: bool = False
    evaluate: bool = False

    seed: int = 0
    deterministic: bool = False
    device: str = "auto"
    gpu: int | None = None  # of a single process
    backend: str | None = None
    port: int | None = None  # where the launcher names none
    peer_timeout: float = PEER_TIMEOUT

    start_epoch: int = 0
    max_steps: int | None = None
    print_freq: int = 10
    tensorboard: bool = False
    profile: bool = False
    saving: SavePolicy = field(default_factory=SavePolicy)
    faster_loading: str = ""  # what to try if the run waits for data
    tf32: bool | None = None
    weight_flags: tuple[str, ...] = ()  # the names of the given flags that supply first weights
    defining_flags: tuple[str, ...] = ()  # the names of all flags that define the run, at their defaults or not
    result_flags: tuple[str, ...] = ()  # of those that may change while it runs, but change its result or its speed
    evaluated: dict[str, Any] = field(default_factory=dict)  # the config of the run whose weights --evaluate scores
    named_modules: tuple[ModuleType, ...] = ()  # that the flags point to, and that are part of the run's code
    notes: tuple[str, ...] = ()  # said at the start
    typed_flags: tuple[str, ...] = ()  # the names of those on the command line itself, and not in an @FILE
    set_flags: Callable[[dict[str, Any]], None] = lambda _: None  # gives the script a continued run's own values
    code: Code = field(default_factory=Code)  # `start_run` fills it in

    @property
    def default_output_dir(self) -> Path:
        model = self.model_name.replace(":", "/").rpartition("/")[2]  # of timm/NAME or FILE.py:NAME
        name = f"{model}-{_folder_hash(self.training_flags, self.flags.get('data'))}"
        return Path("runs", self.script, name)


def _folder_hash(training_flags: dict[str, Any], data: Any) -> str:
    """A run may move to a copy of its data, but two data sets should not meet in one default folder."""
    return hashlib.sha256(json.dumps([training_flags, data], sort_keys=True).encode()).hexdigest()[:8]
