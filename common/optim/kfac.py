"""K-FAC (Martens and Grosse, ICML 2015; for convolutions, Grosse and Martens, ICML 2016) as a preconditioner.

    kfac = KFAC(model, grad_scaler=scaler)
    ...
    scaler.scale(loss).backward()  # a mean over the batch; DDP averages the gradients
    scaler.unscale_(optimizer)
    kfac.step(lr)
    scaler.step(optimizer)

This file needs only torch. The work is shared among the ranks as in KAISA (Pauloski et al., SC 2021).
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

log = logging.getLogger(__name__)

_PATCH_VALUES_AT_ONCE = 2**24  # unfolding a whole batch can take gigabytes
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractions of its multiples spread evenly


@dataclass(eq=False)
class Layer:
    """Its Fisher matrix is taken as G ⊗ A, from the covariances of its output gradients and of its inputs."""

    name: str
    module: nn.Linear | nn.Conv2d
    owner: int = 0  # the rank that decomposes it
    sums: list[torch.Tensor] = field(default_factory=list)  # for A, for G, and the numbers that divide them
    factors: list[torch.Tensor] = field(default_factory=list)  # A and G
    decomposition: list[torch.Tensor] = field(default_factory=list)  # of each; only on the ranks that hold it
    is_decomposed: bool = False

    @property
    def sides(self) -> tuple[int, int]:
        return self.module.weight[0].numel() + self._has_bias, len(self.module.weight)

    @property
    def _has_bias(self) -> bool:
        return self.module.bias is not None and self.module.bias.requires_grad

    def add_inputs(self, inputs: torch.Tensor, patch_share: float, update: int) -> None:
        for rows in self._input_rows(inputs, patch_share, update):
            rows = nn.functional.pad(rows.float(), (0, self._has_bias), value=1.0)
            self.sums[0].addmm_(rows.T, rows)
            self.sums[2][0] += len(rows)

    def add_output_gradients(self, gradients: torch.Tensor, scale: torch.Tensor) -> None:
        """`scale` times the batch's mean loss gave `gradients`. G is of each sample's own, so any batch size agrees."""
        samples = len(gradients) if gradients.ndim > 1 else 1
        rows = gradients.movedim(1, -1) if isinstance(self.module, nn.Conv2d) else gradients
        rows = rows.reshape(-1, rows.shape[-1]).float() * (samples / scale)
        self.sums[1].addmm_(rows.T, rows)
        self.sums[2][1] += samples

    def gradient(self) -> torch.Tensor | None:
        """As a matrix, with the bias's in the last column."""
        weight, bias = self.module.weight.grad, self.module.bias.grad if self.module.bias is not None else None
        if weight is None:
            return None
        return (weight.flatten(1) if bias is None else torch.cat([weight.flatten(1), bias[:, None]], dim=1)).float()

    def set_gradient(self, matrix: torch.Tensor) -> None:
        weight = self.module.weight
        pieces = matrix.split(weight[0].numel(), dim=1)
        for parameter, piece in zip((weight, self.module.bias), pieces, strict=False):
            assert parameter is not None and parameter.grad is not None
            parameter.grad.copy_(piece.reshape(parameter.shape))

    def _input_rows(self, inputs: torch.Tensor, patch_share: float, update: int) -> Iterator[torch.Tensor]:
        module = self.module
        if isinstance(module, nn.Linear):
            yield inputs.reshape(-1, module.in_features)
            return
        mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
        patches = nn.functional.pad(inputs, module._reversed_padding_repeated_twice, mode)
        for axis, kernel, stride, dilation in zip(
            (2, 3), module.kernel_size, module.stride, module.dilation, strict=True
        ):
            patches = patches.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        patches = patches.movedim(1, 3)
        if patch_share < 1:
            height, width = patches.shape[1:3]
            places = _sampled_places(height * width, patch_share, update, inputs.device)[None]
            patches = patches[:, places // width, places % width]
        for part in patches.split(max(1, _PATCH_VALUES_AT_ONCE // patches[0].numel())):
            yield part.flatten(3).flatten(0, 2)


class KFAC:
    """Preconditions the gradients of `Linear` and ungrouped `Conv2d` layers. All ranks must make the same calls.

    `skip` holds types or names of layers, with * and ?. `holder_fraction` is the share of the ranks that hold a
    layer's decomposition; the others receive its result in each step. `damping` and the two intervals may be
    changed between steps. Where the loss is not the plain mean of a batch, set `loss_weight` to its factor.
    A convolution's A comes from `patch_share` of each image's patches, since all would take longer than the step.

    `group` holds the ranks whose gradients are equal: all, this one alone (None), or one of several groups of equally
    many neighbours. `timeout` is that of the process groups that this makes.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        damping: float = 0.001,
        factor_every: int = 10,
        decompose_every: int = 100,
        stat_decay: float = 0.95,
        patch_share: float = 0.125,
        kl_clip: float = 0.001,
        use_inverse: bool = False,
        skip: Iterable[str] = (),
        holder_fraction: float = 1.0,
        grad_scaler: torch.amp.GradScaler | None = None,
        timeout: timedelta | None = None,
        group: dist.ProcessGroup | Literal["all"] | None = "all",
    ) -> None:
        self.damping, self.factor_every, self.decompose_every = damping, factor_every, decompose_every
        self.loss_weight = 1.0
        self._stat_decay, self._kl_clip, self._use_inverse = stat_decay, kl_clip, use_inverse
        self._patch_share, self._scaler = patch_share, grad_scaler
        self._steps = 0
        # These stay set until the work succeeds, since fp16 can overflow in any step.
        self._factors_are_due = self._decomposition_is_due = True
        self.layers, self.unknown_skips = _find_layers(model, list(skip))
        self._layer_of: dict[nn.Module, Layer] = {layer.module: layer for layer in self.layers}
        self._device = self.layers[0].module.weight.device
        self._share_work(dist.group.WORLD if isinstance(group, str) else group, holder_fraction, timeout)

        shapes = [shape for layer in self.layers for shape in (*((side, side) for side in layer.sides), (2,))]
        sizes = [torch.Size(shape).numel() for shape in shapes]
        self._sums = torch.zeros(sum(sizes), device=self._device)  # one buffer, for one all-reduce
        views = (piece.view(shape) for piece, shape in zip(self._sums.split(sizes), shapes, strict=True))
        self._hooks = []
        for layer in self.layers:
            layer.sums = [next(views) for _ in range(3)]
            # A copy of the model would copy a bound method, and all of this with it.
            hook = torch.compiler.disable(lambda *call: self._observe(*call))
            self._hooks.append(layer.module.register_forward_hook(hook))

    def close(self) -> None:
        """Leave the model, which may go on without this object."""
        for hook in self._hooks:
            hook.remove()

    def memory_bytes(self) -> int:
        """On this rank: the sums, the factors, and the decompositions that it holds."""
        return sum(4 * (2 + self._holds(layer)) * side**2 for layer in self.layers for side in layer.sides)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Replace the gradients, which must be averaged over the ranks and unscaled."""
        if self._factors_are_due:
            self._factors_are_due = not self._update_factors()
        if self._decomposition_is_due and any(layer.factors for layer in self.layers):
            self._decompose()
            self._decomposition_is_due = False
        self._precondition(lr)
        self._steps += 1
        self._factors_are_due |= self._steps % self.factor_every == 0
        self._decomposition_is_due |= self._steps % self.decompose_every == 0

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call this. Each gets the whole state, which loads on any number of ranks."""
        layers = {}
        for layer in self.layers:
            parts = layer.decomposition
            if layer.is_decomposed and self._holders < self._ranks:
                parts = self._from_owner(layer, parts, self._group)
                parts = parts if self._holds(layer) else [part.cpu() for part in parts]
            layers[layer.name] = {"factors": layer.factors, "decomposition": parts}
        return {"steps": self._steps, "due": (self._factors_are_due, self._decomposition_is_due), "layers": layers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, (self._factors_are_due, self._decomposition_is_due) = state["steps"], state["due"]
        for layer in self.layers:
            saved = state["layers"][layer.name]
            layer.factors = [factor.to(self._device, copy=True) for factor in saved["factors"]]
            layer.decomposition = [
                part.to(self._device, copy=True) for part in saved["decomposition"] if self._holds(layer)
            ]
            layer.is_decomposed = bool(saved["decomposition"])

    def _share_work(self, group: dist.ProcessGroup | None, holder_fraction: float, timeout: timedelta | None) -> None:
        """The ranks form a grid. The owner's row holds a layer, and each rank of that row serves its column."""
        self._rank, self._ranks = (dist.get_rank(group), dist.get_world_size(group)) if group else (0, 1)
        self._first_rank = dist.get_global_rank(group, 0) if group else 0
        divisors = [count for count in range(1, self._ranks + 1) if self._ranks % count == 0]
        self._holders = min(divisors, key=lambda count: abs(count - holder_fraction * self._ranks))
        self._group = group
        self._row: Any = group
        self._column: Any = group
        if 1 < self._holders < self._ranks:
            grids = torch.arange(dist.get_world_size()).view(-1, self._ranks // self._holders, self._holders)
            self._row, self._column = (
                dist.new_subgroups_by_enumeration(lines.flatten(0, 1).tolist(), timeout)[0]
                for lines in (grids, grids.mT)
            )
        loads = [0] * self._ranks
        for layer in sorted(self.layers, key=_cost, reverse=True):
            layer.owner = loads.index(min(loads))
            loads[layer.owner] += _cost(layer)

    def _holds(self, layer: Layer) -> bool:
        return layer.owner // self._holders == self._rank // self._holders

    def _observe(self, module: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        layer = self._layer_of.get(module)
        if not (layer and self._factors_are_due and module.training and output.requires_grad):
            return output
        without_autocast = torch.autocast(self._device.type, enabled=False)
        with without_autocast:
            layer.add_inputs(inputs[0].detach(), self._patch_share, self._steps // self.factor_every)

        def add_output_gradients(gradients: torch.Tensor) -> None:
            scale = torch.full((), self.loss_weight or 1.0, device=self._device)
            with without_autocast:
                layer.add_output_gradients(gradients.detach(), self._scaler.scale(scale) if self._scaler else scale)

        # In-place activations break a module's backward hook. A tensor's survives them, unless it is a view.
        output = output if output._base is None else output.clone()
        output.register_hook(add_output_gradients)
        return output

    def _update_factors(self) -> bool:
        """False if the step overflowed on any rank."""
        if self._ranks > 1:
            dist.all_reduce(self._sums, group=self._group)
        gradients = [layer.module.weight.grad for layer in self.layers if layer.module.weight.grad is not None]
        is_finite = bool(nn.utils.get_total_norm([self._sums, *gradients], torch.inf).isfinite())
        if is_finite:
            is_first = not any(layer.factors for layer in self.layers)
            counts = torch.stack([layer.sums[2] for layer in self.layers]).tolist()
            for layer, (rows, samples) in zip(self.layers, counts, strict=True):
                if samples:
                    new = [layer.sums[0] / rows, layer.sums[1] / samples]
                    # From the identity, so that the first steps, which have seen little, stay close to SGD's.
                    layer.factors = layer.factors or [torch.eye(side, device=self._device) for side in layer.sides]
                    torch._foreach_lerp_(layer.factors, new, 1 - self._stat_decay)
            if is_first and (unseen := [layer.name for layer in self.layers if not layer.factors]):
                log.info(f"K-FAC has no statistics of these layers, and leaves them as they are: {', '.join(unseen)}")
        self._sums.zero_()
        return is_finite

    def _decompose(self) -> None:
        layers = [layer for layer in self.layers if layer.factors]
        fresh = {layer: self._try_to_decompose(layer) for layer in layers if layer.owner == self._rank}
        failures = torch.tensor([float(fresh.get(layer) == []) for layer in layers], device=self._device)
        if self._ranks > 1:
            dist.all_reduce(failures, group=self._group)
        for layer, has_failed in zip(layers, failures.tolist(), strict=True):
            if has_failed:
                kept = "the previous one" if layer.is_decomposed else "its plain gradient"
                log.warning(f"K-FAC's decomposition of {layer.name} failed, so it keeps {kept}.")
                continue
            layer.is_decomposed = True
            if self._holds(layer):
                parts = fresh.pop(layer, [])
                layer.decomposition = self._from_owner(layer, parts, self._row) if self._holders > 1 else parts

    def _try_to_decompose(self, layer: Layer) -> list[torch.Tensor]:
        """For each factor its damped inverse, or its eigenvectors above a row of its eigenvalues."""
        parts = []
        try:
            for factor in layer.factors:
                if self._use_inverse:  # each takes the root of the damping, since the two are multiplied
                    damped = factor + self.damping**0.5 * torch.eye(len(factor), device=self._device)
                    parts.append(torch.cholesky_inverse(torch.linalg.cholesky(damped)).contiguous())
                else:
                    values, vectors = torch.linalg.eigh(factor)
                    parts.append(torch.cat([vectors, values.clamp(min=0)[None]]))
        except torch.linalg.LinAlgError:
            return []
        return parts if all(part.isfinite().all() for part in parts) else []

    def _from_owner(self, layer: Layer, parts: list[torch.Tensor], group: Any) -> list[torch.Tensor]:
        if layer.owner != self._rank:
            parts = [torch.empty(side + (not self._use_inverse), side, device=self._device) for side in layer.sides]
        for part in parts:
            dist.broadcast(part, self._first_rank + layer.owner, group)
        return parts

    def _precondition(self, lr: float) -> None:
        gradients = {layer: g for layer in self.layers if layer.is_decomposed and (g := layer.gradient()) is not None}
        if not gradients:
            return
        results = {
            layer: self._solve(layer, gradient) if self._holds(layer) else gradient.new_empty(gradient.shape)
            for layer, gradient in gradients.items()
        }
        if self._holders < self._ranks:
            works: list[Any] = []
            for layer, result in results.items():
                server = layer.owner - layer.owner % self._holders + self._rank % self._holders
                works.append(dist.broadcast(result, self._first_rank + server, self._column, async_op=True))
            for work in works:
                work.wait()
        change = lr**2 * torch.stack([(results[layer] * gradients[layer]).sum() for layer in results]).sum().abs()
        scale = torch.where(change > self._kl_clip, (self._kl_clip / change).sqrt(), 1)
        for layer, result in results.items():
            layer.set_gradient(result.mul_(scale))

    def _solve(self, layer: Layer, gradient: torch.Tensor) -> torch.Tensor:
        a, g = layer.decomposition
        if self._use_inverse:
            return g @ gradient @ a
        rotated = g[:-1].T @ gradient @ a[:-1]
        return g[:-1] @ (rotated / (g[-1, :, None] * a[-1] + self.damping)) @ a[:-1].T


def _find_layers(model: nn.Module, skip: list[str]) -> tuple[list[Layer], list[str]]:
    """And the patterns that name neither a layer nor a type of torch's. Skipping a module skips all that it holds."""
    unknown = []
    skipped: set[nn.Module] = set()
    for pattern in skip:
        found = [
            module
            for name, module in model.named_modules()
            if fnmatchcase(name, pattern) or type(module).__name__.lower() == pattern.lower()
        ]
        if not found:
            log.warning(f"K-FAC is to skip {pattern!r}, but no layer has that type or name.")
            unknown += [pattern] * (pattern.lower() not in map(str.lower, dir(nn)))
        skipped.update(inner for module in found for inner in module.modules())
    layers = [
        Layer(name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and getattr(module, "groups", 1) == 1
        if module.weight.requires_grad and module not in skipped
    ]
    if not layers:
        raise ValueError("K-FAC has no Linear or ungrouped Conv2d layer left to work on")
    return layers, unknown


def _sampled_places(places: int, share: float, update: int, device: torch.device) -> torch.Tensor:
    """One from each of equal stretches. They follow from `update` alone, so any split of a batch gives the same A."""
    count = max(1, math.ceil(share * places))
    stretches = torch.arange(count, dtype=torch.float64, device=device)
    return ((stretches + (stretches + update) * _GOLDEN_RATIO % 1) * (places / count)).long()


def _cost(layer: Layer) -> int:
    return sum(side**3 for side in layer.sides)
