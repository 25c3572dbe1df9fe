"""train_gossip.py as a whole."""

import csv
import random
import signal
from functools import partial

import pytest
import torch

from common.checkpoint.store import list_checkpoints, rank_file
from common.cli import Recipe
from common.models.zoo import tiny_net
from common.run.progress import Step
from tests.helpers import TINY, events, needs_dali, only_error, parse_args, weights
from tests.scripts.test_elastic import of_the_job
from tests.scripts.test_imagenet import slurm_variables
from tests.scripts.test_resume import signal_self
from tests.testbed import kills
from tests.testbed.jobs import Job
from train_gossip import learning_rate

SCRIPT = "train_gossip.py"
PUBLISHED = """--batch_size 256 --lr 0.1 --num_dataloader_workers 16 --num_epochs 90 --nesterov True --warmup True
    --push_sum True --graph_type 0 --schedule 30 0.1 60 0.1 80 0.1 --train_fast False --master_port 40100
    --tag SGP_ETH --print_freq 100 --verbose False --all_reduce False --seed 1 --network_interface_type ethernet"""


def flags_for(images, *flags):
    return ["--dataset_dir", images, *TINY, "-b", 25, "--num_epochs", 2, "--lr", 0.2, "-p", 1, *flags]


def start(images, folder, *flags, ranks=3, **options):
    return Job(SCRIPT, flags_for(images, "--checkpoint_dir", folder, *flags), ranks, **options)


def rows(path):
    with path.open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file.readlines()[4:])]


def test_sigkill_with_a_message_in_flight(few_images, tmp_path):
    flags = flags_for(few_images, "--deterministic", "--overlap", "--comm-dtype", "bf16", "--fp16", "--chk-freq", 2)
    flags += ["--image-size", 16, "--num_epochs", 4, "--peers_per_itr_schedule", 0, 1, 2, 2]
    Job(SCRIPT, [*flags, "--output-dir", tmp_path / "unbroken"], 3).succeed()
    assert kills.run_with_kills(SCRIPT, flags, tmp_path / "killed", random.Random(3), most=3)
    assert kills.differences(tmp_path / "killed", tmp_path / "unbroken") == []
    assert events(tmp_path / "killed", "resume")
    own = torch.load(rank_file(list_checkpoints(tmp_path / "killed/checkpoints")[0], 1))
    assert len(own["state"]["gossip"]["inboxes"]) == 2
    columns = ("Epoch", "itr", "Loss", "avg:Loss", "avg:Prec@1", "val")
    killed, unbroken = (
        [[row[name] for name in columns] for row in rows(tmp_path / run / "out_r2_n3.csv")]
        for run in ("killed", "unbroken")
    )
    assert killed == unbroken


@pytest.mark.parametrize(
    "mode",
    [
        ["--all_reduce", "True", "--graph_type", -1],
        ["--nprocs_per_node", 2],
        ["--overlap", "TRUE"],
        ["--synch_freq", 2],
        ["--push_sum", "False", "--graph_type", 1],
    ],
)
def test_every_mode_stops_on_a_signal_and_goes_on_to_learn(images, tmp_path, mode):
    flags = [*mode, "-b", 8, "--deterministic", "-p", 10, "--train_fast", "--image-size", 16]
    stop = partial(signal_self, signal.SIGTERM, 3, "end_step", 2)
    job = start(images, tmp_path, *flags, ranks=4, prepare=stop)
    assert "Stopped by SIGTERM and saved" in job.stopped_by(signal.SIGTERM)
    assert "averaged model" not in start(images, tmp_path, *flags, ranks=4).succeed()
    assert events(tmp_path, "val")[-1]["top1"] > 50


def test_another_number_of_ranks_starts_from_the_averaged_model(images, tmp_path):
    flags = ["--overlap", "--schedule", 1, 0, "--num-iterations-per-training-epoch", 3]  # the second epoch only mixes
    start(images, tmp_path, *flags, "--num_epochs", 1).succeed()
    checkpoint = list_checkpoints(tmp_path / "checkpoints")[0]
    agents = [torch.load(rank_file(checkpoint, rank))["state"]["gossip"] for rank in range(3)]
    first_layer = slice(64, 64 + 16 * 27)
    sums = sum(agent["flat"][first_layer] * agent["flat"][0] + agent["inboxes"][0][first_layer] for agent in agents)
    flags += ["--resume", checkpoint, "--num_epochs", 2]
    assert (
        "All agents start from the checkpoint's averaged model"
        in start(images, tmp_path / "two", *flags, ranks=2).succeed()
    )
    torch.testing.assert_close(weights(tmp_path / "two")["0.weight"].flatten(), sums / 3)


def test_all_reduce_equals_gossip_between_two_ranks(images, tmp_path):
    for name, mode in (("gossip", []), ("ddp", ["--all_reduce"])):
        start(images, tmp_path / name, *mode, "-a", "tiny_groupnorm", "--num_epochs", 1, ranks=2).succeed()
    torch.testing.assert_close(weights(tmp_path / "gossip"), weights(tmp_path / "ddp"), atol=1e-4, rtol=1e-3)


def test_the_files_of_a_run(images, tmp_path):
    flags = ["--tag", "x_", "--overwrite_checkpoints", "False", "--checkpoint_all", "False", "--num_epochs", 3, "-p", 4]
    for stop in (["--max-steps", 12], []):
        start(images, tmp_path, *flags, "--num_itr_ignore", 1, "--resume", "True", *stop).succeed()
    kept = [f"x_epoch000{epoch}-step{9 * epoch:08}-kept.pt" for epoch in (1, 2, 3)]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == kept
    assert (
        (tmp_path / "x_out_r1_n3.csv")
        .read_text()
        .startswith(
            "BEGIN-TRAINING\nWorld-Size,3\nNum-DLWorkers,0\nBatch-Size,25\nEpoch,itr,BT(s),avg:BT(s),std:BT(s),NT(s),"
            "avg:NT(s),std:NT(s),DT(s),avg:DT(s),std:DT(s),Loss,avg:Loss,Prec@1,avg:Prec@1,Prec@5,avg:Prec@5,val\n"
        )
    )
    table = rows(tmp_path / "x_out_r1_n3.csv")
    assert [(row["Epoch"], row["itr"]) for row in table] == [
        (epoch, itr) for epoch in range(3) for itr in (0, 4, 8, -1)
    ]
    assert all((row["val"] == -1) == (row["itr"] >= 0) == (row["avg:Prec@5"] >= 0) for row in table)
    assert table[-1]["avg:BT(s)"] > table[-1]["avg:NT(s)"] > 0
    assert all(line["consensus"] > 0 and line["samples"] == 80 for line in events(tmp_path, "val"))
    tiny_net(8).load_state_dict(weights(tmp_path))


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "with rank 2"), (signal.SIGSTOP, "from rank 2 for 4 s")]
)
def test_a_dead_or_silent_peer_is_named_and_a_rerun_continues(few_images, tmp_path, number, words):
    job = start(few_images, tmp_path, "--overlap", "--num_epochs", 1000, "--peer-timeout", 4)
    assert job.wait_until(lambda: "Epoch 3" in job.output)
    job.send(number, 2)
    job.wait_until(lambda: not any(process.is_alive() for process in job.processes[:2]), timeout=20)
    job.send(signal.SIGKILL)
    assert words in only_error(job)
    assert "Resuming" in start(few_images, tmp_path, "--overlap", "--num_epochs", 1000, "--max-steps", 1).succeed()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--graph_type", 1], "even number of agents"),
        (["--peers_per_itr_schedule", 0, 1, 30, 3], "at most 2 peer"),
        (["--peers_per_itr_schedule", 1, 1], "from 0"),
        (["--nprocs_per_node", 2], "groups of 2"),
        (["--schedule", 30], "pairs"),
    ],
)
def test_mistakes_are_refused_at_the_start(images, tmp_path, flags, words):
    assert words in only_error(start(images, tmp_path, *flags))
    assert not events(tmp_path, "train")


@pytest.mark.parametrize(
    ("target", "epoch", "index", "expected"),
    [
        (1.1, 0, 0, 0.102),
        (1.1, 2, 49, 0.6),
        (1.1, 5, 0, 1.1),
        (1.1, 60, 0, 0.011),
        (1.1, 80, 0, 0.0011),
        (0.05, 0, 0, 0.05),
    ],
)
def test_the_published_schedule(target, epoch, index, expected):
    args, _ = parse_args(PUBLISHED.split(), "train_gossip")
    assert learning_rate(args, Recipe(warmup_epochs=0), target, Step(epoch, index, 100, 1, 1.0)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("launcher", "variables"), [("torchrun", partial(of_the_job, "none")), ("srun", slurm_variables)]
)
def test_sgps_published_command(images, tmp_path, launcher, variables):
    assert parse_args(PUBLISHED.split(), "train_gossip")[0].arch == "resnet50"
    flags = [*PUBLISHED.split(), "--dataset_dir", images, "--output-dir", tmp_path, *TINY, "--num_epochs", 1]
    output = Job(SCRIPT, flags, 2, variables=variables).succeed()
    assert f"started by {launcher}" in output and len(rows(tmp_path / "SGP_ETHout_r1_n2.csv")) == 3


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ["--device", "cpu"]),
        (8, ["--device", "cpu", "--overlap", "-j", 0, "--image-size", 16]),
        pytest.param(3, ["--device", "cpu", "--dali", "--precision", "bf16", "--channels-last"], marks=needs_dali),
        pytest.param(torch.cuda.device_count(), ["--overlap", "--comm-dtype", "bf16", "--amp"], marks=pytest.mark.cuda),
    ],
)
@pytest.mark.smoke
def test_the_preset_learns(ranks, flags):
    assert "The test passed" in Job(SCRIPT, ["--test", *flags], ranks).succeed()
