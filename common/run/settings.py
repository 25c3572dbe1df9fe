"""What a run needs to know from the command line, and which flags make it the same run."""

import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.base.code import Code
from common.base.distributed import PEER_TIMEOUT
from common.checkpoint.checkfreq import SavePolicy

# A run in a folder that the user names may change these. Without one, each command has a run of its own.
OF_A_DEFAULT_FOLDER = ("data", "epochs", "batch_size", "global_batch", "resume")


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
    objections: tuple[str, ...] = ()  # they refuse a new run; one that is under way could not change its flags
    dropped_flags: tuple[str, ...] = ()  # the names of those that are given, but have no effect
    fitted_flags: dict[str, Any] = field(default_factory=dict)  # the values that did not fit the run's length

    output_dir: Path | None = None
    resume: Path | None = None
    fresh: bool = False
    allow_edits: bool = False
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
    named_modules: tuple[str, ...] = ()  # that the flags point to, and that are part of the run's code
    known_modules: int = sys.maxsize  # how many were loaded before the flags were read
    named_paths: dict[str, Path] = field(default_factory=dict)  # by the defining flag that names each
    notes: tuple[str, ...] = ()  # said at the start
    typed_flags: tuple[str, ...] = ()  # the names of those on the command line itself, and not in an @FILE
    set_flags: Callable[[dict[str, Any]], None] = lambda _: None  # gives the script a continued run's own values
    # `start_run` fills these in.
    code: Code = field(default_factory=Code)
    named_files: dict[str, str] = field(default_factory=dict)  # the digests of those paths that are files

    @property
    def default_output_dir(self) -> Path:
        model = self.model_name.replace(":", "/").rpartition("/")[2]  # of timm/NAME or FILE.py:NAME
        own = [self.training_flags, *map(self.flags.get, OF_A_DEFAULT_FOLDER)]
        digest = hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:8]
        return Path("runs", self.script, f"{model}-{digest}")
