"""The flags that every script takes, whatever its task, and the settings that they stand for."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.base.distributed import PEER_TIMEOUT
from common.base.errors import UserError
from common.base.hardware import has_bf16
from common.checkpoint.pacing import SavePolicy
from common.cli.parser import (
    Parser,
    fraction,
    non_negative_float,
    non_negative_int,
    path,
    positive_float,
    positive_int,
)
from common.optim.precision import Precision
from common.run.loop import Run
from common.run.settings import FlagRoles, RunSettings

# These may change while a run is unfinished. A finished one has no result for other values of them.
_RESULT_FLAGS = (
    *("batch_size", "global_batch", "buckets", "val_labels", "noeval", "dali", "dali_cpu", "compile", "tf32"),
    *("deterministic", "chk_freq", "chk_overhead", "chk_min_seconds", "checkfreq", "chk_mode_baseline"),
)


# fmt: off
def add_run_flags(parser: Parser, *, epochs: int, batch_size: int) -> None:
    """All that `run_settings` needs, in place of `add_shared_flags`, for a script that does not classify images."""
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seed of weights, order and crops")
    add = parser.group("length and loading", may_change=True, rare=True).add_argument
    add("--epochs", type=positive_int, default=epochs, metavar="N", help="passes over the training set")
    add("-b", "--batch-size", type=positive_int, default=batch_size, metavar="N", help="samples a step on each rank")
    add("-j", "--workers", type=non_negative_int, default=2, metavar="N", help="loader workers for each rank")
    add("-p", "--print-freq", type=positive_int, default=10, metavar="N", help="log every N steps")
    add_launch_flags(parser)


def add_launch_flags(parser: Parser) -> None:
    add = parser.group("run folder and checkpoints", may_change=True, rare=True).add_argument
    add("--output-dir", type=path, metavar="DIR", help="the run folder (default: runs/SCRIPT/MODEL-HASH)")
    add("--resume", type=_resume_path, nargs="?", metavar="PATH",
        help="continue from this checkpoint or run; a run continues in its own folder anyway")
    add("--fresh", action="store_true", help="move the earlier run aside, and start over")
    add("--allow-edits", action="store_true", help="go on although your code, or a file that a flag names, has changed")
    add("--max-steps", type=positive_int, metavar="N", help="save and stop after N steps of this launch")
    add("--chk-freq", type=non_negative_int, metavar="N",
        help="save every N steps, or with 0 at epoch ends only (default: a measured interval)")
    add("--chk-overhead", type=fraction, default=SavePolicy.overhead, metavar="P",
        help="share of the training time that checkpoints may cost")
    add("--chk-min-seconds", type=non_negative_float, default=SavePolicy.min_seconds, metavar="S",
        help="least time between checkpoints at the measured interval")
    add("--checkfreq", action="store_true", help="save as often as --chk-overhead allows, without --chk-min-seconds")
    add("--tensorboard", action="store_true", help="also write the figures as TensorBoard events")
    add("--wandb", action="store_true", help="also log the figures and the flags to Weights & Biases")

    add = parser.group("hardware", may_change=True, rare=True).add_argument
    add("--device", choices=("auto", "cpu", "cuda"), default="auto",
        help="where to train; auto takes a GPU if there is one")
    add("--deterministic", action="store_true", help="give bit-equal weights on equal hardware and ranks")
    add("--peer-timeout", type=positive_float, default=PEER_TIMEOUT, metavar="S",
        help="end the job when a rank gives no sign of life for S seconds")
    add("--local-rank", type=int, help=argparse.SUPPRESS)  # old launchers pass it, and set the variable too
# fmt: on


def build_precision(args: argparse.Namespace, run: Run, loss_scale: float | None = None) -> Precision:
    """Under `--precision auto` a run keeps the type that it began with, also on other hardware."""
    name, device = args.precision, run.world.device
    if name == "auto":
        all_have_bf16 = all(run.world.gather(has_bf16(device)))
        # Weights from elsewhere are scored in fp32, as their published figures are.
        name = run.settle("precision", "bf16" if all_have_bf16 and not args.evaluate else "fp32")
        if args.evaluate and not all_have_bf16:
            name = "fp32"
        elif name == "bf16" and device.type == "cuda" and not all_have_bf16:
            raise UserError(
                "This run began in bf16, which not all of these GPUs have. Continue it on GPUs that do, or start a "
                "new run from its weights with --init-from."
            )
        run.say(f"--precision auto: this {'evaluation' if args.evaluate else 'run'} is in {name}.")
    run.record(precision=name)
    return Precision(name, device, loss_scale)


def run_settings(parser: Parser, args: argparse.Namespace, model_name: str, **changes: Any) -> RunSettings:
    """Check the flags. `changes` set the fields that only some scripts have flags for."""
    for check in parser.checks:
        check(parser, args)
    if args.checkfreq and args.chk_freq is not None:
        parser.warnings.append("--chk-freq fixes the interval, so --checkfreq has no effect.")
    flags = parser.resolved_flags(args)
    built_from = {"name": "arch", "dataset": "dataset", "outputs": "classes", "keeps_rotation": "no_exif_rotate"}
    settings = replace(
        identity_of(parser, args, model_name),
        command=parser.command,
        warnings=tuple(dict.fromkeys(parser.warnings)),
        objections=tuple(dict.fromkeys(parser.objections)),
        set_flags=vars(args).update,
        named_paths=parser.named_paths(args),
        known_modules=parser.known_modules,
        named_modules=tuple(parser.named_modules),
        built_from={key: flags[name] for key, name in built_from.items() if flags.get(name)},
        evaluated=parser.evaluated,
        output_dir=args.output_dir,
        resume=args.resume,
        fresh=args.fresh,
        allow_edits=args.allow_edits,
        test=flags.get("test", False),
        seed=args.seed,
        deterministic=args.deterministic,
        device=args.device,
        peer_timeout=args.peer_timeout,
        max_steps=args.max_steps,
        print_freq=args.print_freq,
        tensorboard=args.tensorboard,
        wandb=args.wandb,
        faster_loading=faster_loading(args),
        saving=save_policy(args),
    )
    return replace(settings, **changes)


def identity_of(parser: Parser, args: argparse.Namespace, model_name: str) -> RunSettings:
    """With only the fields that say which run this is."""
    flags = parser.resolved_flags(args)
    roles = FlagRoles(
        defining=tuple(parser.defining_flags(args)),
        result=_RESULT_FLAGS,
        marked=("epochs", "batch_size", "global_batch", "dali", "dali_cpu"),
        of_default_folder=("data", "epochs", "batch_size", "global_batch", "resume"),
        data="data",
        length="epochs",
        automatic={"precision": ("fp32", "bf16")},
        weights=tuple(name for name in ("init_from", "pretrained") if flags.get(name)),
        typed=tuple(parser.typed),
        dropped=tuple(dict.fromkeys(parser.dropped)),
    )
    settings = RunSettings(parser.script, model_name, args.epochs, flags, parser.training_flags(args), roles=roles)
    return replace(settings, fitted_flags=parser.fitted, evaluate=flags.get("evaluate", False))


def save_policy(args: argparse.Namespace) -> SavePolicy:
    return SavePolicy(args.chk_freq, args.chk_overhead, 0 if args.checkfreq else args.chk_min_seconds)


def faster_loading(args: argparse.Namespace, *more: str, has_dali: bool = True) -> str:
    """What to try when the run waits for data. `more` are the script's own flags that would help."""
    if not hasattr(args, "dali"):
        return f"Try more --workers than {args.workers}."
    dali = ["--dali in place of --dali-cpu"] if args.dali_cpu else [] if args.dali or not has_dali else ["--dali"]
    flags = ", ".join([f"more --workers than {args.workers}", *dali, *more])
    return "" if args.test else f"Try {flags}, or a copy of the data on a local disk."


def _resume_path(text: str) -> Path | None:
    """Some of the originals take True or False here."""
    return None if text.lower() in ("true", "false", "") else path(text)
