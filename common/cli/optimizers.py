"""trainer_multi.py's choice of optimizer: building it from the flags, and its diagnostics."""

import argparse
import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import collective_timeout
from common.base.errors import UserError
from common.optim.basic import NormalizedSGD, adamw, fused_sgd, parameter_groups
from common.optim.kfac import KFAC
from common.optim.mlbfgs import MLBFGS, BlockMLBFGS
from common.optim.precision import Precision
from common.optim.schedules import step_decay

log = logging.getLogger(__name__)

RESNET_STAGES = ("layer1", "layer2", "layer3", "layer4")
_FLAGS_BY_OPTIMIZERS = {
    ("SGD", "SLIM", "SLIMBLOCK", "KFAC"): "momentum",
    ("SLIM", "SLIMBLOCK"): "update_freq hist_sz mm_p mm_g lbfgs_damping",
    ("SLIM",): "grad_clip",
    ("SLIMBLOCK",): "mmm blocks",
    ("KFAC",): "kfac_cov_update_freq stat_decay kfac_update_freq kfac_update_freq_alpha kfac_update_freq_decay damping "
    "damping_alpha damping_decay kl_clip use_inv_kfac skip_layers kfac_comm_method kfac_grad_worker_fraction",
}


def flags_of_other_optimizers(optimizer: str) -> list[str]:
    return [name for users, names in _FLAGS_BY_OPTIMIZERS.items() if optimizer not in users for name in names.split()]


def build_optimizer(args: argparse.Namespace, model: nn.Module) -> torch.optim.Optimizer:
    groups = parameter_groups(model, decay_1d=args.recipe == "mlbfgs", decay_norms=not args.no_bn_wd)
    basics = (args.lr, args.momentum, args.weight_decay)
    if args.optimizer == "ADAM":
        return adamw(groups, args.lr, args.weight_decay)
    if args.optimizer in ("SGD", "KFAC"):
        return (NormalizedSGD if args.normalize_grad else fused_sgd)(groups, *basics)

    options = {"mm_p": args.mm_p, "mm_g": args.mm_g, "update_freq": args.update_freq, "history": args.hist_sz}
    if args.optimizer == "SLIM":
        optimizer = MLBFGS(groups, *basics, damping=args.lbfgs_damping, grad_clip=args.grad_clip, **options)
    else:
        blocks = choose_blocks(model, args.blocks)
        optimizer = BlockMLBFGS(groups, blocks, *basics, damping=args.lbfgs_damping, mmm=args.mmm, **options)
    copies = optimizer.memory_bytes() / sum(parameter.nbytes for parameter in model.parameters())
    log.info(
        f"mL-BFGS holds {optimizer.memory_bytes() / 1e6:,.1f} MB, or {copies:.1f} copies of the parameters, in "
        f"{len(optimizer.blocks)} block(s). A checkpoint takes about as much, on rank 0's host and on the disk."
    )
    return optimizer


def choose_blocks(model: nn.Module, patterns: Sequence[str] | None) -> list[list[nn.Parameter]]:
    """A block for each outermost module that a pattern names. Without patterns: a ResNet's stages, or all in one."""
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    for pattern in patterns or ():
        if not any(fnmatchcase(name, pattern) for name in names):
            outermost = ", ".join(name for name in names if "." not in name)
            raise UserError(f"--blocks {pattern} names no module with parameters. The outermost are: {outermost}.")
    chosen = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or RESNET_STAGES)]
    chosen = [name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)]
    return [list(model.get_submodule(name).parameters()) for name in chosen or [""]]


def build_kfac(args: argparse.Namespace, model: nn.Module, precision: Precision) -> KFAC | None:
    if args.optimizer != "KFAC" or not args.kfac_update_freq:
        return None
    holders = {"comm-opt": 1.0, "mem-opt": 0.0, "hybrid-opt": args.kfac_grad_worker_fraction}
    try:
        kfac = KFAC(
            model,
            factor_every=args.kfac_cov_update_freq,
            stat_decay=args.stat_decay,
            kl_clip=args.kl_clip,
            use_inverse=args.use_inv_kfac,
            skip=args.skip_layers,
            holder_fraction=holders[args.kfac_comm_method],
            grad_scaler=precision.scaler,
            timeout=collective_timeout(dist.get_backend(), args.peer_timeout) if dist.is_initialized() else None,
        )
    except ValueError as error:
        raise UserError(f"{error}. Give fewer --skip-layers, or another --optimizer.") from error
    schedule_kfac(args, kfac, epoch=0)
    log.info(f"K-FAC holds {kfac.memory_bytes() / 1e6:,.1f} MB for {len(kfac.layers)} layers on this rank.")
    return kfac


def schedule_kfac(args: argparse.Namespace, kfac: KFAC, epoch: int) -> None:
    kfac.damping = args.damping * step_decay(epoch, args.damping_decay, args.damping_alpha)
    growth = step_decay(epoch, args.kfac_update_freq_decay, args.kfac_update_freq_alpha)
    kfac.decompose_every = max(1, round(args.kfac_update_freq * growth))


def gradient_norm(model: nn.Module) -> float:
    return nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()


def diagnostics(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """For after the optimizer's step, while the gradients are still there."""
    figures = optimizer.diagnostics() if isinstance(optimizer, MLBFGS) else {"direction_norm": gradient_norm(model)}
    norms = {"preconditioned_grad_norm": figures.pop("direction_norm")}
    return norms | {"param_norm": nn.utils.get_total_norm([p.detach() for p in model.parameters()]).item()} | figures
