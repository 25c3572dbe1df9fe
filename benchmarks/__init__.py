"""Speed and robustness, measured against baselines. See docs/benchmarks.md."""

import sys

from common._moved import MovedModules

sys.meta_path.append(
    MovedModules({f"benchmarks.{name}": f"testbed.{name}" for name in ("jobs", "network", "two_loop")})
)
