"""What --test means: a preset to start from, and the verdict."""

from typing import Any

from common.base.errors import UserError
from common.base.launchers import detect_launch

GLOBAL_BATCH = 64
_WITHOUT_THEM = "If you gave flags beside --test, try it without them."
_MULTI_PRESETS: dict[str, dict[str, Any]] = {
    "mnist": {"dnn": "lenet", "lr": 0.03, "clip_grad_norm": 1.0},
    "cifar10": {"dnn": "tiny", "lr": 0.1},
    "cifar100": {"dnn": "tiny", "lr": 0.1},
    "imagenet": {"dnn": "tiny", "lr": 0.1, "image_size": 32},
    "ptb": {"hidden_size": 32, "num_steps": 10, "lr": 2.0, "momentum": 0.9},
    "an4": {"hidden_size": 32, "hidden_layers": 1, "lr": 0.03, "clip_grad_norm": 2.0},
}
_OPTIMIZER_PRESETS: dict[str, dict[str, Any]] = {
    "ADAM": {"lr": 0.01},
    "SLIM": {"update_freq": 5, "hist_sz": 3, "grad_clip": 1.0},
    "SLIMBLOCK": {"update_freq": 5, "hist_sz": 3, "lr": 0.1},
    "KFAC": {"kfac_cov_update_freq": 2, "kfac_update_freq": 10, "damping": 0.1, "kl_clip": 0.01},
}


def image_preset() -> dict[str, Any]:
    return {"image_size": 32, **_loading(GLOBAL_BATCH)}


def multi_preset(dataset: str, optimizer: str) -> dict[str, Any]:
    """For trainer_multi.py."""
    basics = {"epochs": 4, "warmup_epochs": 1, **_loading(16 if dataset == "an4" else GLOBAL_BATCH)}
    chosen = basics | _MULTI_PRESETS[dataset] | _OPTIMIZER_PRESETS.get(optimizer, {})
    return chosen | (
        {"skip_layers": ["Conv2d"]} if (dataset, optimizer) == ("an4", "KFAC") else {}
    )  # slow to decompose


def _loading(global_batch: int) -> dict[str, Any]:
    """The same global batch on any number of ranks, so that the run learns alike on all of them."""
    try:
        ranks = detect_launch().size
    except UserError:  # `start_run` reports it
        ranks = 1
    return {"batch_size": max(2, global_batch // ranks), "workers": 1, "print_freq": 5}


def verdict(top1: float, classes: int) -> str:
    chance = 100 / classes
    needed = min(3 * chance, (100 + chance) / 2)
    if not top1 >= needed:
        raise UserError(
            f"The test failed: top-1 is {top1:.1f}%, and {needed:.1f}% is needed where chance is {chance:.1f}%. "
            f"{_WITHOUT_THEM}"
        )
    return f"The test passed: top-1 is {top1:.1f}%, where chance is {chance:.1f}%."


def verdict_below(name: str, value: float, limit: float) -> str:
    if not value <= limit:
        raise UserError(f"The test failed: {name} is {value:.1f}, and must be at most {limit:.1f}. {_WITHOUT_THEM}")
    return f"The test passed: {name} is {value:.1f}, where {limit:.1f} would do."
