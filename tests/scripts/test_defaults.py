"""What a command does by default is right, and a run that has failed or dropped a flag does not pass for another."""

import json
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import train_lowrank
import trainer_multi
from common.base.layers import heads_of, keep_one_head
from common.models.finetuning import freeze
from common.models.lowrank_models import load_lowrank_model
from common.models.zoo import deit_tiny
from common.optim.muon import split_for_muon
from common.run.loop import Run
from common.run.meters import Reading
from common.tools import predict, predictions, report
from tests.helpers import events, only_error, parse_args, weights
from tests.scripts.test_own import OWN, needs_timm
from tests.testbed.jobs import ROOT, Job

RUN = Path("run")


@pytest.fixture
def flags(few_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = "-a tiny --image-size 8 -j 0 --device cpu -b 8 --iters 3 --epochs 1 -p 1"
    return ["--data", few_images, "--output-dir", tmp_path / RUN, *small.split()]


def rates():
    return [line["lr"] for line in events(RUN, "train")]


@pytest.mark.parametrize(
    ("command", "rate"),
    [
        ("--optimizer adam", 0.001),
        ("--dataset ptb", 22),
        ("--dataset ptb --optimizer slimblock", 2),
        ("--dataset mnist", 0.02),
        ("--dataset an4", 0.0002),
        ("--dataset ptb --optimizer adam", 0.001),
    ],
)
def test_the_default_rate_suits_optimizer_and_data(command, rate):
    assert parse_args(command.split(), "trainer_multi")[0].lr == rate


def test_kfac_may_take_long_steps_on_text():
    clips = [
        parse_args(["--optimizer", "kfac", "--dataset", name], "trainer_multi")[0].kl_clip for name in ("ptb", "an4")
    ]
    assert clips == [1, 0.001]


def test_a_finite_blow_up_is_a_failure(flags, launch):
    Path("linear.py").write_text("from torch import nn\nnet = lambda n: nn.Sequential(nn.Flatten(), nn.Linear(192, n))")
    command = [*flags, "-a", "linear.py:net", "--lr", 1e5, "--warmup-epochs", 0, "--precision", "fp32"]
    launch(*command, "--max-steps", 1)
    assert "the loss has risen from 2." in launch(*command, fails=True)
    assert events(RUN, "diverged") and not (RUN / "weights.pt").exists()
    longer = [*command, "--epochs", 2, "--output-dir", "longer"]
    for more in ([], ["--epochs", 1]):
        assert "the loss has risen" in launch(*longer, *more, fails=True)


def test_flags_that_change_nothing_make_no_row_of_their_own(flags, launch):
    idle = "--damping-decay 50 --damping-alpha 0.1 --no-bn-wd --train-sizes 0 8"
    for seed, more in enumerate([[], idle.split()]):
        launch(*flags, "--optimizer", "kfac", "--wd", 0, *more, "--seed", seed, "--output-dir", RUN / str(seed))
    assert "±" in launch(RUN, script=report)


@pytest.mark.parametrize("more", ["--train-sizes 1 16", "--backbone-lr-factor 0.1 --head *"])
def test_a_stage_or_a_backbone_that_is_not_there_never_acts(flags, launch, more):
    launch(*flags, *more.split())
    assert f"{more.partition(' --')[0]} never acted" in launch(RUN, script=report)


@needs_timm
def test_muon_leaves_both_heads_to_adamw():
    model = pytest.importorskip("timm").create_model("deit_tiny_distilled_patch16_224", depth=1)
    hidden = {p for group in split_for_muon(model, heads=heads_of(model)) if group["muon"] for p in group["params"]}
    assert len(hidden) == 4 and not hidden & {model.head.weight, model.head_dist.weight}
    keep_one_head(model)
    assert heads_of(model) == ["head_dist"]


@pytest.mark.parametrize(("script", "epochs"), [("train_imagenet", 1), ("train_imagenet", 5), ("trainer_multi", 1)])
def test_a_cosine_falls(flags, launch, script, epochs):
    launch(*flags, "--lr-schedule", "cosine", "--epochs", epochs, script=import_module(script))
    assert rates()[-1] < 0.3 * max(rates())


def test_a_typed_warm_up_is_not_shortened(flags, launch):
    assert "would never fall" in launch(*flags, "--lr-schedule", "cosine", "--warmup-epochs", 1, fails=True)


def test_the_rate_follows_the_samples_that_fill_a_batch(flags, launch):
    launch(*flags, "--data", flags[1] / "val", "--val-split", 0.5, "-b", 512, "--accum-steps", 2, "--warmup-epochs", 0)
    assert rates() == [pytest.approx(0.1 * 8 / 256)]


def test_only_inception_gets_its_resize(flags, launch):
    launch(*flags, "--image-size", 299, "--max-steps", 1, "-b", 2)
    assert json.loads((RUN / "config.json").read_text())["preprocessing"]["val_resize"] == 341


@pytest.mark.parametrize("more", ["--amp --loss-scale 1e30", "--lr 1e30 --warmup-epochs 0", "--lr 1e30 --iters 20"])
def test_a_run_that_learns_nothing_fails_and_logs_it(flags, more):
    for _ in range(2):
        message = only_error(Job("train_imagenet.py", [*flags, *more.split()], 2))
        assert ("overflowed" if "amp" in more else "diverged") in message
        assert len(events(RUN, "diverged")) == 1 and not (RUN / "weights.pt").exists()


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("train_imagenet", "--damping 0.03"),
        ("train_imagenet", "--optimizer adamw --momentum 0.5"),
        ("train_imagenet", "--optimizer kfac --skip-layers fc"),
        ("train_imagenet", "--dataset cifar10 --crop-area 1 1"),
        ("train_imagenet", "--split-seed 1"),
        ("train_lowrank", "-rf 8"),
        ("trainer_multi", "--compressor topk"),
        ("trainer_multi", "--lr-schedule cosine --decay-steps 1"),
    ],
)
def test_a_flag_that_would_be_dropped_is_refused(flags, launch, script, more):
    flag = [word for word in more.replace("-rf", "--rank-factor").split() if word.startswith("--")][-1]
    assert flag in launch(*flags, *more.split(), script=import_module(script), fails=True).partition("error:")[2]


def test_a_files_flags_that_are_dropped_are_recorded(flags, launch):
    Path("shared.args").write_text("--damping 0.03")
    launch(*flags, "@shared.args")
    assert json.loads((RUN / "config.json").read_text())["dropped_flags"] == ["damping"]


def test_muon_without_a_hidden_layer_is_recorded(flags, launch):
    Path("flat.py").write_text("from torch.nn import *\nnet = lambda n: Sequential(Flatten(), Linear(192, n))")
    assert "Muon never acts" in launch(*flags, "--optimizer", "muon", "-a", "flat.py:net")
    assert json.loads((RUN / "config.json").read_text())["has_hidden_layers"] is False


@pytest.mark.parametrize("patterns", [["1"], ["1.*"], ["1.weight", "1.bias"], ["[01].*"]])
def test_a_frozen_norm_keeps_its_statistics_however_it_is_named(patterns):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    freeze(model, patterns)
    model.train()(torch.randn(4, 2))
    assert [int(norm.num_batches_tracked) for norm in model[1:]] == [0, 1]


@needs_timm
def test_timms_distilled_model_starts_two_heads_afresh_at_another_size(flags, launch):
    timm = import_module("timm")
    with torch.device("meta"):
        assert all(len(heads_of(timm.create_model(name))) == 2 for name in ("levit_128s", "repvit_m0_9"))
    name = "deit_tiny_distilled_patch16_224"
    torch.save(timm.create_model(name, img_size=32).state_dict(), "theirs.pt")
    more = ["--image-size", 16, "--iters", 1, "--init-from", "theirs.pt", "--backbone-lr-factor", 0.001, "--wd", 0]
    launch(*flags, "-a", f"timm/{name}", *more)
    torch.testing.assert_close(weights(RUN)["head.bias"], weights(RUN)["head_dist.bias"])


def test_low_rank_starts_from_deits_weights_of_another_size(flags, launch):
    torch.save(deit_tiny(8, 16).state_dict(), "deit.pt")
    more = ["-a", "deit", "--init-from", "deit.pt", "-e"]
    assert "Loaded the weights" in launch(*flags, *more, script=train_lowrank)


def test_a_low_rank_run_on_own_data_loads(flags, images, launch, monkeypatch):
    monkeypatch.setenv("OWN_IMAGES", str(images))
    own = ["--data", f"{OWN}:photos", "-a", "tiny", "-j", 0, "--iters", 1, "-b", 8, "--epochs", 1, "--output-dir", RUN]
    launch(*own, "--factorize", 3, "--fr-warmup-epoch", 0, script=train_lowrank)
    torch.testing.assert_close(load_lowrank_model(RUN).state_dict(), weights(RUN), check_stride=False)


@pytest.mark.parametrize("model", ["with_weight_norm", "WithExtraState"])
def test_unusual_models_train_and_resume_under_local_steps(flags, model):
    flags += ["-a", f"{OWN}:{model}", "--image-size", 16, "--sync", "local", "--ema-decay", 0.9]
    Job("train_imagenet.py", [*flags, "--max-steps", 1], 2).succeed()
    assert "Finished" in Job("train_imagenet.py", flags, 2).succeed()


def test_mean_metrics_scores_the_weights_that_are_saved(flags):
    source = (ROOT / "train_imagenet.py").read_text()
    own = 'lambda batch: {"own": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")}'
    call = "validate_models(run, data.val, model, precision, sync, recipe.ema)"
    source = source.replace(f"else {call}", f"else {call} | mean_metrics(run, model, data.val, {own})")
    Path("paper.py").write_text(source.replace("import cli\n", "import cli\nfrom common.run.means import *\n"))
    flags += ["--sync", "diloco", "--local-steps", 2, "--lr", 5, "--epochs", 3, "--deterministic"]
    Job(Path("paper.py").absolute(), flags, 2).succeed()
    last = events(RUN, "val")[-1]
    assert last["consensus"] > 0.01 and last["own"] == pytest.approx(last["loss"], rel=1e-5)
    Job("train_imagenet.py", [*flags, "--output-dir", Path("plain").absolute()], 2).succeed()
    torch.testing.assert_close(weights(RUN), weights(Path("plain")), atol=0, rtol=0)


def test_the_chance_level_is_that_of_the_given_data(flags, images, launch):
    for number in range(16):
        for split in ("train", "val"):
            Path(f"data/{split}").mkdir(parents=True, exist_ok=True)
            Path(f"data/{split}/{number}").symlink_to(images / f"{split}/hue{number % 8}")
    output = launch(*flags, "--data", "data", "--test", "--lr", 0, script=trainer_multi, fails=True)
    assert "chance is 6.2%" in output


def test_ctrl_c_in_predict_gives_no_traceback(monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(predict, "label_pictures", interrupt)
    monkeypatch.setattr("sys.excepthook", lambda *_: print("Traceback"))
    with pytest.raises(KeyboardInterrupt) as stop:
        predict.main(["run", "photos"])
    import_module("sys").excepthook(stop.type, stop.value, stop.tb)
    assert not capsys.readouterr().out


def test_many_classes_get_a_list_of_confusions_and_no_matrix(tmp_path):
    truth = np.arange(3000)
    guessed = predictions.Predictions(np.maximum(truth, 1)[:, None], np.ones((3000, 1)))
    predictions.write_accuracy(tmp_path / "out.csv", truth, guessed, [f"c{label}" for label in truth])
    lines = (tmp_path / "out.confusion.csv").read_text().splitlines()
    assert lines[:3] == ["true,predicted,images", "c0,c1,1", "c1,c1,1"] and len(lines) == 3001
    predictions.require_free(tmp_path / "out.csv")


def slow_down_rank_0(rank):
    Reading.is_ready = rank != 0
    log_divergence = Run.log_divergence
    Run.log_divergence = lambda run: time.sleep(2 * (rank == 0)) or log_divergence(run)


@pytest.mark.parametrize("steps", [3, 20], ids=["at the end", "within an epoch"])
def test_a_divergence_is_logged_although_another_rank_sees_it_first(flags, steps):
    job = Job("train_imagenet.py", [*flags, "--lr", 1e30, "--iters", steps], 2, prepare=slow_down_rank_0)
    assert "diverged" in only_error(job)
    assert len(events(RUN, "diverged")) == 1
