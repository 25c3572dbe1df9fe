"""Programs around a run: python -m common.tools.NAME."""

import gc
import sys

if sys.argv[:1] == ["-m"]:  # one of them is starting, so this is no one else's process
    gc.set_threshold(200_000, 100, 100)  # collecting garbage would take a third of torch's import
