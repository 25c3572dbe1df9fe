"""Imported once by the process from which `Job` forks its ranks, so that no rank pays for any of this."""

import gc
import importlib.metadata
import pkgutil
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import torch
from PIL import Image

import common
from common.base.errors import UserError
from common.data.pipeline.crops import Augmentation, Preprocessing
from common.data.pipeline.dali import define_pipeline

# What torch imports only on first use, and optional packages.
_OTHERS = (
    *("torch._inductor.compile_fx", "torch.distributed.run", "torch.utils.serialization", "numpy.ma"),
    *("timm", "pytest", "hypothesis"),
)

for module in pkgutil.walk_packages(common.__path__, "common."):
    if not module.name.startswith("common.tools."):  # those are run as `__main__`
        import_module(module.name)
if not torch.cuda.device_count():  # any of this might start CUDA, which a fork could then not use
    for name in _OTHERS:
        with suppress(ImportError):
            import_module(name)
    # DALI takes seconds to translate TrivialAugment's branches, and remembers the result.
    with suppress(UserError), warnings.catch_warnings(record=True):
        options: dict[str, Any] = {"device_id": None, "on_gpu": False, "channels_last": False}
        define_pipeline(Preprocessing(), 1, 1, augmentation=Augmentation(trivial_augment=True), **options)
Image.preinit()
# torch reads the entry points of all installed packages several times for each process group.
importlib.metadata.entry_points = cache(importlib.metadata.entry_points)  # type: ignore[assignment]
importlib.metadata.entry_points(group="torch.distributed.backends")
gc.freeze()  # a collection would walk all that is imported, and so copy its pages into every rank
