"""From gradients to new weights."""

from common.optim.basic import Groups, NormalizedSGD, adamw, fused_sgd, parameter_groups, sgd

__all__ = ["Groups", "NormalizedSGD", "adamw", "fused_sgd", "parameter_groups", "sgd"]
