"""The flags for a user's own model and data: -a FILE.py:NAME and --data FILE.py:NAME."""

import argparse
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from common.base.code import import_named, takes
from common.base.errors import UserError
from common.base.seeding import seed_generators
from common.cli.parser import Parser
from common.data.image_data import ImageData, LoaderOptions
from common.data.labelled_datasets import open_datasets
from common.models.classifiers import is_own_model
from common.run.loop import Run

# They prepare or choose image files, which a Dataset does by itself.
_FOR_FILES = (
    "image_size val_resize crop_area crop_ratio exif_rotate mean std interpolation val_split val_labels train_sizes "
    "trivial_augment rand_augment random_erase dali dali_cpu mint phases train_labels label_key file_key class_order"
)


def own_data(data: Any) -> str | None:
    """The value of --data, if it points to code and not to files."""
    text = str(data[0]) if data and len(data) == 1 else ""
    is_code = text.endswith(".py") or (re.fullmatch(r"(.+\.py|[\w.]+):\w*", text) and not os.path.exists(text))
    return text if is_code else None


def named_callable(spec: str, flag: str) -> Callable[..., Any]:
    return import_named(spec, flag)[0]


def check_own_flags(parser: Parser, args: argparse.Namespace, model_name: str) -> None:
    """The modules that the flags name join the run's code."""
    named = {"--arch": model_name if is_own_model(model_name) else None, "--data": own_data(args.data)}
    if named["--arch"]:
        parser.refuse_if_given(["pretrained"], f"with {model_name}", "load weights in it, or give --init-from")
    if named["--data"]:
        if args.dataset != "imagenet":
            parser.error(f"--data {named['--data']} is a data set by itself: leave out --dataset {args.dataset}")
        in_use = [name for name in _FOR_FILES.split() if getattr(args, name, None) not in (None, False, 0, [])]
        parser.refuse_if_given(in_use, "with your own Dataset", "it reads and transforms its samples by itself")
    try:
        parser.named_modules += [import_named(spec, flag)[1].__name__ for flag, spec in named.items() if spec]
    except UserError as error:
        parser.error(str(error))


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
