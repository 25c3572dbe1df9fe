"""trainer_multi.py as a whole."""

import json
import math
import os
import shlex

import pytest
import torch
from torch import nn

import trainer_multi
from common.base.distributed import World
from common.checkpoint.store import list_checkpoints
from common.cli.multi import preset_for_test
from common.data.image_data import LoaderOptions
from common.data.images import open_image_data
from common.data.pipeline.crops import Preprocessing
from common.models.zoo import logistic_regression, tiny_net
from common.optim.basic import NormalizedSGD, parameter_groups
from common.optim.kfac import KFAC
from common.optim.mlbfgs import MLBFGS, BlockMLBFGS
from common.run.progress import Step
from common.tasks.audio import LABELS, read_utterances, read_wav, spectrogram
from common.tasks.recurrent import DeepSpeech, LanguageModel
from common.tasks.speech import decode_greedily
from common.tasks.synthetic import WRITERS
from common.tasks.text import read_corpus
from tests.helpers import assert_same_weights, events, needs_dali, only_error, parse_args, weights
from tests.testbed.jobs import Job, free_port

OPTIMIZERS = ["SGD", "ADAM", "SLIM", "SLIMBLOCK", "KFAC"]
CURVATURE = {"update_freq": 2, "history": 2, "mm_p": 0.7, "mm_g": 0.6, "damping": 0.3}
PHASES = "[{'ep': 0, 'sz': 12, 'bs': 40}, {'ep': 1, 'sz': 16, 'bs': 64}, {'ep': (0, 2), 'lr': (0.01, 0.03)}]"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    roots = {name: tmp_path_factory.mktemp(name) for name in WRITERS}
    for name, root in roots.items():
        WRITERS[name](root)
    return roots


def start(folder, *flags, ranks=1):
    return Job("trainer_multi.py", ["--device", "cpu", "--output-dir", folder, *flags], ranks)


def in_process(folder, *flags):
    """Much faster than a job, for one rank."""
    trainer_multi.main(list(map(str, ["--device", "cpu", "--output-dir", folder, *flags])))


@pytest.mark.parametrize(("dataset", "ranks"), [("mnist", 3), ("cifar10", 1), ("cifar100", 2), ("imagenet", 2)])
@pytest.mark.smoke
def test_the_preset_learns_images(tmp_path, dataset, ranks):
    assert "The test passed" in start(tmp_path, "--test", "--dataset", dataset, ranks=ranks).succeed()


@pytest.mark.smoke
def test_the_preset_learns_text_and_perplexity_equals_a_direct_computation(tmp_path):
    assert "The test passed" in start(tmp_path, "--test", "--dataset", "ptb", ranks=2).succeed()
    vocabulary, tokens = read_corpus(tmp_path / "test-data")
    model = LanguageModel(len(vocabulary), 32).eval()
    model.load_state_dict(weights(tmp_path))
    start(
        tmp_path / "3",
        "--test",
        "--dataset",
        "ptb",
        "-e",
        "--pretrain",
        tmp_path / "weights.pt",
        "--num-steps",
        7,
        ranks=3,
    ).succeed()
    for event, text in (("val", tokens["valid"]), ("test", tokens["test"])):
        streams = zip(*(part.split(math.ceil((len(text) - 1) / 16)) for part in (text[:-1], text[1:])), strict=True)
        losses = torch.cat([nn.functional.cross_entropy(model(x[None])[0][0], y, reduction="none") for x, y in streams])
        for line in (events(tmp_path, event)[-1], events(tmp_path / "3", event)[-1]):
            assert (line["samples"], line["perplexity"]) == pytest.approx(
                (len(text) - 1, losses.mean().exp().item()), rel=1e-5
            )


@pytest.mark.smoke
def test_the_preset_learns_speech(tmp_path):
    assert "The test passed" in start(tmp_path, "--test", "--dataset", "an4", ranks=2).succeed()


def test_error_rates_equal_jiwers_on_any_number_of_ranks(data, tmp_path):
    jiwer = pytest.importorskip("jiwer")
    flags = ["--test", "--dataset", "an4", "--data", data["an4"]]
    torch.manual_seed(0)
    model = DeepSpeech(29, 32, 1).eval()
    model.look_ahead.weight.data *= 100  # so that it says something
    torch.save(model.state_dict(), tmp_path / "start.pt")
    utterances, hypotheses = read_utterances(data["an4"], "val", LABELS), []
    for utterance in utterances:
        features = spectrogram(read_wav(utterance.wav))
        hypotheses.append(
            decode_greedily(model(features[None], torch.tensor([features.shape[1]]))[0].argmax(1).tolist(), LABELS)
        )
    references = [utterance.text for utterance in utterances]
    assert len(set(hypotheses)) > 3
    for ranks in (1, 3):  # 16 utterances in batches of 3 x 5 leave two ranks without a last one
        start(tmp_path / str(ranks), *flags, "-e", "--pretrain", tmp_path / "start.pt", "-b", 5, ranks=ranks).succeed()
        (line,) = events(tmp_path / str(ranks), "val")
        expected = (16, 100 * jiwer.wer(references, hypotheses), 100 * jiwer.cer(references, hypotheses))
        assert (line["samples"], line["wer"], line["cer"]) == pytest.approx(expected)


def assert_resumes_bit_equal(tmp_path, flags, stops, ranks):
    # The sizes of --test without its verdict, for which two epochs are too few.
    preset = preset_for_test(args := parse_args(flags, "trainer_multi")[0], args.dataset)
    preset["batch_size"] //= ranks
    flags = [*(f"--{name}={value}" for name, value in preset.items()), "--deterministic", "--epochs", 2, *flags]
    for name, more in (("unbroken", []), *(("run", ["--max-steps", steps]) for steps in stops), ("run", [])):
        start(tmp_path / name, *flags, *more, ranks=ranks).succeed()
    losses = [line["loss"] for line in events(tmp_path / "run", "val")]
    assert losses[1] < losses[0]
    assert len(events(tmp_path / "run", "resume")) == len(stops)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("dataset", "flags", "ranks"),
    [("mnist", ["--dnn", "mnistnet"], 3), ("ptb", ["--num-steps", 30], 3), ("an4", [], 2)],
)
def test_each_kind_resumes_bit_equal_with_accumulation(data, tmp_path, dataset, flags, ranks):
    flags = ["--dataset", dataset, "--data", data[dataset], "--nsteps-update", 3, *flags]
    assert_resumes_bit_equal(tmp_path, flags, [2], ranks)


@pytest.mark.parametrize(
    ("optimizer", "flags"),
    [
        ("SLIM", []),
        pytest.param("SLIMBLOCK", ["--dali", "--blocks", 3, 6], marks=needs_dali),
        ("KFAC", ["--kfac-comm-method", "mem-opt", "--kfac-update-freq", 4, "--damping-decay", 1]),
    ],
)
@pytest.mark.smoke
def test_second_order_resumes_bit_equal_on_three_ranks_across_a_phase(images, tmp_path, optimizer, flags):
    flags = [*flags, "--dataset", "imagenet", "--data", images, "--optimizer", optimizer, "--update-freq", 2]
    assert_resumes_bit_equal(tmp_path, [*flags, "--phases", PHASES, "--lr-schedule", "phases"], [5, 2], ranks=3)
    assert [line["global_step"] for line in events(tmp_path / "run", "val")] == [6, 10]


@pytest.mark.parametrize(
    ("optimizer", "precision", "device"),
    [
        *((optimizer, "bf16", "cpu") for optimizer in OPTIMIZERS),
        ("SGD", "fp16", "cpu"),  # the pairs of choices have the others in fp32 and fp16
        ("SLIM", "fp32", "cpu"),
        *(
            pytest.param(optimizer, precision, "cuda", marks=pytest.mark.cuda)
            for optimizer in OPTIMIZERS
            for precision in ("fp32", "bf16", "fp16")
        ),
    ],
)
def test_every_optimizer_learns_and_resumes_across_a_phase(data, tmp_path, optimizer, precision, device):
    flags = ["--data", data["cifar10"], "--model", "tiny", "--optimizer", optimizer.lower(), "--precision", precision]
    flags += [
        "--phases",
        PHASES,
        "--max-epoch",
        2,
        "--lr",
        0.01,
        "--wd",
        0,
        "--nsteps-update",
        2,
        "--device",
        device,
    ]
    flags += ["--update-freq", 2, "--hist-sz", 2, "--kfac-update-freq", 4, "--kfac-cov-update-freq", 2]
    flags += ["--deterministic"] * (device == "cuda")
    launch = in_process if device == "cpu" else lambda *arguments: start(*arguments).succeed()
    launch(tmp_path / "unbroken", *flags)
    launch(tmp_path / "run", *flags, "--max-steps", 6)
    middle = torch.load(list_checkpoints(tmp_path / "run/checkpoints")[0])["state"]["model"]
    launch(tmp_path / "run", *flags, "--max-steps", 3)
    launch(tmp_path / "run", *flags)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert not any(torch.equal(value, middle[name]) for name, value in weights(tmp_path / "run").items())
    losses = [line["loss"] for line in events(tmp_path / "unbroken", "train")]
    assert losses[-1] < 0.9 * losses[0], losses


@pytest.mark.cuda
@pytest.mark.parametrize("dataset", ["mnist", "ptb", "an4"])
def test_each_kind_resumes_bit_equal_on_a_gpu(data, tmp_path, dataset):
    flags = ["--dataset", dataset, "--data", data[dataset], "--device", "cuda", "--precision", "fp16"]
    assert_resumes_bit_equal(tmp_path, flags, [7], min(2, torch.cuda.device_count()))


@pytest.mark.parametrize(("model", "more"), [("resnet20", []), ("deit", ["--skip-layers", "*_layer_[1-9]*"])])
def test_kfac_on_resnet_and_deit_with_accumulation_and_fp16(data, tmp_path, model, more):
    flags = ["--data", data["cifar10"], "--model", model, "--optimizer", "KFAC", "--fp16", "--nsteps-update", 2, *more]
    sizes = ["--dataset", "cifar10", "--image-size", 8, "-b", 2, "--max-steps", 3, "-p", 1, "--loss-scale", 128]
    output = start(tmp_path, *flags, *sizes, "--warmup-epochs", 0, ranks=2).succeed()
    assert ("out_proj" in output) == (model == "deit") and "failed" not in output
    # After the first statistics each factor is still at least 0.95 of the identity, which bounds the gain.
    gains = [line["preconditioned_grad_norm"] / line["grad_norm"] for line in events(tmp_path, "train")]
    assert len(gains) == 3 and all(0 < gain < 1 / 0.95**2 and abs(gain - 1) > 1e-3 for gain in gains), gains


@pytest.mark.parametrize(
    ("flags", "build"),
    [
        (
            "SGD --nesterov",
            lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.8, weight_decay=0.01, nesterov=True),
        ),
        ("ADAM", lambda model: torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.01)),
        (
            "SLIM --update-freq 2 --hist-sz 2 --mm-p 0.7 --mm-g 0.6 --lbfgs-damping 0.3 --grad-clip 0.5",
            lambda model: MLBFGS(model.parameters(), 0.05, 0.8, 0.01, **CURVATURE, grad_clip=0.5),
        ),
        (
            "SLIMBLOCK --update-freq 2 --hist-sz 2 --mm-p 0.7 --mm-g 0.6 --lbfgs-damping 0.3 --mmm 0.4",
            lambda model: BlockMLBFGS(model.parameters(), None, 0.05, 0.8, 0.01, **CURVATURE, mmm=0.4),
        ),
        (
            "KFAC --kfac-cov-update-freq 2 --kfac-update-freq 4 --stat-decay 0.5 --damping 0.3 --kl-clip 0.01",
            lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.8, weight_decay=0.01),
        ),
    ],
)
def test_each_optimizers_run_equals_a_plain_loop(images, tmp_path, flags, build):
    torch.manual_seed(0)
    model = tiny_net(8, batch_norm=False)
    torch.save(model.state_dict(), tmp_path / "start.pt")
    recipe = "--recipe standard -a tiny_groupnorm --image-size 16 -j 0 -b 64 --epochs 1 --warmup-epochs 0"
    rates = [
        "--lr",
        0.05 * 256 / 64,
        *["--momentum", 0.8] * (flags != "ADAM"),
        "--wd",
        0.01,
        "--optimizer",
        *flags.split(),
    ]
    in_process(tmp_path / "run", *recipe.split(), *rates, "--data", images, "--init-from", tmp_path / "start.pt")

    optimizer, kfac = build(model), None
    if flags.startswith("KFAC"):
        kfac = KFAC(model, factor_every=2, decompose_every=4, stat_decay=0.5, damping=0.3, kl_clip=0.01)
    with open_image_data([images], Preprocessing(16, 18), LoaderOptions(64, 0), World(), 0) as loaders:
        for pixels, labels in loaders.train.epoch(0):
            nn.functional.cross_entropy(model(pixels), labels).backward()
            if kfac:
                kfac.step(0.05)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights(tmp_path / "run"), model.state_dict(), atol=1e-3, rtol=1e-3)


def test_accumulated_gradients_are_summed(data, tmp_path):
    flags = ["--dataset", "mnist", "--data", data["mnist"], "--dnn", "lr", "--wd", 0, "--epochs", 1]
    start(tmp_path / "summed", *flags, "-b", 16, "--nsteps-update", 4, "--lr", 0.01, ranks=2).succeed()
    in_process(tmp_path / "whole", *flags, "-b", 128, "--lr", 0.04)
    torch.testing.assert_close(weights(tmp_path / "summed"), weights(tmp_path / "whole"))
    assert events(tmp_path / "summed", "train")[-1]["loss"] == pytest.approx(
        events(tmp_path / "whole", "train")[-1]["loss"]
    )


def test_the_published_mlbfgs_command(data, tmp_path):
    published = shlex.split(
        "--model=resnet18 --dataset=cifar100 --optimizer=SLIMBLOCK --update-freq=50 --mm-p=0.999 --mm-g=0.999 "
        "--mmm=0.9 --hist-sz=10 --lbfgs-damping=0.01 --grad-clip=1 --max-epoch=150 --lr=0.1 --wd=0.0002 "
        "--momentum=0.9 --workers=4 --print-freq=100 --init-bn0 "
        "--phases \"[{'ep': 0, 'sz': 8, 'bs': 8}, {'ep': (0, 5), 'lr': (0.02, 0.2)}]\""
    )
    flags = [
        *published,
        f"--data={data['cifar100']}",
        f"--logdir={tmp_path}",
        "--max-epoch=1",
        "--hist-sz=1",
        "--update-freq=2",
        "--iters=5",
    ]
    output = Job("trainer_multi.py", flags).succeed()
    assert all(
        words in output for words in ("11,220,132 parameters and", "FLOPs", "mL-BFGS holds", "--lr-schedule phases")
    )
    keys = {"grad_norm", "preconditioned_grad_norm", "param_norm", "sy_3", "h0_0", "mu_before_1", "mu_after_2"}
    assert events(tmp_path, "train")[-1].keys() > keys and events(tmp_path, "initial_val")[0]["samples"] == 100
    assert (tmp_path / "script-copy/trainer_multi.py").exists() and (tmp_path / "tensorboard").exists()
    assert json.loads((tmp_path / "config.json").read_text())["preprocessing"]["mean"] == [0.485, 0.456, 0.406]


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--dataset cifar10", {0: 0.1 * 6 / 50, 5: 0.1, 80: 0.1, 81: 0.01, 122: 1e-3, 155: 1e-4}),
        ("", {4: 0.1 * 46 / 50, 29: 0.1, 30: 0.01, 60: 1e-3, 80: 1e-4, 199: 1e-4}),
        ("--dataset ptb --lr 22", {0: 22, 23: 22, 24: 2.2, 60: 0.22, 80: 0.022}),
        ("--dataset an4 --lr 0.0002", {0: 2e-4, 3: 2e-4 / 1.01**3}),
        ("--recipe mlbfgs", {0: 0.1, 50: (0.1 + 1e-4) / 2, 100: 1e-4}),
        ("--recipe mlbfgs --lr-schedule step --decay-period 7 --lr-decay 0.5", {6: 0.1, 7: 0.05, 14: 0.025}),
        ("--lr-schedule phases --phases [{'ep':(0,5),'lr':(0.02,0.2)}]", {0: 0.038, 9: 0.2}),
    ],
)
def test_the_rate_in_the_middle_of_an_epoch(flags, rates):
    args, phases, _ = parse_args(flags.split(), "trainer_multi")
    assert {
        epoch: trainer_multi.learning_rate(args, phases, Step(epoch, 5, 10, 1, 1)) for epoch in rates
    } == pytest.approx(rates)


def test_explicit_flags_win_over_the_recipe():
    def resolved(flags, *names):
        return [getattr(parse_args(flags.split(), "trainer_multi")[0], name) for name in names]

    assert resolved("", "dataset", "arch", "momentum", "weight_decay", "epochs") == [
        "imagenet",
        "resnet50",
        0.875,
        2**-14,
        200,
    ]
    assert resolved("--recipe mlbfgs --fp16", "dataset", "normalize_grad", "loss_scale", "epochs") == [
        "cifar10",
        True,
        1024,
        100,
    ]
    assert resolved("--recipe mlbfgs --normalize_grad False --max-epoch 200", "normalize_grad", "epochs") == [
        False,
        200,
    ]
    assert resolved("--dataset ptb --momentum 0.9", "momentum", "clip_grad_norm") == [0.9, 0.25]


def test_flags_without_effect_are_named():
    def warnings(flags):
        return parse_args(flags.split(), "trainer_multi")[2].warnings

    assert warnings("--dataset ptb --optimizer KFAC --damping 0.1 --decay-steps 3 --num-steps 9") == ()
    assert warnings("--recipe mlbfgs --optimizer SLIM --damping=0.5 --dali --decay_steps 3") == (
        "No effect without --lr-schedule step: --decay-steps.",
        "No effect on cifar10: --dali.",
        "No effect under slim: --damping.",
    )


def test_normalised_sgd():
    model = logistic_regression(2)
    x, buffer = nn.utils.parameters_to_vector(model.parameters()).detach(), 0
    optimizer = NormalizedSGD(parameter_groups(model, decay_1d=False), 0.1, 0.9, 0.5)
    for _ in range(3):
        model(torch.randn(4, 784)).square().mean().backward()
        direction = torch.cat([p.grad.flatten() for p in model.parameters()]) + 0.5 * x * (
            torch.arange(len(x)) < 2 * 784
        )
        buffer = 0.9 * buffer + direction / direction.norm()
        x = x - 0.1 * buffer
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(nn.utils.parameters_to_vector(model.parameters()), x)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dataset", "ptb", "--dnn", "lenet"], "one of: lstm"),
        (["--phases", "[{'ep': 0, 'sz': open('x')}]"], "Entry 1 of --phases"),
        (["--phases", PHASES, "--model", "deit"], "deit cannot take images of 12 pixels"),
        (["--dataset", "mnist", "--pretrain", "nowhere.pt"], "no file nowhere.pt"),
        (["--dataset", "mnist", "--optimizer", "KFAC", "--skip-layers", "linear", "conv2d"], "fewer --skip-layers"),
    ],
)
def test_bad_flags(tmp_path, flags, words):
    assert words in only_error(start(tmp_path, "--test", *flags, ranks=2))


@pytest.mark.parametrize(
    ("dataset", "file"), [("mnist", "train-images-idx3-ubyte.gz"), ("cifar100", "cifar-100-python.tar.gz")]
)
def test_offline_the_message_says_which_files_to_put_where(tmp_path, monkeypatch, dataset, file):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("http_proxy", "https_proxy"):  # a closed port, so that nothing leaves this machine
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    (tmp_path / "sets").mkdir()
    message = only_error(start(tmp_path / "run", "--dataset", dataset, "--data-dir", tmp_path / "sets", ranks=2))
    assert file in message and f"in {tmp_path / 'sets'}" in message
