"""Which models a validation scores."""

from collections.abc import Callable

from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.sync.averaging import copy_with, mean_over_ranks
from common.sync.protocol import Sync


def score_models(
    score: Callable[[nn.Module], dict[str, float]],
    model: nn.Module,
    sync: Sync | None = None,
    ema: AveragedModel | None = None,
) -> dict[str, float]:
    """The metrics of the model that would be saved, of the sync, and of the moving average as `ema_…`."""
    differs = sync is not None and not sync.is_replicated
    metrics = score(copy_with(model, sync.average()) if sync and differs else model)
    if ema:
        average = copy_with(ema.module, mean_over_ranks(ema.module.state_dict())) if differs else ema.module
        metrics |= {f"ema_{name}": value for name, value in score(average).items() if name != "samples"}
    return metrics | (sync.metrics() if sync else {})
