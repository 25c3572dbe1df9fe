"""How the ranks agree on a model."""

from common.base.distributed import data_parallel
from common.sync.all_reduce import Sync

__all__ = ["Sync", "data_parallel"]
