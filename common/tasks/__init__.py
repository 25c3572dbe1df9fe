"""What differs between images, text and speech: the data, the model, the loss and the figures."""

from common.tasks.task import score_models, validate_models

__all__ = ["score_models", "validate_models"]
