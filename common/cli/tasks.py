"""The task that the flags ask for: images, text or speech."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.base.errors import UserError
from common.cli.images import build_model, data_paths, open_data, restore_for_evaluation
from common.cli.inherited import load_first_weights
from common.data.pipeline.crops import Stage
from common.models.classifiers import require_image_sizes, usual_image_size, zero_residual_branches
from common.models.finetuning import freeze
from common.models.size import model_size
from common.optim.precision import Precision
from common.run.loop import Run
from common.tasks.task import ImageTask, Task, score_models


@contextmanager
def open_task(args: argparse.Namespace, run: Run, stages: Sequence[Stage], precision: Precision) -> Iterator[Task]:
    """With its model at its first weights."""
    default_path = Path() if args.recipe == "standard" else Path("data")
    with ExitStack() as stack:
        if args.dataset == "text":
            from common.cli.gpt import open_gpt

            task: Task = open_gpt(args, run, _one_folder(args, run, default_path))
        elif args.dataset in ("ptb", "an4"):
            task = _recurrent_task(args, run, _one_folder(args, run, default_path))
            for loader in (task.train, *task.held_out.values()):
                stack.enter_context(closing(loader))
            run.record(**model_size(task.model))
            if args.freeze:
                freeze(task.model, args.freeze)
            run.start_over_unless_on(task.fingerprint, task.details)
            if not run.is_resumed:
                load_first_weights(args, run.world, task.model, args.arch)
        else:
            task = _image_task(args, run, default_path, stages, precision, stack)
        yield task


def evaluate_task(args: argparse.Namespace, run: Run, task: Task, precision: Precision) -> None:
    """All of --evaluate: restore the model, score it on each held-out split, and log that."""
    ema = restore_for_evaluation(args, run, task.model, task.details)
    for split in task.held_out:
        metrics = score_models(partial(task.evaluate, run, precision, split), task.model, ema=ema)
        if split == "val":
            run.log_validation(metrics)
        else:
            run.log(split, metrics)


def _one_folder(args: argparse.Namespace, run: Run, default_path: Path) -> Path:
    if len(paths := data_paths(args, run, default_path)) > 1:
        raise UserError(f"--data-dir got {len(paths)} paths, and {args.dataset} takes one. Quote a path with spaces.")
    return paths[0]


def _recurrent_task(args: argparse.Namespace, run: Run, root: Path) -> Task:
    sizes = args.hidden_size, args.hidden_layers
    if args.dataset == "ptb":
        from common.tasks.text import TextTask

        return TextTask(root, args.batch_size, args.num_steps, *sizes, run.world)
    from common.tasks.speech import SpeechTask

    torch.backends.cudnn.benchmark = False  # it would tune again for nearly every batch's length
    return SpeechTask(root, args.batch_size, args.workers, *sizes, run.world, args.seed)


def _image_task(
    args: argparse.Namespace,
    run: Run,
    default_path: Path,
    stages: Sequence[Stage],
    precision: Precision,
    stack: ExitStack,
) -> Task:
    if args.dataset != "imagenet" and any(s.min_crop_area or s.train_suffix or s.val_suffix for s in stages):
        dropped = "min_scale, trndir and valdir in --phases"
        run.warn(f"No effect on {args.dataset}: {dropped}.")
        run.record(dropped_flags=[*run.settings.roles.dropped, dropped])
    loading: dict[str, Any] = {"default_path": default_path, "imagenet_statistics": args.recipe == "mlbfgs"}
    if stages:
        loading["stages"] = tuple(stages)
    data = stack.enter_context(open_data(args, run, args.arch, precision, **loading))
    model = build_model(args, run, data, args.arch, zero_residual_branches if args.init_bn0 else None)

    size = args.image_size or usual_image_size(args.arch, args.dataset)
    sizes = [stage.size or size for stage in stages if stage.epoch < args.epochs]
    sizes += [size] if stages and stages[0].epoch else []
    device = run.world.device
    require_image_sizes(model, args.arch, sizes, "'sz' in --phases", len(data.preprocessing.mean), device)
    return ImageTask(data, model, device, args.label_smoothing, is_generated=not args.data)
