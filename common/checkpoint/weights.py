"""Files of a model's weights alone: ours, and those of other programs."""

import hashlib
import logging
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import models

from common.base.errors import UserError, first_few, importing
from common.base.files import durable_file, pieces_of
from common.base.layers import heads_of
from common.checkpoint.store import has_trailer, read_checkpoint

log = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]
_CONTAINER_KEYS = ("state_dict", "state", "model", "model_state_dict", "model_state", "net", "module")
_RENAMED = {
    r"^(module\.|_orig_mod\.)+": "",  # DDP, AveragedModel and torch.compile
    r"features\.module\.": "features.",  # DataParallel around AlexNet's or VGG's features
    # torchvision renames these as it loads its own files of DenseNet and ViT.
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"(encoder_layer_\d+\.mlp)\.linear_1\.": r"\1.0.",
    r"(encoder_layer_\d+\.mlp)\.linear_2\.": r"\1.3.",
}
# torch can list the classes only in files of version 1.6 or later. These are the usual ones in older files.
_LEGACY_CLASSES = ["argparse.Namespace", "numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"]
_AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")


def save_weights(path: Path, state: dict[str, Any]) -> None:
    """Write a state_dict that plain torch loads on any machine."""
    for name, value in state.items():  # in place, to keep the metadata that some models read on loading
        if isinstance(value, torch.Tensor):
            state[name] = value.detach().cpu().contiguous()
    with durable_file(path) as file:
        torch.save(state, file)


def read_weights(path: Path) -> Weights:
    """The weights in a state_dict, a safetensors file, or a checkpoint of ours or of another script."""
    if path.is_dir():
        path = path / "weights.pt"
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give --init-from a file of weights.")
    content = read_checkpoint(path) if has_trailer(path) else _read_foreign(path)
    if not _holds_tensors(content):
        raise UserError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), FILE).")
    while inner := [key for key in content if _holds_tensors(content[key]) and not str(key).endswith("_extra_state")]:
        keys = [key for key in _CONTAINER_KEYS if key in inner][:1] or inner
        if len(keys) > 1:
            raise UserError(
                f"{path} holds several sets of weights ({first_few(keys)}). "
                f"Save the one that you mean, as with torch.save(checkpoint[{keys[0]!r}], FILE)."
            )
        content = content[keys[0]]
    return {
        _renamed(str(name)): value
        for name, value in content.items()
        if isinstance(value, torch.Tensor) and name != "n_averaged"  # AveragedModel's counter
    }


def load_weights(model: nn.Module, weights: Weights, source: object, *, require_head: bool = False) -> None:
    """Copy `weights` into `model`. A head that is missing or differs stays as initialised, unless it is required."""
    own = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    heads = tuple(f"{name}." for name in heads_of(model))
    head, head_name = [name for name in own if name.startswith(heads)], " and ".join(name[:-1] for name in heads)
    body = [name for name in own if name not in head and not name.endswith("num_batches_tracked")]
    weights = _without_prefix(weights, body, source)
    resized = [name for name in own if name in weights and weights[name].shape != own[name].shape]
    problems = {
        "missing": [name for name in body if name not in weights],
        "unknown": [name for name in weights if name not in own and not name.startswith((*_AUXILIARY_HEADS, *heads))],
        "of another shape": sorted(set(resized) - set(head)),
    }
    if any(problems.values()):
        details = "; ".join(f"{kind}: {first_few(names, 3)}" for kind, names in problems.items() if names)
        is_low_rank = any(name.endswith(".u.weight") for name in problems["unknown"])
        fix = (
            "They are of low rank: give their --factorize, for images in train_lowrank.py"
            if is_low_rank
            else "Name that model instead"
            if problems["missing"] or problems["unknown"]
            else "Name that model instead, or give the --image-size or the other sizes that it was trained at"
        )
        raise UserError(f"{source} holds the weights of another model ({details}). {fix}.")
    their_head = [name for name in weights if name.startswith(heads)]
    if resized or set(their_head) != set(head):
        problem = f"The head ({head_name}) {'has another size' if their_head else 'is missing'} in {source}"
        if resized:
            problem += f" ({list(weights[resized[0]].shape)}, where the model has {list(own[resized[0]].shape)})"
        if require_head:
            raise UserError(
                f"{problem}, and a random one would score by chance. "
                "Give weights that were trained on these classes, or fine-tune these first."
            )
        log.warning(f"{problem}, so it is initialised afresh.")
        weights = {name: value for name, value in weights.items() if name not in their_head}
    state = model.state_dict()
    state.update({name: weights[name] for name in own if name in weights})
    model.load_state_dict(state)
    log.info(f"Loaded the weights of {source}.")


def _holds_tensors(content: Any) -> bool:
    """Under names, at any depth. An optimizer's are under numbers."""
    return isinstance(content, dict) and any(
        isinstance(key, str) and (isinstance(value, torch.Tensor) or _holds_tensors(value))
        for key, value in content.items()
    )


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _without_prefix(weights: Weights, wanted: list[str], source: object) -> Weights:
    """If the model was saved as an attribute of another module, as in Lightning, its part of that module's weights."""
    if all(name in weights for name in wanted):
        return weights
    candidates = (name.removesuffix(wanted[0]) for name in weights if name.endswith(f".{wanted[0]}"))
    prefixes = [prefix for prefix in candidates if all(prefix + name in weights for name in wanted)]
    if not prefixes:
        return weights
    if len(prefixes) > 1 and "model." not in prefixes:
        raise UserError(
            f"{source} holds the model several times (under {first_few(map(repr, prefixes))}). "
            "Save only the one that you mean."
        )
    prefix = "model." if "model." in prefixes else prefixes[0]
    if others := [name for name in weights if not name.startswith(prefix)]:
        log.warning(f"Only the weights under {prefix!r} in {source} are used, and not {first_few(others, 3)}.")
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


class _Placeholder:
    """What torch's unpickler calls in place of a class or function that it does not know. It keeps no argument."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()  # the one type on which that unpickler sets both items and attributes


class _NumpyPlaceholder:
    """numpy's objects have a tuple as their state, which an OrderedDict cannot take."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _read_foreign(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return _read_safetensors(path)
    try:
        # Scripts save flags, scores and paths beside the weights. None of their classes is imported or called.
        is_zip = zipfile.is_zipfile(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _LEGACY_CLASSES
        with torch.serialization.safe_globals(
            [(_NumpyPlaceholder if name.startswith("numpy.") else _Placeholder, name) for name in names]
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(
            f"Cannot read weights from {path} ({type(error).__name__}): it is damaged, or holds Python objects, "
            "which are never unpickled. Save the weights with torch.save(model.state_dict(), FILE)."
        ) from error


def _read_safetensors(path: Path) -> Weights:
    with importing("safetensors", path):
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"Cannot read weights from {path} ({error}): it is damaged. Copy or download it again."
        ) from error


def published_version(path: Path, model_name: str) -> models.WeightsEnum | None:
    """Which of torchvision's weights for that model the file is, by its name or else its checksum.

    The tensors alone do not say how they were trained. The version has their preprocessing, as `transforms()`,
    and any version of Inception v3 or GoogLeNet needs `transform_input`.
    """
    if model_name not in models.list_models(models) or not path.is_file():
        return None
    versions = {version.url.rpartition("/")[2]: version for version in models.get_model_weights(model_name)}
    if path.name in versions:
        return versions[path.name]
    checksum = hashlib.sha256()
    for piece in pieces_of(path):
        checksum.update(piece)
    for name, version in versions.items():
        if (start := re.search(r"-([0-9a-f]{8,})\.pth$", name)) and checksum.hexdigest().startswith(start[1]):
            return version
    return None
