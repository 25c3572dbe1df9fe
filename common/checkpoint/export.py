"""Writing a model's weights alone."""

from pathlib import Path
from typing import Any

import torch

from common.base.files import durable_file


def save_weights(path: Path, state: dict[str, Any]) -> None:
    """Write a state_dict that plain torch loads on any machine."""
    for name, value in state.items():  # in place, to keep the metadata that some models read on loading
        if isinstance(value, torch.Tensor):
            state[name] = value.detach().cpu().contiguous()
    with durable_file(path) as file:
        torch.save(state, file)
