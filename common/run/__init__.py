"""A run: its position, logs and folder, and when it saves."""

from common.run.loop import Run, Stopped

__all__ = ["Run", "Stopped"]
