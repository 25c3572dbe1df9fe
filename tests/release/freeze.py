"""Freeze the checkout as a release: `python -m tests.release.freeze tests/fixtures/COMMIT`.

It copies the scripts, lists the public names and flags, and leaves a stopped run of each script.
"""

import argparse
import ast
import enum
import inspect
import json
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ["train_imagenet", "train_lowrank", "train_gossip", "trainer_multi"]
# Each stops in the middle of an epoch, with all of its method's state in use.
STOPPED_RUNS = {
    "train_imagenet": (1, 13, "--ema-decay 0.9 --mixup-alpha 0.2 --momentum 0 --lr 0.3"),
    "train_lowrank": (1, 25, ""),
    "train_gossip": (2, 13, "--overlap --momentum 0 --weight-decay 0"),
    "trainer_multi": (1, 23, "--dataset cifar10 --optimizer SLIM --hist-sz 1 --channels-last"),
}
COMMANDS = {
    "train_imagenet": ["", "--data d -a resnet50 --amp --optimizer AdamW --ema-decay 0.9 --lr-schedule cosine"],
    "train_lowrank": ["", "d -a hybrid_resnet50 --lr-warmup True --wd 0.001 --lr-decay-period 5 9"],
    "train_gossip": [
        "",
        "--data d --overlap --comm-dtype bf16 --warmup --nesterov",
        "--all_reduce True --graph_type -1",
    ],
    "trainer_multi": [
        "",
        "--dataset ptb --optimizer adam",
        "--dataset cifar10 --dnn resnet20 --optimizer kfac --damping 0.1 --nsteps-update 2",
        "--recipe mlbfgs --optimizer SLIMBLOCK --fp16",
    ],
}


def parameters(function):
    """Name, kind and default of each. A default that is no plain value is only marked as present."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, bool | int | float | str | None) else "optional"

    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in inspect.signature(function).parameters.values()]


def defined_names(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))


def public_names(module):
    names = {}
    for name, node in defined_names(ast.parse(inspect.getsource(module)).body):
        if name.startswith("_") or name == "log":
            continue
        value, names[name] = getattr(module, name), None
        is_class = isinstance(node, ast.ClassDef)
        if isinstance(node, ast.FunctionDef) or (is_class and has_own_constructor(value)):
            names[name] = parameters(value)
        for member, _ in defined_names(node.body if is_class else []):
            if not member.startswith("_") and hasattr(value, member):
                inner = getattr(value, member)
                names[f"{name}.{member}"] = parameters(inner) if inspect.isfunction(inner) else None
    return names


def has_own_constructor(kind):
    is_special = issubclass(kind, enum.Enum) or getattr(kind, "_is_protocol", False)
    return not is_special and ("__init__" in vars(kind) or "__new__" in vars(kind))


def flags(script):
    """Each spelling's name in `args`, and its default."""
    return {
        spelling: f"{action.dest} {action.default!r}"
        for action in import_module(script).build_parser()._actions
        for spelling in action.option_strings
        if action.default is not argparse.SUPPRESS or action.dest != "help"
    }


def default_folder(script, command):
    return str(import_module(script).parse_args(command.split())[-1].default_output_dir)


def stopped_run_flags(script):
    return ["--test", "--deterministic", "--device", "cpu", "-j", "0", *STOPPED_RUNS[script][2].split()]


def main():
    folder = Path(sys.argv[1]).absolute()
    files = [*sorted(ROOT.glob("common/**/*.py")), *(ROOT / f"{script}.py" for script in SCRIPTS)]
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files]
    interface = {
        "names": {module: public_names(import_module(module)) for module in modules},
        "flags": {script: flags(script) for script in SCRIPTS},
        "folders": {script: {line: default_folder(script, line) for line in COMMANDS[script]} for script in SCRIPTS},
    }
    (folder / "runs").mkdir(parents=True)
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    for script, (ranks, steps, _) in STOPPED_RUNS.items():
        shutil.copy(ROOT / f"{script}.py", folder)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [f"--nproc-per-node={ranks}", f"{script}.py", *stopped_run_flags(script), f"--max-steps={steps}"]
        run = folder / "runs" / script
        env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*torchrun, *command, f"--output-dir=runs/{script}"], cwd=folder, env=env, check=True)
        shutil.rmtree(run / "test-data")  # --test writes the same data again
        (run / ".lock").unlink()
        newest = max(path.name for path in (run / "checkpoints").iterdir()).partition(".")[0]
        for path in (run / "checkpoints").iterdir():
            if not path.name.startswith(newest):
                path.unlink()


if __name__ == "__main__":
    main()
