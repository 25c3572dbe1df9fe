"""train_imagenet.py beyond the classic recipe, and on data that is not tidy."""

import json
import math
import shutil
import time
from functools import partial
from itertools import product

import pytest
import torch
from PIL import Image
from torchvision import models, transforms

import train_imagenet
from common.base.distributed import World
from common.checkpoint.store import list_checkpoints
from common.data.image_data import LoaderOptions
from common.data.images import open_image_data
from common.data.pipeline.crops import Preprocessing
from common.models.zoo import tiny_net
from common.run.progress import Step
from tests.helpers import events, file_contents, needs_dali, only_error, parse_args, start, train, weights
from tests.testbed import kills
from tests.testbed.jobs import ROOT, Job

both_loaders = pytest.mark.parametrize("loader", [[], pytest.param(["--dali"], marks=needs_dali)])


@both_loaders
@pytest.mark.smoke
def test_the_modern_recipe_resumes_bit_equal_past_bad_files(images, tmp_path, loader):
    data = shutil.copytree(images, tmp_path / "data")
    for name in ("train/hue3/007.jpg", "train/hue5/001.jpg", "val/hue1/002.jpg"):
        (data / name).write_bytes((data / name).read_bytes()[:-200])
    small = [
        "-a",
        "tiny",
        "--image-size",
        32,
        "--val-resize",
        36,
        "-b",
        25,
        "--epochs",
        3,
        "--warmup-epochs",
        1,
        "-p",
        1,
    ]
    more = [
        "--train-sizes",
        0,
        16,
        1,
        24,
        "--accum-steps",
        2,
        "--clip-grad-norm",
        1,
        "--ema-steps",
        2,
        "--ema-decay",
        0.5,
    ]
    optimizer = ["--optimizer", "AdamW", "--lr", 0.02] if loader else ["--amp"]
    flags = [f"@{ROOT / 'recipes/modern.args'}", *small, *more, *optimizer, *loader, "-j", 1, "--deterministic"]
    output = train(data, tmp_path / "unbroken", *flags, ranks=3)
    for stop in (["--max-steps", 7], []):
        train(data, tmp_path / "run", *flags, *stop, ranks=3)
    assert kills.differences(tmp_path / "run", tmp_path / "unbroken") == []
    torch.testing.assert_close(
        *(torch.load(tmp_path / name / "ema.pt") for name in ("run", "unbroken")), rtol=0, atol=0
    )
    assert "hue3/007.jpg" in output and "hue1/002.jpg" in output
    # An epoch holds a quarter of the files, and one of the three meets no bad one.
    assert [line["files"] for line in events(tmp_path / "run", "skipped")] == [1, 2]
    last = events(tmp_path / "run", "val")[-1]
    assert (last["global_step"], last["samples"], last["left_out"]) == (15, 79, 1) and last["ema_loss"] != last["loss"]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_run_equals_a_plain_torch_loop_on_whole_batches(images, tmp_path, optimizer):
    torch.manual_seed(0)
    model = tiny_net(8, batch_norm=False)
    torch.save(model.state_dict(), tmp_path / "start.pt")
    flags = ["-a", "tiny_groupnorm", "--init-from", tmp_path / "start.pt", "--epochs", 1, "--optimizer", optimizer]
    flags += ["--lr", 0.01, "--wd", 0.5, "--no-norm-bias-decay", "--label-smoothing", 0.2, "--clip-grad-norm", 0.1]
    flags += ["--lr-schedule", "cosine", "--warmup-epochs", 0, "--ema-decay", 0.75, "--ema-steps", 2]
    train(images, tmp_path / "run", *flags, "-b", 25, "--accum-steps", 3, ranks=2)  # the last update has 40 samples

    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == bool(decay)], "weight_decay": decay}
        for decay in (0.5, 0)
    ]
    plain = (partial(torch.optim.SGD, momentum=0.9) if optimizer == "sgd" else torch.optim.AdamW)(
        groups, 0.01 * 150 / 256
    )
    schedule, average = torch.optim.lr_scheduler.CosineAnnealingLR(plain, 5), {}
    with open_image_data([images], Preprocessing(32, 36), LoaderOptions(150, 0), World(), 0) as data:
        for step, (pixels, labels) in enumerate(data.train.epoch(0)):
            torch.nn.functional.cross_entropy(model(pixels), labels, label_smoothing=0.2).backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            plain.step()
            plain.zero_grad()
            schedule.step()
            if step % 2 == 0:
                decay = (0, 1 / 10, 2 / 11)[step // 2]  # it rises towards 0.75
                state = model.state_dict()
                average = {name: decay * average.get(name, 0) + (1 - decay) * state[name] for name in state}
    torch.testing.assert_close(weights(tmp_path / "run"), model.state_dict(), rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(torch.load(tmp_path / "run/ema.pt"), average, rtol=1e-4, atol=2e-5)


def test_mixing_blends_images_as_much_as_labels():
    args, _ = parse_args(["--mixup-alpha", "1", "--cutmix-alpha", "1"])
    recipe, kinds = train_imagenet.cli.build_recipe(args, tiny_net(2), 2), set()
    torch.manual_seed(0)
    for _ in range(20):
        mixed, targets = recipe.mix(torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, 8, 8), torch.arange(2))
        torch.testing.assert_close(mixed.mean(dim=(1, 2, 3)), targets[:, 1])
        kinds.add(len(mixed[0].unique()))
    assert kinds == {1, 2}


def test_the_cosine_schedule_with_warm_up():
    recipe = train_imagenet.Recipe(warmup_epochs=2, cosine_epochs=6)
    for each, step in product((recipe, train_imagenet.Recipe()), (Step(n, n % 7, 7, 1, 1) for n in range(130))):
        assert train_imagenet.learning_rate(0.3, step, each) == train_imagenet.cli.learning_rate(0.3, step, each)
    rates = [train_imagenet.learning_rate(1, Step(epoch, 0, 10, 1, 1), recipe) for epoch in range(6)]
    assert rates == pytest.approx([0.05, 0.55, 1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2])


def test_the_classic_recipe_is_the_defaults():
    _, settings = parse_args([f"@{ROOT / 'recipes/classic.args'}"])
    assert (settings.training_flags, settings.epochs) == ({"arch": "resnet50"}, 90)


def test_fine_tuning_gives_weights_that_plain_torchvision_uses(images, tmp_path):
    for name, hue in (("red", 0), ("grün", 3), ("blue sky", 5)):
        shutil.copytree(images / f"train/hue{hue}", tmp_path / "photos" / name)
    torch.save(models.resnet18().state_dict(), tmp_path / "imagenet.pt")
    before = file_contents(tmp_path / "photos")
    flags = ["-a", "resnet18", "--init-from", tmp_path / "imagenet.pt", "--val-split", 0.2, "--lr", 0.02, "--epochs", 1]
    assert "initialised afresh" in train(tmp_path / "photos", tmp_path / "run", *flags, "--warmup-epochs", 0, "-b", 16)
    assert file_contents(tmp_path / "photos") == before

    config = json.loads((tmp_path / "run/config.json").read_text())
    model, how = models.resnet18(num_classes=len(config["classes"])).eval(), config["preprocessing"]
    model.load_state_dict(weights(tmp_path / "run"))
    steps = [transforms.Resize(how["val_resize"]), transforms.CenterCrop(how["size"]), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(how["mean"], how["std"])])
    logits = model(torch.stack([prepare(Image.open(images / f"val/hue{hue}/000.jpg")) for hue in (0, 3, 5)]))
    assert [config["classes"][label] for label in logits.argmax(1)] == ["red", "grün", "blue sky"]


@pytest.mark.parametrize("script", ["train_lowrank.py", "train_gossip.py", "trainer_multi.py"])
def test_the_other_scripts_take_a_flat_folder_and_bad_files(images, tmp_path, script):
    shutil.copytree(images / "val", tmp_path / "Train")
    shutil.copytree(images / "train/hue2", tmp_path / "test", ignore=shutil.ignore_patterns("0[1-9]*"))
    (tmp_path / "rows.csv").write_text("".join(f"{number:03}.jpg,hue2\n" for number in range(10)))
    for name in ("Train/hue0/000.jpg", "test/004.jpg"):
        (tmp_path / name).write_text("not found")
    flags = [
        "--dnn" if "multi" in script else "-a",
        "tiny",
        "--image-size",
        16,
        "--epochs",
        1,
        "-j",
        0,
        "--device",
        "cpu",
    ]
    flags += ["--data", tmp_path, "--val-labels", tmp_path / "rows.csv", "--max-bad-share", 0.2, "-b", 2]
    Job(script, [*flags, "--output-dir", tmp_path / "run"], 2).succeed()
    (line,) = events(tmp_path / "run", "val")
    assert (line["samples"], line["left_out"], events(tmp_path / "run", "skipped")[0]["files"]) == (9, 1, 1)


def test_too_many_bad_files_stop_every_rank(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for number in range(40):  # no rank meets enough of them by itself
        (data / f"train/hue3/{number:03}.jpg").write_text("not found")
    assert " of 640, over 5%): " in only_error(start(data, tmp_path / "run", "-j", 1, "--chk-freq", 2, ranks=3))
    assert list_checkpoints(tmp_path / "run/checkpoints")


def slow_disk(seconds, _rank):
    from common.data.sources.folders import ImageFolder
    from common.run.meters import DataWaitWatch

    read, DataWaitWatch.AFTER_SECONDS = ImageFolder.read, 0.1
    ImageFolder.read = lambda *arguments: time.sleep(seconds) or read(*arguments)


def test_a_run_that_waits_for_data_says_so_once(images, tmp_path):
    output = train(images, tmp_path, "-p", 2, prepare=partial(slow_disk, 0.001))
    assert output.count("The run waits for data") == 1 and "more --workers than 0, --dali, --mint" in output
