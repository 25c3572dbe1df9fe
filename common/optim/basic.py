"""torch's fused SGD, safe under loss scaling, SGD with normalised gradients, and a model's moving average."""

from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.base.layers import copy_model

Groups = list[dict[str, Any]]
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


class Preconditioner(Protocol):
    """What a step needs of K-FAC, which only the runs that use it import."""

    loss_weight: float
    damping: float
    decompose_every: int

    def step(self, lr: float) -> None: ...

    def close(self) -> None: ...

    def memory_bytes(self) -> int: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def parameter_groups(model: nn.Module, *, decay_1d: bool = True, decay_norms: bool = True) -> Groups:
    """Without `decay_1d`, biases and norms get no weight decay. Without `decay_norms`, only norms get none."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if decay_1d and decay_norms:
        return [{"params": parameters}]
    in_norms = {parameter for layer in model.modules() if isinstance(layer, _NORMS) for parameter in layer.parameters()}
    spared = in_norms if decay_1d else {parameter for parameter in parameters if parameter.ndim <= 1}
    return [
        {"params": [parameter for parameter in parameters if parameter not in spared]},
        {"params": [parameter for parameter in parameters if parameter in spared], "weight_decay": 0.0},
    ]


def fused_sgd(
    groups: Groups, lr: float, momentum: float, weight_decay: float, *, nesterov: bool = False
) -> torch.optim.SGD:
    optimizer = torch.optim.SGD(groups, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)
    if momentum:
        # The fused kernel leaves these uninitialised if fp16 skips the first step. Zeros give the same steps.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


class NormalizedSGD(torch.optim.SGD):
    """Divides the gradient, with its weight decay, by its norm over all parameters before momentum."""

    def __init__(self, groups: Groups, lr: float, momentum: float, weight_decay: float) -> None:
        # The decay has a name of its own, or SGD would add it once more.
        groups = [{**group, "decay": group.get("weight_decay", weight_decay), "weight_decay": 0.0} for group in groups]
        super().__init__(groups, lr, momentum, foreach=True)
        self.register_step_pre_hook(lambda optimizer, *_: _normalize_gradients(optimizer.param_groups))


@torch.no_grad()
def _normalize_gradients(groups: Groups) -> None:
    gradients = []
    for group in groups:
        if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
            gradients += [parameter.grad for parameter in parameters]
            torch._foreach_add_(gradients[-len(parameters) :], parameters, alpha=group["decay"])
    torch._foreach_div_(gradients, nn.utils.get_total_norm(gradients).clamp(min=1e-20))


class MovingAverage(AveragedModel):
    """Of parameters and floating-point buffers. Unlike torch's, an update never makes the host wait for the GPU.

    While it `warms_up`, update n has a decay of at most n / (n + 9), so the average soon forgets the first weights.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(nn.Identity(), use_buffers=True)
        self.module, self._decay, self.warms_up = copy_model(model), decay, True
        # Tables of indices and masks of -inf are no numbers to average.
        self._is_averaged = [parameter.is_floating_point() for parameter in model.parameters()]
        self._is_averaged += [
            buffer.is_floating_point() and bool(buffer.isfinite().all()) for buffer in model.buffers()
        ]

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        count = int(self.n_averaged)  # it stays on the host
        decay = min(self._decay, count / (count + 9)) if self.warms_up else self._decay
        kinds = defaultdict(list)
        for average, value, is_averaged in zip(_tensors(self.module), _tensors(model), self._is_averaged, strict=True):
            kinds[average.dtype, is_averaged].append((average, value))
        for (_, is_averaged), pairs in kinds.items():
            averages, values = map(list, zip(*pairs, strict=True))
            if is_averaged and count:
                torch._foreach_lerp_(averages, values, 1 - decay)
            else:
                torch._foreach_copy_(averages, values)
        self.n_averaged += 1


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]
