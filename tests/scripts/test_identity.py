"""A run is its resolved flags, its data and its code, and --evaluate scores what the run would."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from torchvision import models

import train_imagenet
import trainer_multi
from common.base.distributed import World
from common.checkpoint.store import list_checkpoints
from common.data.image_data import Validation
from common.data.sources.splits import open_splits
from common.tools import predict, report
from tests.helpers import events, file_contents, imagenet_flags, only_error, start
from tests.testbed.jobs import ROOT, Job

SHORT = ["--iters", 2]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-b", 128], "--batch-size was 32 and is now 128"),
        (["--chk_mode_baseline"], "--chk-mode-baseline was False and is now True"),
        (["--epochs", 1], "gone past --epochs 1"),
        (["--data", "train", "fewer"], "the validation data has changed"),
        (["--start-epoch", 1], "--start-epoch was 0 and is now 1"),
    ],
)
def test_a_finished_run_answers_only_for_its_own_command(images, few_images, tmp_path, launch, flags, words):
    own = imagenet_flags(images, tmp_path, *SHORT)
    assert "##Perf nan" not in launch(*own)
    before = file_contents(tmp_path)
    paths = {"train": images / "train", "fewer": few_images / "val"}
    message = launch(*own, *(paths.get(flag, flag) for flag in flags), fails=True)
    assert words in message and "--fresh" in message and "##Top-1" not in message
    assert file_contents(tmp_path) == before
    again = launch(*own, "-p", 3)
    assert "is finished" in again and again.rstrip().endswith("##Perf nan")
    assert config_of(tmp_path) == json.loads(before[tmp_path.joinpath("config.json").relative_to(tmp_path)])
    assert [json.loads(line)["flags"]["print_freq"] for line in (tmp_path / "launches.jsonl").open()] == [10, 3]


def test_a_finished_run_does_not_answer_for_other_ranks(images, tmp_path):
    start(images, tmp_path, *SHORT).succeed()
    assert "had 1 rank(s) and now has 2" in only_error(start(images, tmp_path, *SHORT, ranks=2))


def test_an_edited_copy_of_a_script(images, tmp_path, capsys):
    source, script = (ROOT / "train_imagenet.py").read_text(), tmp_path / "paper.py"
    edited = source.replace("set_lr(optimizer, lr)", "set_lr(optimizer, lr / 2)")

    def run(text, *flags):
        script.write_text(text)
        return Job(script, imagenet_flags(images, tmp_path / "run", *SHORT, *flags))

    run(source, "--max-steps", 1).succeed()
    other_default = source.replace("    return parser\n", "    parser.set_defaults(lr=0.05)\n    return parser\n")
    assert "--lr was 0.1 and is now 0.05" in only_error(run(other_default))
    assert "the script has changed" in (refusal := only_error(run(edited))) and "--allow-edits" in refusal
    assert "the script changed at step 1" in run(edited, "--allow-edits").succeed()
    assert "the script has changed" in only_error(run(source))
    assert {file.read_text() for file in (tmp_path / "run/source").glob("*/paper.py")} == {source, edited}
    report.main([str(tmp_path / "run"), "--out", str(tmp_path / "report")])
    assert "the script changed at step 1" in capsys.readouterr().out


def test_files_beside_the_script_and_common_are_its_code(images, tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    (tmp_path / "losses.py").write_text("def own():\n    return 1\n")
    program = "from losses import own\nfrom common.base.code import read_code\nprint(read_code(globals(), ()).digests)"
    (tmp_path / "paper.py").write_text(program)

    def digests():
        return json.loads(subprocess.check_output([sys.executable, tmp_path / "paper.py"], text=True).replace("'", '"'))

    first = digests()
    for file, part in (("losses.py", "the script"), ("common/optim/basic.py", "common/")):
        (tmp_path / file).write_text((tmp_path / file).read_text() + "x = 1\n")
        first, before = digests(), first
        assert [name for name in first if first[name] != before[name]] == [part]


def test_resume_path_makes_the_same_checks_even_of_a_lone_file(images, tmp_path, launch):
    launch(*imagenet_flags(images, tmp_path / "run", *SHORT, "--seed", 3, "--max-steps", 3))
    shutil.copy(list_checkpoints(tmp_path / "run/checkpoints")[0], lone := tmp_path / "lone.pt")
    for path in (lone, tmp_path / "run"):
        flags = imagenet_flags(images, tmp_path / f"from-{path.name}", *SHORT, "--resume", path)
        assert "--optimizer was sgd and is now adamw; --seed was 3" in launch(
            *flags, "--optimizer", "adamw", fails=True
        )
    assert "Finished" in launch(*flags, "--seed", 3)


def test_a_run_of_the_release_is_checked_by_its_config(tmp_path, launch):
    old = shutil.copytree(ROOT / "tests/fixtures/abecfca/runs/train_imagenet", tmp_path / "old")
    assert "--ema-decay was 0.9" in launch("--test", "--resume", old, "--output-dir", tmp_path / "new", fails=True)


def test_the_same_data_by_another_path_is_the_same_run(images, tmp_path, monkeypatch, launch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(images)
    flags = ["-a", "tiny", "--image-size", 16, "-j", 0, "--device", "cpu", "--max-steps", 1, "--data"]
    launch(*flags, "link")
    assert "Resuming" in launch(*flags, images)


def test_fresh_moves_nothing_before_the_set_up_succeeds_and_its_repeat_continues(images, tmp_path, launch):
    flags = imagenet_flags(images, tmp_path, *SHORT)
    launch(*flags)
    before = file_contents(tmp_path)
    assert "no model named" in launch(*flags, "--fresh", "-a", "nothing", fails=True)
    assert file_contents(tmp_path) == before
    fresh = [*flags, "--fresh", "--init-from", tmp_path / "weights.pt", "--max-steps", 3]
    assert "Loaded the weights" in launch(*fresh)
    assert "Finished" in launch(*fresh)
    assert [path.name for path in tmp_path.glob("previous-*")] == ["previous-1"]


def test_results_without_checkpoints_and_other_programs_files_stay(images, tmp_path, launch):
    launch(*imagenet_flags(images, tmp_path / "run", *SHORT))
    shutil.rmtree(tmp_path / "run/checkpoints")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/best.pt").write_text("theirs")
    for name, words in (("run", "checkpoints are gone"), ("theirs", "best.pt of another program")):
        assert words in launch(*imagenet_flags(images, tmp_path / name, *SHORT), fails=True)
    assert (tmp_path / "theirs/best.pt").read_text() == "theirs"
    loss = events(tmp_path / "run", "val")[-1]["loss"]
    assert f"loss {loss:.5g}" in launch("-e", "--output-dir", tmp_path / "run", "--device", "cpu", "-j", 0)


@pytest.mark.parametrize("script", [train_imagenet, trainer_multi])
def test_evaluate_takes_model_preprocessing_split_and_classes_from_the_run(images, tmp_path, launch, script):
    pixels = ["--image-size", 20, "--mean", 0.3, "--std", 0.5, 0.4, 0.3, "--interpolation", "bicubic"]
    launch(*imagenet_flags(images / "val", run := tmp_path / "run", *pixels, "--val-split", 0.3, "-b", 8, "--lr", 2))
    assert config_of(run)["preprocessing"]["mean"] == [0.3] * 3
    expected, plain = events(run, "val")[-1], ["-e", "--device", "cpu", "-j", 0, "--output-dir"]
    for name, source in (("a", ["--resume", run]), ("b", ["--init-from", run / "weights.pt"])):
        launch(*plain, tmp_path / name, *source, script=script)
        (line,) = events(tmp_path / name, "val")
        assert (line["samples"], line["loss"]) == pytest.approx((24, expected["loss"]))

    # Some of the classes, without train/: each keeps its label.
    shutil.copytree(images / "train/hue5", tmp_path / "some/val/hue5")
    launch(*plain, tmp_path / "c", *source, "--data", tmp_path / "some", script=script)
    launch(*plain, tmp_path / "d", *source, "--data", images / "train", tmp_path / "some/val", script=script)
    assert events(tmp_path / "c", "val")[0]["loss"] == events(tmp_path / "d", "val")[0]["loss"] < 2
    (tmp_path / "some/val/hue5").rename(tmp_path / "some/val/purple")
    assert "purple" in launch(*plain, tmp_path / "e", *source, "--data", tmp_path / "some", script=script, fails=True)


def test_foreign_weights_are_not_scored_with_a_random_head_or_on_numbers_in_silence(images, tmp_path, launch):
    from common.models.zoo import tiny_net

    for number in range(11):
        shutil.copytree(images / "val/hue0", tmp_path / f"numbers/val/{number}")
    torch.save(tiny_net(11).state_dict(), tmp_path / "foreign.pt")
    flags = ["-e", "--init-from", tmp_path / "foreign.pt"]
    numbers = imagenet_flags(tmp_path / "numbers", tmp_path / "a", *flags)
    assert "--class-order" in launch(*numbers, fails=True)
    for order, classes in (("number", "0, 1, 2, 3"), ("text", "0, 1, 10, 2")):
        assert f"from label 0: {classes}" in launch(*numbers, "--class-order", order, "--output-dir", tmp_path / order)
    assert "Validation" not in launch(*imagenet_flags(images, tmp_path / "b", *flags), fails=True)


def test_other_classes_of_the_same_number_are_refused(images, tmp_path, launch):
    data = shutil.copytree(images / "val", tmp_path / "data")
    flags = imagenet_flags(data, tmp_path / "run", "--val-split", 0.2, "--dataset", "cifar10", "--max-steps", 1)
    launch(*flags)
    (data / "hue7").rename(data / "hue9")
    assert "other classes" in launch(*flags, fails=True)


def test_a_run_that_the_release_began_keeps_its_split(images, tmp_path, launch):
    flags = imagenet_flags(images / "val", tmp_path, "--val-split", 0.3, "-b", 8, "--max-steps", 1)
    launch(*flags)
    # Turn it into what the release would have written.
    (path,) = list_checkpoints(tmp_path / "checkpoints")
    old = open_splits([images / "val"], Validation(split=0.3, by_position=True), World())
    checkpoint, config = torch.load(path), config_of(tmp_path)
    assert checkpoint["training"]["data"] != old.train.fingerprint()
    checkpoint["training"]["data"] = old.train.fingerprint()
    with path.open("wb") as file:
        from common.checkpoint.store import write_checkpoint

        write_checkpoint(
            file, {key: value for key, value in checkpoint.items() if key not in ("config", "best", "log")}
        )
    del config["val_split_by_name"], config["val_fingerprint"]
    (tmp_path / "trained-on.npz").unlink()
    (tmp_path / "config.json").write_text(json.dumps(config | {"folder_version": 1}))
    for _ in range(2):
        assert "Resuming" in launch(*flags)
    assert config_of(tmp_path)["val_fingerprint"] == old.val.fingerprint()


@pytest.mark.parametrize("name", ["efficientnet_b1", "googlenet"])
def test_torchvisions_weights_bring_their_preprocessing_by_either_flag(images, tmp_path, monkeypatch, launch, name):
    from PIL import Image

    torch.manual_seed(0)
    version = models.get_model_weights(name).IMAGENET1K_V1
    model = models.get_model(name, **({"init_weights": False} if name == "googlenet" else {}))
    for layer in model.modules():
        layer.momentum = 1.0
    model(torch.randn(4, 3, 64, 64))  # so that BatchNorm lets the signal through
    (file := tmp_path / "hub/checkpoints" / version.url.rpartition("/")[2]).parent.mkdir(parents=True)
    torch.save(model.state_dict(), file)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    for hue in ("hue0", "hue4"):
        (tmp_path / "data/val" / hue).mkdir(parents=True)
        shutil.copy(images / "val" / hue / "000.jpg", tmp_path / "data/val" / hue)

    pixels = torch.stack([version.transforms()(Image.open(photo)) for photo in sorted(tmp_path.glob("data/val/*/*"))])
    logits = models.get_model(name, weights=version).eval()(pixels)
    expected = torch.nn.functional.cross_entropy(logits, torch.arange(2)).item()
    flags = ["-e", "-a", name, "--classes", 1000, "--data", tmp_path / "data", "-j", 0, "--device", "cpu"]
    for folder, source in (("a", ["--pretrained"]), ("b", ["--init-from", file])):
        launch(*flags, *source, "--output-dir", tmp_path / folder)
        assert events(tmp_path / folder, "val")[0]["loss"] == pytest.approx(
            expected, rel=0.05
        )  # random nets are touchy
        how = config_of(tmp_path / folder)["preprocessing"]
        assert (how["size"], how["val_resize"], how["interpolation"]) == (
            (240, 256, "bicubic") if name == "efficientnet_b1" else (224, 256, "bilinear")
        )


def test_evaluate_on_other_images_than_those_that_the_run_held_out(images, tmp_path, launch):
    data = shutil.copytree(images, tmp_path / "data")
    launch(*imagenet_flags(data, tmp_path / "folders", "--iters", 1))
    launch(*imagenet_flags(data / "val", tmp_path / "split", "--iters", 1, "--val-split", 0.2))

    def evaluated(run, *flags, **how):
        return launch("-e", "-j", 0, "--init-from", tmp_path / run, "--output-dir", tmp_path / "scores", *flags, **how)

    assert "warning" not in evaluated("folders") + evaluated("split")
    assert "has trained on 24 of 40" in evaluated("split", "--val-split", 0.5, fails=True)
    for file in sorted((data / "val/hue1").iterdir())[:5]:
        file.rename(data / f"val/hue2/moved{file.name}")
    assert "have changed since the run" in evaluated("folders") and "have changed since the run" in evaluated("split")
    assert "warning" not in evaluated("folders", "--data", images)


def test_evaluate_and_predict_refuse_an_edited_model(images, tmp_path):
    code = "from torch.nn import *\nnet = lambda num_classes: Sequential(Flatten(), ReLU(), Linear(3072, 8))"
    (file := tmp_path / "mine.py").write_text(code)
    own = ["-j", "0", "-a", f"{file}:net"]
    start(images, tmp_path / "run", "--iters", 1, *own).succeed()
    for layer, allowed in (("ReLU", []), ("Sigmoid", []), ("Sigmoid", ["--allow-edits"])):
        own += allowed
        file.write_text(code.replace("ReLU", layer))
        scored = Job("train_imagenet.py", ["-e", "--output-dir", tmp_path / "run", *own])
        labelled = Job(predict.main, [[f"{tmp_path}/run", f"{images}/val", "--out", f"{tmp_path}/out.csv", *own]])
        for job in (scored, labelled):
            if layer == "ReLU" or allowed:
                job.succeed()
            else:
                assert "has changed since the run (mine.py)" in only_error(job)
