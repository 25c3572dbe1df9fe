"""Validation: the model's mode for it, and a classifier's figures."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.data.loader import Batch
from common.optim.precision import Precision


def count_correct(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The numbers of top-1 and top-5 hits. With five classes or fewer, every sample is a top-5 hit."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    hits &= ~logits.isnan().any(dim=1, keepdim=True)
    return torch.stack([hits[:, 0].sum(), hits.sum()])


@contextmanager
def evaluating(model: nn.Module, world: World) -> Iterator[None]:
    world.copy_from_main(model.buffers())  # so that the figures are those of the model that is saved
    was_training = model.training
    model.eval()
    with torch.no_grad():
        yield
    model.train(was_training)


def validate(model: nn.Module, batches: Iterable[Batch], world: World, precision: Precision) -> dict[str, float]:
    """Loss and accuracy over all ranks' `batches`. Pass the bare model: ranks may have unequal shares."""
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    count = 0
    with evaluating(model, world):
        for images, labels in batches:
            with precision.autocast():
                logits = model(images).float()
            totals[0] += nn.functional.cross_entropy(logits, labels, reduction="sum")
            totals[1:] += count_correct(logits, labels)
            count += len(labels)
    loss, top1, top5, samples = world.sum(torch.cat([totals, totals.new_tensor([count])])).tolist()
    if not samples:
        raise UserError("No validation image can be read. Check them with `python -m common.tools.check_data DIR`.")
    return {
        "samples": int(samples),
        "loss": loss / samples,
        "top1": 100 * top1 / samples,
        "top5": 100 * top5 / samples,
    }
