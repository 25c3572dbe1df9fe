"""--optimizer: its flags, its table, and its diagnostics. A new one needs a builder, and a row of `OPTIMIZERS`."""

import argparse
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from common.base.distributed import collective_timeout
from common.base.errors import UserError, first_few
from common.base.layers import heads_of, matches
from common.cli.own_methods import KEYWORDS, build_own_optimizer, check_choice, is_own, own_default_rate
from common.cli.parser import (
    BOOL,
    Parser,
    boolean,
    decay,
    non_negative_float,
    non_negative_int,
    positive_float,
    positive_int,
    probability,
)
from common.models.finetuning import parameters_named, slow_backbone
from common.optim.basic import Groups, NormalizedSGD, Preconditioner, fused_sgd, parameter_groups
from common.optim.precision import Precision
from common.optim.schedules import step_decay

log = logging.getLogger(__name__)

SGD_LR = 0.1
RESNET_STAGES = ("layer1", "layer2", "layer3", "layer4")
Ranks = dist.ProcessGroup | None  # that share a gradient


class OptimizerChoice(NamedTuple):
    title: str  # in the report
    build: Callable[[argparse.Namespace, nn.Module, Groups, Ranks], torch.optim.Optimizer]
    flags: str = ""  # those of its flags that some other optimizer has no use for
    lr: float | None = None  # its default rate, where SGD's would not do
    is_second_order: bool = False
    under_test: Mapping[str, Any] = {}  # defaults with which it acts within the few steps of --test
    defaults: Mapping[str, Any] = {}  # of its other flags, where the parser's would not do


def _sgd(args: argparse.Namespace, model: nn.Module, groups: Groups, ranks: Ranks) -> torch.optim.Optimizer:
    if args.normalize_grad:
        return NormalizedSGD(groups, args.lr, args.momentum, args.weight_decay)
    return fused_sgd(groups, args.lr, args.momentum, args.weight_decay, nesterov=args.nesterov)


def _adamw(args: argparse.Namespace, model: nn.Module, groups: Groups, ranks: Ranks) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, args.lr, tuple(args.betas), args.eps, args.weight_decay, fused=True)


def _muon(args: argparse.Namespace, model: nn.Module, groups: Groups, ranks: Ranks) -> torch.optim.Optimizer:
    from common.optim.muon import Muon

    options = {"momentum": args.muon_momentum, "betas": tuple(args.betas), "eps": args.eps}
    options["bf16"] = vars(args).get("precision") == "bf16"
    return Muon(_with_adamw_part(args, model, groups), args.lr, args.weight_decay, **options)


def _soap(args: argparse.Namespace, model: nn.Module, groups: Groups, ranks: Ranks) -> torch.optim.Optimizer:
    from common.optim.soap import Soap

    options = {"betas": tuple(args.betas), "eps": args.eps, "every": args.soap_every, "max_side": args.soap_max_side}
    optimizer = Soap(_with_adamw_part(args, model, groups), args.lr, args.weight_decay, group=ranks, **options)
    log.info(f"SOAP holds {optimizer.memory_bytes() / 1e6:,.1f} MB on each rank.")
    return optimizer


def _with_adamw_part(args: argparse.Namespace, model: nn.Module, groups: Groups) -> Groups:
    from common.optim.muon import split_for_muon

    groups = split_for_muon(model, groups, heads_of(model))
    own, others = (sum(p.numel() for g in groups if g["muon"] == muon for p in g["params"]) for muon in (True, False))
    log.info(f"{OPTIMIZERS[args.optimizer].title} takes {own:,} parameters, and AdamW the other {others:,}.")
    for group in groups if args.adamw_lr else ():
        group["lr_factor"] = group.get("lr_factor", 1.0) * (1 if group["muon"] else args.adamw_lr / args.lr)
        group["lr"] = args.lr * group["lr_factor"]
    return groups


def _mlbfgs(
    args: argparse.Namespace, model: nn.Module, groups: Groups, ranks: Ranks, *, by_blocks: bool
) -> torch.optim.Optimizer:
    from common.optim.mlbfgs import MLBFGS, BlockMLBFGS

    basics = args.lr, args.momentum, args.weight_decay
    options = {"mm_p": args.mm_p, "mm_g": args.mm_g, "update_freq": args.update_freq, "history": args.hist_sz}
    if by_blocks:
        blocks = choose_blocks(model, args.blocks)
        optimizer: MLBFGS = BlockMLBFGS(groups, blocks, *basics, damping=args.lbfgs_damping, mmm=args.mmm, **options)
    else:
        optimizer = MLBFGS(groups, *basics, damping=args.lbfgs_damping, grad_clip=args.grad_clip, **options)
    copies = optimizer.memory_bytes() / sum(parameter.nbytes for parameter in model.parameters())
    log.info(
        f"mL-BFGS holds {optimizer.memory_bytes() / 1e6:,.1f} MB, or {copies:.1f} copies of the parameters, in "
        f"{len(optimizer.blocks)} block(s). A checkpoint takes about as much, on rank 0's host and on the disk."
    )
    return optimizer


_OF_MLBFGS = "momentum update_freq hist_sz mm_p mm_g lbfgs_damping"
_OF_KFAC = (
    "momentum kfac_cov_update_freq stat_decay kfac_update_freq kfac_update_freq_alpha kfac_update_freq_decay damping "
    "damping_alpha damping_decay kl_clip use_inv_kfac skip_layers kfac_comm_method kfac_grad_worker_fraction "
    "kfac_patch_share"
)
# fmt: off
OPTIMIZERS = {
    "sgd": OptimizerChoice("SGD", _sgd, "momentum"),
    "adamw": OptimizerChoice("AdamW", _adamw, "betas eps", lr=0.001),
    "muon": OptimizerChoice("Muon", _muon, "betas eps adamw_lr muon_momentum", lr=0.001),
    "soap": OptimizerChoice("SOAP", _soap, "betas eps adamw_lr soap_every soap_max_side", lr=0.003,
        defaults={"betas": [0.95, 0.95]}),
    # K-FAC goes before SGD, and changes its gradients.
    "kfac": OptimizerChoice("KFAC", _sgd, _OF_KFAC, is_second_order=True,
        under_test={"kfac_cov_update_freq": 2, "kfac_update_freq": 10, "damping": 0.1, "kl_clip": 0.01}),
    "slim": OptimizerChoice("SLIM", partial(_mlbfgs, by_blocks=False), f"{_OF_MLBFGS} grad_clip",
        is_second_order=True, under_test={"update_freq": 5, "hist_sz": 3, "grad_clip": 1.0}),
    "slimblock": OptimizerChoice("SLIMBLOCK", partial(_mlbfgs, by_blocks=True), f"{_OF_MLBFGS} mmm blocks",
        is_second_order=True, under_test={"update_freq": 5, "hist_sz": 3}),
}


def add_optimizer_flags(parser: Parser) -> None:
    """All that `build_optimizers` needs, beside `add_run_flags`."""
    parser.checks.append(_check_flags)
    parser.defaults = [partial(_defaults, parser), *parser.defaults, partial(_own_rate, parser)]
    add = parser.group("optimizer", rare=True).add_argument
    add("--optimizer", type=_plain_name, default="sgd", metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)} or FILE.py:NAME; slim is mL-BFGS")
    add("--optimizer-args", **KEYWORDS, help="keywords for your own optimizer, such as betas=0.9,0.99")
    add("--lr", "--learning-rate", type=non_negative_float, default=SGD_LR,
        help="peak rate (SGD: %(default)s); the standard recipe scales it by global batch / 256")
    add("--momentum", type=non_negative_float, default=0.9, metavar="M",
        help="momentum of SGD, K-FAC and mL-BFGS")
    add("--nesterov", **BOOL, default=False, help="use Nesterov's momentum in SGD")
    add("--weight-decay", "--wd", type=non_negative_float, default=1e-4, metavar="W", help="strength of weight decay")
    add("--no-norm-bias-decay", action="store_true", help="no weight decay on norms and biases")
    add("--no-bn-wd", action="store_true", help="no weight decay on norms")
    add("--normalize-grad", type=boolean, default=False, metavar="BOOL", help="give SGD's gradient a norm of 1")
    add("--backbone-lr-factor", type=positive_float, metavar="F", help="all but the head learn at F times the rate")
    add("--head", nargs="+", metavar="PATTERN", help="modules that learn at the full rate (default: the last layer)")

    add = parser.group("AdamW, Muon and SOAP", rare=True).add_argument
    add("--betas", type=decay, nargs=2, default=[0.9, 0.999], metavar=("B1", "B2"),
        help="decays of Adam's two moments, also in Muon's AdamW part (default: 0.9 0.999; SOAP: 0.95 0.95)")
    add("--eps", type=positive_float, default=1e-8, metavar="E", help="added to the root of Adam's second moment")
    add("--adamw-lr", type=positive_float, metavar="LR",
        help="rate of the parameters that Muon or SOAP leave to AdamW, scaled and scheduled like --lr (default: --lr)")
    add("--muon-momentum", type=decay, default=0.95, metavar="M", help="momentum of Muon's hidden weights")
    add("--soap-every", type=positive_int, default=10, metavar="N", help="steps between two refreshes of SOAP's bases")
    add("--soap-max-side", type=non_negative_int, default=10_000, metavar="N",
        help="SOAP does not rotate a side of a matrix that is longer than N")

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
    add("--kfac-patch-share", type=probability, default=0.125, metavar="P",
        help="share of each image's patches that gives a convolution's input covariance")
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


def chosen_optimizer(name: str) -> OptimizerChoice:
    """It imports nothing. A script may also have an --optimizer that it builds by itself."""
    if is_own(name):  # the rate is for --test; other runs take that of its signature
        return OptimizerChoice(name.rpartition(":")[2], build_own_optimizer, lr=0.001)

    def refuse(*_: object) -> torch.optim.Optimizer:
        raise UserError(f"There is no optimizer {name!r}. Give it as FILE.py:NAME.")

    return OPTIMIZERS.get(name) or OptimizerChoice(name.upper(), refuse)


def is_second_order(args: argparse.Namespace) -> bool:
    return chosen_optimizer(args.optimizer).is_second_order


def flags_of_other_optimizers(optimizer: str) -> set[str]:
    every = {name for choice in OPTIMIZERS.values() for name in choice.flags.split()}
    return every.difference(chosen_optimizer(optimizer).flags.split())


def _defaults(parser: Parser, given: argparse.Namespace) -> dict[str, Any]:
    choice = chosen_optimizer(given.optimizer)
    return {**choice.defaults} | ({"lr": choice.lr} if choice.lr and not _script_has_a_rate(parser, given) else {})


def _own_rate(parser: Parser, given: argparse.Namespace) -> dict[str, float]:
    """It wins over a data set's, which is for SGD."""
    return {} if _script_has_a_rate(parser, given) else own_default_rate(parser, given)


def _script_has_a_rate(parser: Parser, given: argparse.Namespace) -> bool:
    """A rate that the script has made its default is meant for its default optimizer."""
    return parser.get_default("lr") != SGD_LR and given.optimizer == parser.get_default("optimizer")


def _check_flags(parser: Parser, args: argparse.Namespace) -> None:
    check_choice(parser, args, "optimizer", OPTIMIZERS)
    unused, where = flags_of_other_optimizers(args.optimizer), f"under {args.optimizer}"
    fix = "leave it out, or give the --optimizer that it is for"
    # mL-BFGS's published commands give any optimizer the flags of the others, and many give AdamW the usual momentum.
    harmless: set[str] = set()
    if is_own(args.optimizer):
        fix = "give your own optimizer its keywords as --optimizer-args KEY=VALUE"
    elif vars(args).get("recipe") == "mlbfgs":
        harmless = unused - {*OPTIMIZERS["muon"].flags.split(), *OPTIMIZERS["soap"].flags.split()}
    elif args.momentum == 0.9:
        harmless = unused & {"momentum"}
    parser.drop_if_given(harmless, where)
    if args.optimizer == "muon" and "momentum" in parser.typed - harmless:
        fix += ". Muon's momentum is --muon-momentum"
    parser.drop_if_given(unused - harmless, where, fix)
    if args.adamw_lr and not args.lr:
        parser.error("--adamw-lr follows the schedule of --lr, so that must be above 0")
    for flag, is_on in (("--normalize-grad", args.normalize_grad), ("--nesterov", args.nesterov)):
        if is_on and chosen_optimizer(args.optimizer).build is not _sgd:
            parser.error(f"{flag} is for SGD, not for {args.optimizer}: leave it out")
    if args.nesterov and (args.normalize_grad or not args.momentum):
        parser.error("--nesterov needs a --momentum above 0, and no --normalize-grad")
    if args.head and not args.backbone_lr_factor:
        parser.error("--head needs --backbone-lr-factor, such as 0.1")


def build_optimizers(
    args: argparse.Namespace,
    model: nn.Module,
    group: dist.ProcessGroup | None,
    precision: Precision | None = None,
    *,
    decay_1d: bool = True,
) -> tuple[torch.optim.Optimizer, Preconditioner | None]:
    """The optimizer, and K-FAC if that goes before it. `group` is the sync's. The step sets the rate."""
    groups = parameter_groups(model, decay_1d=decay_1d and not args.no_norm_bias_decay, decay_norms=not args.no_bn_wd)
    if args.backbone_lr_factor:
        groups = _with_slow_backbone(args, model, groups)
    return chosen_optimizer(args.optimizer).build(args, model, groups, group), _kfac(args, model, precision, group)


def _with_slow_backbone(args: argparse.Namespace, model: nn.Module, groups: Groups) -> Groups:
    heads = [name.removesuffix(".v") or "*" for name in heads_of(model)]  # both factors, if it is of low rank
    head = parameters_named(model, args.head or heads, "--head")
    log.info(
        f"The head ({first_few(head)}) learns at the full rate, and the rest at {args.backbone_lr_factor:g} of it."
    )
    return slow_backbone(groups, list(head.values()), args.backbone_lr_factor)


def choose_blocks(model: nn.Module, patterns: Sequence[str] | None) -> list[list[nn.Parameter]]:
    """Each module that a pattern names is a block, and `A+B` joins two. By default, a ResNet's stages, or one block."""
    joined = {part: pattern for pattern in patterns or () if "+" in pattern for part in pattern.split("+")}
    patterns = [part for pattern in patterns or () for part in pattern.split("+")]
    names = [name for name, module in model.named_modules() if name and _trainable(module)]
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            outermost = ", ".join(name for name in names if "." not in name)
            raise UserError(f"--blocks {pattern} names no module with parameters. The outermost are: {outermost}.")
    chosen = [name for name in names if matches(name, patterns or RESNET_STAGES)]
    chosen = [name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)]
    blocks: dict[str, list[nn.Parameter]] = {}
    for name in chosen or [""]:
        block = next((whole for part, whole in joined.items() if matches(name, [part])), name)
        blocks.setdefault(block, []).extend(_trainable(model.get_submodule(name)))
    return list(blocks.values())


def _kfac(
    args: argparse.Namespace, model: nn.Module, precision: Precision | None, group: dist.ProcessGroup | None
) -> Preconditioner | None:
    if args.optimizer != "kfac" or not args.kfac_update_freq:
        return None
    from common.optim.kfac import KFAC

    holders = {"comm-opt": 1.0, "mem-opt": 0.0, "hybrid-opt": args.kfac_grad_worker_fraction}
    try:
        kfac = KFAC(
            model,
            factor_every=args.kfac_cov_update_freq,
            stat_decay=args.stat_decay,
            patch_share=args.kfac_patch_share,
            kl_clip=args.kl_clip,
            use_inverse=args.use_inv_kfac,
            skip=args.skip_layers,
            holder_fraction=holders[args.kfac_comm_method],
            grad_scaler=precision.scaler if precision else None,
            timeout=collective_timeout(dist.get_backend(), args.peer_timeout) if dist.is_initialized() else None,
            group=group,
        )
    except ValueError as error:
        raise UserError(f"{error}. Give fewer --skip-layers, or another --optimizer.") from error
    schedule_kfac(args, kfac, epoch=0)
    log.info(f"K-FAC holds {kfac.memory_bytes() / 1e6:,.1f} MB for {len(kfac.layers)} layers on this rank.")
    return kfac


def schedule_kfac(args: argparse.Namespace, kfac: Preconditioner | None, epoch: int) -> None:
    if kfac is None:
        return
    kfac.damping = args.damping * step_decay(epoch, args.damping_decay, args.damping_alpha)
    growth = step_decay(epoch, args.kfac_update_freq_decay, args.kfac_update_freq_alpha)
    kfac.decompose_every = max(1, round(args.kfac_update_freq * growth))


def gradient_norm(model: nn.Module) -> float:
    return nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()


def diagnostics(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """For after the optimizer's step, while the gradients are still there."""
    figures = optimizer.diagnostics() if hasattr(optimizer, "diagnostics") else {}
    norm = figures.pop("direction_norm") if "direction_norm" in figures else gradient_norm(model)
    norms = {"preconditioned_grad_norm": norm}
    return norms | {"param_norm": nn.utils.get_total_norm([p.detach() for p in model.parameters()]).item()} | figures


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _plain_name(text: str) -> str:
    return text if is_own(text) else "adamw" if text.lower() == "adam" else text.lower()
