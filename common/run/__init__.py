"""A run: its position, logs and folder, and when it saves."""

from common.run.loop import Run
from common.run.means import validate
from common.run.progress import Step
from common.run.settings import RunSettings
from common.run.startup import start_run

__all__ = ["Run", "RunSettings", "Step", "start_run", "validate"]
