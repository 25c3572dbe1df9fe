"""Copy a script, with the files that it can import, the sweep and the report, into a new folder for a paper.

python -m common.tools.new_paper DIR [--lean] [--with NAME...]
"""

import argparse
import ast
import platform
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from common.base.code import COMMON, shipped_files
from common.base.console import printable
from common.base.errors import UserError
from common.base.signals import running_tool

_PARSER_NAME = re.compile(r'(?<=cli\.Parser\(")\w+')
# An example finds the checkout's common/ by these lines.
_PATH_LINES = re.compile(r"import sys\nfrom pathlib import Path\n\nsys\.path\.append.*\n\n")
_TAKEN = {"common", "torch", "torchvision", "numpy", "PIL", *sys.stdlib_module_names}  # a script would hide these
_GITIGNORE = "/runs/\n*.pt\n__pycache__/\n.venv/\nslurm-*.out\n"
_CLI, _GENERATED_DATA = COMMON / "cli/__init__.py", COMMON / "tasks/synthetic.py"
_TOOLS = [COMMON / f"tools/{name}.py" for name in ("report", "curves", "sweep")]
_FOR_PROGRAMS = [
    COMMON / f"{name}.py" for name in ("models/trained", "tools/check_data", "tools/pack", "tools/predict")
]
# A file's name says what it is for, except for these.
_FLAG_VALUES = {
    "mlbfgs": "slim slimblock",
    "local": "slowmo diloco",
    "resident": "mnist cifar10 cifar100",
    "labels": "tables",
    "tars": "shards",
    "text": "ptb",
    "gpt": "text",
    "speech": "an4",
}
_PARTS = ("__init__", "tar_files")  # which come with others
_README = """# {name}

Training code, made from `{source}` of training-scripts.
`{name}.py` is the experiment, and `common/` is what it uses.

```sh
pip install -r requirements.txt
python {name}.py --help
{commands}
sbatch slurm/one_node.sbatch {name}.py  # with the same flags
python -m common.tools.sweep PLAN  # tunes methods alike; its --help shows a plan
python -m common.tools.report FOLDER  # a table and a figure of the runs in it, such as runs/
```

Repeat a command to continue its run. With `--deterministic`, on equal hardware and with as many ranks and threads, it
ends with the same weights as an unbroken run.

## Versions

When this folder was made, these were installed: {versions}.
"""
_LEFT_OUT = """
## Left out

To add one of these, copy its files from `common/` of training-scripts to the same places here. That changes the code
that runs record, so the report then needs `--ignore code` to pool earlier and later runs.

| For | Files |
|---|---|
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m common.tools.new_paper", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=lambda text: Path(text).expanduser(), metavar="DIR", help="a folder that is new or empty")
    add("--script", default="train_imagenet.py", help="the script or example to copy (default: %(default)s)")
    add("--name", default="train_paper.py", help="the copy's name (default: %(default)s)")
    add("--lean", action="store_true", help="leave out the optional methods and data formats")
    add("--with", dest="more", nargs="+", default=[], metavar="NAME", help="copy these too, such as kfac or predict")
    args = parser.parse_args(argv)
    with running_tool():
        try:
            script = start_paper(args.folder, args.script, args.name, lean=args.lean, more=args.more)
        except OSError as error:
            raise UserError(f"Cannot copy to {args.folder}: {error}") from None
    files = [*script.parent.glob("common/**/*.py")]
    lines = sum(len(file.read_bytes().splitlines()) for file in files)
    print(
        f"Wrote {printable(script)}, with {len(files)} files of common/ ({lines:,} lines). README.md has the commands."
    )


def start_paper(folder: Path, script: str, name: str, *, lean: bool = False, more: Sequence[str] = ()) -> Path:
    """The copy takes its new name for its run folders and checkpoints too."""
    source, name, shipped = _find_script(script), name.removesuffix(".py"), shipped_files()
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in _TAKEN:
        raise UserError(f"--name {name} cannot name a script. Use letters, digits and _, and no library's name.")
    if folder.exists() and (not folder.is_dir() or any(file.name != ".git" for file in folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and nothing in it is overwritten. Name a new one.")
    if any(
        folder.resolve().is_relative_to(part.resolve()) for part in (COMMON, shipped / "recipes", shipped / "slurm")
    ):
        raise UserError(f"{folder} lies inside what is copied. Name a folder elsewhere.")
    files, left_out = _choose_files(source, more, lean=lean)

    for file in files:
        (copy := folder / "common" / file.relative_to(COMMON)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(_only_names_from(files).encode() if file == _CLI else file.read_bytes())
    if is_classifier := "add_shared_flags" in source.read_text("utf-8"):
        shutil.copytree(shipped / "recipes", folder / "recipes")
    for job in shutil.copytree(shipped / "slurm", folder / "slurm").iterdir():
        job.write_text(re.sub(r"train_imagenet\.py.*", f"{name}.py FLAG...", job.read_text()))
    has_dali = COMMON / "data/pipeline/dali.py" in files and is_classifier
    unwanted = r".*`make .*\n" if has_dali else r".*(`make |dali).*\n"
    (folder / "requirements.txt").write_text(re.sub(unwanted, "", (shipped / "requirements.txt").read_text()))
    shutil.copy(shipped / "LICENSE", folder)
    (folder / ".gitignore").write_text(_GITIGNORE)
    text = _PATH_LINES.sub("", _PARSER_NAME.sub(name, source.read_text("utf-8"), count=1))
    usage, end, code = text.partition('\n"""\n')
    usage = usage.replace(original := source.relative_to(shipped).as_posix(), f"{name}.py")
    if not has_dali:
        usage = usage.replace(" --dali", "")
    for stem in left_out:  # an example that needs it would fail here
        values = "|".join(_FLAG_VALUES.get(stem, stem).split())
        usage = re.sub(rf"\n *(torchrun|python) .* ({values})\b.*", "", usage)
    (folder / "README.md").write_text(
        _readme(name, original, usage, left_out, has_test=source.parent == shipped), "utf-8"
    )
    (copy := folder / f"{name}.py").write_text(usage + end + code, "utf-8")
    return copy


def _find_script(name: str) -> Path:
    files = sorted([*shipped_files().glob("*.py"), *shipped_files().glob("examples/*.py")])
    scripts = {file.stem: file for file in files if _PARSER_NAME.search(file.read_text("utf-8"))}
    if Path(name).stem not in scripts:
        raise UserError(f"There is no script {name}. Give --script one of {', '.join(scripts)}.")
    return scripts[Path(name).stem]


def _choose_files(script: Path, more: Sequence[str], *, lean: bool) -> tuple[set[Path], dict[str, list[Path]]]:
    """Those to copy, and by its name, what each part that is left out would add.

    The optional methods and formats are the files that are imported only within functions.
    """
    used = {node.attr for node in ast.walk(_parsed(script)) if isinstance(node, ast.Attribute)}
    used |= {node.id for node in ast.walk(_parsed(script)) if isinstance(node, ast.Name)}
    of_cli = [node for node in _imports(_CLI, True) if not lean or used & {alias.name for alias in node.names}]
    roots = [*_files_of([*_imports(script, True), *of_cli]), *_TOOLS]
    roots += [COMMON / "sync/gossip.py"] * (script.stem == "train_gossip")  # its default --sync
    reachable = _reached(roots, within_functions=True)
    files = _reached([*roots, *{_GENERATED_DATA} & reachable], within_functions=not lean)
    lazy = {node for file in reachable for node in {*_imports(file, True)} - {*_imports(file, False)}}
    optional = {file.stem: file for file in sorted({*_files_of(lazy), *_FOR_PROGRAMS}) if file.stem not in _PARTS}
    for name in more:
        stem = next((stem for stem, values in _FLAG_VALUES.items() if name.lower() in values.split()), name.lower())
        if stem not in optional:
            choices = ", ".join(sorted(stem for stem, file in optional.items() if file not in files))
            raise UserError(f"--with {name} is no optional part. Give, with spaces between them, some of: {choices}.")
        files |= _reached([optional[stem], optional.get(name.lower(), optional[stem])], within_functions=not lean)
    lacking = {stem: sorted(_reached([file], within_functions=False) - files) for stem, file in optional.items()}
    return files, {stem: missing for stem, missing in lacking.items() if missing}


def _reached(roots: Iterable[Path], *, within_functions: bool) -> set[Path]:
    found, waiting = set(), [*roots]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += [folder / "__init__.py" for folder in file.parents if folder.is_relative_to(COMMON)]
            waiting += () if file == _CLI else _files_of(_imports(file, within_functions))
    return found


@cache
def _imports(file: Path, within_functions: bool) -> list[ast.ImportFrom]:
    nodes = ast.walk(_parsed(file)) if within_functions else _parsed(file).body
    return [node for node in nodes if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("common.")]


def _files_of(imports: Iterable[ast.ImportFrom]) -> Iterator[Path]:
    for node in imports:
        module = COMMON.joinpath(*str(node.module).split(".")[1:])
        for place in (module, *(module / alias.name for alias in node.names)):
            yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


@cache
def _parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes())


def _only_names_from(files: set[Path]) -> str:
    """The text of cli/__init__.py, without the imports of files that are not copied."""
    lines = _CLI.read_text("utf-8").splitlines(keepends=True)
    for node in reversed(_imports(_CLI, False)):
        if not files.issuperset(_files_of([node])):
            del lines[node.lineno - 1 : node.end_lineno]
    return "".join(lines)


def _readme(name: str, source: str, usage: str, left_out: dict[str, list[Path]], *, has_test: bool) -> str:
    examples = re.findall(r"^ *((?:torchrun|python) (?!.*--test).*)", usage, re.MULTILINE)
    commands = "\n".join([f"python {name}.py --test  # needs no data"] * has_test + examples)
    installed = {each.name: each.version for each in distributions()}
    ours = sorted(each for each in installed if re.fullmatch(r"(?i)torch(vision)?|numpy|pillow|nvidia-dali.*", each))
    versions = ", ".join([f"Python {platform.python_version()}", *(f"{each} {installed[each]}" for each in ours)])
    rows = (
        f"| {', '.join([stem, *_FLAG_VALUES.get(stem, '').split()])} | "
        f"{', '.join(f'`{file.relative_to(COMMON)}`' for file in files)} |\n"
        for stem, files in left_out.items()
    )
    text = _README.format(name=name, source=source, commands=commands, versions=versions)
    return text + (_LEFT_OUT + "".join(rows) if left_out else "")


if __name__ == "__main__":
    main()
