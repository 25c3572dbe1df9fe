"""Validation of a classifier."""

from collections.abc import Iterable

import torch
from torch import nn

from common.distributed import World
from common.precision import Precision


def count_correct(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The numbers of top-1 and top-5 hits. With five classes or fewer, every sample is a top-5 hit."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    hits &= ~logits.isnan().any(dim=1, keepdim=True)
    return torch.stack([hits[:, 0].sum(), hits.sum()])


@torch.no_grad()
def validate(
    model: nn.Module, batches: Iterable[tuple[torch.Tensor, torch.Tensor]], world: World, precision: Precision
) -> dict[str, float]:
    """Loss and accuracy over all ranks' `batches`. Pass the bare model: ranks may have unequal shares."""
    world.copy_from_main(model.buffers())  # so that the figures are those of the model that is saved
    was_training = model.training
    model.eval()
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    count = 0
    for images, labels in batches:
        with precision.autocast():
            logits = model(images).float()
        totals[0] += nn.functional.cross_entropy(logits, labels, reduction="sum")
        totals[1:] += count_correct(logits, labels)
        count += len(labels)
    model.train(was_training)
    loss, top1, top5, samples = world.sum(torch.cat([totals, totals.new_tensor([count])])).tolist()
    return {
        "samples": int(samples),
        "loss": loss / samples,
        "top1": 100 * top1 / samples,
        "top5": 100 * top5 / samples,
    }
