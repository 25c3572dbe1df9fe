"""The classifier that a run has trained, ready for use."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision.transforms import v2

from common.base.code import Code, loaded_since, require_unedited
from common.base.errors import UserError
from common.checkpoint.weights import load_weights, read_weights
from common.data.pipeline.crops import Preprocessing
from common.models.classifiers import build_image_model, build_own, is_own_model
from common.models.lowrank import Factors, factorize, factorized_names
from common.run.config import config_near


class Trained(NamedTuple):
    model: nn.Module  # on the CPU, in evaluation mode
    classes: list[str]  # by label
    preprocessing: Preprocessing | None  # None where the run's own Dataset prepared the inputs
    config: dict[str, Any]

    @property
    def turns_upright(self) -> bool:
        """A new photo may be stored on its side even if none of the run's was."""
        return not self.config["built_from"].get("keeps_rotation")

    def transform(self, image: Image.Image) -> torch.Tensor:
        """A picture, upright, as the run's validation prepared it."""
        if (how := self.preprocessing) is None:
            raise UserError("This run's own Dataset prepared its inputs. Use the transform of that.")
        image = ImageOps.exif_transpose(image) if self.turns_upright else image
        steps = [
            v2.Resize(how.val_resize, v2.InterpolationMode(how.interpolation)),
            v2.CenterCrop(how.size),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(how.mean, how.std),
        ]
        return v2.Compose(steps)(image.convert("L" if len(how.mean) == 1 else "RGB"))


def load_model(run: str | Path, build: Callable[..., nn.Module] | None = None, *, allow_edits: bool = False) -> Trained:
    """`run` is a run folder, or one of its files, such as best.pt. `build` is the callable that -a named, if any."""
    path = Path(run).expanduser()
    if not (config := config_near(path if path.is_file() else path / "config.json")):
        raise UserError(
            f"{path} is no run folder, and in none. Give a run's --output-dir, or a file in it such as best.pt."
        )
    weights, known, lowrank = _weights_file(path), config["built_from"], config.get("lowrank", {})
    name, dataset = lowrank.get("base") or known.get("name"), known.get("dataset", "imagenet")
    if not ("classes" in config and config.keys() & {"preprocessing", "input_shape"}):
        raise UserError(f"{run} is not the run of a classifier. Build its model yourself, and load {weights} into it.")
    how = None
    if "preprocessing" in config:
        fields = config["preprocessing"]
        how = Preprocessing(**fields | {key: tuple(value) for key, value in fields.items() if isinstance(value, list)})
    outputs = known.get("outputs") or len(config["classes"])
    with torch.random.fork_rng([]):  # loading a teacher must not change what the student draws
        if build:
            known_modules = len(sys.modules)
            model = build_own(build, getattr(build, "__name__", name or "build"), outputs)
            if not allow_edits:
                edits = edits_of(build, config, known_modules)
                require_unedited(edits, "pass allow_edits=True to load_model")
        elif not name:
            raise UserError(
                "This run's script builds its own model. Add -a FILE.py:NAME, where NAME builds it from the number of "
                "classes, or in Python pass that function to load_model as `build`."
            )
        elif is_own_model(name):
            raise UserError(
                f"This run's model is built by {name}, and a run folder never names code to import. "
                f"Add -a {name}, or in Python pass that function to load_model as `build`."
            )
        else:
            rescales = lowrank.get("for_pretrained") or config.get("expected_input", {}).get("transform_input")
            size = how.size if how else config["input_shape"][-1]
            model = build_image_model(name, dataset, outputs, size, for_pretrained=bool(rescales))
        state = read_weights(weights)
        if lowrank and factorized_names(state):  # before the switch, best.pt is still of full rank
            factorize(model, {name: Factors(**each) for name, each in lowrank["layers"].items()}, decompose=False)
    load_weights(model, state, weights, require_head=True)
    return Trained(model.eval(), config["classes"], how, config)


def edits_of(function: Callable[..., Any], config: dict[str, Any], known_modules: int) -> list[str]:
    """The files behind a user's function that have changed since the run. It has loaded all but `known_modules`."""
    modules = [*loaded_since(known_modules), getattr(function, "__module__", "")]
    return Code().with_modules(modules).edits_since(config)


def _weights_file(path: Path) -> Path:
    if path.is_file() or (path / "weights.pt").is_file():
        return path if path.is_file() else path / "weights.pt"
    others = f" Until then, give {path / 'best.pt'} or a file in {path / 'checkpoints'}."
    raise UserError(f"{path} has no weights.pt, which a run writes when it finishes.{others}")
