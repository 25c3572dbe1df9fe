"""Reading and writing a model's weights alone."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.base.errors import UserError, first_few
from common.base.files import durable_file
from common.checkpoint.format import has_trailer, read_checkpoint

log = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]
_CONTAINER_KEYS = ("state_dict", "state", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")
_MAX_SAFETENSORS_HEADER = 100_000_000
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
}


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
    while isinstance(content, dict):
        inner = [content[key] for key in _CONTAINER_KEYS if isinstance(content.get(key), dict)]
        if not inner:
            break
        content = inner[0]
    if not isinstance(content, dict) or not any(isinstance(value, torch.Tensor) for value in content.values()):
        raise UserError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), FILE).")
    return {_unwrapped(str(name)): value for name, value in content.items() if isinstance(value, torch.Tensor)}


def head_of(model: nn.Module) -> str:
    """The name of the layer that gives the logits."""
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]


def load_weights(model: nn.Module, weights: Weights, source: object) -> None:
    """Copy `weights` into `model`. Only the head may have another size; it then stays as initialised."""
    own = model.state_dict()
    head = {f"{head_of(model)}.weight", f"{head_of(model)}.bias"}
    resized = {name for name in own if name in weights and weights[name].shape != own[name].shape}
    problems = {
        "missing": [name for name in own if name not in weights and not name.endswith("num_batches_tracked")],
        "unknown": [name for name in weights if name not in own and not name.startswith(_AUXILIARY_HEADS)],
        "of another shape": sorted(resized - head),
    }
    if any(problems.values()):
        details = "; ".join(f"{kind}: {first_few(names, 3)}" for kind, names in problems.items() if names)
        raise UserError(f"{source} holds the weights of another model ({details}). Name that model instead.")
    if resized:
        log.warning(f"The head ({head_of(model)}) has another size in {source}, so it is initialised afresh.")
    own.update({name: weights[name] for name in own if name in weights and name not in resized})
    model.load_state_dict(own)
    log.info(f"Loaded the weights of {source}.")


def _unwrapped(name: str) -> str:
    while name.startswith(_WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name.replace("features.module.", "features.")  # DataParallel around AlexNet's or VGG's features


def _read_foreign(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # many scripts save their flags
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(
            f"Cannot read weights from {path} ({type(error).__name__}): it is damaged, or holds Python objects, "
            "which are never unpickled. Save the weights with torch.save(model.state_dict(), FILE)."
        ) from error


def _read_safetensors(path: Path) -> Weights:
    content = memoryview(bytearray(path.read_bytes()))
    header_size = int.from_bytes(content[:8], "little")
    if header_size > _MAX_SAFETENSORS_HEADER:
        raise ValueError("not a safetensors header")
    header, data = json.loads(bytes(content[8 : 8 + header_size])), content[8 + header_size :]
    header.pop("__metadata__", None)
    return {
        name: torch.frombuffer(data[slice(*entry["data_offsets"])], dtype=_SAFETENSORS_DTYPES[entry["dtype"]])
        .reshape(entry["shape"])
        .clone()
        for name, entry in header.items()
    }
