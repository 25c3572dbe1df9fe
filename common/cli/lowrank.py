"""Low rank from flags: which layers, from which weights, and what the switch reports."""

import argparse
import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.launchers import detect_launch
from common.checkpoint.state import non_finite_tensors, require_finite
from common.checkpoint.weights import Weights
from common.cli.images import transforms_input
from common.cli.parser import Parser
from common.data.image_data import ImageData
from common.models.lowrank import Plan, factorized_names, matching_layers, plan_factorization, stable_rank
from common.models.lowrank_models import NAMED_ARCHITECTURES, Architecture, describe_model, from_original_names
from common.models.size import count_flops, count_parameters
from common.run.loop import Run

NAMES = ", ".join(NAMED_ARCHITECTURES)
# Pufferfish's other models, which are not built in, and flags for a similar one.
_NEAREST = {
    "lowrank_resnet50": "-a resnet50 --factorize 'layer*.conv*'",
    "lowrank_resnet50_conv1x1": "-a resnet50 --factorize 'layer*.conv*'",
    "lowrank_resresnet50": "-a resnet50 --factorize 'layer*.conv*'",
    "lowrank_wide_resnet50_2": "-a wide_resnet50_2 --factorize 'layer*.conv*'",
    "lowrank_vgg11": "-a vgg11 --factorize features",
}


def choose_architecture(parser: Parser, args: argparse.Namespace) -> Architecture:
    if args.arch in _NEAREST:
        parser.error(f"Pufferfish's {args.arch} is not built in. Pick the layers by name, as in {_NEAREST[args.arch]}")
    architecture = NAMED_ARCHITECTURES.get(args.arch, Architecture(args.arch))
    patterns = args.factorize or architecture.factorized or (["*"] if args.test else [])
    if args.mode == "lowrank" and not patterns:
        parser.error(f"--mode lowrank needs to know which layers of {args.arch} to split: add --factorize PATTERN")
    if args.mode == "vanilla" and args.factorize:
        parser.error("--mode vanilla factorises nothing: leave out that or --factorize")
    if not patterns or args.mode == "vanilla":
        own = ["rank_factor", "fr_warmup_epoch", "full_rank_warmup", "re_warmup"]
        fix = None if args.mode else "add --factorize PATTERN, or --mode vanilla for a baseline"
        parser.drop_if_given(own, "in a run that factorises nothing", fix)
    elif not args.full_rank_warmup:
        parser.drop_if_given(["fr_warmup_epoch", "re_warmup"], "with --full-rank-warmup False")
    vanilla = NAMED_ARCHITECTURES.get(args.vanilla_arch, Architecture(args.vanilla_arch or architecture.base))
    if vanilla.base != architecture.base or vanilla.factorized:
        parser.error(f"{args.arch} is made from {architecture.base}, not {args.vanilla_arch}: leave out --vanilla-arch")
    return replace(architecture, factorized=() if args.mode == "vanilla" else tuple(patterns))


def batch_for_rank(run: Run, node_batch: int) -> int:
    ranks = run.world.from_main(lambda: detect_launch().local_size)
    batch = max(1, node_batch // ranks)
    if batch * ranks != node_batch:
        run.say(f"{ranks} ranks cannot share a batch of {node_batch} evenly, so a node's batch is {batch * ranks}.")
    return batch


def make_plan(
    run: Run, model: nn.Module, architecture: Architecture, rank_factor: float, example: torch.Tensor
) -> Plan:
    plan, left = plan_factorization(model, architecture.factorized, rank_factor, example, architecture.batch_norm)
    for reason in dict.fromkeys(left.values()):
        run.say(f"Left at full rank ({reason}): {', '.join(name for name in left if left[name] == reason)}")
    if left and not plan:
        raise UserError(f"None of {first_few(left)} can be factorised. Raise --rank-factor, or pick other layers.")
    return plan


def prepare_weights(world: World, split_layers: Callable[[], object], weights: Weights) -> Weights:
    """Rank 0's first weights under our names. Calls `split_layers` on all ranks if they are of low rank."""
    weights = from_original_names(weights)
    if world.from_main(lambda: bool(factorized_names(weights))):
        split_layers()
    return weights


def describe(args: argparse.Namespace, run: Run, base: str, plan: Plan) -> dict[str, Any]:
    return describe_model(
        base, plan, for_pretrained=transforms_input(args, run, base), dataset=args.dataset, outputs=args.classes
    )


def stable_ranks(model: nn.Module, plan: Plan) -> dict[str, float]:
    return {name: stable_rank(model.get_submodule(name)) for name in plan or matching_layers(model, ["*"])}


def size_of(model: nn.Module, data: ImageData, run: Run) -> dict[str, float]:
    return {"parameters": count_parameters(model), "flops": count_flops(model, data.example(run.world.device))}


def require_finite_weights(model: nn.Module) -> None:
    """The SVD would fail on others, with no word of the cause."""
    require_finite(non_finite_tensors(model.state_dict()))


def free_the_full_model() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def log_switch(
    run: Run,
    plan: Plan,
    energies: Mapping[str, float],
    seconds: float,
    before: Mapping[str, float],
    after: Mapping[str, float],
) -> None:
    for name, energy in energies.items():
        run.say(f"  Layer {name}: rank {plan[name].rank}, {energy:.1%} of the energy")
    sides = {"before": before, "after": after}
    run.log("switch", {"seconds": seconds} | {f"{name}_{when}": sides[when][name] for name in before for when in sides})
