"""--evaluate takes the flags that it is not given from the run whose weights it scores."""

import argparse
from pathlib import Path
from typing import Any

from common.base.errors import UserError
from common.checkpoint.store import has_trailer, list_checkpoints, read_checkpoint
from common.cli.own import own_data
from common.cli.parser import Parser
from common.models.classifiers import is_own_model
from common.run.config import config_near, config_of, located
from common.run.folder import RunFolder, find_default_folder, requested_checkpoints
from common.run.settings import is_same

_OF_ANY_SCRIPT = ("arch", "dataset", "classes", "exif_rotate", "no_exif_rotate", "image_size", "val_resize")
_OF_THE_DATA = ("val_split", "split_seed", "val_labels", "train_labels", "label_key", "file_key", "test")


def evaluated_run(parser: Parser, args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """That run's config, and the defaults that follow from it. Both are empty for weights from elsewhere."""
    try:
        config, weights = _find_run(parser, args)
    except (UserError, OSError):  # the run reports it, once its ranks have met
        return {}, {}
    if not config:
        return {}, {}
    flags = config["flags"]
    names = {*parser.defining_flags(args), "epochs"} if config["script"] == parser.script else {*_OF_ANY_SCRIPT}
    inherited = {name: flags[name] for name in names - {*_OF_THE_DATA} if name in flags}

    for name in ("arch", "data"):
        code = own_data(flags.get(name)) if name == "data" else is_own_model(flags.get(name) or "") and flags[name]
        if code and name in vars(args) and name not in parser.given:
            parser.error(f"that run used your own code, which only the command line may name: add --{name} {code}")

    its_data = [located(config, path) for path in flags.get("data") or []]
    if not args.data or is_same([*map(str, its_data)], [*map(str, args.data)]):
        inherited |= {name: flags[name] for name in _OF_THE_DATA if name in flags}
        inherited |= {"val_labels": flags.get("val_labels") and located(config, flags["val_labels"])}
        if table := flags.get("train_labels"):  # it may also be relative to the data
            inherited |= {"train_labels": located(config, table)}
        inherited |= {} if args.data else {"data": its_data or None}
    if weights:
        inherited |= {"init_from": weights, "pretrained": False}
    elif inherited.get("init_from"):
        inherited["init_from"] = Path(inherited["init_from"])
    return config, {name: value for name, value in inherited.items() if name in vars(args)}


def _find_run(parser: Parser, args: argparse.Namespace) -> tuple[dict[str, Any], Path | None]:
    """Its config, and the file of weights where no checkpoint is restored."""
    if args.resume:
        checkpoint = requested_checkpoints(args.resume)[0]
        return config_of_weights(checkpoint) if args.resume.is_file() else config_near(checkpoint), None
    path = args.output_dir or find_default_folder(parser.settings(args, vars(args).get("arch", "")))
    if path and (folder := RunFolder(path)).holds_training():
        config = folder.read_config() or {"flags": {}}
        given = {"init_from": args.init_from and str(args.init_from), "pretrained": vars(args).get("pretrained")}
        if "script" in config and all(is_same(config["flags"].get(name), given[name]) for name in given if given[name]):
            return config, None if list_checkpoints(folder.checkpoints) else folder.weights
    if args.init_from:
        return config_of_weights(args.init_from), args.init_from
    return {}, None


def config_of_weights(path: Path) -> dict[str, Any]:
    """Of the run that a folder, a file of weights or a checkpoint is from. Empty if that is none of ours."""
    file = path / "weights.pt" if path.is_dir() else path
    if not file.is_file():
        return {}
    if has_trailer(file):
        return config_of(read_checkpoint(file), file)
    config = config_near(file)
    began_with = config.get("flags", {}).get("init_from")  # a run's first weights may lie in its folder too
    is_its_own = file.name in ("weights.pt", "best.pt", "ema.pt") or not (
        began_with and is_same(str(located(config, began_with)), str(file))
    )
    return config if is_its_own else {}
