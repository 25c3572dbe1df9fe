"""--rand-augment and --repeat-augment, through the scripts."""

import pytest
import torch

from tests.helpers import TINY, assert_same_weights, needs_dali, only_error, parse_args, weights
from tests.testbed.jobs import ROOT, Job

BOTH = "--rand-augment 1 9 --repeat-augment 3"


def run(script, images, folder, flags, ranks=1):
    small = [*TINY, "--recipe", "standard", "-b", 8, "--iters", 3, "--epochs", 2, "--deterministic"]
    Job(script, ["--data", images, "--output-dir", folder, *small, *flags.split()], ranks).succeed()


@pytest.mark.parametrize(
    ("script", "flags", "ranks"),
    [
        ("train_imagenet.py", f"{BOTH} -j 1", 2),
        pytest.param("trainer_multi.py", f"{BOTH} --dataset imagenet --dali", 1, marks=needs_dali),
        ("train_lowrank.py", "--repeat-augment 3 --dataset cifar10 --mode vanilla", 1),
    ],
    ids=["native", "dali", "resident"],
)
def test_a_run_resumes_bit_equal_amid_the_copies_of_a_sample(images, tmp_path, script, flags, ranks):
    for name, stop in (("unbroken", ""), ("run", "--max-steps 4"), ("run", "")):
        run(script, images, tmp_path / name, f"{flags} {stop}", ranks)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_each_flag_reaches_the_loader(images, tmp_path):
    choices = ["", "--rand-augment 2 9", "--repeat-augment 3"]
    for number, flags in enumerate(choices):
        run("train_gossip.py", images, tmp_path / str(number), f"{flags} --sync allreduce --epochs 1")
    assert len(torch.stack([weights(tmp_path / name)["0.weight"] for name in "012"]).unique(dim=0)) == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rand-augment 2 9 --trivial-augment", "--rand-augment cannot be used with --trivial-augment"),
        ("--rand-augment 2 31", "a magnitude from 0 to 30"),
        ("--rand-augment 2 9 --dataset cifar10", "--rand-augment cannot be used with --dataset cifar10"),
        ("--repeat-augment 2 --dataset mnist", "its copies would be equal"),
        ("--repeat-augment 2 --dataset ptb", "--repeat-augment cannot be used with --dataset ptb"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tmp_path, flags, words):
    flags = ["--dataset", "imagenet", *flags.split(), "--output-dir", tmp_path / "run"]
    assert words in only_error(Job("trainer_multi.py", flags))
    assert not (tmp_path / "run").exists()


def test_one_copy_after_the_modern_recipe_is_the_run_that_it_was_without_copies(tmp_path):
    modern = ROOT / "recipes/modern.args"
    (tmp_path / "old.args").write_text(modern.read_text().replace("--repeat-augment 4", ""))
    commands = [[f"@{tmp_path / 'old.args'}"], [f"@{modern}", "--repeat-augment", "1"], [f"@{modern}"]]
    old, same, new = (parse_args(command)[1] for command in commands)
    assert same.flags == old.flags and new.training_flags == old.training_flags | {"repeat_augment": 4}
    assert same.default_output_dir == old.default_output_dir != new.default_output_dir
