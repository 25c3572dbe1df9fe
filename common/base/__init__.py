"""Errors, files, seeds and processes."""
