"""argparse with this project's conventions, and the types of its flags."""

import argparse
import difflib
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from common.base.errors import UserError
from common.base.launchers import exit_before_joining

Defaults = Callable[[argparse.Namespace], Mapping[str, Any]]


class Parser(argparse.ArgumentParser):
    """`-` and `_` are interchangeable, nothing may be abbreviated, and the help shows defaults.

    A flag defines the run, so that changing it takes a new run folder, unless its group `may_change`.
    `@FILE` stands for the flags in that file.
    """

    def __init__(
        self,
        script: str,
        description: str | None,
        test_preset: Mapping[str, Any] | None = None,
        defaults: Defaults = lambda _: {},
    ) -> None:
        """`defaults` makes some depend on the flags that are given."""
        super().__init__(f"{script}.py", "%(prog)s [flags]", description, allow_abbrev=False)
        self.script = script
        self.command: tuple[str, ...] = ()
        self.warnings: list[str] = []
        self.given: set[str] = set()  # the names in `args` of the flags on the command line
        self.evaluated: dict[str, Any] = {}  # the config of the run whose weights --evaluate scores
        self._test_preset, self._dependent_defaults = test_preset or {}, defaults
        self._changeable_groups: list[argparse._ArgumentGroup] = []
        self._ignored: dict[str, str] = {}
        self._ignored_group: argparse._ArgumentGroup | None = None
        self.rare_groups: list[argparse._ArgumentGroup] = []
        self._actions[0].help = "show the everyday flags"
        self.add_argument("--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help="show every flag")

    def group(self, title: str, *, may_change: bool = False, rare: bool = False) -> argparse._ArgumentGroup:
        """--help leaves a `rare` group to --help-all, but for the flags that help.py names."""
        group = self.add_argument_group(f"{title} (may change when a run continues)" if may_change else title)
        if may_change:
            self._changeable_groups.append(group)
        if rare:
            self.rare_groups.append(group)
        return group

    def format_help(self) -> str:
        from common.cli.help import full_help

        return full_help(self)

    def print_help(self, file: Any = None) -> None:
        from common.cli.help import everyday_help

        print(everyday_help(self), end="", file=file)

    def alias(self, name: str, existing: str) -> None:
        action = self._option_string_actions[existing]
        action.option_strings = [*action.option_strings, name]
        self._option_string_actions[name] = action

    def describe_default(self, flag: str, default: str) -> None:
        """For the help of a flag whose default depends on others."""
        action = self._option_string_actions[flag]
        action.help = f"{action.help} (default: {default})"

    def ignore(self, *names: str, because: str, nargs: str = "?") -> None:
        """Accept flags of the script's original that have no effect here, with one warning."""
        if self._ignored_group is None:
            self._ignored_group = self.group("accepted for old commands, with a warning", rare=True)
        for name in names:
            action = self._ignored_group.add_argument(
                name,
                nargs=nargs,
                const=True if nargs == "?" else None,
                default=argparse.SUPPRESS,
                metavar="X",
                help=f"has no effect: {because}",
            )
            self._ignored[action.dest] = f"{name} has no effect: {because}."

    def parse(
        self,
        argv: Sequence[str] | None = None,
        defaults: Defaults = lambda _: {},
    ) -> argparse.Namespace:
        """The flags. These `defaults` win over the parser's own. Under --test the preset wins."""
        argv = sys.argv[1:] if argv is None else argv
        self.command = (self.prog, *argv)
        spelled = self._spelled_out(argv)
        if len(spelled) > len(argv):
            from common.cli.args_file import as_the_run_began

            spelled = as_the_run_began(self, spelled, lambda words: self._with_defaults(words, defaults, {}))
        actions = (self._option_string_actions.get(word.partition("=")[0]) for word in spelled)
        self.given = {action.dest for action in actions if action}
        args, self.evaluated = self._with_defaults(spelled, defaults, {}), {}
        if getattr(args, "evaluate", False) and hasattr(args, "init_from"):
            from common.cli.evaluated import evaluated_run

            self.evaluated, inherited = evaluated_run(self, args)
            args = self._with_defaults(spelled, defaults, inherited)
        self.warnings = [warning for name, warning in self._ignored.items() if vars(args).pop(name, None) is not None]
        return args

    def warn_if_given(self, names: Iterable[str], where: str) -> None:
        """For flags that this run has no use for."""
        if given := self._given_among(names):
            self.warnings.append(f"No effect {where}: {given}.")

    def refuse_if_given(self, names: Iterable[str], where: str, fix: str) -> None:
        """For flags whose wish this run cannot grant."""
        if given := self._given_among(names):
            self.error(f"{given} cannot be used {where}: {fix}")

    def resolved_flags(self, args: argparse.Namespace) -> dict[str, Any]:
        return _as_json(vars(args))

    def defining_flags(self, args: argparse.Namespace) -> list[str]:
        """The names of the flags that define the run."""
        changeable = {action.dest for group in self._changeable_groups for action in group._group_actions}
        changeable.add("auto_precision")  # the run itself remembers what that came to
        return [name for name in vars(args) if name not in changeable and name not in self._ignored]

    def training_flags(self, args: argparse.Namespace) -> dict[str, Any]:
        """Those flags, where they are not at their defaults."""
        flags = self.resolved_flags(args)
        return {
            name: flags[name] for name in self.defining_flags(args) if flags[name] != _as_json(self.get_default(name))
        }

    def error(self, message: str) -> NoReturn:
        exit_before_joining(f"{message.rstrip('.')}. See {self.prog} --help-all.", status=2)

    def _with_defaults(self, argv: list[str], defaults: Defaults, inherited: Mapping[str, Any]) -> argparse.Namespace:
        args = self._parse(argv, inherited)
        preset = self._test_preset if getattr(args, "test", False) else {}
        return self._parse(argv, {**self._dependent_defaults(args), **defaults(args), **preset, **inherited})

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
            from common.cli.args_file import find_args_file, read_args_file

            file = find_args_file(word[1:])
            if file.resolve() in open_files:
                self.error(f"{file} includes itself")
            try:
                inner = read_args_file(file, self._option_string_actions)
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


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(parser.format_help(), end="")
        parser.exit()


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
probability = _number(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
