"""What differs between images, text and speech: the data, the model, the loss and the figures."""

from common.tasks import selftest
from common.tasks.task import Task
from common.tasks.validation import score_models

__all__ = ["Task", "score_models", "selftest"]
