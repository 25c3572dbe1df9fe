"""--wandb: one run of Weights & Biases that follows metrics.jsonl, with a row for each step.

No launch remembers what it has sent, since a kill may lose the client's last rows. It asks the client which step comes
next, and sends the log from there. An offline client always starts at 0, so its new record replaces the earlier ones.
"""

import logging
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.base.errors import UserError
from common.base.files import durable_file

log = logging.getLogger(__name__)

_NOT_SHOWN = ("best", "checkpoint", "resume")  # which may follow the rows of later steps
_UPLOAD_SECONDS = 30  # at the end of a launch, which Slurm may be waiting for


class WandbMirror:
    def __init__(self, id_file: Path, config: Mapping[str, Any], lines: Iterable[Mapping[str, Any]]) -> None:
        """`id_file` lies in the run folder, and `lines` are those that the run has logged so far."""
        import wandb

        if not id_file.exists():
            with durable_file(id_file) as file:
                file.write(uuid.uuid4().hex[:16].encode())
        folder, run_id = id_file.parent, id_file.read_text().strip()
        earlier_records = [*folder.glob(f"wandb/offline-run-*-{run_id}*")]
        try:
            chosen = wandb.setup().settings  # by the user's variables
            settings = wandb.Settings(console="off", quiet=True, finish_timeout=_UPLOAD_SECONDS)
            self._run: Any = wandb.init(
                id=run_id,
                resume="allow",
                dir=folder,
                project=chosen.project or config["script"],
                name=chosen.run_name or str(folder),
                config=config["flags"] | {"ranks": config["world_size"]},
                settings=settings,
            )
            self._next_step = self._run.step
        except wandb.Error as error:
            raise UserError(
                f"--wandb cannot start: {str(error).rstrip('.')}. Run `wandb login`, or on a node without a network, "
                "set WANDB_MODE=offline."
            ) from None
        self._row: dict[str, Any] = {}
        self._row_step = 0
        for line in lines:
            self.add(line)
        for record in earlier_records if self._run and not self._run.disabled else ():
            shutil.rmtree(record, ignore_errors=True)

    def add(self, line: Mapping[str, Any]) -> None:
        """A row cannot be amended, so it waits for the next step's line: until then a validation may join it."""
        event, step = line["event"], line["global_step"]
        if event in _NOT_SHOWN or step < self._next_step:
            return
        if step > self._row_step:
            self._send_row()
        place = {name: line[name] for name in ("epoch", "elapsed")}
        figures = {name: value for name, value in line.items() if name not in ("event", "global_step", *place)}
        self._row |= place | {f"{event}/{name}": value for name, value in figures.items()}
        self._row_step = step

    def close(self, *, is_final: bool, has_failed: bool) -> None:
        """Unless the log `is_final`, the last row is left to the next launch."""
        if is_final:
            self._send_row()
        if self._run:
            with self._surviving_the_client():
                self._run.finish(exit_code=int(has_failed))

    def _send_row(self) -> None:
        row, self._row = self._row, {}
        if row and self._run:
            with self._surviving_the_client():
                self._run.log(row, step=self._row_step, commit=True)

    @contextmanager
    def _surviving_the_client(self) -> Iterator[None]:
        """A scheduler's signal also ends the client's process, and the run must still save."""
        try:
            yield
        except Exception as error:
            self._run = None
            log.warning(f"wandb has stopped ({error}). The run goes on, and its next launch sends what is missing.")
