import random
import time

import pytest
import torch
import torch.distributed as dist

from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.checkpoint.agreement import Agreement
from tests.testbed.jobs import Job

POLLS = 300


def poll_at_random(in_step):
    with join_world(detect_launch(), torch.device("cpu")) as world:
        agreement, draws, asked, granted = Agreement(world, 2), random.Random(world.rank), {}, {}
        for poll in range(POLLS):
            request = (0, 0)
            if draws.random() < 0.05 and poll < POLLS - 50:
                request = asked[poll] = (1000 * poll + world.rank, draws.randint(0, 1))
            if any(answer := agreement.poll(*request)):
                granted[poll] = answer
            time.sleep(draws.random() * 0.001)
            if in_step or poll % 20 == 0:
                world.barrier()
        agreement.close()
        assert world.gather(granted) == [granted] * world.size and len(asked) > 3
        for poll, (number, _) in asked.items():
            first = min(when for when, answer in granted.items() if answer[0] >= number and when >= poll)
            assert first <= poll + (1 if in_step else 21)


@pytest.mark.parametrize(("ranks", "in_step"), [(1, True), (3, True), (3, False)])
def test_all_ranks_get_each_request_from_the_same_poll_and_soon(ranks, in_step):
    Job(poll_at_random, [in_step], ranks).succeed()


def count_traffic():
    with join_world(detect_launch(), torch.device("cpu")) as world:
        agreement, all_reduce, calls = Agreement(world, 1), dist.all_reduce, []
        dist.all_reduce = lambda *given, **named: calls.append(1) or all_reduce(*given, **named)
        world.barrier()  # or a listener could vote before its rank counts
        for poll in range(POLLS):
            agreement.poll(poll == 100 and world.is_main)
        agreement.close()
        assert len(calls) == 1


def test_only_a_request_causes_traffic():
    Job(count_traffic, [], 2).succeed()
