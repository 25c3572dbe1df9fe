"""The task that trainer_multi.py's flags ask for."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from common.base.errors import UserError
from common.cli import flags
from common.data.images import open_image_data
from common.data.pipeline.crops import Preprocessing
from common.data.pipeline.stages import Stage
from common.data.resident import CIFAR_STATISTICS, MNIST_STATISTICS, open_small_images
from common.data.sources.synthetic import generated
from common.data.sources.synthetic_sets import WRITERS
from common.models.by_dataset import build_image_model, usual_image_size
from common.models.classifiers import load_initial_weights, place, require_image_sizes, zero_residual_branches
from common.models.deit import fit_deit_weights
from common.run.loop import Run
from common.tasks.images import ImageTask
from common.tasks.speech import SpeechTask
from common.tasks.task import Task
from common.tasks.text import TextTask

_FLAGS_BY_DATASETS = {
    ("imagenet",): ("dali", "dali_cpu", "val_resize", "crop_area", "crop_ratio"),
    ("imagenet", "cifar10", "cifar100"): ("val_split", "val_labels", "exif_rotate", "max_bad_share", "init_bn0"),
    ("imagenet", "cifar10", "cifar100", "mnist"): ("image_size", "channels_last"),
    ("ptb", "an4"): ("hidden_size", "hidden_layers"),
    ("ptb",): ("num_steps",),
}


def flags_of_other_datasets(dataset: str) -> list[str]:
    return [name for datasets, names in _FLAGS_BY_DATASETS.items() if dataset not in datasets for name in names]


@contextmanager
def open_task(
    args: argparse.Namespace, run: Run, stages: Sequence[Stage], dtype: torch.dtype = torch.float32
) -> Iterator[Task]:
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
            torch.backends.cudnn.benchmark = False  # it would tune again for nearly every batch's length
            task = SpeechTask(
                paths[0], args.batch_size, args.workers, args.hidden_size, args.hidden_layers, world, args.seed
            )
        else:
            task = _image_task(args, run, paths, stages, dtype, stack)
        for loader in (task.train, *task.held_out.values()):
            stack.enter_context(closing(loader))
        if not run.is_resumed:
            adapt = partial(fit_deit_weights, model=task.model) if args.dnn == "deit" else dict
            load_initial_weights(task.model, world, args.init_from, pretrained=None, adapt=adapt)
        yield task


def _image_task(
    args: argparse.Namespace,
    run: Run,
    paths: Sequence[Path],
    stages: Sequence[Stage],
    dtype: torch.dtype,
    stack: ExitStack,
) -> ImageTask:
    world, size = run.world, args.image_size or usual_image_size(args.dnn, args.dataset)
    options = flags.loader_options(args, run, stages=tuple(stages), train=True, dtype=dtype)
    if args.dataset == "imagenet":
        preprocessing = flags.preprocessing(args, args.dnn, size)
        data = stack.enter_context(open_image_data(paths, preprocessing, options, world, args.seed))
    else:
        if any(stage.min_crop_area or stage.train_suffix or stage.val_suffix for stage in stages):
            run.warn(f"No effect on {args.dataset}: min_scale, trndir and valdir in --phases.")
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
