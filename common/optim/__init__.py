"""From gradients to new weights."""

from common.optim.basic import Preconditioner
from common.optim.precision import Precision
from common.optim.schedules import cosine, set_lr, step_decay, warmup_fraction

__all__ = ["Precision", "Preconditioner", "cosine", "set_lr", "step_decay", "warmup_fraction"]
