"""A published command runs its paper's experiment, or says how it differs and which flags would."""

import os
import shlex
import socket

import pytest
import torch
from torchvision import models

import trainer_multi
from common.base.errors import UserError
from common.base.hardware import prefer_network
from common.cli.optimizers import choose_blocks
from common.models.lowrank import plan_factorization
from common.optim.mlbfgs import MLBFGS
from common.run import Step
from tests.helpers import parse_args, train
from tests.testbed.jobs import launcher_variables


def settings(script, command):
    return parse_args(shlex.split(command), script)[-1]


def refusal(script, command, capsys):
    with pytest.raises(SystemExit) as stop:
        settings(script, command)
    return f"{stop.value.code} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("script", "command", "named", "remedy"),
    [
        ("train_gossip", "--resume False", "--fresh", "--fresh"),
        ("train_gossip", "--resume=false --tag a", "--fresh", "--fresh"),
        ("trainer_multi", "--recipe mlbfgs --model deit", "--init-from", "--init-from deit.pth"),
        (
            "trainer_multi",
            "--recipe mlbfgs --model resnet18 --optimizer SLIMBLOCK",
            "--blocks layer1+layer2+layer3+layer4",
            "--blocks layer1+layer2+layer3+layer4",
        ),
    ],
)
def test_a_warning_names_the_way_out(script, command, named, remedy):
    (warning,) = settings(script, command).warnings
    assert named in warning and warning not in settings(script, f"{command} {remedy}").warnings


@pytest.mark.parametrize(
    ("script", "command"),
    [
        ("train_imagenet", "--checkfreq"),
        ("train_imagenet", "--synchronous"),
        ("train_gossip", "--resume True"),
        ("train_gossip", "--resume false-start/run"),
        ("trainer_multi", "--dnn deit"),
        ("trainer_multi", "--recipe mlbfgs --model resnet50 --optimizer SLIMBLOCK"),
    ],
)
def test_no_warning_where_nothing_differs(script, command):
    assert not settings(script, command).warnings


@pytest.mark.parametrize("script", ["train_imagenet", "train_lowrank", "train_gossip", "trainer_multi"])
def test_keep_checkpoints_is_in_every_script_and_names_the_same_run(script):
    plain, keeping = settings(script, ""), settings(script, "--keep-checkpoints")
    assert keeping.saving.keep_epochs and not plain.saving.keep_epochs
    assert keeping.default_output_dir == plain.default_output_dir


def test_synchronous_saves_go_on_under_checkfreq():
    policies = [
        settings("train_imagenet", f"--synchronous {more}").saving for more in ("--checkfreq", "", "--chk-freq 5")
    ]
    assert [(policy.blocking, policy.every) for policy in policies] == [(True, None), (True, 0), (True, 5)]


def test_keep_checkpoints_keeps_every_epochs(images, tmp_path):
    train(images, tmp_path, "--epochs", 4, "--iters", 2, "--chk-freq", 1, "--keep-checkpoints", "--noeval")
    epochs = {path.name.partition("-")[0] for path in (tmp_path / "checkpoints").iterdir()}
    assert epochs == {f"epoch000{epoch}" for epoch in (1, 2, 3, 4)}


def test_pufferfishs_names_for_full_rank_models(capsys):
    args, architecture, _ = parse_args(["-a", "amp_hybrid_resnet50", "--vanilla-arch", "amp_resnet50"], "train_lowrank")
    assert (architecture.base, architecture.factorized, args.precision) == ("resnet50", ("layer4",), "fp16")
    architecture = parse_args(["-a", "baseline_resnet18", "--vanilla-arch", "resnet18"], "train_lowrank")[1]
    assert (architecture.base, architecture.factorized) == ("resnet18", ())
    for other in ("baseline_resnet18", "hybrid_resnet50"):
        assert f"not {other}" in refusal("train_lowrank", f"-a hybrid_resnet50 --vanilla-arch {other}", capsys)


@pytest.mark.parametrize("name", ["resnet50", "resnet50_conv1x1", "resresnet50", "wide_resnet50_2", "vgg11"])
def test_pufferfishs_other_models_get_flags_that_work(name, capsys):
    hint = refusal("train_lowrank", f"-a lowrank_{name} --mode lowrank", capsys).partition("as in ")[2]
    architecture = parse_args(shlex.split(hint.partition(". See")[0]), "train_lowrank")[1]
    with torch.device("meta"):
        model, example = models.get_model(architecture.base), torch.zeros(1, 3, 32, 32)
    assert plan_factorization(model, architecture.factorized, 4, example)[0]


def test_sgps_ways_to_say_off_name_the_default_run(capsys):
    command = "--num_iterations_per_training_epoch -1 --bilat False"
    assert parse_args(command.split(), "train_gossip")[0].num_iterations_per_training_epoch is None
    assert settings("train_gossip", command).default_output_dir == settings("train_gossip", "").default_output_dir
    assert "above 0" in refusal("train_gossip", "--num_iterations_per_training_epoch 0", capsys)


@pytest.mark.parametrize("command", ["--bilat", "--shared_fpath x --bilat True"])
def test_ad_psgd_is_refused_with_the_nearest_flags(command, capsys):
    hint = refusal("train_gossip", command, capsys).partition("not implemented. The nearest is ")[2]
    args = parse_args(hint.partition(". See")[0].split(), "train_gossip")[0]
    assert (args.push_sum, args.graph_type, args.synch_freq) == (False, 1, 3)


@pytest.mark.parametrize(
    ("kind", "interfaces", "own", "expected"),
    [
        ("ethernet", "lo ib0 bond0", {}, "^ib,lo,docker,virbr"),
        ("ethernet", "lo ib0 eth0", {"NCCL_SOCKET_IFNAME": "eth0"}, "eth0"),
        ("ethernet", "lo", {}, None),
        ("infiniband", "lo ib0 eth0", {}, None),
        (None, "lo ib0 eth0", {}, None),
    ],
)
def test_ethernet_keeps_nccls_sockets_off_infiniband(kind, interfaces, own, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(own))
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(interfaces.split())))
    prefer_network(kind)
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected


def test_the_flags_of_mgwfbps_distributed_trainer(capsys, monkeypatch):
    assert "--nworkers is 4, but 1 rank(s) run" in refusal("trainer_multi", "--nworkers 4", capsys)
    for name, value in launcher_variables(0, 4, 29500).items():
        monkeypatch.setenv(name, str(value))
    command = "--nworkers 4 --nwpernode 4 --saved-dir . --threshold 0 --compressor none --density 1"
    given = settings("trainer_multi", command)
    assert sorted(warning.split()[0] for warning in given.warnings) == sorted(command.split()[2::2])
    assert given.flags["buckets"] == "auto"
    for released in ("--deterministic", "--compile"):
        assert settings("trainer_multi", f"--nworkers 4 {released}").flags["buckets"] == "default"
    assert given.default_output_dir == settings("trainer_multi", "").default_output_dir


def test_the_documented_flags_give_mgwfbps_schedule_for_ptb():
    args, phases, _ = parse_args(shlex.split("--dataset ptb --lr 1 --decay-steps 63 63 80"), "trainer_multi")
    rates = [trainer_multi.learning_rate(args, phases, Step(epoch, 0, 10, 32, 1.0)) for epoch in (62, 63, 79, 80)]
    assert rates == pytest.approx([1, 0.01, 0.01, 0.001])


def test_a_plus_joins_modules_into_one_block():
    with torch.device("meta"):
        resnet = models.resnet18()

    def sizes(*patterns):
        return [len(block) for block in choose_blocks(resnet, patterns)]

    assert sizes("layer1+layer2+layer3+layer4") == [12 + 3 * 15]
    assert sizes("conv1+bn1", "layer[12]", "layer4.*+fc") == [3, 12, 15, 15 + 2]
    with pytest.raises(UserError, match="layer5 names no module"):
        sizes("layer4+layer5")


def test_a_grad_clip_of_0_is_off():
    def descend(grad_clip):
        x = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
        optimizer = MLBFGS([x], lr=0.02, update_freq=2, grad_clip=grad_clip)
        for _ in range(10):
            x.grad = x.detach() * torch.tensor([1.0, 2.0, 3.0])
            optimizer.step()
        return x.tolist()

    off = parse_args(["--optimizer", "SLIM", "--grad-clip", "0"], "trainer_multi")[0].grad_clip
    assert descend(off) == descend(1e30) != descend(0.05)
