"""How the ranks agree on a model."""

from common.base.distributed import data_parallel
from common.sync.base import Sync

__all__ = ["Sync", "data_parallel"]
