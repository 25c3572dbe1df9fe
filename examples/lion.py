"""An optimizer of one's own: Lion (Chen et al., 2023), which moves every weight by the same amount.

torchrun --nproc_per_node=2 train_imagenet.py --test --optimizer examples/lion.py:Lion --optimizer-args betas=0.9,0.95
"""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    """Its steps are longer than AdamW's, so it wants a rate 3 to 10 times lower, and a decay as much higher."""

    def __init__(
        self, groups: Any, lr: float = 1e-4, weight_decay: float = 0.0, betas: tuple[float, float] = (0.9, 0.99)
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to under 1, not {betas}")
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "betas": betas})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]  # the schedule sets the rate before each step
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]  # which every checkpoint holds
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                direction = state["momentum"].lerp(parameter.grad, 1 - beta1).sign_()
                parameter.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
                state["momentum"].lerp_(parameter.grad, 1 - beta2)
