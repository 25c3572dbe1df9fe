"""Opening whichever splits a data set has, for the tools that take it whole."""

import os
from collections.abc import Sequence
from pathlib import Path

from common.base.distributed import World
from common.data.image_data import Validation
from common.data.sources.archives import holds_tars
from common.data.sources.folders import find_splits, has_bare_classes
from common.data.sources.hdf5 import find_hdf5
from common.data.sources.index import class_names
from common.data.sources.shards import TarSplits
from common.data.sources.splits import Splits, open_splits


def open_present_splits(paths: Sequence[Path], validation: Validation) -> Splits:
    world, wants_val = World(), validation.is_chosen or len(paths) == 2
    if holds_tars(paths, validation):
        tars = TarSplits(paths, validation, world)
        has_val = validation.is_chosen or tars.has("val")
        return Splits(*tars.open(tars.has("train") or not has_val, has_val, None))
    train_root, val_root = find_splits(paths)
    if wants_val or find_hdf5(paths[0]):
        return open_splits(paths, validation, world)
    if validation.train_labels:  # then a flat `test/` is Kaggle's, and has no labels
        return open_splits(paths, validation, world, val=os.path.isdir(val_root) and bool(class_names(val_root)))
    if has_bare_classes(paths) and not (os.path.isdir(val_root) and class_names(val_root)):
        return open_splits([paths[0], paths[0]], validation, world, val=False)
    return open_splits(paths, validation, world, train=os.path.isdir(train_root), val=os.path.isdir(val_root))
