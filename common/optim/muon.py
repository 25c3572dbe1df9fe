"""Muon (Jordan et al., 2024) for the hidden weights, convolutions too, and AdamW for all other parameters.

    optimizer = Muon(split_for_muon(model), lr=0.001, weight_decay=0.05)

It is one optimizer, so loss scaling, clipping and checkpoints need nothing more. This file needs only torch.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

Group = dict[str, Any]
_QUINTIC = (3.4445, -4.7750, 2.0315)
_STACK_ELEMENTS = 2**25  # bounds the memory that the iterations take
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def orthogonalised(matrix: torch.Tensor, iterations: int = 5) -> torch.Tensor:
    """A copy with its singular values pushed to about 1 by Newton-Schulz iterations. It takes a stack of them too."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalised(matrix.mT, iterations).mT
    x, (a, b, c) = matrix.reshape(-1, *matrix.shape[-2:]), _QUINTIC
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.reshape(matrix.shape)


def split_for_muon(model: nn.Module, groups: Iterable[Group] | None = None, heads: Iterable[str] = ()) -> list[Group]:
    """Each group in two, by its key `muon`: False for the first layer, the last, further `heads` and embeddings."""
    outer = [*map(model.get_submodule, heads)]
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.Embedding, *_CONVOLUTIONS))]
    hidden: list[nn.Module] = [
        layer
        for layer in layers[1:-1]
        if layer not in outer and not isinstance(layer, nn.Embedding) and getattr(layer, "groups", 1) == 1
    ]
    hidden += [layer for layer in model.modules() if isinstance(layer, nn.RNNBase | nn.MultiheadAttention)]
    matrices = {p for layer in hidden for name, p in layer.named_parameters(recurse=False) if "weight" in name}
    matrices -= {p for layer in layers if layer not in hidden for p in layer.parameters()}  # tied to those
    parts = (
        {**group, "params": [p for p in group["params"] if (p in matrices and p.ndim > 1) == is_muon], "muon": is_muon}
        for group in groups or [{"params": [p for p in model.parameters() if p.requires_grad]}]
        for is_muon in (True, False)
    )
    return [part for part in parts if part["params"]]


class Muon(torch.optim.Optimizer):
    """`like_adamw` scales an update to the size of AdamW's, so that one rate and one decay serve all parameters.

    `momentum` is that of the hidden weights. `betas` and `eps` are AdamW's. The iterations are in bf16 on CUDA,
    and with `bf16` on the CPU too.
    """

    def __init__(
        self,
        groups: Iterable[Group],
        lr: float = 0.001,
        weight_decay: float = 0.0,
        *,
        momentum: float = 0.95,
        iterations: int = 5,
        like_adamw: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        bf16: bool = False,
    ) -> None:
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "iterations": iterations}
        defaults |= {"like_adamw": like_adamw, "betas": betas, "eps": eps, "bf16": bf16}
        # By `fused`, torch restores AdamW's step counts to the parameters' device.
        super().__init__(groups, defaults | {"fused": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                (self.step_matrices if group["muon"] else self.step_others)(group, parameters)

    def step_matrices(self, group: Group, parameters: list[Any]) -> None:
        lr, momentum = group["lr"], group["momentum"]
        for alike in _stacks(parameters):
            gradients, buffers = [p.grad for p in alike], self.buffers(alike, "momentum_buffer")
            torch._foreach_lerp_(buffers, gradients, 1 - momentum)
            stack = torch.stack(torch._foreach_lerp(gradients, buffers, momentum)).flatten(2)
            in_bf16 = stack.is_cuda or self.defaults["bf16"]
            updates = orthogonalised(stack.bfloat16() if in_bf16 else stack, group["iterations"])
            updates = updates.to(stack.dtype, memory_format=torch.contiguous_format).reshape(-1, *alike[0].shape)
            factor = 0.2 * max(stack.shape[1:]) ** 0.5 if group["like_adamw"] else 1
            torch._foreach_mul_(alike, 1 - lr * group["weight_decay"])
            torch._foreach_add_(alike, updates.unbind(), alpha=-lr * factor)

    def step_others(self, group: Group, parameters: list[Any]) -> None:
        moments = [self.buffers(parameters, name) for name in ("exp_avg", "exp_avg_sq")]
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                self.state[parameter]["step"] = torch.zeros((), device=parameter.device)
        steps, gradients = [self.state[p]["step"] for p in parameters], [p.grad for p in parameters]
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(parameters, gradients, moments[0], moments[1], [], steps, **options)

    def buffers(self, parameters: list[Any], name: str) -> list[torch.Tensor]:
        """Each parameter's state of that name, which starts at 0."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


def _stacks(parameters: list[Any]) -> Iterator[list[Any]]:
    """Those of one shape are iterated together, which takes far fewer kernels."""
    by_shape = defaultdict(list)
    for parameter in parameters:
        by_shape[parameter.shape, parameter.dtype, parameter.device].append(parameter)
    for alike in by_shape.values():
        count = max(1, _STACK_ELEMENTS // alike[0].numel())
        yield from (alike[first : first + count] for first in range(0, len(alike), count))
