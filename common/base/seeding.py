"""Random numbers as pure functions of counters, so that no generator's state needs saving."""

import os
import random
from enum import IntEnum

import numpy as np
import torch

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


class Stream(IntEnum):
    """Independent uses of one seed. A changed value would change every run, resumed ones too."""

    ORDER = 1
    AUGMENTATION = 2
    STEP = 3
    EXTRA_AUGMENTATION = 4
    STAND_IN = 5
    SPLIT = 6
    BLOCK_ORDER = 7
    RAND_AUGMENT = 8
    DATASET = 9


def derive(*counters: int) -> int:
    """Fold integers into one 64-bit key."""
    key = 0
    for counter in counters:
        key = _scramble((key + (counter + 1) * _GOLDEN) & _MASK)
    return key


def random_bits(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """SplitMix64's output at each of `counters`. Unlike numpy's generators, it is the same in every version."""
    return _scramble(np.uint64(key) + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN))


def sample_draws(
    seed: int, epoch: int, samples: np.ndarray, count: int, stream: Stream = Stream.AUGMENTATION
) -> np.ndarray:
    """`count` uniform numbers in [0, 1) for each sample. Asking for more leaves the first ones unchanged."""
    keys = random_bits(derive(seed, stream, epoch), samples)
    return (random_bits(keys[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53


def _scramble(bits):  # type: ignore[no-untyped-def]  # takes a Python int or a uint64 array
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
    return bits ^ (bits >> 31)


def seed_generators(key: int, device: torch.device) -> None:
    """Seed torch, numpy and `random`. `torch.manual_seed` is too slow to call in every step."""
    key &= _MASK
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)
    np.random.seed(key % 2**32)
    random.seed(key)


def choose_kernels(deterministic: bool, tf32: bool | None = None) -> None:
    """The fastest kernels, or those that give the same bits in every run. torch's own `tf32` is for cuDNN alone."""
    if tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
