"""Programs around a run: python -m common.tools.NAME."""
