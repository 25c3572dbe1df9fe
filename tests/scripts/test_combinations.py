"""A run is a model, a recipe, an optimizer and a sync, and they combine in every script."""

import random
from functools import partial
from itertools import combinations, product

import pytest
import torch

from common.models.lowrank_models import load_lowrank_model
from tests.helpers import assert_same_weights, events, only_error, weights
from tests.scripts.patches import disable, leave_a_copy_in_place_of_stopping
from tests.testbed import kills
from tests.testbed.jobs import ROOT, Job

METHODS_OFF = {
    "train_imagenet.py": "",
    "train_lowrank.py": "--mode vanilla",
    "train_gossip.py": "--sync allreduce",
    "trainer_multi.py": "--dataset imagenet",
}
RICH = "--mixup-alpha 0.2 --cutmix-alpha 1 --ema-decay 0.6 --label-smoothing 0.1 --clip-grad-norm 2 --accum-steps 2"
CHOICES = {
    "script": {
        "imagenet": "train_imagenet.py",
        "lowrank": "train_lowrank.py --factorize 3 6 --fr-warmup-epoch 1",
        "gossip": "train_gossip.py",
        "multi": "trainer_multi.py",
    },
    "optimizer": {
        "sgd": "--optimizer sgd --lr 0.1",
        "adamw": "--optimizer AdamW --lr 0.01",
        "muon": "--optimizer muon --lr 0.01",
        "soap": "--optimizer soap --lr 0.01 --soap-every 2 --adamw-lr 0.02",
        "lion": f"--optimizer {ROOT}/examples/lion.py:Lion --lr 0.005",
        "kfac": "--optimizer kfac --lr 0.1 --kfac-cov-update-freq 2 --kfac-update-freq 3 --kfac-comm-method mem-opt",
        "slim": "--optimizer SLIM --lr 0.1 --update-freq 1 --hist-sz 2 --grad-clip 1",
        "slimblock": "--optimizer slimblock --lr 0.1 --update-freq 1 --hist-sz 2",
    },
    "sync": {
        "allreduce": "--sync allreduce",
        "gossip": "--sync gossip",
        "overlap": "--sync gossip --overlap --comm-dtype bf16",
        "groups": "--sync gossip --overlap --nprocs-per-node 2",
        "half": "--sync allreduce --comm-dtype fp16 --buckets 0.01",
        "powersgd": "--sync powersgd",
        "local": "--sync local",
        "slowmo": "--sync slowmo --local-steps 3 --overlap",
        "diloco": "--sync diloco --local-steps 3",
        "topk": f"--sync {ROOT}/examples/top_k.py:TopK --sync-args share=0.3",
        "rounds": f"--sync {ROOT}/examples/top_k.py:TopKRounds --sync-args share=0.5 steps=3",
    },
    "recipe": {"plain": "", "rich": f"{RICH} --lr-schedule cosine --train-sizes 0 12 1 16"},
    "conventions": {"own": "", "standard": "--recipe standard"},
    "precision": {"fp32": "", "fp16": "--precision fp16"},
    "data": {"folders": "--dataset imagenet", "resident": "--dataset cifar10"},
}
REFUSED = {"powersgd", "fp16"}
ALIKE_TO_OPTIMIZERS = {"half": "allreduce", "overlap": "gossip", "local": "diloco", "slowmo": "diloco"}


def pairs_in(case):
    pairs = combinations(zip(CHOICES, case, strict=True), 2)
    return {(a, ALIKE_TO_OPTIMIZERS.get(b, b) if a[0] == "optimizer" else b) for a, (_, b) in pairs}


def covering_every_pair():
    """Few runs, among which any two values of two choices meet, and each optimizer meets each kind of sync."""
    candidates, best = [case for case in product(*CHOICES.values()) if not {*case} >= REFUSED], None
    pairs = {case: pairs_in(case) for case in candidates}
    for seed in range(2):
        random.Random(seed).shuffle(candidates)
        missing, cases = set().union(*pairs.values()), []
        while missing:
            cases.append(max(candidates, key=lambda case: len(pairs[case] & missing)))
            missing -= pairs[cases[-1]]
        best = min(best or cases, cases, key=len)
    return best


def assert_resumes_bit_equal(script, flags, ranks, folder, stops, *, in_two_launches=False):
    """`in_two_launches`, the unbroken run also makes the stopped folder. That cannot show whether a save changes it."""
    unbroken, later_stops = [*flags, "--output-dir", folder / "unbroken"], stops[in_two_launches:]
    if in_two_launches:
        copying = partial(leave_a_copy_in_place_of_stopping, folder / "run")
        Job(script, [*unbroken, "--max-steps", stops[0]], ranks, prepare=copying).succeed()
    else:
        Job(script, unbroken, ranks).succeed()
    for stop in (*(["--max-steps", steps] for steps in later_stops), []):
        assert "afresh" not in Job(script, [*flags, *stop, "--output-dir", folder / "run"], ranks).succeed()
    assert len(events(folder / "run", "resume")) == len(stops)
    assert kills.differences(folder / "run", folder / "unbroken") == []
    if "--ema-decay" in flags:
        torch.testing.assert_close(
            *(torch.load(folder / run / "ema.pt") for run in ("run", "unbroken")), atol=0, rtol=0
        )


@pytest.mark.parametrize("case", covering_every_pair(), ids="-".join)
def test_every_pair_of_choices_resumes_bit_equal(few_images, tmp_path, case):
    script, *flags = " ".join(values[name] for values, name in zip(CHOICES.values(), case, strict=True)).split()
    small = (
        "-a tiny --image-size 16 -j 0 -b 12 --iters 4 --epochs 2 --warmup-epochs 0 -p 1 --deterministic --device cpu"
    )
    flags = [*flags, *small.split(), "--data", few_images / "train", few_images / "val"]
    # At the first epoch's last step, where the most state is in the air, or in the middle of the second.
    stop = 4 if sum(map(len, case)) % 2 else 7
    assert_resumes_bit_equal(script, flags, 4 if "groups" in case else 3, tmp_path, [stop], in_two_launches=True)
    losses = [line["loss"] for line in events(tmp_path / "run", "train")]
    assert sum(losses[4:]) < sum(losses[:4])
    assert (events(tmp_path / "run", "val")[-1].get("consensus", 0) > 0) == {
        "allreduce",
        "half",
        "powersgd",
        "topk",
    }.isdisjoint(case)


@pytest.mark.smoke
def test_low_rank_with_gossip_adamw_mixup_and_ema_learns_and_resumes_across_the_switch(tmp_path):
    flags = "--test --sync gossip --overlap --optimizer adamw --lr 0.01 --mixup-alpha 0.2 --ema-decay 0.8 -p 1"
    # An epoch has 11 steps, and the switch follows the second.
    flags = [*flags.split(), "--deterministic", "--device", "cpu", "-j", 0, "--image-size", 16]
    assert_resumes_bit_equal("train_lowrank.py", flags, 3, tmp_path, [21, 1, 1])
    assert [line["global_step"] for line in events(tmp_path / "run", "switch")] == [22]
    last = events(tmp_path / "run", "val")[-1]
    assert min(last["top1"], last["ema_top1"]) > 75
    load_lowrank_model(tmp_path / "run", "ema.pt")


def test_kfac_in_train_imagenet_learns_and_resumes(tmp_path):
    flags = [
        "--test",
        "--optimizer",
        "kfac",
        "--deterministic",
        "--device",
        "cpu",
        "-j",
        0,
        "-p",
        1,
        "--image-size",
        16,
    ]
    assert_resumes_bit_equal("train_imagenet.py", flags, 3, tmp_path, [15])
    assert events(tmp_path / "run", "val")[-1]["top1"] > 75


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe standard --test --epochs 2 --warmup-epochs 1 --image-size 16",
        "--recipe standard -a tiny --image-size 16 --iters 2 --optimizer kfac",
        f"@{ROOT / 'recipes/modern.args'} -a tiny --train-sizes 0 12 --image-size 16 --val-resize 18 -b 20 --epochs 2 "
        "--iters 3 --accum-steps 2 --warmup-epochs 1",
        f"@{ROOT / 'recipes/finetune.args'} -a resnet20 --dataset cifar10 --image-size 8 --epochs 1 --iters 3",
    ],
    ids=["test", "defaults", "modern", "resident"],
)
def test_under_the_standard_recipe_the_four_scripts_give_the_same_weights(few_images, tmp_path, flags):
    flags = [*flags.split(), "--deterministic", "--device", "cpu", "-j", 0]
    flags += [] if "--test" in flags else ["--data", few_images]
    for script, off in METHODS_OFF.items():
        Job(script, [*off.split(), *flags, "--output-dir", tmp_path / script], 2).succeed()
        assert_same_weights(tmp_path / script, tmp_path / "train_imagenet.py")
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / script).values())


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("train_imagenet.py", "--sync gossip --sync-bn", "--sync-bn cannot be used with --sync gossip"),
        ("train_lowrank.py", "--overlap", "--overlap cannot be used with --sync allreduce"),
        ("train_lowrank.py", "--recipe standard --lr-decay-period 3", "--lr-decay-period cannot be used"),
        ("train_gossip.py", "--lr-schedule cosine --schedule 3 0.1", "--schedule cannot be used"),
        ("train_gossip.py", "--optimizer adamw --nesterov", "--nesterov is for SGD"),
        ("train_gossip.py", "--dataset cifar10 --trivial-augment", "--trivial-augment cannot be used with --dataset"),
        ("trainer_multi.py", "--dataset ptb --mixup-alpha 1", "--mixup-alpha cannot be used with --dataset ptb"),
        ("trainer_multi.py", "--dataset an4 --recipe standard", "--recipe standard is for images"),
        ("trainer_multi.py", "--nsteps-update 2 --accum-steps 2", "--accum-steps cannot be used with --nsteps-update"),
    ],
)
def test_what_does_not_combine_is_refused_by_name(tmp_path, script, flags, words):
    assert words in only_error(Job(script, [*flags.split(), "--output-dir", tmp_path / "run"]))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dataset", ["ptb", "an4"])
def test_text_and_speech_take_gossip_and_a_moving_average(tmp_path, dataset):
    flags = ["--test", "--dataset", dataset, "--sync", "gossip", "--overlap", "--ema-decay", 0.5, "--deterministic"]
    for stop in (["--max-steps", 7], []):
        output = Job("trainer_multi.py", [*flags, *stop, "--device", "cpu", "--output-dir", tmp_path], 2).succeed()
    last = events(tmp_path, "val")[-1]
    assert "The test passed" in output and last["consensus"] > 0 and last["ema_loss"] != last["loss"]


@pytest.mark.parametrize(
    ("command", "disabled", "words"),
    [
        ("train_imagenet.py", "common.checkpoint.checkfreq:commit", "last checkpoint"),
        ("train_lowrank.py", "common.models.lowrank:factorize", "two factors"),
        ("train_gossip.py", "common.sync.gossip:Gossip.mix", "did not mix"),
        ("train_gossip.py --overlap", "common.sync.gossip:Gossip._send", "does not bring the ranks together"),
        ("trainer_multi.py --optimizer kfac", "common.optim.kfac:KFAC._precondition", "no curvature"),
        ("trainer_multi.py --optimizer slim", "common.optim.mlbfgs:apply_inverse_hessian", "no curvature"),
    ],
)
def test_a_scripts_test_fails_when_its_method_does_nothing(command, disabled, words):
    script, *flags = command.split()
    job = Job(
        script,
        ["--test", "--device", "cpu", "-j", 0, "--image-size", 16, *flags],
        2,
        prepare=partial(disable, disabled),
    )
    message = only_error(job)
    assert message.startswith("The test failed") and words in message


@pytest.mark.parametrize(
    "command",
    [
        "train_gossip.py --dataset mnist --optimizer slimblock --synch-freq 2",
        "train_lowrank.py --recipe standard --dataset cifar100 --optimizer slim",
        "train_imagenet.py --dataset mnist --sync gossip --optimizer adamw",
        "train_imagenet.py --optimizer muon --precision fp16 --image-size 16",
        "trainer_multi.py --dataset ptb --optimizer muon",
    ],
)
def test_the_presets_learn_with_other_scripts_methods(command):
    script, *flags = command.split()
    assert "The test passed" in Job(script, ["--test", "--device", "cpu", "-j", 0, *flags], 2).succeed()
