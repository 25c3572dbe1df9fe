"""Block-wise mL-BFGS written the straightforward way, with the two-loop recursion: a baseline, and a check."""

from collections import deque
from collections.abc import Iterable, Sequence

import torch

Pair = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # s, y and 1 / s·y


def two_loop(pairs: Sequence[Pair], vector: torch.Tensor) -> torch.Tensor:
    """Nocedal and Wright, algorithm 7.4."""
    q, alphas = vector.clone(), []
    for s, y, rho in reversed(pairs):
        alphas.append(rho * (s @ q))
        q.addcmul_(y, alphas[-1], value=-1)
    _, y, rho = pairs[-1]
    q /= rho * (y @ y)
    for (s, y, rho), alpha in zip(pairs, reversed(alphas), strict=True):
        q.addcmul_(s, alpha - rho * (y @ q))
    return q


class TwoLoopBlock:
    def __init__(self, parameters: Iterable[torch.Tensor], history: int) -> None:
        self.parameters = list(parameters)
        self.pairs: deque[Pair] = deque(maxlen=history)
        self.means: list[torch.Tensor] = []
        self.marks: list[torch.Tensor] = []
        self.buffer = torch.zeros_like(_flat(self.parameters))


class TwoLoopSlimBlock:
    """Every parameter is in a block."""

    def __init__(self, blocks: Iterable[Iterable[torch.Tensor]], lr: float, update_freq: int, history: int) -> None:
        self.blocks = [TwoLoopBlock(parameters, history) for parameters in blocks]
        self.lr, self.update_freq, self.steps = lr, update_freq, 0
        self.momentum, self.weight_decay, self.decay, self.mmm, self.damping = 0.9, 1e-4, 0.9, 0.8, 0.2

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        directions = [self._direction(block) for block in self.blocks]
        norm = torch.stack([direction.norm() for direction in directions]).norm() if self.blocks[0].pairs else 1
        for block, direction in zip(self.blocks, directions, strict=True):
            block.buffer.mul_(self.momentum).add_(direction / norm)
            for parameter, piece in zip(
                block.parameters, block.buffer.split([p.numel() for p in block.parameters]), strict=True
            ):
                parameter.sub_(piece.view_as(parameter), alpha=self.lr)

    def _direction(self, block: TwoLoopBlock) -> torch.Tensor:
        x, g = _flat(block.parameters), _flat(p.grad for p in block.parameters if p.grad is not None)
        for mean, value in zip(block.means, (x, g), strict=False):
            mean.mul_(self.decay).add_(value)
        block.means = block.means or [x.clone(), g.clone()]
        if self.steps % self.update_freq == 0:
            if block.marks:
                s, y = (mean - mark for mean, mark in zip(block.means, block.marks, strict=True))
                if block.pairs:
                    s, y = s.lerp(block.pairs[-1][0], self.mmm), y.lerp(block.pairs[-1][1], self.mmm)
                mu = float(s @ y / (s @ s))
                phi = min(0.99 / (1 - mu) if mu < 0.01 else 0.5 / (mu - 1) if mu > 1.5 else 1, 1 - self.damping)
                y = phi * y + (1 - phi) * s
                block.pairs.append((s, y, 1 / (s @ y)))
            block.marks = [mean.clone() for mean in block.means]
            block.means[1] = g.clone()
        direction = g.add(x, alpha=self.weight_decay)
        return two_loop(block.pairs, direction) if block.pairs else direction


def _flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
