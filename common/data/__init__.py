"""Loaders whose batches are a pure function of (seed, epoch, sample)."""
