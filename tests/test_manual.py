"""The manual's commands and programs run, at a tiny size, its flags exist, and its links lead somewhere."""

import json
import os
import random
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image

from common.checkpoint.store import list_checkpoints
from tests.helpers import assert_same_weights, enter, events, imagenet_flags, needs_dali, train, weights
from tests.testbed.jobs import ROOT, Job

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL_IMAGES = ["--epochs", 1, "-b", 4, "-j", 0, "--device", "cpu", "--iters", 2, "--image-size", 32]
SMALL_TEXT = ["--epoch-tokens", 2048, "--device", "cpu"]
# bash expands loops, variables and quotes. These functions print each command in place of running it.
RECORDER = """
record() { printf '%s\\0' "$@"; echo; }
python() { record python "$@"; }; torchrun() { record torchrun "$@"; }; cd() { record cd "$@"; }
cp() { record cp "$@"; }
make() { [ "$1" != demo ] || eval "$(sed -n 's|^\\t$(BIN)/torchrun|torchrun|p' "$MAKEFILE")"; }
pip() { :; }; source() { :; }
"""


def blocks(page, kinds, heading=None):
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"## {heading}\n")[1].split("\n##")[0]
    return re.findall(rf"```({kinds})\n(.*?)```", text, re.DOTALL)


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
    if program == "cp":
        return subprocess.check_output(command, cwd=folder, text=True)
    if words[:2] == ["-m", "common.tools.sweep"]:
        return run_small_sweep(words[2], folder)
    if words[0] == "-m":
        return Job(run_module, words[1:], prepare=here).succeed()
    start = next(place for place, word in enumerate(words) if word.endswith(".py"))
    script, *flags = (word for word in words[start:] if word != "--pretrained")
    if "--test" not in flags:
        flags += SMALL_IMAGES
    path = folder / script if (folder / script).exists() else ROOT / script
    return Job(path, flags, 2 if program == "torchrun" else 1, prepare=here).succeed()


def run_small_sweep(plan, folder):
    """Through --list, so that its runs are forks."""
    text = (folder / plan).read_text().replace("\\\n", "").replace("--pretrained", "")
    small = shlex.join(map(str, SMALL_TEXT if "--dataset text" in text else SMALL_IMAGES))
    (folder / plan).write_text(re.sub(r"(?m)^run:.*", rf"\g<0> {small}", text))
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
    outputs = [
        run_small(each, tmp_path) for _, block in blocks("README.md", "sh") for each in commands(block, tmp_path)
    ]
    assert "The test passed" in outputs[0]
    assert all("Finished in" in output for output in outputs[:-1])
    assert "Muon, gossip" in outputs[-1]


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
    (_, plan), (_, call) = blocks("docs/tools.md", "text|sh", "The sweep")
    (tmp_path / "my.plan").write_text(
        plan.replace("resnet18", "tiny").replace("--warmup-epochs 1", "--warmup-epochs 0")
    )
    (command,) = commands(call, tmp_path)
    assert re.search(
        r"(?s)\nsgd, at the edge .*\nlion, at the edge .*last is a test figure", run_small(command, tmp_path)
    )


def follow(page, heading, folder, home):
    """Save a section's files under the names in their first lines, and run its commands. Gives their outputs."""
    outputs = []
    for kind, block in blocks(page, "sh|python|text", heading):
        if kind != "sh":
            (folder / block.splitlines()[0].removeprefix("# ")).write_text(block.replace("~", str(home)))
        outputs += [run_small(command, folder) for command in (commands(block, home) if kind == "sh" else ())]
    return outputs


def test_from_an_optimizer_through_a_sweep_on_the_gpt_to_a_lean_paper(tmp_path):
    (tmp_path / "text").mkdir()
    for seed, split in enumerate(("train", "valid", "test")):
        (tmp_path / f"text/{split}.txt").write_text(" ".join(random.Random(seed).choices(["to", "be", "or"], k=999)))
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "trainer_multi.py").symlink_to(ROOT / "trainer_multi.py")
    check, table, *_ = follow("docs/your-code.md", "From an optimizer to a paper", checkout, tmp_path)
    assert "The test passed" in check
    assert re.search(r"(?s)test loss.*\nadamw.* 3 .*\nsign.* 3 ", table), table

    line = (checkout / "sign/round-1.txt").read_text().splitlines()[-1]
    assert "sign.py:SignSGD" in line
    subprocess.run([sys.executable, *shlex.split(line)[1:]], cwd=tmp_path / "paper", check=True)
    assert not (tmp_path / "paper/common/optim/kfac.py").exists()


def test_a_sync_in_a_file(tmp_path):
    (output,) = follow("docs/your-code.md", "A sync", tmp_path, tmp_path)
    assert "The test passed" in output


def test_a_loss_with_its_own_state(images, tmp_path):
    script = shutil.copy(ROOT / "train_imagenet.py", tmp_path / "train_paper.py")
    for _, change in blocks("docs/your-code.md", "diff", "A loss with its own state"):
        apply_diff(change, script)
    for name, stop in (("unbroken", []), ("run", ["--max-steps", 7]), ("run", [])):
        Job(script, imagenet_flags(images, tmp_path / name, "--deterministic", *stop), 2).succeed()
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    own = torch.load(list_checkpoints(tmp_path / "run/checkpoints")[0].with_suffix(".rank1.pt"))
    assert own["state"]["criterion"]["difficulty"].std() > 0
    train(images, tmp_path / "original", "--deterministic", ranks=2)
    assert not torch.equal(weights(tmp_path / "run")["0.weight"], weights(tmp_path / "original")["0.weight"])


@pytest.mark.parametrize("flags", [[], ["--no-exif-rotate"]])
def test_an_exported_model_gives_the_runs_logits(few_images, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    train(few_images, tmp_path / "RUN", "--interpolation", "bicubic", "--mean", 0.2, 0.3, 0.4, *flags)
    (on_its_side := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.open(next(few_images.glob("val/*/*"))).save("photo.jpg", exif=on_its_side)
    (_, export), (_, label) = blocks("docs/runs.md", "python", "Handing a model on")
    assert "common" not in label
    exec(export, sender := {})
    exec(label, receiver := {})
    trained = sender["trained"]
    torch.testing.assert_close(receiver["logits"], trained.model(trained.transform(Image.open("photo.jpg"))[None]))
    assert receiver["how"]["classes"] == sorted(path.name for path in (few_images / "train").iterdir())


def test_every_flag_in_the_manual_is_in_the_code():
    files = [*ROOT.glob("train*.py"), *ROOT.glob("slurm/*")]
    files += [path for folder in ("common", "benchmarks", "examples") for path in ROOT.glob(f"{folder}/**/*.py")]

    def flags_in(paths):
        return {flag.replace("_", "-") for path in paths for flag in re.findall(r"--\w[\w-]*", path.read_text())}

    of_others = {"--gamma", "--gpus", "--index-url", "--no-deps", "--rdzv-backend", "--shm-size"}
    assert flags_in(page for page in PAGES if page.name != "CHANGELOG.md") - flags_in(files) <= of_others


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
    for _, change in blocks("docs/your-code.md", "diff", "Every optimizer and sync"):
        apply_diff(change, script)
    for name, stop in (("unbroken", []), ("run", ["--max-steps", 9]), ("run", [])):
        command = [*flags.split(), "--epochs", 2, "-b", 128, "-j", 0, "--deterministic", *stop]
        Job(script, [*command, "--output-dir", tmp_path / name], 2).succeed()
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert min(line["mae"] for line in events(tmp_path / "run", "val")) < 2  # an untrained model has 3
    assert not {"dataset", "image_size", "recipe"} & {*json.loads((tmp_path / "run/config.json").read_text())["flags"]}
