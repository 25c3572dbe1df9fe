"""Pufferfish's named models, and reading low-rank weights: a run folder's, or the original code's."""

import re
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from common.base.errors import UserError
from common.checkpoint.weights import Weights
from common.models.trained import load_model
from common.run.config import config_near


@dataclass(frozen=True)
class Architecture:
    base: str  # a name that `build_image_model` knows
    factorized: tuple[str, ...] = ()  # patterns of layer names
    batch_norm: tuple[str, ...] = ()  # those of them with a BatchNorm between the factors
    fp16: bool = False


_LAST_STAGE, _BLOCKS = ("layer4",), ("layer*.conv*",)  # shortcuts are named `downsample`
NAMED_ARCHITECTURES = {
    "baseline_resnet18": Architecture("resnet18"),
    "amp_resnet50": Architecture("resnet50", fp16=True),
    "hybrid_resnet50": Architecture("resnet50", _LAST_STAGE),
    "amp_hybrid_resnet50": Architecture("resnet50", _LAST_STAGE, fp16=True),
    "hybrid_resnet50_extra_bns": Architecture("resnet50", _LAST_STAGE, _BLOCKS),
    "hybrid_wide_resnet50_2": Architecture("wide_resnet50_2", _LAST_STAGE),
    "hybrid_resnet101": Architecture("resnet101", _LAST_STAGE),
    "hybrid_resnet152": Architecture("resnet152", _LAST_STAGE),
    "lowrank_resnet18_conv1x1": Architecture("resnet18", _BLOCKS, _BLOCKS),
    "lowrank_resnet34_conv1x1": Architecture("resnet34", _BLOCKS, _BLOCKS),
}


def load_lowrank_model(run_folder: str | Path, weights: str = "weights.pt") -> nn.Module:
    """The model that train_lowrank.py trained in `run_folder`, on the CPU and in evaluation mode."""
    if "lowrank" not in config_near(Path(run_folder, "config.json")):
        raise UserError(f"{run_folder} is not a run folder of train_lowrank.py. Give its --output-dir.")
    if not (file := Path(run_folder, weights)).is_file():
        raise UserError(f"There is no file {file}. Name one that the run has, such as best.pt.")
    return load_model(file).model


def from_original_names(weights: Weights) -> Weights:
    """Rename the keys of a file from Pufferfish's own code. Any other file passes through."""
    split_shortcuts = {key.partition("downsample.2.")[0] for key in weights if "downsample.2." in key}

    def rename(key: str) -> str:
        block, _, rest = key.partition("downsample.")
        if block in split_shortcuts:
            return f"{block}downsample.{({'0': '0.u', '1': '0.v', '2': '1'})[rest[0]]}{rest[1:]}"
        key = re.sub(r"\b(conv\d)_([uv])\.", r"\1.\2.", key)
        return re.sub(r"\bbn(\d)_v\.", r"bn\1.", re.sub(r"\bbn(\d)_u\.", r"conv\1.norm.", key))

    return {rename(key): value for key, value in weights.items()}
