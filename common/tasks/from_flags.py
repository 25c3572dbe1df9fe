"""The task that trainer_multi.py's flags ask for."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import cli
from common.data.crops import Preprocessing
from common.data.images import open_image_data
from common.data.resident import CIFAR_STATISTICS, MNIST_STATISTICS, open_small_images
from common.data.stages import Stage
from common.data.synthetic import generated
from common.data.synthetic_sets import WRITERS
from common.errors import UserError
from common.models.by_dataset import build_image_model, usual_image_size
from common.models.classifiers import load_initial_weights, place, require_image_sizes, zero_residual_branches
from common.models.deit import fit_deit_weights
from common.run import Run
from common.tasks.images import ImageTask
from common.tasks.speech import SpeechTask
from common.tasks.task import Task
from common.tasks.text import TextTask

_FOLDER_FLAGS = {"dali": False, "dali_cpu": False, "val_resize": None}
_CROP_FLAGS = {"crop_area": Preprocessing.crop_area, "crop_ratio": Preprocessing.crop_ratio}
_IMAGE_FLAGS = {"image_size": None, "val_split": None, "val_labels": None, "exif_rotate": False, "init_bn0": False}
_RECURRENT_FLAGS = {"hidden_size": None, "hidden_layers": None}


def flags_without_effect(args: argparse.Namespace, stages: Sequence[Stage]) -> list[str]:
    """Those that are given, though the data set has no use for them."""
    unused: dict[str, object] = {**_IMAGE_FLAGS} if args.dataset in ("ptb", "an4") else {**_RECURRENT_FLAGS}
    if args.dataset != "imagenet":
        unused |= _FOLDER_FLAGS | _CROP_FLAGS
    given = [f"--{name.replace('_', '-')}" for name, default in unused.items() if getattr(args, name) != default]
    if args.dataset != "imagenet" and any(s.min_crop_area or s.train_suffix or s.val_suffix for s in stages):
        given.append("min_scale, trndir and valdir in --phases")
    return given


@contextmanager
def open_task(args: argparse.Namespace, run: Run, stages: Sequence[Stage]) -> Iterator[Task]:
    """With its model at its first weights."""
    world, paths = run.world, args.data or [Path("data")]
    if args.test and not args.data:
        paths = [generated(run.folder.path / "test-data", world, WRITERS[args.dataset])]
    if len(paths) > 1 and args.dataset in ("ptb", "an4"):
        raise UserError(f"--data-dir got {len(paths)} paths, and {args.dataset} takes one. Quote a path with spaces.")
    with ExitStack() as stack:
        task: Task
        if args.dataset == "ptb":
            task = TextTask(paths[0], args.batch_size, args.num_steps, args.hidden_size, args.hidden_layers, world)
        elif args.dataset == "an4":
            task = SpeechTask(
                paths[0], args.batch_size, args.workers, args.hidden_size, args.hidden_layers, world, args.seed
            )
        else:
            task = _image_task(args, run, paths, stages, stack)
        for loader in (task.train, *task.held_out.values()):
            stack.enter_context(closing(loader))
        if not run.is_resumed:
            adapt = partial(fit_deit_weights, model=task.model) if args.dnn == "deit" else dict
            load_initial_weights(task.model, world, args.init_from, pretrained=None, adapt=adapt)
        yield task


def _image_task(
    args: argparse.Namespace, run: Run, paths: Sequence[Path], stages: Sequence[Stage], stack: ExitStack
) -> ImageTask:
    world, size = run.world, args.image_size or usual_image_size(args.dnn, args.dataset)
    options = cli.loader_options(args, run, stages=tuple(stages), train=True)
    if args.dataset == "imagenet":
        preprocessing = cli.preprocessing(args, args.dnn, size)
        data = stack.enter_context(open_image_data(paths, preprocessing, options, world, args.seed))
    else:
        preprocessing = Preprocessing(size, size, exif_rotate=args.exif_rotate)
        if args.dataset == "mnist" or args.recipe == "mgwfbp":  # mL-BFGS normalises CIFAR like ImageNet
            mean, std = MNIST_STATISTICS if args.dataset == "mnist" else CIFAR_STATISTICS
            preprocessing = replace(preprocessing, mean=mean, std=std)
        data = open_small_images(args.dataset, paths, preprocessing, options, world, args.seed)

    model = build_image_model(args.dnn, args.dataset, len(data.classes), data.preprocessing.size)
    sizes = [stage.size or size for stage in stages if stage.epoch < args.epochs] + [data.preprocessing.size]
    sizes += [size] if stages and stages[0].epoch else []
    require_image_sizes(
        model, args.dnn, sizes, "'sz' in --phases" if stages else "--image-size", len(preprocessing.mean)
    )
    if args.init_bn0:
        zero_residual_branches(model)
    return ImageTask(data, place(model, world.device, options.channels_last), world.device)
