"""Validation: a classifier's loss and accuracy, or the means of a script's own metrics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.data.loader import Batch, Loader
from common.optim.precision import Precision
from common.run.loop import Run


def find_hits(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """For each sample, whether it is a top-1 and a top-5 hit. With five classes or fewer, all are top-5 hits."""
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    hits &= ~logits.isnan().any(dim=1, keepdim=True)
    return torch.stack([hits[:, 0], hits.any(dim=1)], dim=1)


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
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    outcomes = []  # a label and its top-1 hit for each sample, which stay on the device until the end
    with evaluating(model, world):
        for images, labels in batches:
            with precision.autocast():
                logits = model(images).float()
            totals[0] += nn.functional.cross_entropy(logits, labels, reduction="sum")
            hits = find_hits(logits, labels)
            totals[1] += hits[:, 1].sum()
            outcomes.append(torch.stack([labels, hits[:, 0].to(labels.dtype)], dim=1))
    loss, top5 = world.sum(totals).tolist()
    own = Counter(map(tuple, torch.cat(outcomes).tolist() if outcomes else []))
    counts = sum(world.gather(own), Counter())
    sizes = {label: counts[label, 0] + counts[label, 1] for label, _ in counts}
    if not (samples := sum(sizes.values())):
        raise UserError("No validation image can be read. Check them with `python -m common.tools.check_data DIR`.")
    return {
        "samples": samples,
        "loss": loss / samples,
        "top1": 100 * sum(counts[label, 1] for label in sizes) / samples,
        "top5": 100 * top5 / samples,
        "mean_class_top1": fmean(100 * counts[label, 1] / size for label, size in sizes.items()),
        **({"smallest_class": min(sizes.values())} if len({*sizes.values()}) > 1 else {}),
    }


def mean_metrics(
    run: Run, model: nn.Module, loader: Loader, measure: Callable[[Any], Mapping[str, torch.Tensor]]
) -> dict[str, float]:
    """Means over the whole set, on every rank. `measure(batch)` gives a value for each sample, under each name.

    `model` is the bare one that `measure` calls. Meanwhile it is in evaluation mode, with the weights that are saved.
    """
    saved = run.saved_model(model)
    totals: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0])
    with evaluating(model, run.world if saved is model else World()):  # ranks that differ keep their own buffers
        for batch in run.stoppable(loader):
            with _weights_of(saved, model):  # for each batch, since a stop between two saves the rank's own
                measured = measure(batch)
            for name, values in measured.items():
                if not (isinstance(values, torch.Tensor) and values.ndim):
                    raise UserError(
                        f"The metric {name} is one number for the batch, and a mean of those would be wrong. "
                        "Return a tensor with a value for each sample, as reduction='none' does."
                    )
                totals[name][0] += values.sum(dtype=torch.float64)
                totals[name][1] += values.numel()
    ranks = run.world.gather({name: (float(total), count) for name, (total, count) in totals.items()})
    parts = {name: [own[name] for own in ranks if name in own] for own in ranks for name in own}
    return {name: sum(t for t, _ in pairs) / (sum(n for _, n in pairs) or torch.nan) for name, pairs in parts.items()}


@contextmanager
def _weights_of(source: nn.Module, model: nn.Module) -> Iterator[None]:
    pairs = list(zip([*model.parameters(), *model.buffers()], [*source.parameters(), *source.buffers()], strict=True))

    def swap() -> None:
        for own, other in pairs if source is not model else ():
            own.data, other.data = other.data, own.data

    swap()
    try:
        yield
    finally:
        swap()
