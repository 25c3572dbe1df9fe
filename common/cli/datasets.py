"""--data FILE.py:NAME."""

import argparse
from contextlib import AbstractContextManager

from common.base.code import takes
from common.base.errors import UserError
from common.base.seeding import seed_generators
from common.cli.own import named_callable
from common.data.image_data import ImageData, LoaderOptions
from common.data.labelled_datasets import open_datasets
from common.run.loop import Run


def open_own_data(
    args: argparse.Namespace, run: Run, spec: str, options: LoaderOptions
) -> AbstractContextManager[ImageData]:

    if not takes(build := named_callable(spec, "--data")):
        raise UserError(f"{spec} is called without arguments. Give its parameters defaults.")
    if not run.world.is_main:
        run.world.barrier()  # rank 0 goes first, since the function may download or write a cache
    # As a split's seed, so that `random_split` in it gives the same split on every rank and for every --seed.
    seed_generators(args.split_seed, run.world.device)
    pair = build()
    seed_generators(args.seed, run.world.device)
    if run.world.is_main:
        run.world.barrier()
    return open_datasets(pair, spec, args.classes, options, run.world, args.seed)
