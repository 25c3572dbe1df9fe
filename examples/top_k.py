"""A sync of one's own: top-k with error feedback (Stich, Cordonnier and Jaggi, 2018).

A rank sends only the largest entries of each tensor, and adds the rest to what it sends next. `TopK` does so with the
gradients of each step, and `TopKRounds` with the changes of DiLoCo's rounds. With Muon, that is MuLoCo's idea.

torchrun --nproc_per_node=2 train_imagenet.py --test --sync examples/top_k.py:TopK --sync-args share=0.05
torchrun --nproc_per_node=2 train_imagenet.py --test --sync examples/top_k.py:TopKRounds --optimizer muon
"""

import math

import torch
from torch import nn

from common.base.distributed import World
from common.sync import Sync


class SparseSync(Sync):
    """Its attributes are saved for each rank in every checkpoint, so there is no code here for resuming."""

    def __init__(self, model: nn.Module, world: World, share: float) -> None:
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share}")
        super().__init__(model, world)
        self.share = share
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.errors = {name: parameter.new_zeros(parameter.numel()) for name, parameter in self.trained.items()}

    def sparse_mean(self, tensors: dict[str, torch.Tensor]) -> None:
        """Give each tensor the mean over the ranks of its largest entries."""
        values, places, size = [], [], 0
        for name, tensor in tensors.items():
            owed = self.errors[name].add_(tensor.flatten())
            largest = owed.abs().topk(math.ceil(self.share * len(owed)), sorted=False).indices
            values.append(owed[largest])
            places.append(largest + size)
            owed.index_fill_(0, largest, 0)
            size += len(owed)

        # `all_gather` counts the bytes. Every rank adds in the same order, and so gets the same bits.
        all_values, all_places = self.all_gather(torch.cat(values)), self.all_gather(torch.cat(places).int())
        mean = values[0].new_zeros(size)
        for their_values, their_places in zip(all_values, all_places, strict=True):
            mean.index_add_(0, their_places, their_values, alpha=1 / self.world.size)
        for tensor, part in zip(tensors.values(), mean.split([t.numel() for t in tensors.values()]), strict=True):
            tensor.copy_(part.view_as(tensor))


class TopK(SparseSync):
    """All ranks use the same sparse gradient, so they keep one model."""

    def __init__(self, model: nn.Module, world: World, share: float = 0.01) -> None:
        super().__init__(model, world, share)

    def reduce_gradients(self, gradients: dict[str, torch.Tensor]) -> None:
        self.sparse_mean(gradients)


class TopKRounds(SparseSync):
    """Each rank trains alone for `steps` steps. Then the mean change is the gradient of common weights, the anchors."""

    def __init__(
        self,
        model: nn.Module,
        world: World,
        share: float = 0.1,
        steps: int = 20,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
    ) -> None:
        super().__init__(model, world, share)
        self.steps = steps
        self.anchors = {name: parameter.detach().clone() for name, parameter in self.trained.items()}
        self.outer = torch.optim.SGD(self.anchors.values(), outer_lr, outer_momentum, nesterov=outer_momentum > 0)
        self.shared_state = {"outer": self.outer}  # equal on all ranks, so it outlasts a change of their number

    @torch.no_grad()
    def after_update(self, global_step: int, lr: float) -> None:
        if (global_step + 1) % self.steps:
            return
        changes = {name: anchor - self.trained[name] for name, anchor in self.anchors.items()}
        self.sparse_mean(changes)
        for name, anchor in self.anchors.items():
            anchor.grad = changes[name]
        self.outer.step()
        self.outer.zero_grad()
        for name, anchor in self.anchors.items():
            self.trained[name].copy_(anchor)
