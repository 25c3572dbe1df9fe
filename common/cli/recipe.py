"""The recipe: schedule, regularisation and augmentation, and the defaults that follow from it and from --test."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchvision.transforms import v2

from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.cli.optimizers import chosen_optimizer
from common.cli.parser import Parser, fraction, non_negative_float, non_negative_int, positive_int, probability
from common.data.loader import Loader
from common.data.pipeline.crops import Augmentation
from common.optim.basic import MovingAverage
from common.optim.schedules import cosine, scale_to_batch, step_decay, warmup_fraction, warmup_stable_decay
from common.run.loop import Run
from common.run.progress import Step

WARMUP_EPOCHS = 5
# train_imagenet.py's, wherever another script has a default of its own.
STANDARD = {
    "arch": "resnet18",
    "dataset": "imagenet",
    "epochs": 3,
    "batch_size": 256,
    "workers": 4,
    "print_freq": 10,
    "seed": 0,
    "warmup_epochs": WARMUP_EPOCHS,
    "label_smoothing": 0.0,
    "no_norm_bias_decay": False,
    "damping": 0.1,
    "precision": "auto",
}
TEST_BATCH = 64  # on all ranks together
IMAGE_DATASETS, SEQUENCE_DATASETS = ("imagenet", "cifar10", "cifar100", "mnist"), ("text", "ptb", "an4")
Schedule = Callable[[Step], float]
_FOR_IMAGES = "classes pretrained sync_bn iters label_smoothing mixup_alpha cutmix_alpha train_sizes repeat_augment"
_FOR_FOLDERS = "pretrained trivial_augment rand_augment random_erase"
_FLAGS_BY_DATASETS = {
    ("imagenet",): ("dali", "dali_cpu", "val_resize", "crop_area", "crop_ratio"),
    ("imagenet", "cifar10", "cifar100"): (
        *("val_labels", "train_labels", "label_key", "file_key", "class_order"),
        *("exif_rotate", "no_exif_rotate", "max_bad_share", "init_bn0"),
    ),
    IMAGE_DATASETS: ("val_split", "image_size", "channels_last", "mean", "std", "interpolation"),
    ("text", "ptb", "an4"): ("hidden_size", "hidden_layers"),
    ("text", "ptb"): ("num_steps",),
    ("text",): ("head_size", "tokens", "vocab_size", "epoch_tokens", "val_tokens"),
}


def dependent_defaults(given: argparse.Namespace, papers_test_rate: float = 1.0) -> dict[str, Any]:
    """For a script that classifies images. Its paper's recipe may need another rate under --test."""
    is_standard = given.recipe == "standard"
    chosen = dict(STANDARD) if is_standard else {}
    if given.test:
        rate = 1.0 if is_standard else papers_test_rate
        chosen |= {"arch": "tiny", "epochs": 4, "image_size": 32, **defaults_under_test(given, TEST_BATCH)}
        chosen["lr"] = rate / 10 if chosen_optimizer(given.optimizer).lr else rate
        chosen |= {"clip_grad_norm": 1.0} if given.dataset == "mnist" else {}
    return chosen | ({"arch": "lenet"} if given.dataset == "mnist" else {})


def defaults_under_test(given: argparse.Namespace, global_batch: int) -> dict[str, Any]:
    """The same global batch on any number of ranks, so that the run learns alike on all of them."""
    try:
        ranks = detect_launch().size
    except UserError:  # `start_run` reports it
        ranks = 1
    return {
        "batch_size": max(2, global_batch // ranks),
        "workers": 1,
        "print_freq": 5,
        **chosen_optimizer(given.optimizer).under_test,
    }


@dataclass(frozen=True)
class Recipe:
    """What a step does beyond the classic recipe, which these defaults give."""

    warmup_epochs: int = WARMUP_EPOCHS
    cosine_epochs: int | None = None
    label_smoothing: float = 0.0
    mix: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None
    max_grad_norm: float | None = None
    accum_steps: int = 1
    ema: AveragedModel | None = None
    ema_steps: int = 1
    wsd: Schedule | None = None  # warmup-stable-decay's share of the peak rate, in place of the other schedules


# fmt: off
def add_recipe_flags(parser: Parser, papers: Sequence[str], datasets: Sequence[str], schedules: Sequence[str]) -> None:
    """`papers` names the script's own recipes, the default first, and `schedules` its own schedules."""
    recipes = (*papers, "standard")
    add = parser.group("recipe; @recipes/NAME.args holds a whole one", rare=True).add_argument
    add("--recipe", choices=recipes, default=recipes[0], metavar="NAME",
        help="conventions and defaults: %(choices)s")
    add("--dataset", choices=datasets, default="imagenet", metavar="NAME",
        help="%(choices)s; imagenet is any folders of images")
    add("--classes", type=positive_int, metavar="N", help="outputs of the head (default: one for each class)")
    add("--pretrained", action="store_true", help="start from torchvision's or timm's weights")
    add("--iters", type=int, default=-1, metavar="N", help="end each epoch after N steps; -1 is all")
    add("--lr-schedule", choices=("step", "cosine", *schedules), default="step", metavar="NAME",
        help="how the rate falls: %(choices)s")
    add("--warmup-epochs", type=non_negative_int, default=WARMUP_EPOCHS, metavar="N",
        help="epochs in which the rate rises from 0; a --recipe may change the default")
    if "wsd" in schedules:
        add("--wsd", type=probability, nargs=2, default=[0.05, 0.7], metavar=("W", "D"),
            help="warmup-stable-decay: the rate rises over the first W of the steps, and falls over the last D")
    add("--label-smoothing", type=probability, default=0.0, metavar="P",
        help="share of a label spread over all classes")
    add("--clip-grad-norm", type=non_negative_float, metavar="MAX",
        help="clip the norm of all gradients to MAX; 0 is off")
    add("--accum-steps", type=positive_int, default=1, metavar="N", help="average N batches in each update")
    add("--mixup-alpha", type=_alpha, default=0.0, metavar="A", help="strength of mixup; 0 is off")
    add("--cutmix-alpha", type=_alpha, default=0.0, metavar="A", help="strength of CutMix; with both, a batch gets one")
    add("--trivial-augment", action="store_true", help="one random operation of TrivialAugment on each image")
    add("--rand-augment", type=int, nargs=2, metavar=("N", "M"),
        help="N random operations of RandAugment on each image, at magnitude M of 0 to 30; 2 9 is usual")
    add("--repeat-augment", type=positive_int, default=1, metavar="N",
        help="fill an epoch with N differently augmented copies of 1/N of the images")
    add("--random-erase", type=probability, default=0.0, metavar="P",
        help="erase a random box from an image with this chance")
    add("--ema-decay", type=fraction, metavar="D", help="keep a moving average of the model, and validate it too")
    add("--ema-steps", type=positive_int, default=1, metavar="N", help="update the moving average every N steps")
    add("--train-sizes", type=non_negative_int, nargs="+", default=[], metavar="N",
        help="pairs of an epoch and the side of the training crops from then on; validation keeps --image-size")
# fmt: on


def check_recipe_flags(parser: Parser, args: argparse.Namespace) -> None:
    size_epochs, sizes = args.train_sizes[::2], args.train_sizes[1::2]
    if len(size_epochs) != len(sizes) or size_epochs != sorted(set(size_epochs)) or 0 in sizes:
        parser.error("--train-sizes takes pairs of a rising epoch and a size, such as 0 128 30 176 80 224")
    if args.ema_steps > 1 and not args.ema_decay:
        parser.error("--ema-steps needs --ema-decay, such as 0.999")
    try:
        Augmentation(args.trivial_augment, args.random_erase, args.rand_augment)
    except UserError as error:
        parser.error(str(error))
    if args.lr_schedule == "cosine" and args.warmup_epochs >= args.epochs and not args.evaluate:
        _fit_warmup(parser, args)
    if args.lr_schedule == "wsd":
        parser.drop_if_given(["warmup_epochs"], "with --lr-schedule wsd", "give the warm-up's share as --wsd W D")
        args.warmup_epochs = 0
    else:
        parser.drop_if_given(["wsd"], f"with --lr-schedule {args.lr_schedule}", "add --lr-schedule wsd")

    def in_use(names: str) -> list[str]:
        return [name for name in names.split() if getattr(args, name) != parser.get_default(name)]

    where = f"with --dataset {args.dataset}"
    if args.dataset not in IMAGE_DATASETS:
        parser.refuse_if_given(in_use(f"{_FOR_IMAGES} {_FOR_FOLDERS}"), where, "that is for images")
    elif args.dataset != "imagenet":
        parser.refuse_if_given(in_use(_FOR_FOLDERS), where, "give its images as class folders, with --dataset imagenet")
    if args.dataset == "mnist":
        parser.refuse_if_given(in_use("repeat_augment"), where, "its copies would be equal, so leave the flag out")


def _fit_warmup(parser: Parser, args: argparse.Namespace) -> None:
    """A cosine begins where the warm-up ends, so a run within its warm-up would end at its highest rate."""
    if "warmup_epochs" in parser.typed:
        parser.objections.append(
            f"The cosine would never fall, since it begins after --warmup-epochs {args.warmup_epochs}, and the run has "
            f"{args.epochs}. Lower --warmup-epochs."
        )
    else:
        parser.fitted["warmup_epochs"], args.warmup_epochs = args.warmup_epochs, (args.epochs + 1) // 4


def build_recipe(args: argparse.Namespace, model: nn.Module, classes: int) -> Recipe:
    alphas = {v2.MixUp: args.mixup_alpha, v2.CutMix: args.cutmix_alpha}
    mixes = [kind(alpha=alpha, num_classes=classes) for kind, alpha in alphas.items() if alpha]
    return Recipe(
        warmup_epochs=args.warmup_epochs,
        cosine_epochs=args.epochs if args.lr_schedule == "cosine" else None,
        label_smoothing=args.label_smoothing or 0.0,
        mix=v2.RandomChoice(mixes) if mixes else None,
        max_grad_norm=args.clip_grad_norm,
        accum_steps=args.accum_steps,
        ema=build_ema(args, model),
        ema_steps=args.ema_steps,
        wsd=partial(wsd_fraction, args) if args.lr_schedule == "wsd" else None,
    )


def wsd_fraction(args: argparse.Namespace, step: Step) -> float:
    return warmup_stable_decay(step.epoch * step.per_epoch + step.index, args.epochs * step.per_epoch, *args.wsd)


def build_ema(args: argparse.Namespace, model: nn.Module) -> AveragedModel | None:
    return MovingAverage(model, args.ema_decay) if args.ema_decay else None


def learning_rate(peak_lr: float, step: Step, recipe: Recipe) -> float:
    """The standard schedules: a warm-up, and then a cosine to 0, or a tenth at epochs 30, 60, 80, 90, 120 and so on."""
    if recipe.wsd:
        return peak_lr * recipe.wsd(step)
    warmup = warmup_fraction(step.epoch, step.index, step.per_epoch, recipe.warmup_epochs)
    if recipe.cosine_epochs is None:
        return peak_lr * warmup * step_decay(step.epoch, [80, *range(30, step.epoch + 1, 30)])
    since_warmup = step.epoch + step.index / step.per_epoch - recipe.warmup_epochs
    return warmup * cosine(peak_lr, 0, since_warmup / max(1, recipe.cosine_epochs - recipe.warmup_epochs))


def scaled_rate(args: argparse.Namespace, run: Run, loader: Loader) -> float:
    """The peak rate, where --lr is that of a global batch of 256."""
    global_batch, samples = loader.sampler.global_batch * args.accum_steps, loader.sampler.size
    if global_batch > samples and "rate of the whole batch" not in run.former_rules:
        run.say(
            f"The {samples:,} samples do not fill a global batch of {global_batch:,}, so the rate is scaled to them."
        )
        global_batch = samples
    if args.warmup_epochs > args.epochs and not args.test:
        reached = args.epochs / args.warmup_epochs
        run.say(f"The run ends within its warm-up, at {reached:.0%} of the peak rate. --warmup-epochs shortens that.")
    return scale_to_batch(args.lr, global_batch)


def follows_papers_schedule(args: argparse.Namespace) -> bool:
    return args.recipe != "standard" and args.lr_schedule == "step"


def _alpha(text: str) -> float:
    if 0 < (alpha := non_negative_float(text)) < 1e-6 or alpha > 1e6:  # beyond these, draws in fp32 fail
        raise argparse.ArgumentTypeError(f"expected 0, or a number from 1e-6 to 1e6 such as 0.2, not {text!r}")
    return alpha


def flags_of_other_datasets(dataset: str, others: Sequence[str] = IMAGE_DATASETS + SEQUENCE_DATASETS) -> list[str]:
    groups = (names for owners, names in _FLAGS_BY_DATASETS.items() if dataset not in owners and {*owners} & {*others})
    return [name for names in groups for name in names]
