"""What --test checks at its end: that the run has learnt, and that its methods did something."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from common.base.errors import UserError
from common.checkpoint.store import list_checkpoints, read_checkpoint
from common.optim.basic import Preconditioner
from common.run.loop import Run
from common.sync.base import Sync

_WITHOUT_THEM = "If you gave flags beside --test, try it without them."
_MIXING_STEPS = 1000


def verdict(top1: float, classes: int, *, is_generated: bool) -> str:
    chance = 100 / (min(classes, 10) if is_generated else classes)  # the generated CIFAR-100 fills only ten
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


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise UserError(f"The test failed: {otherwise}. {_WITHOUT_THEM}")


def check_methods(run: Run, sync: Sync, optimizer: torch.optim.Optimizer, kfac: Preconditioner | None) -> None:
    """Call it last: it probes the sync and the optimizer, which spoils the weights in memory."""
    run.wait_for_snapshot()
    saved = sync.average()
    if run.world.is_main:
        _check_checkpoint(run, saved)
    if not (sync.is_replicated or sync.defines("reduce_gradients")):
        _check_mixing(run, sync)
    elif "powersgd" in sync.shared_state and run.steps_this_launch:
        require(bool(sync.shared_state["powersgd"].state_dict()["q"]), "PowerSGD has compressed no gradient")
    if kfac or type(optimizer).__module__ == "common.optim.mlbfgs":
        _check_preconditioning(optimizer, kfac)


def check_factorized(model: nn.Module, layers: Iterable[str], optimizer: torch.optim.Optimizer) -> None:
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    parameters = dict(model.named_parameters())
    for name in layers:
        factors = [parameters.get(f"{name}.{factor}.weight") for factor in "uv"]
        require(all(factor in trained for factor in factors), f"{name} is not trained as two factors")


def _check_checkpoint(run: Run, weights: dict[str, torch.Tensor]) -> None:
    newest = list_checkpoints(run.folder.checkpoints)[:1]
    saved = read_checkpoint(newest[0])["state"]["model"] if newest else {}
    is_equal = saved.keys() == weights.keys() and all(torch.equal(saved[name], weights[name].cpu()) for name in saved)
    require(is_equal, "the last checkpoint does not hold the trained weights")


def _check_mixing(run: Run, sync: Any) -> None:
    next_step = run.progress.global_step
    has_mixed = getattr(sync, "last_step", next_step - 1) == next_step - 1
    require(has_mixed or not run.steps_this_launch, "the ranks did not mix in the last step")
    if (sync.group.size() if sync.group else 1) == run.world.size:  # then there is one model
        return
    with torch.no_grad():
        for parameter in sync.model.parameters():
            parameter += run.world.rank // (sync.group.size() if sync.group else 1)
    apart = sync.consensus_distance()
    for step in range(next_step, next_step + max(_MIXING_STEPS, getattr(sync, "steps", 0))):
        sync.before_update()
        sync.after_update(step, 0.0)
        if sync.consensus_distance() < apart / 2:
            return
    require(False, "mixing does not bring the ranks together")


def _check_preconditioning(optimizer: torch.optim.Optimizer, kfac: Preconditioner | None) -> None:
    """Without momentum and decay, SGD would move straight against any gradient."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for group in optimizer.param_groups:
        group.update(lr=0.1, momentum=0.0, weight_decay=0.0, decay=0.0)
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    before = torch.cat([parameter.detach().flatten() for parameter in parameters])
    if kfac:
        kfac.step(0.1)
    optimizer.step()
    move = before - torch.cat([parameter.detach().flatten() for parameter in parameters])
    cosine = nn.functional.cosine_similarity(move.double(), before.double(), dim=0).item()
    require(0 < cosine < 1 - 1e-6, "the optimizer moves as SGD would, so it has learnt no curvature")
