"""Programs around a run: python -m common.tools.NAME."""

import gc

gc.set_threshold(200_000, 100, 100)  # collecting garbage would take a third of torch's import
