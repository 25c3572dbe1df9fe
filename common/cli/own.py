"""The flags for a user's own model and data, and for fine-tuning."""

import argparse
import os
import re
from collections.abc import Callable
from typing import Any

from common.base.errors import UserError
from common.cli.parser import Parser, positive_float
from common.models.classifiers import is_own_model

# They prepare or choose image files, which a Dataset does by itself.
_FOR_FILES = (
    "image_size val_resize crop_area crop_ratio exif_rotate mean std interpolation val_split val_labels train_sizes "
    "trivial_augment rand_augment random_erase dali dali_cpu mint phases train_labels label_key file_key class_order"
)


# fmt: off
def add_finetuning_flags(parser: Parser) -> None:
    add = parser.group("fine-tuning; a pattern names modules or parameters, with * and ?", rare=True).add_argument
    add("--freeze", nargs="+", metavar="PATTERN",
        help="do not train these modules, nor update their BatchNorm statistics")
    add("--backbone-lr-factor", type=positive_float, metavar="F", help="all but the head learn at F times the rate")
    add("--head", nargs="+", metavar="PATTERN", help="modules that learn at the full rate (default: the last layer)")
# fmt: on


def own_data(data: Any) -> str | None:
    """The value of --data, if it points to code and not to files."""
    text = str(data[0]) if data and len(data) == 1 else ""
    is_code = text.endswith(".py") or (re.fullmatch(r"(.+\.py|[\w.]+):\w*", text) and not os.path.exists(text))
    return text if is_code else None


def named_callable(spec: str, flag: str) -> Callable[..., Any]:
    from common.base.code import import_named

    return import_named(spec, flag)[0]


def check_own_flags(parser: Parser, args: argparse.Namespace, model_name: str) -> tuple[str, ...]:
    """Returns the names of the modules that the flags name, which are part of the run's code."""
    if args.head and not args.backbone_lr_factor:
        parser.error("--head needs --backbone-lr-factor, such as 0.1")
    named = {"--arch": model_name if is_own_model(model_name) else None, "--data": own_data(args.data)}
    if named["--arch"]:
        parser.refuse_if_given(["pretrained"], f"with {model_name}", "load weights in it, or give --init-from")
    if named["--data"]:
        if args.dataset != "imagenet":
            parser.error(f"--data {named['--data']} is a data set by itself: leave out --dataset {args.dataset}")
        in_use = [name for name in _FOR_FILES.split() if getattr(args, name, None) not in (None, False, 0, [])]
        parser.refuse_if_given(in_use, "with your own Dataset", "it reads and transforms its samples by itself")
    if not any(named.values()):
        return ()
    from common.base.code import import_named

    try:
        return tuple(import_named(spec, flag)[1].__name__ for flag, spec in named.items() if spec)
    except UserError as error:
        parser.error(str(error))
