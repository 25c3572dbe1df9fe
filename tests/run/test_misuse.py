"""Mistakes in a copied script's loop raise, where they would spoil a resume in silence."""

import pytest
import torch
from torch import nn

from common.checkpoint import Values
from common.data.sampler import Sampler
from common.run import RunSettings, start_run
from tests.helpers import only_error
from tests.testbed.jobs import Job


class Numbers:
    def __init__(self, world):
        self.sampler = Sampler(12, 2, world.rank, world.size)

    def epoch(self, epoch, start=0):
        yield from ((torch.from_numpy(samples),) for samples in self.sampler.batches(epoch, start))


def loop(folder, mistake):
    with start_run(RunSettings("own", "own", epochs=2, output_dir=folder, device="cpu")) as run:
        rank, torch_state = run.world.rank, Values(history=torch.ones(100_000), count=0, mask=torch.tensor(-torch.inf))
        head = nn.BatchNorm1d(2)
        run.register(model=nn.Linear(2, 2), state=torch_state, head=head, unset=Values(best=float("nan")))
        run.begin({})
        head.running_mean += rank  # as under DDP
        for _ in run.epochs():
            for _, (samples,) in run.steps(Numbers(run.world)):
                if mistake == "late":
                    run.register(late=Values())
                elif mistake == "tensor":
                    torch_state.history[samples] += 1
                elif mistake == "number":
                    torch_state.count += rank
                elif mistake == "none":
                    run.register(head=head)
                for _ in range({"no end": 0, "two ends": 2}.get(mistake, 1)):
                    run.end_step(torch.ones(()), 0.1)
            if mistake != "no epoch end":
                run.end_epoch()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("late", "late is registered after the first step"),
        ("no end", "A step did not end"),
        ("two ends", "outside a step"),
        ("no epoch end", "Call run.end_epoch()"),
        ("tensor", "state/history differs between the ranks"),
        ("number", "state differs between the ranks"),
    ],
)
def test_mistakes(tmp_path, mistake, words):
    assert words in only_error(Job(loop, [tmp_path, mistake], 2))
    assert not (tmp_path / "weights.pt").exists()


def test_a_sound_loop(tmp_path):
    assert "Finished" in Job(loop, [tmp_path, "none"], 2).succeed()
