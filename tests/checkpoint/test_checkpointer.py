import copy
import os
import time

import numpy as np
import pytest
import torch

from common.base.distributed import World
from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.checkpoint.checkfreq import Checkpointer, Snapshot
from common.checkpoint.store import checkpoint_name, list_checkpoints, rank_file, read_checkpoint, restore
from common.models.zoo import tiny_net
from common.optim.basic import fused_sgd, parameter_groups
from tests.testbed.jobs import Job


class Box:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def trainee(device="cpu"):
    model = tiny_net(4).to(device)
    optimizer = fused_sgd(parameter_groups(model), 0.1, 0.9, 0)
    checkpointer = Checkpointer(World(device=torch.device(device)))
    checkpointer.register({"model": model, "optimizer": optimizer})
    return model, optimizer, checkpointer


def assert_saves_hold_one_step(folder, model, optimizer, checkpointer, *, wait=True, delay=lambda: None):
    for step in range(4):
        expected = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
        delay()
        checkpointer.save(folder / checkpoint_name(0, step), {})
        for _ in range(2):
            model(torch.randn(4, 3, 16, 16, device=model[0].weight.device)).square().mean().backward()
            if wait:
                checkpointer.wait_for_snapshot()
            optimizer.step()
        checkpointer.finish()
        saved = read_checkpoint(folder / checkpoint_name(0, step))["state"]
        found = (saved["model"], saved["optimizer"]["state"])
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(("owner", "name"), [(torch, "_foreach_copy_"), (Snapshot, "wait_until_copied")])
def test_a_slow_or_late_snapshot_holds_one_step(tmp_path, monkeypatch, owner, name, wait):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: time.sleep(0.05) or original(*arguments))
    assert_saves_hold_one_step(tmp_path, *trainee(), wait=wait)


@pytest.mark.cuda
def test_a_late_snapshot_on_a_gpu_holds_one_step_both_ways(tmp_path, caplog):
    model, optimizer, checkpointer = trainee("cuda")

    def hold_up_the_side_stream():
        with torch.cuda.stream(checkpointer._snapshot._gpu.stream):
            torch.cuda._sleep(2_000_000_000)

    with caplog.at_level("INFO"):
        assert_saves_hold_one_step(tmp_path, model, optimizer, checkpointer, delay=hold_up_the_side_stream)
    assert "Snapshots go to spare GPU memory" in caplog.text


def test_a_parameter_changed_too_early_is_an_error_and_not_a_mixed_file(tmp_path, monkeypatch):
    original = Snapshot.wait_until_copied
    monkeypatch.setattr(Snapshot, "wait_until_copied", lambda self: time.sleep(0.2) or original(self))
    model, _, checkpointer = trainee()
    checkpointer.save(tmp_path / checkpoint_name(0, 0), {})
    with torch.no_grad():
        model[0].weight.zero_()
    for call in (checkpointer.wait_for_snapshot, checkpointer.finish):
        with pytest.raises(UserError, match=r"0.weight changed.*wait_for_snapshot"):
            call()
    assert not list(tmp_path.iterdir())


def test_buffers_are_allocated_once():
    snapshot, state = Snapshot(torch.device("cpu")), {"a": [torch.ones(3)]}
    first = snapshot.take(state)["a"][0]
    assert snapshot.take(state)["a"][0] is first and first.data_ptr() != state["a"][0].data_ptr()


def test_the_order_of_a_durable_save(tmp_path, monkeypatch):
    _, _, checkpointer = trainee()
    for step in (1, 2):
        checkpointer.save(tmp_path / checkpoint_name(0, step), {})
    checkpointer.finish()
    synced = []

    def note(descriptor):
        steps = sorted(name.partition("step0000000")[2] for name in os.listdir(tmp_path))
        synced.append((os.readlink(f"/proc/self/fd/{descriptor}") == str(tmp_path), steps))

    monkeypatch.setattr(os, "fsync", note)
    checkpointer.save(tmp_path / checkpoint_name(0, 3), {})
    checkpointer.finish()
    assert synced == [(False, ["1.pt", "2.pt", "3.pt.tmp"]), (True, ["1.pt", "2.pt", "3.pt"])]
    assert sorted(os.listdir(tmp_path)) == [checkpoint_name(0, 2), checkpoint_name(0, 3)]


def test_state_that_could_not_be_loaded_is_refused_at_once():
    with pytest.raises(UserError, match="box/value is a float64"):
        Checkpointer(World()).register({"box": Box(np.float64(1))})


def test_non_finite_state_is_never_written_but_masks_are(tmp_path):
    checkpointer, box = Checkpointer(World()), Box(torch.tensor([0, -torch.inf]))
    checkpointer.register({"box": box})
    checkpointer.save(tmp_path / checkpoint_name(0, 1), {})
    checkpointer.save(tmp_path / checkpoint_name(0, 2), {}, last_loss=torch.tensor(torch.nan))
    for value in (torch.nan, torch.inf):
        box.value = torch.tensor([1, value], dtype=torch.bfloat16)
        checkpointer.save(tmp_path / checkpoint_name(0, 3), {})
        with pytest.raises(UserError, match=r"diverged.*box/value"):
            checkpointer.finish()
    assert os.listdir(tmp_path) == [checkpoint_name(0, 1)]


def per_rank_files(root):
    with join_world(detect_launch(), torch.device("cpu")) as world:
        folder = root / f"disk{world.rank}"  # the ranks share no disk
        checkpointer, box = Checkpointer(world), Box(0)
        checkpointer.register({"box": box}, per_rank=True)

        def save(step):
            box.value = (step, world.rank)
            checkpointer.save(folder / checkpoint_name(0, step), {})
            checkpointer.finish()

        def restored():
            names = world.from_main(lambda: [path.name for path in list_checkpoints(folder)])
            own = restore([folder / name for name in names], world).own
            return own and own["state"]["box"]["value"]

        for step in (1, 2, 3):
            save(step)
        assert len(list(folder.glob("*.rank*"))) == 2
        if world.rank == 1:
            (folder / "epoch0000-step00000004.rank1.pt.tmp").symlink_to("/dev/full")
        with pytest.raises(UserError, match=r"rank1.pt: No space left"):
            save(4)
        assert restored() == (3, world.rank)
        for step, expected in ((3, (2, world.rank)), (2, None)):
            if world.rank == 1:
                rank_file(folder / checkpoint_name(0, step), 1).unlink()
            assert restored() == expected


def test_per_rank_files_count_only_when_all_are_written(tmp_path):
    assert "Using only the shared state" in Job(per_rank_files, [tmp_path], 2).succeed()
