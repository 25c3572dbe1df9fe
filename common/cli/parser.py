"""argparse with this project's conventions, its two pages of help, and the types of its flags."""

import argparse
import copy
import difflib
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from common.base.code import shipped_files
from common.base.errors import UserError
from common.base.files import read_lines
from common.base.launchers import exit_before_joining

Defaults = Callable[[argparse.Namespace], Mapping[str, Any]]
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""")  # shlex would also cut `run#2` short
# A script's other groups follow these, unless they are `rare`.
EVERYDAY = {
    "data": "--data --dataset --val-split --image-size --dali --workers --num-steps --epoch-tokens",
    "model": "--arch --pretrained --init-from",
    "training": "--recipe --epochs --batch-size --optimizer --lr --weight-decay --lr-schedule --warmup-epochs --seed",
    "speed": "--precision --compile --sync --overlap --comm-dtype",
    "run": "--output-dir --fresh --deterministic --print-freq --evaluate --test",
}


class Parser(argparse.ArgumentParser):
    """`-` and `_` are interchangeable, nothing may be abbreviated, and the help shows defaults.

    A flag defines the run, so that changing it takes a new run folder, unless its group `may_change`.
    `@FILE` stands for the flags in that file.
    """

    def __init__(self, script: str, description: str | None, defaults: Defaults = lambda _: {}) -> None:
        """`defaults` makes some depend on the flags that are given."""
        super().__init__(f"{script}.py", "%(prog)s [flags]", description, allow_abbrev=False)
        self.script = script
        self.command: tuple[str, ...] = ()
        self.warnings: list[str] = []
        self.objections: list[str] = []  # to a new run
        self.dropped: list[str] = []  # the names of the given flags that have no effect
        self.fitted: dict[str, Any] = {}  # the values that gave way to ones that fit --epochs
        self.given: set[str] = set()  # the names in `args` of the flags on the command line
        self.evaluated: dict[str, Any] = {}  # the config of the run whose weights --evaluate scores
        self.known_modules = len(sys.modules)
        self.named_modules: list[str] = []  # that the flags point to, and that are part of the run's code
        # What adds a group of flags may add to these. Later defaults win, and `run_settings` makes the checks.
        self.defaults: list[Defaults] = [defaults]
        self.checks: list[Callable[[Parser, argparse.Namespace], None]] = []
        self.inherit: Callable[[Parser, argparse.Namespace], tuple[dict[str, Any], dict[str, Any]]] | None = None
        self.typed: set[str] = set()  # those of `given` that are not from an @FILE
        self._changeable_groups: list[argparse._ArgumentGroup] = []
        self._ignored: dict[str, str] = {}
        self._ignored_group: argparse._ArgumentGroup | None = None
        self.rare_groups: list[argparse._ArgumentGroup] = []
        self._actions[0].help = "show the everyday flags"
        self.add_argument("--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help="show every flag")

    def group(self, title: str, *, may_change: bool = False, rare: bool = False) -> argparse._ArgumentGroup:
        """--help leaves a `rare` group to --help-all, but for the `EVERYDAY` flags."""
        group = self.add_argument_group(f"{title} (may change when a run continues)" if may_change else title)
        if may_change:
            self._changeable_groups.append(group)
        if rare:
            self.rare_groups.append(group)
        return group

    def format_help(self) -> str:
        return _page(self, [(group.title, group._group_actions) for group in self._action_groups])

    def print_help(self, file: Any = None) -> None:
        print(_everyday_help(self), end="", file=file)

    def alias(self, name: str, existing: str) -> None:
        action = self._option_string_actions[existing]
        action.option_strings = [*action.option_strings, name]
        self._option_string_actions[name] = action

    def describe_default(self, flag: str, default: str) -> None:
        """For the help of a flag whose default depends on others."""
        action = self._option_string_actions[flag]
        action.help = f"{action.help} (default: {default})"

    def ignore(self, *names: str, because: str, nargs: str = "?", only: Sequence[str] = ()) -> None:
        """Accept flags of the script's original that have no effect here, with one warning.

        With `only`, any other value would ask for another experiment, and is refused.
        """

        def check(text: str) -> str:
            if only and text.lower() not in only:
                raise argparse.ArgumentTypeError(f"only {only[0]} is implemented: {because}")
            return text

        if self._ignored_group is None:
            self._ignored_group = self.group("accepted for old commands, with a warning", rare=True)
        for name in names:
            action = self._ignored_group.add_argument(
                name,
                nargs=nargs,
                type=check,
                const=True if nargs == "?" else None,
                default=argparse.SUPPRESS,
                metavar="X",
                help=f"has no effect: {because}",
            )
            self._ignored[action.dest] = f"{name} has no effect: {because}."

    def parse(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        argv = sys.argv[1:] if argv is None else argv
        self.command = (self.prog, *argv)
        spelled = self._spelled_out(argv)
        self.given, self.typed = self._names_in(spelled), self._names_in(map(self._respell, argv))
        self.objections, self.dropped, self.fitted, self.named_modules = [], [], {}, []
        args, self.evaluated = self._with_defaults(spelled, {}), {}
        if self.inherit and args.evaluate:
            self.evaluated, inherited = self.inherit(self, args)
            args = self._with_defaults(spelled, inherited)
        self.warnings = [warning for name, warning in self._ignored.items() if vars(args).pop(name, None) is not None]
        return args

    def warn_if_given(self, names: Iterable[str], where: str) -> None:
        """For flags of speed that this run has no use for."""
        if given := self._given_among(names):
            self.warnings.append(f"No effect {where}: {given}.")

    def drop_if_given(self, names: Iterable[str], where: str, fix: str | None = None) -> None:
        """For flags that ask for an experiment which this run is not. No row of the report is named for them.

        With a `fix`, they refuse a new run, unless they are from an @FILE, which may serve many runs.
        """
        given = self.given.intersection(names)
        self.dropped += sorted(given)
        refused = given & self.typed if fix else set()
        self.warn_if_given(given - refused, where)
        if refused:
            self.objections.append(f"{self._given_among(refused)} would have no effect {where}: {fix}.")

    def refuse_if_given(self, names: Iterable[str], where: str, fix: str) -> None:
        """For flags whose wish this run cannot grant."""
        if given := self._given_among(names):
            self.error(f"{given} cannot be used {where}: {fix}")

    def resolved_flags(self, args: argparse.Namespace) -> dict[str, Any]:
        return _as_json(vars(args))

    def defining_flags(self, args: argparse.Namespace) -> list[str]:
        """The names of the flags that define the run."""
        changeable = {action.dest for group in self._changeable_groups for action in group._group_actions}
        return [name for name in vars(args) if name not in changeable and name not in self._ignored]

    def training_flags(self, args: argparse.Namespace) -> dict[str, Any]:
        """Those flags, where they are not at their defaults."""
        flags = self.resolved_flags(args)
        return {
            name: flags[name] for name in self.defining_flags(args) if flags[name] != _as_json(self.get_default(name))
        }

    def error(self, message: str) -> NoReturn:
        exit_before_joining(f"{message.rstrip('.')}{'.' * (message[-1] != '?')} See {self.prog} --help-all.", status=2)

    def named_paths(self, args: argparse.Namespace) -> dict[str, Path]:
        """Those of the defining flags. Plain text counts if it looks like a file's name, unlike `gossip`."""
        paths = {}
        for name in sorted({*self.defining_flags(args)} - {"train_labels"}):  # whose rows are in the data's fingerprint
            value = getattr(args, name)
            numbered = enumerate(value if isinstance(value, list) else [value], 1)
            for place, each in value.items() if isinstance(value, dict) else numbered:
                if isinstance(each, Path) or (isinstance(each, str) and {"/", "."} & {*each}):
                    paths[f"--{name.replace('_', '-')}" + f" {place}" * (place != 1)] = Path(each)
        return paths

    def _with_defaults(self, argv: list[str], inherited: Mapping[str, Any]) -> argparse.Namespace:
        given = self._parse(argv, inherited)
        chosen = {name: value for defaults in self.defaults for name, value in defaults(given).items()}
        return self._parse(argv, {**chosen, **inherited})

    def _names_in(self, words: Iterable[str]) -> set[str]:
        actions = (action for word in words for action in self._actions_in(word))
        return {action.dest for action in actions if not isinstance(action, Spelling)}

    def _actions_in(self, word: str) -> list[argparse.Action]:
        """Also of `-b32` and `-eb32`."""
        if action := self._option_string_actions.get(word.partition("=")[0]):
            return [action]
        if action := self._option_string_actions.get(word[:2]):
            return [action, *(self._actions_in(f"-{word[2:]}") if action.nargs == 0 else [])]
        return []

    def _given_among(self, names: Iterable[str]) -> str:
        return ", ".join(sorted(f"--{name.replace('_', '-')}" for name in self.given.intersection(names)))

    def _parse(self, argv: list[str], preset: Mapping[str, Any]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(argv, argparse.Namespace(**preset))
        if unknown:
            close = difflib.get_close_matches(unknown[0].partition("=")[0], self._option_string_actions, 1, 0.7)
            self.error(f"unknown argument {unknown[0]}" + (f" (did you mean {close[0]}?)" if close else ""))
        return args

    def _spelled_out(self, argv: Sequence[str], open_files: tuple[Path, ...] = ()) -> list[str]:
        words: list[str] = []
        for word in argv:
            flag = self._option_string_actions.get(words[-1]) if words else None
            if not word.startswith("@") or (flag and flag.nargs in (None, "+")):  # then it is that flag's value
                words.append(self._respell(word))
                continue
            file = find_args_file(word[1:])
            if file.resolve() in open_files:
                self.error(f"{file} includes itself")
            try:
                inner = read_args_file(file)
            except (UserError, ValueError) as error:
                self.error(f"{word}: {error}")
            words += self._spelled_out(inner, (*open_files, file.resolve()))
        return words

    def _respell(self, word: str) -> str:
        name, equals, value = word.partition("=")
        if name.startswith("--"):
            for known in self._option_string_actions:
                if known.replace("_", "-") == name.replace("_", "-"):
                    return known + equals + value
        return word


class Spelling(argparse.Action):
    """The action of an original's flag that restates shared ones. `means` turns its value into theirs."""

    def __init__(self, *given: Any, means: Callable[[Any], Mapping[str, Any]], **named: Any) -> None:
        super().__init__(*given, **named)
        self.default, self._means = argparse.SUPPRESS, means

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, _flag: str | None = None) -> None:
        try:
            shared = self._means(value)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from error
        if shared:
            vars(args).update(shared)
            parser.given.add(self.dest)


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.format_help(), end="")
        parser.exit()


def find_args_file(name: str) -> Path:
    """`recipes/NAME.args` is one of ours, unless the working directory has that file."""
    file = Path(name).expanduser()
    ours = shipped_files() / file
    return ours if file.parent == Path("recipes") and not os.path.lexists(file) and ours.is_file() else file


def read_args_file(file: Path) -> list[str]:
    return shlex.split("\n".join(without_comment(line).removesuffix("\\") for _, line in read_lines(file)))


def without_comment(line: str) -> str:
    return _COMMENT.sub(r"\1", line).rstrip()


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def boolean(text: str) -> bool:
    """Any letter case. The empty string is false, as in `--flag=`."""
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0", ""):
        return False
    raise argparse.ArgumentTypeError(f"expected True or False, not {text!r}")


BOOL: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}  # `--flag` or `--flag False`


def path(text: str) -> Path:
    """Expands `~`, which a shell leaves alone in `--flag=~/x`."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty; is a variable unset?")
    return Path(text).expanduser()


def _number(kind: type, is_allowed: Callable[[float], bool], expected: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = kind(text)
            if math.isfinite(value) and is_allowed(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return convert


positive_int = _number(int, lambda value: value > 0, "a whole number above 0")
non_negative_int = _number(int, lambda value: value >= 0, "a whole number, 0 or more")
positive_float = _number(float, lambda value: value > 0, "a number above 0")
non_negative_float = _number(float, lambda value: value >= 0, "a number, 0 or more")
fraction = _number(float, lambda value: 0 < value < 1, "a fraction between 0 and 1, such as 0.02")
decay = _number(float, lambda value: 0 <= value < 1, "a number from 0 to under 1, such as 0.95")
probability = _number(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = all(action.default is not nothing for nothing in (None, False, argparse.SUPPRESS))
        shown = has_default and action.default not in ([], {}) and "(default" not in (action.help or "")
        return f"{action.help} (default: %(default)s)" if shown else action.help or ""


def _everyday_help(parser: Parser) -> str:
    known: Mapping[str, argparse.Action] = parser._option_string_actions
    sections = {
        title: [(known[flag], flag) for flag in flags.split() if flag in known] for title, flags in EVERYDAY.items()
    }
    placed = {action for flags in sections.values() for action, _ in flags} | {known["--help"], known["--help-all"]}
    for group in parser._action_groups:
        if group not in parser.rare_groups:
            own = [(action, "") for action in group._group_actions if action not in placed]
            sections.setdefault((group.title or "").partition(" (may change")[0], []).extend(own)
    example = ", such as @recipes/classic.args" * ("--recipe" in known)
    ending = f"@FILE reads flags from a file{example}.\n--help-all shows every flag."
    return _page(parser, [(title, [_briefly(*flag) for flag in flags]) for title, flags in sections.items()], ending)


def _briefly(action: argparse.Action, flag: str) -> argparse.Action:
    """Under one name, and a single letter if it has one."""
    brief, names = copy.copy(action), action.option_strings
    long = [flag] if flag else [name for name in names if name.startswith("--")][:1]
    brief.option_strings = [name for name in names if len(name) == 2] + long or names
    return brief


def _page(parser: Parser, sections: Sequence[tuple[str | None, Sequence[argparse.Action]]], ending: str = "") -> str:
    formatter = _Formatter(parser.prog, max_help_position=26)
    formatter.add_usage(parser.usage, [], [])
    formatter.add_text(parser.description)
    for title, actions in sections:
        formatter.start_section(title)
        formatter.add_arguments(actions)
        formatter.end_section()
    formatter.add_text(ending or None)
    return formatter.format_help()
