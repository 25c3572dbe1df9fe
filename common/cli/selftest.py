"""The defaults of --test."""

import argparse
from typing import Any

from common.base.errors import UserError
from common.base.launchers import detect_launch

GLOBAL_BATCH = 64  # of --test
_MULTI_PRESETS: dict[str, dict[str, Any]] = {
    "mnist": {"arch": "lenet", "lr": 0.03, "clip_grad_norm": 1.0},
    "cifar10": {"arch": "tiny", "lr": 0.1},
    "cifar100": {"arch": "tiny", "lr": 0.1},
    "imagenet": {"arch": "tiny", "lr": 0.1, "image_size": 32},
    "ptb": {"hidden_size": 32, "num_steps": 10, "lr": 2.0, "momentum": 0.9},
    "an4": {"hidden_size": 32, "hidden_layers": 1, "lr": 0.03, "clip_grad_norm": 2.0},
}
_MULTI_RATES = {"adamw": {"lr": 0.01}, "muon": {"lr": 0.01}, "slimblock": {"lr": 0.1}}
_OPTIMIZER_PRESETS: dict[str, dict[str, Any]] = {
    "slim": {"update_freq": 5, "hist_sz": 3, "grad_clip": 1.0},
    "slimblock": {"update_freq": 5, "hist_sz": 3},
    "kfac": {"kfac_cov_update_freq": 2, "kfac_update_freq": 10, "damping": 0.1, "kl_clip": 0.01},
}


def multi_preset(dataset: str, optimizer: str) -> dict[str, Any]:
    """--test under the recipes of MG-WFBP and mL-BFGS."""
    chosen = {"epochs": 4, "warmup_epochs": 1, **_loading(16 if dataset == "an4" else GLOBAL_BATCH)}
    chosen |= _MULTI_PRESETS[dataset] | _OPTIMIZER_PRESETS.get(optimizer, {}) | _MULTI_RATES.get(optimizer, {})
    if (dataset, optimizer) == ("an4", "kfac"):
        chosen["skip_layers"] = ["Conv2d"]  # slow to decompose
    return chosen


def script_preset(given: argparse.Namespace) -> dict[str, Any]:
    chosen = {"arch": "tiny", "epochs": 4, "image_size": 32, **_loading(GLOBAL_BATCH)}
    chosen |= _OPTIMIZER_PRESETS.get(given.optimizer, {})
    return chosen | ({"clip_grad_norm": 1.0} if given.dataset == "mnist" else {})


def _loading(global_batch: int) -> dict[str, Any]:
    """The same global batch on any number of ranks, so that the run learns alike on all of them."""
    try:
        ranks = detect_launch().size
    except UserError:  # `start_run` reports it
        ranks = 1
    return {"batch_size": max(2, global_batch // ranks), "workers": 1, "print_freq": 5}
