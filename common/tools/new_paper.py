"""Copy a script, with all that it needs, into a new folder for a paper.

python -m common.tools.new_paper DIR
"""

import argparse
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from common.base.code import COMMON, shipped_files
from common.base.console import printable, printable_lines
from common.base.errors import UserError

_PARSER_NAME = re.compile(r'(?<=cli\.Parser\(")\w+')
# An example finds the checkout's common/ by these lines.
_PATH_LINES = re.compile(r"import sys\nfrom pathlib import Path\n\nsys\.path\.append.*\n\n")
_GITIGNORE = "/runs/\n__pycache__/\n.venv/\nslurm-*.out\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m common.tools.new_paper", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=lambda text: Path(text).expanduser(), metavar="DIR", help="a folder that is new or empty")
    add("--script", default="train_imagenet.py", help="the script or example to copy (default: %(default)s)")
    add("--name", default="train_paper.py", help="the copy's name (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        script = start_paper(args.folder, args.script, args.name)
    except UserError as error:
        raise SystemExit(f"error: {printable_lines(error)}") from None
    except OSError as error:
        raise SystemExit(f"error: Cannot copy to {printable(args.folder)}: {printable(error)}") from None
    print(f"Wrote {printable(script)}, and beside it common/, recipes/, slurm/, requirements.txt and the licence.")


def start_paper(folder: Path, script: str, name: str) -> Path:
    """The copy takes its new name for its run folders and checkpoints too."""
    source, name, shipped = _find_script(script), name.removesuffix(".py"), shipped_files()
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name == "common":
        raise UserError(f"--name {name} cannot name a script. Use letters, digits and _, as in train_paper.py.")
    if folder.exists() and (not folder.is_dir() or any(file.name != ".git" for file in folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and nothing in it is overwritten. Name a new one.")
    parts = {"common": COMMON, "recipes": shipped / "recipes", "slurm": shipped / "slurm"}
    if any(folder.resolve().is_relative_to(part.resolve()) for part in parts.values()):
        raise UserError(f"{folder} lies inside what is copied. Name a folder elsewhere.")

    for part, place in parts.items():
        shutil.copytree(place, folder / part, ignore=shutil.ignore_patterns("__pycache__", "shipped"))
    shutil.copy(shipped / "requirements.txt", folder)
    shutil.copy(shipped / "LICENSE", folder)
    (folder / ".gitignore").write_text(_GITIGNORE)
    text = _PATH_LINES.sub("", _PARSER_NAME.sub(name, source.read_text("utf-8"), count=1))
    usage, end, code = text.partition('\n"""\n')
    usage = usage.replace(source.relative_to(shipped).as_posix(), f"{name}.py")
    (copy := folder / f"{name}.py").write_text(usage + end + code, "utf-8")
    return copy


def _find_script(name: str) -> Path:
    files = sorted([*shipped_files().glob("*.py"), *shipped_files().glob("examples/*.py")])
    scripts = {file.stem: file for file in files if _PARSER_NAME.search(file.read_text("utf-8"))}
    if Path(name).stem not in scripts:
        raise UserError(f"There is no script {name}. Give --script one of {', '.join(scripts)}.")
    return scripts[Path(name).stem]


if __name__ == "__main__":
    main()
