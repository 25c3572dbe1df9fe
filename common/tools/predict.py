"""Label images with a run's model and preprocessing.

    python -m common.tools.predict RUN PATH... --out FILE.csv

On class folders it also gives the accuracy of each class, and a confusion matrix.
"""

import argparse
import logging
import os
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.base.code import require_unedited
from common.base.console import PROGRESS, Throttle, format_duration, open_console
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.base.hardware import choose_device, has_bf16
from common.base.launchers import detect_launch
from common.base.signals import running_tool
from common.cli.held_out import trained_images
from common.cli.own import named_callable
from common.cli.parser import non_negative_int, positive_int
from common.cli.parser import path as path_type
from common.data.dataset import DatasetLoader
from common.data.image_data import LoaderOptions, Validation
from common.data.images import image_loader
from common.data.labelled_datasets import check_pair, inner_attribute
from common.data.loader import Batch
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.encoded import decode_with_pillow
from common.data.pipeline.feeder import BadFiles, Feeder, reason_of
from common.data.sampler import Sampler
from common.data.sources.folders import Folder, ImageFolder
from common.data.sources.index import ARCHIVE, FolderIndex, is_archive
from common.data.sources.layout import find_splits, is_pattern, narrowed
from common.data.sources.names import SPLIT_OF, positions_in, split_word
from common.data.trained_images import TrainedImages
from common.models.trained import Trained, edits_of, load_model
from common.optim.precision import Precision
from common.tools.predictions import Predictions, require_free, write_accuracy, write_predictions

log = logging.getLogger("common.tools.predict")  # also when this file is __main__

_LUMA = (0.299, 0.587, 0.114)  # Pillow's


@dataclass(frozen=True, eq=False)
class Pictures:
    """Several sources end to end. A sample's label is its own number, so that a batch says which images it has."""

    sources: list[ImageFolder]
    starts: list[int]
    labels: np.ndarray
    truth: np.ndarray  # -1 where no folder names one of the run's classes
    is_training_split: bool = False  # whether the names of all paths say so

    def read(self, sample: int) -> bytes:
        source, own = self._find(sample)
        return source.read(own)

    def path(self, sample: int) -> object:
        source, own = self._find(sample)
        return source.path(own)

    def among(self, trained: TrainedImages, classes: list[str]) -> np.ndarray:
        """For each image, whether it is one of those."""
        truths = np.split(self.truth, self.starts[1:-1])
        labelled = (
            source.with_labels([*classes, ""], truth) for source, truth in zip(self.sources, truths, strict=True)
        )
        return np.concatenate([*map(trained.among, labelled)])

    def fingerprint(self) -> str:
        return "".join(source.fingerprint() for source in self.sources)

    def _find(self, sample: int) -> tuple[ImageFolder, int]:
        place = bisect_right(self.starts, sample) - 1
        return self.sources[place], sample - self.starts[place]


def find_pictures(paths: Sequence[Path], classes: list[str]) -> Pictures:
    """Of a path that holds several splits, only the validation images have a truth, so that no score joins two."""
    sources, truths, is_training = [], [], True
    real = {Path(os.path.abspath(path)): path for path in paths}
    for path in (path for place, path in real.items() if real.keys().isdisjoint(place.parents)):  # each image once
        if os.path.isfile(path) and not is_archive(path):
            sources.append(ImageFolder(path.parent, FolderIndex.of([""], np.zeros(1, int), [os.fsencode(path.name)])))
            truths.append(np.full(1, -1))
            continue
        if not (os.path.exists(path) or is_pattern(path)):
            raise UserError(f"{path} does not exist. Give images, folders of them, or tar files.")
        layout = find_splits([path], Validation(), World(), must_be_clear=False)
        scored = layout.val or layout.train
        assert scored
        is_training &= SPLIT_OF.get(split_word(scored.path.name)) == "train"
        for whole in dict.fromkeys(place.top for place in (layout.train, layout.val, *layout.unused) if place):
            if not whole.has_images:
                raise UserError(f"Found no images that Pillow reads in {whole}. Check the path.")
            samples = whole.samples
            sources.append(images := samples or whole.images(may_repeat=True))
            if whole != scored.top:
                truths.append(np.full(len(images.labels), -1))
            else:
                truths.append(_own_truth(samples, classes) if samples else _truth_by_folder(images, scored, classes))
    truth = np.concatenate(truths)
    if (truth < 0).all():
        log.info(f"For an accuracy as well, sort the images into folders of the run's classes: {first_few(classes)}.")
    elif unknown := np.count_nonzero(truth < 0):
        log.info(f"The accuracy leaves out {unknown:,} image(s) of other splits, or in no class of the run.")
    return Pictures(sources, list(accumulate(map(len, truths), initial=0)), np.arange(len(truth)), truth, is_training)


def _own_truth(samples: ImageFolder, classes: list[str]) -> np.ndarray:
    known = positions_in(classes, samples.index.classes, are_numbers=samples.are_numbers)
    return np.where(samples.labels < 0, -1, known[samples.labels])


def _truth_by_folder(images: ImageFolder, scored: Folder, classes: list[str]) -> np.ndarray:
    """`images` are all of `scored.top`. Without class folders, the name of their own folder may be a class."""
    place = narrowed(scored, "train", classes, Validation())
    label_of = dict(zip(place.folders, positions_in(classes, place.folders).tolist(), strict=True))
    own_name = ARCHIVE.sub("", place.path.absolute().name)
    has_classes = any(label >= 0 for label in label_of.values())
    own = -1 if has_classes else positions_in(classes, [own_name])[0]
    if has_classes and (others := [name for name in label_of if label_of[name] < 0]):
        log.warning(f"These folders in {place} are no classes of the run, and have no accuracy: {first_few(others)}.")
    names = (os.fsdecode(images.index.name(sample)) for sample in range(len(images.labels)))
    inner = (name.removeprefix(place.prefix) if name.startswith(place.prefix) else None for name in names)
    return np.array([-1 if name is None else max(own, label_of.get(name.partition("/")[0], -1)) for name in inner])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m common.tools.predict", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("run", type=path_type, metavar="RUN", help="a run folder, or a file in it such as best.pt or ema.pt")
    add("paths", type=path_type, nargs="+", metavar="PATH", help="images, folders of them at any depth, or tar files")
    add("--out", type=path_type, default=Path("predictions.csv"), metavar="FILE.csv", help="(default: %(default)s)")
    add("--top", type=positive_int, default=1, metavar="K", help="give the K most probable labels")
    add("-a", "--arch", metavar="FILE.py:NAME", help="the run's own model, if it had one")
    add("--data", metavar="FILE.py:NAME", help="the run's own Datasets, if it had them, for the validation transform")
    add("--allow-edits", action="store_true", help="use those although they have changed since the run")
    add("-b", "--batch-size", type=positive_int, default=64, metavar="N", help="images at once (default: 64)")
    add("-j", "--workers", type=non_negative_int, default=2, metavar="N", help="loader workers (default: 2)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes CUDA where there is one")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with running_tool(), open_console(is_main=True):
        try:
            label_pictures(args)
        except UserError as error:
            log.error(error)
            sys.exit(1)


def label_pictures(args: argparse.Namespace) -> None:
    if (launch := detect_launch()).size > 1:
        raise UserError("predict is one process. Start it with plain python.")
    device = choose_device(args.device, launch)
    require_free(args.out)
    known_modules = len(sys.modules)
    build = named_callable(args.arch, "--arch") if args.arch else None
    trained = load_model(args.run, build, allow_edits=True)
    if build and not args.allow_edits:
        require_unedited(edits_of(build, trained.config, known_modules))
    pictures = find_pictures(args.paths, trained.classes)
    bad = BadFiles(len(pictures.labels), max_share=1)
    if trained.preprocessing:
        batches = _as_the_run_did(args, trained, trained.preprocessing, pictures, bad, device)
    else:
        batches = _through_own_transform(args, trained, pictures, bad, device)
    predictions = predict(trained, batches, len(pictures.labels), args.top, device)
    if len(bad.reasons) == len(pictures.labels):
        raise UserError(f"No image can be read: {first_few(bad.reasons.values(), 3)}. Check the files.")
    if bad.reasons:
        log.warning(f"{len(bad.reasons):,} file(s) cannot be read. Their rows have no label.")
    write_predictions(args.out, pictures.path, predictions, trained.classes)
    truth, is_held_out = _truth_to_score(args, pictures, trained.classes)
    write_accuracy(args.out, truth, predictions, trained.classes, is_held_out=is_held_out)


def _truth_to_score(args: argparse.Namespace, pictures: Pictures, classes: list[str]) -> tuple[np.ndarray, bool]:
    """-1 for the images that the run has trained on. A copy that is named as the training split is scored as that."""
    is_labelled = pictures.truth >= 0
    if not (is_labelled.any() and (seen := trained_images(args.run, args.paths))):
        return pictures.truth, True
    is_seen = pictures.among(seen, classes) & is_labelled
    if (
        pictures.is_training_split
        and (is_seen == is_labelled).all()
        and not any(map(seen.has_files_of, pictures.sources))
    ):
        log.info("These are copies of the run's training images, so their accuracy says nothing of new ones.")
        return pictures.truth, False
    if is_seen.any():
        log.info(
            f"The run has trained on {is_seen.sum():,} of these images. They are labelled, but no accuracy counts them."
        )
    return np.where(is_seen, -1, pictures.truth), True


@torch.no_grad()
def predict(trained: Trained, batches: Iterable[Batch], count: int, top: int, device: torch.device) -> Predictions:
    """A batch holds images and their rows. Rows that never come keep the label -1."""
    config = trained.config
    asked = config["flags"].get("precision", "fp32")
    name = config.get("precision", asked)
    lacks_bf16 = name == "bf16" and not has_bf16(device) and (device.type == "cuda" or asked == "auto")
    precision = Precision("fp32" if lacks_bf16 else name, device)
    model, top = trained.model.to(device), min(top, config["flags"].get("classes") or len(trained.classes))
    predictions = Predictions(np.full((count, top), -1), np.zeros((count, top), np.float32))
    done, progress = 0, Throttle()
    for images, rows in batches:
        if not len(rows):
            continue
        with precision.autocast():
            logits = model(images).float()
        if not logits.isfinite().all():
            raise UserError("The model's outputs are not finite, so its labels would mean nothing. Try best.pt.")
        labels, places = logits.topk(top).indices, rows.cpu().numpy()
        predictions.labels[places] = labels.cpu().numpy()
        predictions.probabilities[places] = logits.softmax(1).gather(1, labels).cpu().numpy()
        done, seconds = done + len(rows), progress.elapsed
        if progress.is_due() or done == count:
            left = format_duration((count - done) * seconds / done)
            log.info(f"{done:,} of {count:,} images  {done / seconds:,.0f} images/s  {left} left", extra=PROGRESS)
    return predictions


def _as_the_run_did(
    args: argparse.Namespace,
    trained: Trained,
    how: Preprocessing,
    pictures: Pictures,
    bad: BadFiles,
    device: torch.device,
) -> Iterator[Batch]:
    flags, is_grey = trained.config["flags"], len(how.mean) == 1
    has_dali = flags.get("dataset", "imagenet") == "imagenet" and find_spec("nvidia") and find_spec("nvidia.dali")
    dali = {name: bool(has_dali and flags.get(name)) for name in ("dali", "dali_cpu")}  # its pixels differ a little
    options = LoaderOptions(args.batch_size, args.workers, dali["dali"], dali["dali_cpu"])
    how = replace(how, exif_rotate=trained.turns_upright)
    in_colour = replace(how, mean=how.mean * 3, std=how.std * 3) if is_grey else how
    feeder = Feeder(pictures, Sampler(len(pictures.labels), args.batch_size, train=False), in_colour, bad_files=bad)
    luma = torch.tensor(_LUMA, device=device).view(3, 1, 1)
    with closing(image_loader(feeder, World(device=device), options)) as loader:
        for images, rows in loader.epoch(0):
            yield (images * luma).sum(1, keepdim=True) if is_grey else images, rows


def _through_own_transform(
    args: argparse.Namespace, trained: Trained, pictures: Pictures, bad: BadFiles, device: torch.device
) -> Iterator[Batch]:
    if not args.data:
        named = first_few(trained.config["flags"]["data"])
        raise UserError(f"This run's own Dataset prepared its images, and only you may name code. Add --data {named}")
    known_modules = len(sys.modules)
    datasets = named_callable(args.data, "--data")
    transform = inner_attribute(check_pair(datasets(), args.data)[1], "transform")
    if not args.allow_edits:
        require_unedited(edits_of(datasets, trained.config, known_modules))
    if not callable(transform):
        raise UserError(f"The validation set of {args.data} has no `transform`. Give it one that takes a PIL image.")
    shape = trained.config["input_shape"]
    mode = "L" if shape[0] == 1 else "RGB"

    def as_input(image: Image.Image) -> torch.Tensor:
        wanted = f"Give the set a `transform` that turns one PIL image into the model's input, of shape {shape}."
        try:
            inputs = torch.as_tensor(transform(image))
        except Exception as error:  # it is the user's
            raise UserError(
                f"The transform of {args.data} cannot take a PIL image ({reason_of(error)}). {wanted}"
            ) from error
        if list(inputs.shape) != shape or not inputs.is_floating_point():
            raise UserError(
                f"The transform of {args.data} gives {inputs.dtype} of shape {list(inputs.shape)}. {wanted}"
            )
        return inputs

    def prepare(rows: list[int]) -> tuple[Any, ...]:
        images, reasons = {}, {}
        for row in rows:
            try:
                images[row] = decode_with_pillow(pictures.read(row), exif_rotate=True).convert(mode)
            except Exception as error:  # Pillow raises many kinds
                reasons[row] = f"{pictures.path(row)} ({reason_of(error)})"
        inputs = [*map(as_input, images.values())]
        return torch.stack(inputs) if inputs else None, torch.tensor(list(images)), reasons

    rows, world = range(len(pictures.labels)), World(device=device)
    loader = DatasetLoader(rows, args.batch_size, world, train=False, workers=args.workers, collate_fn=prepare)
    with closing(loader):
        for images, read, reasons in loader.epoch(0):
            bad.add(reasons)
            yield images, read


if __name__ == "__main__":
    main()
