"""Defaults that depend on other flags: those of --recipe standard, of AdamW, and of --test."""

import argparse
from typing import Any

from common.run.loop import Run

ADAMW_LR = 0.001
WARMUP_EPOCHS = 5
# train_imagenet.py's, wherever another script has a default of its own.
STANDARD = {
    "arch": "resnet18",
    "dataset": "imagenet",
    "epochs": 3,
    "batch_size": 256,
    "workers": 4,
    "print_freq": 10,
    "seed": 0,
    "warmup_epochs": WARMUP_EPOCHS,
    "label_smoothing": 0.0,
    "no_norm_bias_decay": False,
    "damping": 0.1,
    "precision": "auto",
}


def dependent_defaults(given: argparse.Namespace, papers_test_rate: float = 1.0) -> dict[str, Any]:
    """For a script that classifies images. Its paper's recipe may need another rate under --test."""
    is_standard = given.recipe == "standard"
    chosen = dict(STANDARD) if is_standard else {}
    if given.test:
        from common.cli.selftest import script_preset

        chosen |= script_preset(given)
    if given.dataset == "mnist":
        chosen["arch"] = "lenet"
    return chosen | _default_rate(given, 1.0 if is_standard else papers_test_rate)


def _default_rate(args: argparse.Namespace, test_rate: float) -> dict[str, float]:
    if args.optimizer in ("adamw", "muon"):
        return {"lr": test_rate / 10 if args.test else ADAMW_LR}
    return {"lr": test_rate} if args.test else {}


def finish_test(args: argparse.Namespace, run: Run, top1: float, classes: int, *methods: Any) -> None:
    """Fail unless the run has learnt, and its `methods` (the sync, the optimizer and K-FAC) did something."""
    from common.tasks.selftest import check_methods, verdict

    check_methods(run, *methods)
    run.say(verdict(top1, classes, is_generated=not args.data))
