"""From gradients to new weights."""

from common.optim.basic import Groups, NormalizedSGD, Preconditioner, adamw, fused_sgd, parameter_groups, sgd
from common.optim.precision import Precision
from common.optim.schedules import cosine, scale_to_batch, set_lr, step_decay, warmup_fraction

# fmt: off
__all__ = [
    "Groups", "NormalizedSGD", "Precision", "Preconditioner", "adamw", "cosine", "fused_sgd", "parameter_groups",
    "scale_to_batch", "set_lr", "sgd", "step_decay", "warmup_fraction",
]
# fmt: on
