"""Speed and robustness, measured against baselines. See docs/measurements.md."""
