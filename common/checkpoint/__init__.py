"""Saving and restoring state."""

from common.checkpoint.state import Values

__all__ = ["Values"]
