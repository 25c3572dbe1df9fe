"""For `prepare` in test_combinations.py. Each rank imports them, and should not pay for choosing that file's cases."""

import shutil
from contextlib import suppress
from importlib import import_module

from common.run.loop import Run, Stopped


def leave_a_copy_in_place_of_stopping(copy, _rank):
    stop = Run._stop

    def copying(run, reason):
        with suppress(Stopped):
            stop(run, reason)
        run.world.barrier()
        run.world.from_main(lambda: shutil.copytree(run.folder.path, copy))

    Run._stop = copying


def disable(target, _rank):
    module, _, attribute = target.partition(":")
    owner, _, name = attribute.rpartition(".")
    owner = getattr(import_module(module), owner) if owner else import_module(module)
    setattr(owner, name, lambda *_, **__: {})
