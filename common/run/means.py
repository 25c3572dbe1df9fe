"""Validation by a script's own metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from common.base.distributed import World
from common.base.errors import UserError
from common.data.loader import Loader
from common.run.accuracy import evaluating
from common.run.loop import Run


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
