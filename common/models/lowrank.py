"""Pufferfish: Communication-efficient Models at No Extra Cost (Wang, Agarwal and Papailiopoulos, MLSys 2021).

In place of compressing gradients, train a smaller model. After some epochs at full rank, the SVD splits each chosen
layer into two thin ones, and training goes on with those. This works on any module:

    plan, left = plan_factorization(model, ["layer4"], rank_factor=4, example=images)
    factorize(model, plan)  # and then build the optimizer anew
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from common.base.errors import UserError, first_few
from common.base.layers import matches

Layer = nn.Conv2d | nn.Linear


class Factors(NamedTuple):
    rank: int
    batch_norm: bool = False  # between the two layers


Plan = dict[str, Factors]


class Factorized(nn.Sequential):
    """`u` maps a layer's inputs to `rank` channels, and `v` maps those to its outputs."""

    u: Layer
    v: Layer

    def __init__(self, layer: Layer, factors: Factors) -> None:
        like: dict[str, Any] = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        rank, has_bias = factors.rank, layer.bias is not None
        parts: OrderedDict[str, nn.Module] = OrderedDict()
        if isinstance(layer, nn.Linear):
            parts["u"] = nn.Linear(layer.in_features, rank, bias=False, **like)
            parts["v"] = nn.Linear(rank, layer.out_features, bias=has_bias, **like)
        else:
            shape = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "padding_mode")}
            parts["u"] = nn.Conv2d(layer.in_channels, rank, layer.weight.shape[2:], bias=False, **shape, **like)  # type: ignore[arg-type]
            if factors.batch_norm:
                parts["norm"] = nn.BatchNorm2d(rank, **like)
            parts["v"] = nn.Conv2d(rank, layer.out_channels, 1, bias=has_bias, **like)
        super().__init__(parts)
        self.train(layer.training).requires_grad_(layer.weight.requires_grad)


def matching_layers(model: nn.Module, patterns: Sequence[str]) -> dict[str, Layer]:
    layers = {name: layer for name, layer in model.named_modules() if name and isinstance(layer, Layer)}
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in layers):
            blocks = dict.fromkeys(name.split(".")[0] for name in layers)
            raise UserError(
                f"The pattern {pattern!r} matches no convolution or linear layer. This model has them under "
                f"{first_few(blocks, 12)}, with names such as {first_few(list(layers)[-3:])}."
            )
    return {name: layer for name, layer in layers.items() if matches(name, patterns)}


def plan_factorization(
    model: nn.Module, patterns: Sequence[str], rank_factor: float, example: torch.Tensor, batch_norm: Sequence[str] = ()
) -> tuple[Plan, dict[str, str]]:
    """The layers to factorise, and for each other layer that `patterns` match, why it is left.

    `example` is an input of the model. Convolutions that match `batch_norm` get one between their factors.
    """
    layers = matching_layers(model, patterns)
    read_directly = _read_from_outside(model, layers, example)
    owners = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    plan, left = {}, {}
    for name, layer in layers.items():
        rows, columns = layer.weight.flatten(1).shape
        rank = max(1, int(min(rows, columns) / rank_factor))
        has_norm = isinstance(layer, nn.Conv2d) and matches(name, batch_norm)
        if getattr(layer, "groups", 1) > 1:
            left[name] = "grouped"
        elif name in read_directly:
            left[name] = "its parent reads its weight"
        elif type(layer) not in (nn.Conv2d, nn.Linear):
            left[name] = f"a {type(layer).__name__}, which may compute something else"
        elif owners[id(layer.weight)] > 1:
            left[name] = "its weight is shared"
        elif rank * (rows + columns + 2 * has_norm) >= rows * columns:
            left[name] = "would not shrink"
        else:
            plan[name] = Factors(rank, has_norm)
    return plan, left


@torch.no_grad()
def factorize(model: nn.Module, plan: Mapping[str, Factors], *, decompose: bool = True) -> dict[str, float]:
    """Replace the planned layers in place. Returns the share of its squared singular values that each keeps.

    Without `decompose` only the structure changes, for weights that come from a file or from another rank.
    """
    energies = {}
    for name, factors in plan.items():
        layer = model.get_submodule(name)
        assert isinstance(layer, Layer)
        pair = Factorized(layer, factors)
        if decompose:
            left, singular, right = torch.linalg.svd(_matrix(layer.weight), full_matrices=False)
            root = singular[: factors.rank].sqrt()
            # Two factors of zeros would never move, so where a singular value is 0 the first stays as a fresh layer's.
            first = torch.where(root[:, None] > 0, root[:, None] * right[: factors.rank], _matrix(pair.u.weight))
            pair.u.weight.copy_(first.view(pair.u.weight.shape))
            pair.v.weight.copy_((left[:, : factors.rank] * root).view(pair.v.weight.shape))
            energies[name] = float((root.pow(4).sum() / singular.square().sum()).nan_to_num(1))
        pair.v.bias = layer.bias
        model.set_submodule(name, pair)
    return energies


def merge_factors(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A factorised model's state_dict with each pair multiplied out, which the original architecture loads."""
    merged = dict(state)
    for name in factorized_names(state):
        if f"{name}.norm.weight" in state:
            raise UserError(
                f"{name} has a BatchNorm between its factors, so they are not one layer. "
                "Use the low-rank model as it is, from load_lowrank_model."
            )
        merged[f"{name}.weight"] = _product(merged.pop(f"{name}.u.weight"), merged.pop(f"{name}.v.weight"))
        if f"{name}.v.bias" in state:
            merged[f"{name}.bias"] = merged.pop(f"{name}.v.bias")
    return merged


def factorized_names(state: Mapping[str, torch.Tensor]) -> list[str]:
    names = (key.removesuffix(".u.weight") for key in state if key.endswith(".u.weight"))
    return [name for name in names if f"{name}.v.weight" in state]


@torch.no_grad()
def stable_rank(layer: nn.Module) -> float:
    """The squared Frobenius norm over the squared spectral norm: of the product, for a pair of factors."""
    weight = (
        _product(layer.u.weight, layer.v.weight) if isinstance(layer, Factorized) else layer.get_parameter("weight")
    )
    singular = torch.linalg.svdvals(_matrix(weight))
    return float(singular.square().sum() / singular[0].square())


def _matrix(weight: torch.Tensor) -> torch.Tensor:
    return weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32))


def _product(u: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (v.flatten(1) @ u.flatten(1)).view(len(v), *u.shape[1:])


def _read_from_outside(model: nn.Module, layers: Mapping[str, Layer], example: torch.Tensor) -> set[str]:
    """Run the model, and note whose weight or bias anything but their own `forward` asks for, as attention does."""
    found: set[str] = set()
    running: set[str] = set()

    def watched(name: str, kind: Any) -> type:
        def forward(self: nn.Module, *inputs: Any, **options: Any) -> Any:
            running.add(name)
            try:
                return kind.forward(self, *inputs, **options)
            finally:
                running.discard(name)

        def get_attribute(self: nn.Module, attribute: str) -> Any:
            if attribute in ("weight", "bias") and name not in running:
                found.add(name)
            return kind.__getattr__(self, attribute)

        return type(kind.__name__, (kind,), {"forward": forward, "__getattr__": get_attribute})

    kinds = {name: type(layer) for name, layer in layers.items()}
    modes = {module: module.training for module in model.modules()}
    try:
        for name, layer in layers.items():
            layer.__class__ = watched(name, kinds[name])
        with torch.no_grad():
            model.eval()(example)
    finally:
        for name, layer in layers.items():
            layer.__class__ = kinds[name]
        for module, was_training in modes.items():
            module.training = was_training
    return found
