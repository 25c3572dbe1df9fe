"""--help with the flags that people use, and --help-all with every one."""

import argparse
import copy
from collections.abc import Mapping, Sequence

from common.cli.parser import Parser

# A script's other groups follow these, unless they are `rare`.
EVERYDAY = {
    "data": "--data --dataset --val-split --image-size --dali --workers",
    "model": "--arch --pretrained --init-from",
    "training": "--recipe --epochs --batch-size --optimizer --lr --weight-decay --lr-schedule --warmup-epochs --seed",
    "speed": "--precision --compile --sync --overlap --comm-dtype",
    "run": "--output-dir --fresh --deterministic --evaluate --test",
}
_ENDING = "@FILE reads flags from a file, such as @recipes/classic.args.\n--help-all shows every flag."


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = all(action.default is not nothing for nothing in (None, False, argparse.SUPPRESS))
        shown = has_default and action.default != [] and "(default" not in (action.help or "")
        return f"{action.help} (default: %(default)s)" if shown else action.help or ""


def full_help(parser: Parser) -> str:
    return _page(parser, [(group.title, group._group_actions) for group in parser._action_groups])


def everyday_help(parser: Parser) -> str:
    known: Mapping[str, argparse.Action] = parser._option_string_actions
    sections = {
        title: [(known[flag], flag) for flag in flags.split() if flag in known] for title, flags in EVERYDAY.items()
    }
    placed = {action for flags in sections.values() for action, _ in flags} | {known["--help"], known["--help-all"]}
    for group in parser._action_groups:
        if group not in parser.rare_groups:
            own = [(action, "") for action in group._group_actions if action not in placed]
            sections.setdefault((group.title or "").partition(" (may change")[0], []).extend(own)
    return _page(parser, [(title, [_briefly(*flag) for flag in flags]) for title, flags in sections.items()], _ENDING)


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
