"""The flags that say where labels come from, if not from class folders."""

import argparse
from pathlib import Path

from common.cli.parser import Parser, path
from common.data.image_data import Validation


def add_source_flags(parser: Parser) -> None:
    add = parser.group("labels from a table or from WebDataset shards").add_argument
    add("--train-labels", type=path, metavar="FILE", help="rows of file and class that list the training images")
    add("--label-key", metavar="KEY", help="that table's column of classes, or the label's field in a shard's JSON")


def label_sources(args: argparse.Namespace) -> Validation:
    """A script need not have these flags."""
    table: Path | None = vars(args).get("train_labels")
    key: str | None = vars(args).get("label_key")
    return Validation(args.val_labels, args.val_split, args.split_seed, train_labels=table, label_key=key)
