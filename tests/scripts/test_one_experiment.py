"""A result belongs to one experiment, and none is overwritten."""

import gzip
import json
import os
import pickle
import shutil
import stat
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from common.base import code
from common.base.files import content_digest
from common.checkpoint import store
from common.data.sources import index
from common.models.zoo import tiny_net
from common.tasks.synthetic import WRITERS
from common.tools import predict
from common.tools.experiments import find_experiments
from common.tools.runs import read_runs
from tests.helpers import assert_same_weights, enter, events, file_contents, only_error
from tests.testbed.jobs import ROOT, Job

NET = "from torch import nn\n{}\ndef net(n):\n    {}\n    return nn.Sequential(nn.Flatten(), nn.Linear(192, n))\n"


@pytest.fixture
def flags(few_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = "-a tiny --image-size 8 -j 0 --device cpu --deterministic -b 8 --iters 2 --epochs 2"
    return ["--data", few_images, *small.split()]


def job(flags, script="train_imagenet.py"):
    """In a process of its own, which imports edited files anew."""
    return Job(script, flags, prepare=partial(enter, Path.cwd()))


def test_each_length_and_batch_has_its_own_default_folder(flags, launch):
    for more in ([], ["--epochs", 3], ["-b", 4]):
        assert "Resuming" not in launch(*flags, *more, "--max-steps", 1)
    for more in ([], ["--epochs", 3], ["-b", 4]):
        assert "Resuming" in launch(*flags, *more)
    assert len(find_experiments(read_runs([Path("runs")]), {}, ())[0]) == 3
    assert "epoch0003" in launch(*flags, "--epochs", 3, "-b", 64, "-e")
    assert "fit several runs" in launch(*flags, "-b", 64, "-e", fails=True)
    assert "random weights" in launch(*flags, "--epochs", 7, "-e", fails=True)


def test_a_run_that_trains_on_is_marked_and_answers_for_no_other_command(flags, launch):
    flags += ["--lr-schedule", "cosine"]
    launch(*flags)
    (run,) = Path("runs/train_imagenet").iterdir()
    results = {name: (run / name).read_bytes() for name in ("best.pt", "weights.pt")}
    launch(*flags, "--resume", run, "--epochs", 3, "-b", 4)
    assert results == {name: (run / "superseded-1" / name).read_bytes() for name in results}
    assert "Resuming" not in launch(*flags, "--epochs", 3, "-b", 4)
    names = {one.name for one in find_experiments(read_runs([Path("runs")]), {}, ["warmup_epochs"])[0]}
    assert names == {"baseline", "--epochs 2 -> 3 at step 4; --batch-size 8 -> 4 at step 4"}


@pytest.mark.parametrize(
    ("top", "inside", "edited"),
    [
        ("from settings import DROP", "pass", "settings.py"),
        ("from package.first import DROP", "pass", "package/second.py"),
        ("def later(): import settings", "pass", "settings.py"),
        ("import importlib", "importlib.import_module('set' + 'tings')", "settings.py"),
    ],
)
def test_every_module_of_the_users_is_the_runs_code(flags, top, inside, edited):
    Path("package").mkdir()
    Path("package/first.py").write_text("from .second import DROP\n")
    for name in ("settings.py", "package/second.py"):
        Path(name).write_text("DROP = 0\n")
    Path("mine.py").write_text(NET.format(top, inside))
    flags += ["-a", "mine.py:net", "--output-dir", "run"]
    job([*flags, "--max-steps", 1]).succeed()
    assert {*json.loads(Path("run/config.json").read_text())["code_files"]} >= {"train_imagenet.py", "mine.py", edited}
    before = file_contents(Path("run"))
    Path(edited).write_text("DROP = 0.95\n")
    assert f"{edited} has changed" in only_error(job(flags)) and file_contents(Path("run")) == before
    labelling = [*map(str, [next(Path("run/checkpoints").iterdir()), flags[1] / "val"]), "-a", "mine.py:net"]
    assert f"({edited})" in only_error(job([labelling], predict.main))


def test_other_images_under_the_same_names_are_other_data(flags, launch):
    flags += ["--data", shutil.copytree(flags[1], "data"), "--output-dir", "run"]
    launch(*flags, "--max-steps", 1)
    first, *others = sorted(Path("data/train").glob("*/*"))
    shutil.copy(others[0], first)  # as in mending a bad file
    assert "Finished" in launch(*flags)
    for file in others[1:]:
        shutil.copy(first, file)
    assert "other images under these names" in launch(*flags, fails=True)


def test_other_validation_images_under_the_same_names_are_a_change(flags, launch):
    flags += ["--data", shutil.copytree(flags[1], "data"), "--output-dir", "run"]
    launch(*flags)
    shutil.copy(*sorted(Path("data/val").glob("*/*"))[:2])
    assert "the validation data has changed" in launch(*flags, fails=True)


def write_hdf5(folder):
    with pytest.importorskip("h5py").File(folder / "imagenet-shuffled.hdf5", "w") as content:
        for split in ("train", "val"):
            content[f"{split}_img"] = np.random.RandomState(0).randint(0, 256, (32, 8, 8, 3), np.uint8)
            content[f"{split}_labels"] = np.arange(32) % 2


def invert_pixels(folder, split):
    for file in folder.glob("train-images*" if split == "train" else "t10k-images*"):
        content = gzip.decompress(file.read_bytes())
        file.write_bytes(gzip.compress(content[:16] + (~np.frombuffer(content[16:], np.uint8)).tobytes(), 1))
    for file in folder.glob("*/data_batch*" if split == "train" else "*/test_batch"):
        batch = pickle.loads(file.read_bytes())
        file.write_bytes(pickle.dumps(batch | {"data": ~batch["data"]}))
    for file in folder.glob("*.hdf5"):
        with pytest.importorskip("h5py").File(copy := shutil.copy(file, "copy"), "r+") as content:
            content[f"{split}_img"][:] = ~content[f"{split}_img"][:]
        shutil.move(copy, file)  # this process still has the original open


@pytest.mark.parametrize("dataset", ["mnist", "cifar10", "imagenet"])
def test_other_pixels_under_the_same_labels_are_other_data(flags, launch, dataset):
    (data := Path("data")).mkdir()
    (write_hdf5 if dataset == "imagenet" else WRITERS[dataset])(data)
    flags += ["--dataset", dataset, "--data", data, *(["-a", "lr", "--image-size", 28] if dataset == "mnist" else [])]
    launch(*flags)
    assert "This run is finished" in launch(*flags)
    invert_pixels(data, "val")
    assert "the validation data has changed" in launch(*flags, fails=True)
    invert_pixels(data, "train")
    assert "other images under these names" in launch(*flags, fails=True)


def test_two_evaluations_in_one_folder_do_not_merge(flags, launch):
    for seed in range(2):
        launch(*flags, "--seed", seed, "--output-dir", f"seed{seed}")
        shutil.copy(f"seed{seed}/weights.pt", "current.pt")
        launch(*flags, "-e", "--init-from", "current.pt", "--output-dir", "scores")
    assert [len(events(Path(folder), "val")) for folder in ("scores", "scores/previous-1")] == [1, 1]


def test_an_update_of_common_alone_resumes(flags, launch, monkeypatch):
    launch(*flags, "--max-steps", 1)
    monkeypatch.setattr(code, "COMMON", ROOT / "common/optim")
    assert "common/ changed at step 1" in launch(*flags)
    launch(*flags, "--seed", 1)
    assert [len(find_experiments(read_runs([Path("runs")]), {}, ignored)[0]) for ignored in ([], ["code"])] == [2, 1]


def test_first_weights_count_by_their_content(flags, launch):
    flags += ["--init-from", "start.pt"]
    for seed in (0, 1):
        torch.save(tiny_net(8).state_dict(), "start.pt")
        launch(*flags, "--seed", seed, "--output-dir", f"runs/{seed}", "--max-steps", 1)
    assert len(find_experiments(read_runs([Path("runs")]), {}, ())[0]) == 2
    assert "--init-from has changed" in launch(*flags, "--output-dir", "runs/0", fails=True)
    Path("start.pt").unlink()  # a run that is under way does not need it
    assert "Finished" in launch(*flags, "--output-dir", "runs/0")


def test_a_digest_sees_every_byte_of_a_small_file(tmp_path):
    digests, file = set(), tmp_path / "file"
    for place in (0, 2**20 - 1, 2**20, 3 * 2**20):
        file.write_bytes(bytes(place) + b"x" + bytes(3 * 2**20 - place))
        digests.add(content_digest(file))
    assert len(digests) == 4


@pytest.mark.parametrize("script", ["train_imagenet", "train_lowrank"])
def test_best_pt_is_kept_when_its_choice_starts_afresh(flags, images, launch, script):
    low_rank = ["--factorize", 3, "--fr-warmup-epoch", 1] * (script == "train_lowrank")
    flags += [*low_rank, "--output-dir", "run"]
    launch(*flags, "--max-steps", 3, script=__import__(script))
    before = Path("run/best.pt").read_bytes()
    launch(*flags, *[] if low_rank else ["--data", flags[1] / "train", images / "val"], script=__import__(script))
    assert Path("run/superseded-1/best.pt").read_bytes() == before != Path("run/best.pt").read_bytes()
    assert "Validation" in launch("-e", "-j", 0, "--init-from", "run/superseded-1/best.pt", script=__import__(script))


def test_fresh_takes_a_scripts_own_files_along_and_leaves_the_users(flags):
    own = '(run.folder.path / "plots").mkdir(exist_ok=True); (run.folder.path / "plots/a").write_text(str(args.seed))'
    source = (ROOT / "train_imagenet.py").read_text()
    Path("paper.py").write_text(source.replace("        precision = cli", f"        {own}\n        precision = cli"))
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    flags, script = [*flags, "--output-dir", "run"], Path("paper.py").absolute()
    job(flags, script).succeed()
    job([*flags, "--output-dir", "run/tuned"], script).succeed()
    only_error(job([*flags, "--seed", 1, "--fresh", "-a", "nothing"], script))
    assert Path("run/plots/a").read_text() == "0"
    job([*flags, "--seed", 1, "--fresh"], script).succeed()
    kept = {"previous-1/plots/a": "0", "plots/a": "1", "notes.txt": "mine", "tuned/plots/a": "0"}
    assert {name: Path("run", name).read_text() for name in kept} == kept


def test_a_repeated_fresh_starts_over_on_other_data(flags, launch):
    flags += ["--data", shutil.copytree(flags[1], "data"), "--output-dir", "run", "--fresh"]
    launch(*flags, "--max-steps", 1)
    assert "Resuming" in launch(*flags, "--max-steps", 1)
    Path("data/train/hue0/000.jpg").unlink()
    launch(*flags)
    launch(*flags, "--output-dir", "alone")
    assert_same_weights(Path("run"), Path("alone"))
    assert events(Path("run/previous-1"), "resume") and not events(Path("run"), "resume")


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o600, 0o755), (0o644, 0o700)])
def test_no_copy_is_more_readable_than_its_original(flags, monkeypatch, file_mode, folder_mode):
    Path("code").mkdir(folder_mode)
    Path("code/mine.py").write_text(NET.format("", "pass"))
    Path("code/mine.py").chmod(file_mode)
    job([*flags, "-a", "code/mine.py:net", "--output-dir", "run", "--max-steps", 1]).succeed()
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    index.ListingCache("key").write({}, {"code": 0})
    for copy in (next(Path("run").glob("source/*/mine.py")), next(Path("cache").glob("*/*.npz"))):
        assert stat.S_IMODE(os.stat(copy).st_mode) == 0o600


def test_bytes_sent_are_whole_after_a_kill(flags):
    flags += ["--iters", 5, "--epochs", 1, "-p", 5, "--chk-freq", 1]
    Job("train_imagenet.py", [*flags, "--output-dir", run := Path("run").absolute()], 2, prepare=keep_all).succeed()
    (whole,) = events(run, "train")
    Job(
        "train_imagenet.py", [*flags, "--output-dir", run, "--resume", next(run.glob("checkpoints/*3.pt"))], 2
    ).succeed()
    assert [line["bytes_sent"] for line in events(run, "train")] == [whole["bytes_sent"]]


def keep_all(_rank):
    store.KEEP = 100
