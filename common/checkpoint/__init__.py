"""Checkpoints after CheckFreq (Mohan, Phanishayee and Chidambaram, FAST 2021)."""

from common.checkpoint.state import Values

__all__ = ["Values"]
