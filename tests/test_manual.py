"""The commands of the README and the tutorial run, at a tiny size, and the manual's links lead somewhere."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.helpers import assert_same_weights, enter, events, needs_dali
from tests.testbed.jobs import ROOT, Job

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = ["--epochs", 1, "-b", 4, "-j", 0, "--device", "cpu"]
# bash expands loops, variables and quotes. These functions print each command in place of running it.
RECORDER = """
record() { printf '%s\\0' "$@"; echo; }
python() { record python "$@"; }; torchrun() { record torchrun "$@"; }; cd() { record cd "$@"; }
make() { [ "$1" != demo ] || eval "$(sed -n 's|^\\t$(BIN)/torchrun|torchrun|p' "$MAKEFILE")"; }
pip() { :; }; source() { :; }
"""


def blocks(page, kinds):
    return re.findall(rf"```({kinds})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(block, home):
    env = {**os.environ, "HOME": str(home), "MAKEFILE": str(ROOT / "Makefile")}
    lines = subprocess.check_output(["bash", "-ec", RECORDER + block], env=env, text=True).splitlines()
    return [line.split("\0")[:-1] for line in lines]


def run_module(name, *flags):
    sys.argv = [name, *flags]
    runpy.run_module(name, run_name="__main__")


def run_small(command, folder):
    """On at most two ranks, for a few steps, and without downloading weights."""
    program, *words = command
    here = partial(enter, folder)
    if words[:2] == ["-m", "common.tools.sweep"]:
        return run_small_sweep(words[2], folder)
    if words[0] == "-m":
        return Job(run_module, words[1:], prepare=here).succeed()
    start = next(place for place, word in enumerate(words) if word.endswith(".py"))
    script, *flags = (word for word in words[start:] if word != "--pretrained")
    if "--test" not in flags:
        flags += SMALL if "examples" in script else [*SMALL, "--iters", 2]
        flags += ["--width", 8, "-b", 64] if "fast_cifar" in script else ["--image-size", 32]
    path = folder / script if (folder / script).exists() else ROOT / script
    return Job(path, flags, 2 if program == "torchrun" else 1, prepare=here).succeed()


def run_small_sweep(plan, folder):
    """Through --list, so that its runs are forks."""
    small = shlex.join(map(str, [*SMALL, "--iters", 2, "--image-size", 32]))
    lines = (folder / plan).read_text().replace("\\\n", "").replace("--pretrained", "").splitlines()
    (folder / plan).write_text("\n".join([f"{lines[0]} {small}", *lines[1:]]))
    call = ["common.tools.sweep", plan, "--list", "--trials", "1"]
    while "sbatch" in (output := Job(run_module, call, prepare=partial(enter, folder)).succeed()):
        for _, script, *flags in map(shlex.split, (folder / output.split()[-1]).read_text().splitlines()):
            Job(folder / script, flags, prepare=partial(enter, folder)).succeed()
    return output


def apply_diff(change, script):
    lines = change.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert script.read_text().count(old) == 1, old
    script.write_text(script.read_text().replace(old, new))


@needs_dali
def test_the_readmes_commands(few_images, tmp_path):
    (tmp_path / "DIR").symlink_to(few_images)
    (tmp_path / "FULL_CIFAR").symlink_to(few_images)
    outputs = [
        run_small(each, tmp_path) for _, block in blocks("README.md", "sh") for each in commands(block, tmp_path)
    ]
    assert "The test passed" in outputs[0]
    assert len(outputs) > 2
    assert all("Finished in" in output for output in outputs)


def test_the_tutorial(few_images, tmp_path):
    shutil.copytree(few_images / "val", tmp_path / "photos")
    shutil.copytree(next((few_images / "val").iterdir()), tmp_path / "new-photos")
    (folder := tmp_path / "checkout").mkdir()
    for kind, block in blocks("docs/tutorial.md", "sh|diff|text"):
        if kind == "text":
            (folder / "focal.plan").write_text(block.replace("~", str(tmp_path)))
        if kind == "diff":
            apply_diff(block, folder / "train_paper.py")
        for command in commands(block, tmp_path) if kind == "sh" else ():
            if command[0] == "cd":
                folder = (folder / command[1]).resolve()
            else:
                run_small(command, folder)

    labelled = (tmp_path / "checkout/labels.csv").read_text().splitlines()
    assert len(labelled) == 1 + len(list((tmp_path / "new-photos").iterdir()))
    assert re.search(r"\| focal +\| +3 \|", (folder / "focal/report.md").read_text())
    first_losses = {}
    for config in folder.glob("focal/final/*/*/config.json"):
        flags = json.loads(config.read_text())["flags"]
        first_losses[flags["gamma"], flags["seed"]] = events(config.parent, "train")[0]["loss"]
    assert all(first_losses[2, seed] < first_losses[0, seed] for seed in (1, 2, 3))


def test_the_sweeps_page(few_images, tmp_path):
    for name in ("examples", "train_imagenet.py", "DIR"):
        (tmp_path / name).symlink_to(few_images if name == "DIR" else ROOT / name)
    (_, plan), (_, call) = blocks("docs/sweep.md", "text|sh")
    (tmp_path / "my.plan").write_text(
        plan.replace("resnet18", "tiny").replace("--warmup-epochs 1", "--warmup-epochs 0")
    )
    (command,) = commands(call, tmp_path)
    assert re.search(
        r"(?s)\nsgd, at the edge .*\nlion, at the edge .*last is a test figure", run_small(command, tmp_path)
    )


def test_from_a_method_in_a_file_to_a_row(few_images, tmp_path):
    for name in ("examples", "DIR"):
        (tmp_path / name).symlink_to(few_images if name == "DIR" else ROOT / name)
    for kind, block in blocks("docs/your-method.md", "sh|python"):
        if kind == "python":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
        for command in commands(block, tmp_path) if kind == "sh" else ():
            output = run_small(command, tmp_path)
    for row in ("AdamW", "SignSGD", "Periodic", "HalfPrecision"):
        assert re.search(rf"^\W*[\w, ]*{row}.* 1 ", output, re.MULTILINE), output


def test_the_interface_pages_script(tmp_path):
    ((_, code),) = blocks("docs/interface.md", "python")
    given = """import torch
dataset = torch.utils.data.TensorDataset(x := torch.linspace(-1, 1, 200)[:, None], 3 * x)
build_model, criterion = lambda: torch.nn.Linear(1, 1), torch.nn.MSELoss()
"""
    (tmp_path / "mine.py").write_text(given + code)
    Job(tmp_path / "mine.py", ["-j", 0, "--output-dir", tmp_path / "run"]).succeed()
    assert events(tmp_path / "run", "train")[-1]["loss"] < 0.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", Path(path).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer kfac --kfac-update-freq 3 --sync gossip --overlap",
        "--optimizer slim --update-freq 3 --sync powersgd",
        f"--optimizer soap --lr 0.01 --sync {ROOT}/examples/top_k.py:TopK --sync-args share=0.2",
    ],
)
def test_any_script_can_have_every_optimizer_and_sync(tmp_path, flags):
    script = shutil.copy(ROOT / "examples/minimal.py", tmp_path / "mine.py")
    for _, change in blocks("docs/interface.md", "diff"):
        apply_diff(change, script)
    for name, stop in (("unbroken", []), ("run", ["--max-steps", 9]), ("run", [])):
        command = [*flags.split(), "--epochs", 2, "-b", 128, "-j", 0, "--deterministic", *stop]
        Job(script, [*command, "--output-dir", tmp_path / name], 2).succeed()
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert min(line["mae"] for line in events(tmp_path / "run", "val")) < 2  # an untrained model has 3
    assert not {"dataset", "image_size", "recipe"} & {*json.loads((tmp_path / "run/config.json").read_text())["flags"]}
