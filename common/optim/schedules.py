"""Learning rates as pure functions of the position in the run."""

import math
from collections.abc import Iterable

import torch

REFERENCE_BATCH = 256


def scale_to_batch(lr: float, global_batch: int) -> float:
    """The linear scaling rule of Goyal et al. (2017)."""
    return lr * global_batch / REFERENCE_BATCH


def warmup_fraction(epoch: int, step: int, steps_per_epoch: int, warmup_epochs: int) -> float:
    """Rises by the same amount in every step, and is 1 from the warm-up's last step on."""
    if epoch >= warmup_epochs:
        return 1.0
    return (1 + step + epoch * steps_per_epoch) / (warmup_epochs * steps_per_epoch)


def step_decay(epoch: int, milestones: Iterable[int], factor: float = 0.1) -> float:
    return factor ** sum(epoch >= milestone for milestone in milestones)


def cosine(first: float, last: float, done: float) -> float:
    """Half a cosine from `first` to `last`, as `done` goes from 0 to 1."""
    return last + (first - last) * (1 + math.cos(math.pi * min(max(done, 0), 1))) / 2


def warmup_stable_decay(update: int, updates: int, warmup: float, decay: float) -> float:
    """Linear up over the first `warmup` share of the updates, and down over the last `decay` (Hu et al., 2024)."""
    rise = (update + 1) / (warmup * updates) if warmup else 1.0
    fall = (updates - update) / (decay * updates) if decay else 1.0
    return min(1.0, rise, fall)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """The groups keep the ratios of their rates. `lr` is for those at the optimizer's default, or else the fastest."""
    groups = optimizer.param_groups
    if new := [group for group in groups if "lr_factor" not in group]:
        rates, default = [float(group["lr"]) for group in new], float(optimizer.defaults.get("lr") or 0)
        reference = groups[0].get("reference_lr") or (default if default in rates else 0) or max(rates)
        for group, rate in zip(new, rates, strict=True):
            group["lr_factor"] = rate / reference if reference else 1.0
        groups[0]["reference_lr"] = reference  # for a group that is added later
    for group in groups:
        group["lr"] = lr * group["lr_factor"]
