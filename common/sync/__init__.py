"""How the ranks agree on a model."""

from common.base.distributed import data_parallel
from common.sync.all_reduce import AllReduce
from common.sync.protocol import Sync

# fmt: off
__all__ = [
    "AllReduce", "Sync", "data_parallel",
]
# fmt: on
