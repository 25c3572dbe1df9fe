"""Recognising the files of weights that torchvision publishes."""

import hashlib
import re
from pathlib import Path

from torchvision import models

from common.base.files import pieces_of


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
