"""The old names of modules that have moved. Importing one gives the very module that has the new name."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "common.accuracy": "common.run.accuracy",
    "common.checkpoint.keeper": "common.run.autosave",
    "common.checkpoint.signals": "common.base.signals",
    "common.console": "common.base.console",
    "common.data.audio": "common.data.sources.audio",
    "common.data.augment": "common.data.pipeline.augment",
    "common.data.bad_files": "common.data.pipeline.bad_files",
    "common.data.cache": "common.data.sources.cache",
    "common.data.crops": "common.data.pipeline.crops",
    "common.data.dali": "common.data.pipeline.dali",
    "common.data.encoded": "common.data.sources.encoded",
    "common.data.feeder": "common.data.pipeline.feeder",
    "common.data.folders": "common.data.sources.folders",
    "common.data.hdf5": "common.data.sources.hdf5",
    "common.data.index": "common.data.sources.index",
    "common.data.labels_file": "common.data.sources.labels_file",
    "common.data.manifests": "common.data.sources.manifests",
    "common.data.native": "common.data.pipeline.native",
    "common.data.rows": "common.base.rows",
    "common.data.small_files": "common.data.sources.small_files",
    "common.data.splits": "common.data.sources.splits",
    "common.data.stages": "common.data.pipeline.stages",
    "common.data.synthetic": "common.data.sources.synthetic",
    "common.data.synthetic_sets": "common.data.sources.synthetic_sets",
    "common.distributed": "common.base.distributed",
    "common.errors": "common.base.errors",
    "common.files": "common.base.files",
    "common.launchers": "common.base.launchers",
    "common.meters": "common.run.train_meter",
    "common.methods.exchange": "common.sync.exchange",
    "common.methods.gossip": "common.sync.gossip",
    "common.methods.gossip_csv": "common.run.gossip_csv",
    "common.methods.kfac": "common.optim.kfac",
    "common.methods.lowrank": "common.models.lowrank",
    "common.methods.lowrank_models": "common.models.lowrank_models",
    "common.methods.mlbfgs": "common.optim.mlbfgs",
    "common.methods.second_order": "common.cli.optimizers",
    "common.methods.topologies": "common.sync.topologies",
    "common.metrics": "common.run.metrics_file",
    "common.parser": "common.cli.parser",
    "common.phases": "common.cli.phases",
    "common.precision": "common.optim.precision",
    "common.progress": "common.run.progress",
    "common.runfolder": "common.run.runfolder",
    "common.runlog": "common.run.runlog",
    "common.schedules": "common.optim.schedules",
    "common.seeding": "common.base.seeding",
    "common.selftest": "common.cli.selftest",
    "common.settings": "common.run.settings",
    "common.spawn": "common.cli.spawn",
    "common.startup": "common.run.startup",
    "common.tasks.from_flags": "common.cli.tasks",
    "common.watchdog": "common.base.watchdog",
    "common.weights": "common.checkpoint.weights",
}
_FORMER_FOLDERS = ("common.methods",)


class MovedModules:
    """A finder and loader for `sys.meta_path`."""

    def __init__(self, moved: dict[str, str]) -> None:
        self._moved = moved

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._moved or name in _FORMER_FOLDERS:
            return ModuleSpec(name, self, is_package=name in _FORMER_FOLDERS)  # type: ignore[arg-type]
        return None

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self._moved:  # an import returns whatever it finds here afterwards
            sys.modules[module.__name__] = import_module(self._moved[module.__name__])
