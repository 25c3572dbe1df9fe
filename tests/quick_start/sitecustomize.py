"""On the path of each Python that the tests start. Collecting garbage takes a fifth of torch's import."""

import gc

gc.set_threshold(200_000, 100, 100)
