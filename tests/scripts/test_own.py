"""A user's own model and data, timm's models, and fine-tuning, in all four scripts."""

import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from common.base.errors import UserError
from common.models.trained import load_model
from common.tools import predict
from tests.helpers import assert_same_weights, events, imagenet_flags, only_error, weights
from tests.scripts import own_code
from tests.testbed.jobs import Job

OWN = Path(own_code.__file__)
needs_timm = pytest.mark.skipif(not find_spec("timm"), reason="needs timm")
METHODS = {
    "train_imagenet.py": "--optimizer kfac --kfac-cov-update-freq 1 --kfac-update-freq 2 --accum-steps 2",
    "train_lowrank.py": "--factorize {body} --fr-warmup-epoch 1",
    "train_gossip.py": "--overlap",
    "trainer_multi.py": "--optimizer slimblock --update-freq 2 --hist-sz 2",
}


@pytest.fixture(autouse=True)
def own_images(images, monkeypatch):
    monkeypatch.setenv("OWN_IMAGES", str(images))


def own_flags(folder, *flags, model="Net", data="photos"):
    named = ["-a", f"{OWN}:{model}", "--data", f"{OWN}:{data}"]
    return [*named, "--output-dir", folder, "--recipe", "standard", "--device", "cpu", "-b", 16, "-j", 0, *flags]


@pytest.mark.parametrize("script", METHODS)
def test_own_model_and_dataset_with_each_method_resume_exactly_with_other_workers(script, tmp_path):
    method = METHODS[script].format(body="body").split()
    flags = [*method, "--deterministic", "--epochs", 2, "--freeze", "stem", "--backbone-lr-factor", 0.5]
    Job(script, own_flags(tmp_path / "unbroken", *flags), 3).succeed()
    Job(script, own_flags(tmp_path / "run", *flags, "--max-steps", 1, "-j", 1), 3).succeed()
    assert "Resuming" in Job(script, own_flags(tmp_path / "run", *flags), 3).succeed()
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    torch.manual_seed(0)
    first, last = own_code.Net(8).state_dict(), weights(tmp_path / "run")
    assert all(torch.equal(first[name], last[name]) for name in first if name.startswith("stem"))
    assert not torch.equal(first["head.weight"], last["head.weight"])
    assert ("body.0.u.weight" in last) == (script == "train_lowrank.py")
    assert events(tmp_path / "run", "val")[-1]["samples"] == 80


@needs_timm
@pytest.mark.parametrize("script", list(METHODS)[:3])
def test_a_model_of_timm_with_each_method(script, images, tmp_path):
    method = METHODS[script].format(body="blocks").split()
    flags = [*method, "-a", "timm/test_vit.r160_in1k", "--recipe", "standard", "--iters", 2, "-b", 8]
    Job(script, imagenet_flags(images, tmp_path, *flags), 2).succeed()
    trained = load_model(tmp_path)
    how = trained.preprocessing
    assert (how.size, how.val_resize, how.mean, how.interpolation) == (32, 33, (0.5, 0.5, 0.5), "bicubic")
    assert any("blocks.0.mlp.fc1.u" in name for name in trained.model.state_dict()) == (script == "train_lowrank.py")


@needs_timm
@pytest.mark.skipif("TEST_PHOTOS" not in os.environ, reason="set TEST_PHOTOS; this downloads timm's ResNet-18")
def test_timms_pretrained_model_scores_as_in_timm(tmp_path, launch):
    import timm
    from PIL import Image

    model, photos = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), Path(os.environ["TEST_PHOTOS"])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(photos.glob("val/*/*"))
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([int(file.parent.name) for file in files]))
    launch("-e", "-a", "timm/resnet18.a1_in1k", "--pretrained", "--data", photos, "--output-dir", tmp_path, "-j", 0)
    assert events(tmp_path, "val")[0]["loss"] == pytest.approx(loss.item(), abs=0.003)


def test_the_backbone_moves_by_its_share_of_the_rate(tmp_path, launch):
    def first_step(name, *flags):
        launch(*own_flags(tmp_path / name, "--epochs", 1, "--iters", 1, "--warmup-epochs", 0, "--lr", 16, *flags))
        torch.manual_seed(0)
        return {key: weights(tmp_path / name)[key] - value for key, value in own_code.Net(8).named_parameters()}

    plain = first_step("plain")
    for name, flags, fast in (("last", [], "head"), ("named", ["--head", "body.*", "head"], ("body", "head"))):
        for key, change in first_step(name, "--backbone-lr-factor", 0.25, "--no-bn-wd", "--wd", 0, *flags).items():
            torch.testing.assert_close(change, plain[key] * (1 if key.startswith(fast) else 0.25), atol=2e-4, rtol=0)


def test_inputs_need_not_be_images_and_a_module_may_be_named(tmp_path, launch, monkeypatch):
    monkeypatch.chdir(tmp_path)
    named = ["-a", "tests.scripts.own_code:linear", "--data", "tests.scripts.own_code:vectors", "--classes", 4]
    assert "top1 100" in launch(*named, "-b", 16, "-j", 0, "--lr", 16, "--warmup-epochs", 0)
    (config,) = tmp_path.glob("runs/train_imagenet/linear-*/config.json")
    assert [json.loads(config.read_text())[key] for key in ("parameters", "flops")] == [20, 32]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-a", "nowhere.py:Net"], "no Python file"),
        (["-a", "no.such.module:Net"], "no module no.such.module"),
        (["-a", OWN], "names no function"),
        (["-a", f"{OWN}:net"], "has no net. Give --arch one of its functions or classes: Net,"),
        (["-a", f"{OWN}:built"], "already built"),
        (["-a", f"{OWN}:no_classes"], "must take the number of its outputs"),
        (["-a", f"{OWN}:no_module"], "returns a dict"),
        (["-a", f"{OWN}:ten_outputs"], "returns shape [2, 10] for 2 samples"),
        (["-a", f"{OWN}:TwoOutputs"], "returns a tuple for 2 samples in training"),
        (["-a", f"{OWN}:linear"], "cannot take a batch of shape [2, 3, 16, 16]"),
        (["--pretrained"], "--init-from"),
        pytest.param(["-a", "timm/resnet81"], "Did you mean resnet18", marks=needs_timm),
        pytest.param(["-a", "timm/resnet18.a9_in1k"], "Did you mean resnet18.a", marks=needs_timm),
        (["--data", f"{OWN}:one_set"], "returns a TensorDataset"),
        (["--data", f"{OWN}:loaders"], "Pass its .dataset"),
        (["--data", f"{OWN}:streams"], "map-style"),
        (["--data", f"{OWN}:pillow"], "ToTensor"),
        (["--data", f"{OWN}:linear"], "without arguments"),
        (["--data", f"{OWN}:vectors"], "--classes N"),
        (["--data", f"{OWN}:vectors", "-a", f"{OWN}:linear", "--classes", 3], "has the label 3"),
        (["--dali", "--image-size", 8], "--dali, --image-size cannot be used with your own Dataset"),
        (["--freeze", "backbone"], "The outermost names are: stem, body, head"),
        (["--freeze", "*"], "nothing to train"),
    ],
)
def test_one_message_names_the_mistake(flags, words, tmp_path, launch):
    message = launch(*own_flags(tmp_path, *flags), fails=True)
    assert words in message and message.count("error: ") == 1


def test_a_parameter_without_a_gradient_is_explained(tmp_path):
    assert "--freeze" in only_error(Job("train_imagenet.py", own_flags(tmp_path, model="spare_layer"), 2))


def test_named_files_are_the_runs_code_but_a_run_folder_imports_nothing(images, tmp_path, launch):
    copy, run, mark = Path(shutil.copy(OWN, tmp_path / "mine.py")), tmp_path / "run", tmp_path / "imported"
    named = ["-a", f"{copy}:Net", "--data", f"{copy}:photos"]
    flags = own_flags(run, *named, "--epochs", 1)
    Job("train_imagenet.py", flags).succeed()
    assert [file.read_text() for file in run.glob("source/*/mine.py")] == [OWN.read_text()]

    copy.write_text(f"{OWN.read_text()}open({str(mark)!r}, 'w').close()\n")
    labelling = [run, images / "val", "--out", tmp_path / "labels.csv", "-j", 0]
    assert f"add --arch {copy}:Net" in launch("-e", "--output-dir", run, fails=True)
    assert f"add --data {copy}:photos" in launch("-e", "--output-dir", run, "-a", f"{OWN}:Net", fails=True)
    assert f"Add -a {copy}:Net" in launch(*labelling, script=predict, fails=True)
    assert f"Add --data {copy}:photos" in launch(*labelling, "-a", f"{OWN}:Net", script=predict, fails=True)
    with pytest.raises(UserError, match="never names code"):
        load_model(run)
    assert not mark.exists()

    assert "mine.py has changed" in only_error(Job("train_imagenet.py", flags))
    assert mark.exists()
    last, named = events(run, "val")[-1], [*named, "--allow-edits"]
    assert f"loss {last['loss']:.5g}" in launch("-e", "--output-dir", run, *named, "-j", 0)
    assert f"Top-1 {last['top1']:.3f}" in launch(*labelling, *named, script=predict)


@pytest.mark.cuda
def test_own_code_and_predictions_on_a_gpu(images, tmp_path, launch):
    Job("train_imagenet.py", own_flags(tmp_path, "--device", "cuda", "-j", 1, "--freeze", "stem")).succeed()
    named = ["-a", f"{OWN}:Net", "--data", f"{OWN}:photos", "--out", tmp_path / "labels.csv", "-j", 0]
    printed = launch(tmp_path, images / "val", *named, "--device", "cuda", script=predict)
    assert float(printed.rpartition("Top-1 ")[2].split()[0]) == pytest.approx(
        events(tmp_path, "val")[-1]["top1"], abs=2
    )
