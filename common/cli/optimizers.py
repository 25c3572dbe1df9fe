"""--optimizer: its flags, building it, and its diagnostics."""

import argparse
import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import collective_timeout
from common.base.errors import UserError, first_few
from common.base.layers import heads_of
from common.cli.parser import (
    BOOL,
    Parser,
    boolean,
    non_negative_float,
    non_negative_int,
    positive_float,
    positive_int,
    probability,
)
from common.optim.basic import Groups, NormalizedSGD, adamw, fused_sgd, parameter_groups
from common.optim.precision import Precision
from common.optim.schedules import step_decay

if TYPE_CHECKING:  # only the runs that use a second-order optimizer import it
    from common.optim.kfac import KFAC

log = logging.getLogger(__name__)

OPTIMIZERS = ("sgd", "adamw", "muon", "kfac", "slim", "slimblock")
RESNET_STAGES = ("layer1", "layer2", "layer3", "layer4")
_FLAGS_BY_OPTIMIZERS = {
    ("sgd", "slim", "slimblock", "kfac"): "momentum",
    ("slim", "slimblock"): "update_freq hist_sz mm_p mm_g lbfgs_damping",
    ("slim",): "grad_clip",
    ("slimblock",): "mmm blocks",
    ("kfac",): "kfac_cov_update_freq stat_decay kfac_update_freq kfac_update_freq_alpha kfac_update_freq_decay damping "
    "damping_alpha damping_decay kl_clip use_inv_kfac skip_layers kfac_comm_method kfac_grad_worker_fraction",
}


# fmt: off
def add_optimizer_flags(parser: Parser) -> None:
    add = parser.group("optimizer", rare=True).add_argument
    add("--optimizer", type=_plain_name, choices=OPTIMIZERS, default="sgd", metavar="NAME",
        help="sgd, adamw, muon, kfac, slim (mL-BFGS) or slimblock (mL-BFGS by blocks)")
    add("--lr", "--learning-rate", type=non_negative_float, default=0.1,
        help="peak learning rate; the standard recipe scales it by global batch / 256 (default for SGD: %(default)s)")
    add("--momentum", type=non_negative_float, default=0.9, metavar="M",
        help="momentum, for all optimizers but AdamW and Muon")
    add("--nesterov", **BOOL, default=False, help="use Nesterov's momentum in SGD")
    add("--weight-decay", "--wd", type=non_negative_float, default=1e-4, metavar="W", help="strength of weight decay")
    add("--no-norm-bias-decay", action="store_true", help="no weight decay on norms and biases")
    add("--no-bn-wd", action="store_true", help="no weight decay on norms")
    add("--normalize-grad", type=boolean, default=False, metavar="BOOL", help="give SGD's gradient a norm of 1")

    add = parser.group("mL-BFGS: SLIM and SLIMBLOCK", rare=True).add_argument
    add("--update-freq", type=positive_int, default=200, metavar="N", help="steps between two curvature pairs")
    add("--hist-sz", type=positive_int, default=20, metavar="N", help="number of curvature pairs to keep")
    add("--mm-p", type=probability, default=0.9, metavar="M", help="decay of the parameters' running mean")
    add("--mm-g", type=probability, default=0.9, metavar="M", help="decay of the gradients' running mean")
    add("--lbfgs-damping", type=probability, default=0.2, metavar="D",
        help="how far a pair is at least pulled towards a curvature of 1")
    add("--grad-clip", type=non_negative_float, default=0.05, metavar="C",
        help="SLIM: shorten a step whose product with the gradient exceeds C; 0 is off")
    add("--mmm", type=probability, default=0.8, metavar="M",
        help="SLIMBLOCK: share of the last curvature pair in a new one")
    add("--blocks", nargs="+", metavar="PATTERN",
        help="SLIMBLOCK: modules by name; A+B is one block (default: ResNet stages, or all)")

    add = parser.group("K-FAC", rare=True).add_argument
    add("--kfac-cov-update-freq", type=positive_int, default=10, metavar="N",
        help="steps between updates of the covariances")
    add("--stat-decay", type=probability, default=0.95, metavar="M", help="decay of the covariances' running means")
    add("--kfac-update-freq", type=non_negative_int, default=100, metavar="N",
        help="steps between decompositions; 0 turns K-FAC off")
    add("--kfac-update-freq-alpha", type=positive_float, default=10, metavar="F",
        help="factor for --kfac-update-freq at each epoch of --kfac-update-freq-decay")
    add("--kfac-update-freq-decay", type=non_negative_int, nargs="+", default=[], metavar="N",
        help="epochs at which --kfac-update-freq changes")
    add("--damping", type=positive_float, default=0.1, metavar="D", help="damping that is added to the curvature")
    add("--damping-alpha", type=positive_float, default=0.5, metavar="F",
        help="factor for --damping at each epoch of --damping-decay")
    add("--damping-decay", type=non_negative_int, nargs="+", default=[], metavar="N",
        help="epochs at which --damping changes")
    add("--kl-clip", type=positive_float, default=0.001, metavar="C", help="bounds how far a step moves the outputs")
    add("--use-inv-kfac", action="store_true", help="use two damped inverses in place of eigendecompositions")
    add("--skip-layers", nargs="+", default=[], metavar="NAME",
        help="layers that K-FAC leaves alone, by type or name, with * and ?")
    add = parser.group("K-FAC's ranks", may_change=True, rare=True).add_argument
    add("--kfac-comm-method", choices=("comm-opt", "mem-opt", "hybrid-opt"), default="comm-opt",
        help="a layer's decomposition is held by all ranks, by one, or by a fraction")
    add("--kfac-grad-worker-fraction", type=probability, default=0.25, metavar="P",
        help="share of the ranks that hold a decomposition under hybrid-opt")
# fmt: on


def is_second_order(args: argparse.Namespace) -> bool:
    return args.optimizer not in ("sgd", "adamw", "muon")


def flags_of_other_optimizers(optimizer: str) -> list[str]:
    return [name for users, names in _FLAGS_BY_OPTIMIZERS.items() if optimizer not in users for name in names.split()]


def check_optimizer_flags(parser: Parser, args: argparse.Namespace) -> None:
    for flag, is_on in (("--normalize-grad", args.normalize_grad), ("--nesterov", args.nesterov)):
        if is_on and args.optimizer not in ("sgd", "kfac"):
            parser.error(f"{flag} is for SGD, not for {args.optimizer}: leave it out")
    if args.nesterov and (args.normalize_grad or not args.momentum):
        parser.error("--nesterov needs a --momentum above 0, and no --normalize-grad")


def build_optimizers(
    args: argparse.Namespace,
    model: nn.Module,
    group: dist.ProcessGroup | None,
    precision: Precision,
    *,
    decay_1d: bool = True,
) -> tuple[torch.optim.Optimizer, "KFAC | None"]:
    """The optimizer, and K-FAC if that goes before it. `group` is the sync's. The step sets the rate."""
    groups = parameter_groups(model, decay_1d=decay_1d and not args.no_norm_bias_decay, decay_norms=not args.no_bn_wd)
    if args.backbone_lr_factor:
        groups = _with_slow_backbone(args, model, groups)
    return _optimizer(args, model, groups), build_kfac(args, model, precision, group)


def _with_slow_backbone(args: argparse.Namespace, model: nn.Module, groups: Groups) -> Groups:
    from common.models.finetuning import parameters_named, slow_backbone

    heads = [name.removesuffix(".v") or "*" for name in heads_of(model)]  # both factors, if it is of low rank
    head = parameters_named(model, args.head or heads, "--head")
    log.info(
        f"The head ({first_few(head)}) learns at the full rate, and the rest at {args.backbone_lr_factor:g} of it."
    )
    return slow_backbone(groups, list(head.values()), args.backbone_lr_factor)


def _optimizer(args: argparse.Namespace, model: nn.Module, groups: Groups) -> torch.optim.Optimizer:
    name, basics = args.optimizer, (args.lr, args.momentum, args.weight_decay)
    if name == "adamw":
        return adamw(groups, args.lr, args.weight_decay)
    if name == "muon":
        from common.optim.muon import Muon, split_for_muon

        groups = split_for_muon(model, groups, heads_of(model))
        counts = [
            sum(p.numel() for group in groups if group["muon"] == is_muon for p in group["params"])
            for is_muon in (True, False)
        ]
        log.info(f"Muon takes {counts[0]:,} parameters, and AdamW the other {counts[1]:,}.")
        return Muon(groups, args.lr, args.weight_decay)
    if name in ("sgd", "kfac"):
        return (
            NormalizedSGD(groups, *basics)
            if args.normalize_grad
            else fused_sgd(groups, *basics, nesterov=args.nesterov)
        )

    from common.optim.mlbfgs import MLBFGS, BlockMLBFGS

    options = {"mm_p": args.mm_p, "mm_g": args.mm_g, "update_freq": args.update_freq, "history": args.hist_sz}
    if name == "slim":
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
    """A block for each outermost module that a pattern names, but one for all that `A+B` names.

    Without patterns: a ResNet's stages, or all in one.
    """
    joined = {part: pattern for pattern in patterns or () if "+" in pattern for part in pattern.split("+")}
    patterns = [part for pattern in patterns or () for part in pattern.split("+")]
    names = [name for name, module in model.named_modules() if name and _trainable(module)]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            outermost = ", ".join(name for name in names if "." not in name)
            raise UserError(f"--blocks {pattern} names no module with parameters. The outermost are: {outermost}.")
    chosen = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or RESNET_STAGES)]
    chosen = [name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)]
    blocks: dict[str, list[nn.Parameter]] = {}
    for name in chosen or [""]:
        block = next((whole for part, whole in joined.items() if fnmatchcase(name, part)), name)
        blocks.setdefault(block, []).extend(_trainable(model.get_submodule(name)))
    return list(blocks.values())


def build_kfac(
    args: argparse.Namespace, model: nn.Module, precision: Precision, group: dist.ProcessGroup | None
) -> "KFAC | None":
    if args.optimizer != "kfac" or not args.kfac_update_freq:
        return None
    from common.optim.kfac import KFAC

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
            group=group,
        )
    except ValueError as error:
        raise UserError(f"{error}. Give fewer --skip-layers, or another --optimizer.") from error
    schedule_kfac(args, kfac, epoch=0)
    log.info(f"K-FAC holds {kfac.memory_bytes() / 1e6:,.1f} MB for {len(kfac.layers)} layers on this rank.")
    return kfac


def schedule_kfac(args: argparse.Namespace, kfac: "KFAC | None", epoch: int) -> None:
    if kfac is None:
        return
    kfac.damping = args.damping * step_decay(epoch, args.damping_decay, args.damping_alpha)
    growth = step_decay(epoch, args.kfac_update_freq_decay, args.kfac_update_freq_alpha)
    kfac.decompose_every = max(1, round(args.kfac_update_freq * growth))


def gradient_norm(model: nn.Module) -> float:
    return nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()


def diagnostics(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """For after the optimizer's step, while the gradients are still there."""
    figures = optimizer.diagnostics() if hasattr(optimizer, "diagnostics") else {"direction_norm": gradient_norm(model)}
    norms = {"preconditioned_grad_norm": figures.pop("direction_norm")}
    return norms | {"param_norm": nn.utils.get_total_norm([p.detach() for p in model.parameters()]).item()} | figures


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _plain_name(text: str) -> str:
    return "adamw" if text.lower() == "adam" else text.lower()
