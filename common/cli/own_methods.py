"""A user's own optimizer or sync: --optimizer FILE.py:NAME and --sync FILE.py:NAME, with their keywords."""

import argparse
import ast
import difflib
import inspect
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from common.base.code import import_named, takes
from common.base.distributed import World
from common.base.errors import UserError, first_few
from common.checkpoint.attributes import Attributes
from common.cli.parser import Parser
from common.optim.basic import Groups
from common.run.loop import Run
from common.sync.base import Sync

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
_CALLS = {"optimizer": "NAME(groups, lr=, weight_decay=, **keywords)", "sync": "NAME(model, world, **keywords)"}
_HOOKS = {
    "begin_epoch": "epoch",
    "reduce_gradients": "gradients",
    "before_update": "",
    "after_update": "global_step, lr",
}


def is_own(choice: str) -> bool:
    """Whether the value of --optimizer or --sync points to code."""
    return ":" in choice or choice.endswith(".py")


class Keywords(argparse.Action):
    """KEY=VALUE… as a dict. A later key wins, also over that of an earlier such flag."""

    def __call__(self, parser: Any, args: argparse.Namespace, words: Any, _flag: str | None = None) -> None:
        keywords = dict(getattr(args, self.dest))
        for word in words:
            key, equals, text = word.partition("=")
            if not (equals and key.replace("-", "_").isidentifier()):
                raise argparse.ArgumentError(self, f"expected KEY=VALUE, as in betas=0.9,0.99, not {word!r}")
            try:
                keywords[key.replace("-", "_")] = parse_value(text)
            except ValueError:
                forms = "a number, true, false, none, a word, 'quoted text', or several such as 0.9,0.99"
                raise argparse.ArgumentError(self, f"{word} is not evaluated, so its value must be {forms}") from None
        setattr(args, self.dest, dict(sorted(keywords.items())))


KEYWORDS: dict[str, Any] = {"action": Keywords, "nargs": "+", "default": {}, "metavar": "KEY=VALUE"}


def parse_value(text: str) -> Any:
    """Python's literals that JSON can record. A bare word or a path is text."""

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return (tuple if isinstance(node, ast.Tuple) else list)(map(value_of, node.elts))
        if isinstance(node, ast.Name):
            return _WORDS.get(node.id.lower(), node.id)
        if isinstance(value := ast.literal_eval(node), int | float | str | None):
            return value
        raise ValueError(text)

    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return value_of(ast.parse(text, mode="eval").body)
    if re.fullmatch(r"(?!\.\d)(~?/|[^\W\d]|\.)[\w./-]*", text):
        return text
    raise ValueError(text)


def check_choice(parser: Parser, args: argparse.Namespace, kind: str, built_in: Collection[str]) -> None:
    """`kind` is optimizer or sync. The file joins the run's code."""
    spec, flag = getattr(args, kind), f"--{kind}"
    if not is_own(spec):
        if kind in parser.given and spec not in built_in:
            parser.error(f"there is no {flag} {spec}: give {', '.join(built_in)}, or your own as FILE.py:NAME")
        parser.refuse_if_given([f"{kind}_args"], f"with {flag} {spec}", f"it is for {flag} FILE.py:NAME")
    elif is_named_by_command(parser, args, kind):
        try:
            function, module = _imported(spec, kind)
            keywords = getattr(args, f"{kind}_args")
            if kind == "optimizer":
                _require_signature(spec, kind, function, 1, _rates(function, args), keywords)
            else:
                _require_signature(spec, kind, function, 2, {}, keywords)
        except UserError as error:
            parser.error(str(error))
        parser.named_modules.append(module.__name__)


def is_named_by_command(parser: Parser, args: argparse.Namespace, kind: str) -> bool:
    """Or by the script. --evaluate inherits the flag from a run folder, which must never cause an import."""
    return kind in parser.given or getattr(args, kind) == parser.get_default(kind)


def own_default_rate(parser: Parser, given: argparse.Namespace) -> dict[str, float]:
    """That of the optimizer's signature, as when Python calls it."""
    if not (is_own(given.optimizer) and is_named_by_command(parser, given, "optimizer")):
        return {}
    try:
        parameters = inspect.signature(_imported(given.optimizer, "optimizer")[0]).parameters
    except UserError as error:
        parser.error(str(error))
    if "lr" in parser.given or vars(given).get("test"):
        return {}
    if not isinstance(rate := getattr(parameters.get("lr"), "default", None), int | float):
        parser.error(f"{given.optimizer} has no default for lr: give --lr. It is called as {_CALLS['optimizer']}")
    return {"lr": float(rate)}


def build_own_optimizer(args: argparse.Namespace, model: nn.Module, groups: Groups, _ranks: object) -> Any:
    spec, names = args.optimizer, {parameter: name for name, parameter in model.named_parameters()}
    groups = [{**group, "param_names": [*map(names.get, group["params"])]} for group in groups if group["params"]]
    for group in groups:  # as rates, which an optimizer that splits its groups may go on from
        group |= {"lr": args.lr * group.pop("lr_factor")} if "lr_factor" in group else {}
    rates = {group.get("lr") for group in groups}
    function = _imported(spec, "optimizer")[0]
    optimizer = _call(spec, "optimizer", function, groups, **_rates(function, args), **args.optimizer_args)
    _require_usable_optimizer(spec, optimizer, model)
    if len({group["lr"] for group in optimizer.param_groups}) < len(rates):
        raise UserError(f"{spec} drops the `lr` of its groups, so --backbone-lr-factor would do nothing. Keep it.")
    _watch_wrapped_rates(spec, optimizer, names)
    return optimizer


def _require_usable_optimizer(spec: str, optimizer: Any, model: nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"{spec} gives a {type(optimizer).__name__}. It must give a torch.optim.Optimizer.")
    needs = {
        "an argument for its step, such as a closure": not takes(optimizer.step),
        "the graph of the backward pass": getattr(optimizer, "is_second_order", False),  # as timm marks them
        "calls of its train() and eval()": hasattr(optimizer, "train") and hasattr(optimizer, "eval"),
    }
    for need in filter(needs.get, needs):
        raise UserError(f"{spec} needs {need}, which the scripts do not give. Build it in an edited copy of one.")
    if not all("lr" in group for group in optimizer.param_groups) or (".py:" in spec and "lr" in vars(optimizer)):
        raise UserError(
            f"{spec} would miss the schedule, which sets `lr` in its param_groups. Put `lr` in its defaults, and read "
            'group["lr"] in its step. A rate that is meant to stay needs another name than self.lr.'
        )
    held = _parameters_of(optimizer)
    if left_out := [name for name, p in model.named_parameters() if p.requires_grad and p not in held]:
        raise UserError(
            f"{spec} has no group for {first_few(left_out, 3)}, which would never learn. Add one, or give --freeze."
        )


def _watch_wrapped_rates(spec: str, optimizer: torch.optim.Optimizer, trained: Collection[nn.Parameter]) -> None:
    """An optimizer within another gets the schedule only through shared groups, or if the step passes it on."""
    values = [*vars(optimizer).values()]
    for value in values[:]:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    wrapped = [each for each in values if isinstance(each, torch.optim.Optimizer)]
    shared = {*map(id, optimizer.param_groups)}
    groups = [g for each in wrapped if _parameters_of(each) & {*trained} for g in each.param_groups]
    apart = [(group, float(group["lr"])) for group in groups if id(group) not in shared]
    first = float(optimizer.param_groups[0]["lr"])

    def check(*_: object) -> None:
        if optimizer.param_groups[0]["lr"] != first and any(group["lr"] == rate for group, rate in apart):
            raise UserError(
                f"The schedule does not reach an optimizer within {spec}. Share their groups, as in "
                "super().__init__(first.param_groups + second.param_groups, {}), or pass `lr` on in each step."
            )

    if apart:
        optimizer.register_step_post_hook(check)


def _parameters_of(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def attributes_of_optimizer(spec: str, optimizer: torch.optim.Optimizer, world: World) -> dict[str, Attributes]:
    """Empty if it has a state_dict of its own. A library's is not the user's to mend, so nothing in it is refused."""
    if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict:
        return {}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    of_torch = {*vars(torch.optim.Optimizer(parameters, {})), "_warned_capturable_if_run_uncaptured"}
    return {"optimizer_attributes": Attributes(optimizer, world.device, parameters, of_torch, ".py:" in spec)}


def build_own_sync(args: argparse.Namespace, model: nn.Module, run: Run, wrap: Callable[..., Any]) -> Sync:
    spec, world = args.sync, run.world
    # This restores a checkpoint's weights now, so that state which starts afresh on other ranks starts from them.
    run.register(model=model)
    world.copy_from_main(model.state_dict().values())
    sync = _call(spec, "sync", _imported(spec, "sync")[0], model, world, **args.sync_args)
    _require_usable_sync(spec, sync, model)
    # A hook that sends nothing leaves the rest of DDP: rank 0's buffers, and the same parameters with a gradient.
    needs_ddp = sync.is_replicated and sync.module is model
    sync.module = wrap(sync.module, world=world if needs_ddp else World(device=world.device), hook=noop_hook)
    if sync not in sync.rank_state.values():
        saved = [*sync.shared_state.values(), *sync.rank_state.values()]
        elsewhere = [world, *model.modules(), *model.parameters(), *model.buffers(), *saved]
        of_base = {*vars(Sync(model, world)), "is_replicated", "group"}
        state = sync if sync.defines("state_dict") else Attributes(sync, world.device, elsewhere, of_base, True)
        sync.rank_state |= {"sync": state} | ({} if sync.is_replicated else {"own_model": model})
    return sync


def _require_usable_sync(spec: str, sync: Any, model: nn.Module) -> None:
    if not isinstance(sync, Sync):
        raise UserError(f"{spec} gives a {type(sync).__name__}. It must give a subclass of common.sync.Sync.")
    if not hasattr(sync, "rank_state"):
        raise UserError(f"The __init__ of {spec} must call super().__init__(model, world).")
    for hook, arguments in _HOOKS.items():
        if not takes(getattr(sync, hook), *arguments.split()):
            raise UserError(f"{spec} must define `{hook}({', '.join(['self', *filter(None, [arguments])])})`.")
    for name in (name for name in dir(sync) if name.startswith(("before_", "after_")) and name not in _HOOKS):
        raise UserError(f"Nothing calls {name} of {spec}. Name it one of {', '.join(_HOOKS)}, or else _{name}.")
    if sync.module is model and not any(map(sync.defines, ("backward", *[*_HOOKS][1:]))):
        raise UserError(
            f"{spec} would leave the ranks' weights apart, since it exchanges nothing. "
            "Define reduce_gradients(self, gradients) or after_update(self, global_step, lr)."
        )
    if sync.defines("state_dict") != sync.defines("load_state_dict"):
        raise UserError(
            f"{spec} has only one of state_dict and load_state_dict, so it could not resume. Add the other."
        )


def _imported(spec: str, kind: str) -> tuple[Callable[..., Any], ModuleType]:
    function, module = import_named(spec, f"--{kind}")
    other, base = ("sync", Sync) if kind == "optimizer" else ("optimizer", torch.optim.Optimizer)
    if inspect.isclass(function) and issubclass(function, base):
        raise UserError(f"{spec} is no {kind}. Give it as --{other}.")
    return function, module


def _rates(function: Callable[..., Any], args: argparse.Namespace) -> dict[str, float]:
    """An optimizer without weight decay serves where none is asked for."""
    is_left_out = not args.weight_decay and not _accepts(function, "weight_decay")
    return {"lr": args.lr} | ({} if is_left_out else {"weight_decay": args.weight_decay})


def _accepts(function: Callable[..., Any], keyword: str) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(function).bind_partial(**{keyword: None}))
    return False


def _require_signature(
    spec: str, kind: str, function: Callable[..., Any], count: int, ours: Mapping[str, Any], keywords: Mapping[str, Any]
) -> None:
    """It gets `count` values by position, and then our keywords and the user's."""
    signature, flag = inspect.signature(function), f"--{kind}-args"
    if kind == "optimizer" and (taken := sorted(keywords.keys() & {"lr", "weight_decay"})):
        raise UserError(f"{flag} cannot set {taken[0]}. Give --{taken[0].replace('_', '-')}.")
    for key in (key for key in keywords if not _accepts(function, key)):
        known = [name for name in [*signature.parameters][count:] if name not in ours]
        raise UserError(f"{spec} takes no keyword {key}. {_choices(key, known, flag)}")
    for key, value in keywords.items():  # such as the word `no`, which Python takes for true
        if isinstance(value, str) and isinstance(usual := getattr(signature.parameters.get(key), "default", ""), Real):
            raise UserError(f"{key}={value} is text. Give it {'true or false' if type(usual) is bool else 'a number'}.")
    if "weight_decay" in ours and _accepts(function, "lr") and not _accepts(function, "weight_decay"):
        raise UserError(f"{spec} takes no weight_decay. Add that keyword to it, or give --weight-decay 0.")
    try:
        signature.bind(*[None] * count, **ours, **keywords)
    except TypeError as error:
        raise UserError(
            f"{spec} cannot be called as {_CALLS[kind]}: {error}. Change its signature, or the keywords in {flag}."
        ) from None


def _choices(key: str, known: Sequence[str], flag: str) -> str:
    if close := difflib.get_close_matches(key, known, 1):
        return f"Did you mean {close[0]}?"
    return f"Give {flag} some of: {first_few(known, 20)}." if known else f"Leave out {flag}."


def _call(spec: str, kind: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Constructors refuse a value by one of these three errors."""
    try:
        return function(*arguments, **keywords)
    except (ValueError, TypeError, AssertionError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{spec} failed in line {place.lineno} of {Path(place.filename).name}, with {error!r}. "
            f"Check that line, and the values in --{kind}-args."
        ) from error
