"""Which models a validation scores."""

from collections.abc import Callable

from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.sync.all_reduce import Sync


def score_models(
    score: Callable[[nn.Module], dict[str, float]],
    model: nn.Module,
    sync: Sync | None = None,
    ema: AveragedModel | None = None,
) -> dict[str, float]:
    """The metrics of the model that would be saved, of the sync, and of the moving average as `ema_…`."""
    average = ema.module if ema else None
    if sync and not sync.is_replicated:
        from common.sync.all_reduce import copy_with, mean_over_ranks

        model = copy_with(model, sync.average())
        average = copy_with(ema.module, mean_over_ranks(ema.module.state_dict())) if ema else None
    metrics = score(model)
    if average is not None:
        metrics |= {f"ema_{name}": value for name, value in score(average).items() if name != "samples"}
    return metrics | (sync.metrics() if sync else {})
