"""What a run needs to know from the command line, and which flags make it the same run."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.base.distributed import PEER_TIMEOUT
from common.checkpoint.pacer import SavePolicy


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

    @property
    def default_output_dir(self) -> Path:
        # A run may move to a copy of its data, but two data sets should not meet in one default folder.
        identity = json.dumps([self.training_flags, self.flags.get("data")], sort_keys=True)
        return Path("runs", self.script, f"{self.model_name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
