"""The models by name: which there are for each data set, and at what size."""

from torch import nn
from torchvision import models

from common.base.errors import UserError
from common.models.classifiers import OWN_MODELS, build_classifier, suiting_size

_MNIST = ("lr", "fcn5net", "lenet", "mnistnet")
_SMALL_RESNETS = ("resnet20", "resnet56", "resnet110")
_CIFAR = (*_SMALL_RESNETS, "vgg16", "vgg19", "resnet18", "resnet50", *OWN_MODELS)
_TORCHVISION_NAMES = {"vgg16i": "vgg16", "inceptionv3": "inception_v3"}
MODELS = {
    "mnist": [*_MNIST],
    "cifar10": ["deit", *_CIFAR],
    "cifar100": ["deit", *_CIFAR],
    "imagenet": [
        "resnet18",
        "resnet50",
        "alexnet",
        "googlenet",
        *_TORCHVISION_NAMES,
        "inceptionv4",
        "deit",
        *_SMALL_RESNETS,
        *OWN_MODELS,
    ],
    "ptb": ["lstm"],
    "an4": ["lstman4"],
}


def is_own_model(name: str) -> bool:
    """Whether the name points to code, as FILE.py:NAME does."""
    return ":" in name or name.endswith(".py")


def is_built_in(name: str) -> bool:
    return not (is_own_model(name) or name.startswith("timm/"))


def check_model_fits(name: str, dataset: str) -> None:
    if not is_built_in(name) and dataset not in ("ptb", "an4"):
        return
    if name not in MODELS[dataset] and not (dataset == "imagenet" and name in models.list_models(models)):
        more = ", or any other classifier of torchvision" if dataset == "imagenet" else ""
        raise UserError(f"The model {name} does not fit {dataset}. Choose one of: {', '.join(MODELS[dataset])}{more}.")


def usual_image_size(name: str, dataset: str) -> int:
    if dataset == "imagenet":
        return 299 if name.startswith("inception") else 224
    return 28 if dataset == "mnist" and name != "lenet" else 32


def torchvision_name(name: str) -> str:
    return _TORCHVISION_NAMES.get(name, name)


def build_image_model(
    name: str, dataset: str, classes: int, image_size: int, *, for_pretrained: bool = False
) -> nn.Module:
    """It never imports what a name points to, since the name may come from a run folder."""
    if is_own_model(name):
        raise UserError(
            f"This model is built by {name}, and a run folder never names code to import. Name it yourself."
        )
    if name.startswith("timm/"):
        from common.models.from_timm import build_timm

        with suiting_size(name, image_size):
            return build_timm(name, classes, image_size, 1 if dataset == "mnist" else 3)
    if dataset == "imagenet" and name not in ("deit", "inceptionv4", *_SMALL_RESNETS):
        return build_classifier(torchvision_name(name), classes, image_size, for_pretrained=for_pretrained)
    check_model_fits(name, dataset)
    if name == "deit":
        from common.models.deit import deit_tiny

        with suiting_size(name, image_size):
            return deit_tiny(classes, image_size)
    if name == "inceptionv4":
        from common.models.inception_v4 import inception_v4

        return inception_v4(classes)
    from common.models.small import BUILDERS

    return (BUILDERS | OWN_MODELS)[name](classes)
