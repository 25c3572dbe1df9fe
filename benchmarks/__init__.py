"""Speed and robustness, measured against baselines. See docs/benchmarks.md."""
