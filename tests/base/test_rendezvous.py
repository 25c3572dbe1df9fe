"""Ranks that look for each other."""

import ctypes
import signal
import time
from datetime import timedelta
from functools import partial

import pytest

from common.base.distributed import collective_timeout
from tests.helpers import imagenet_flags, only_error, start
from tests.testbed.jobs import Job, free_port, launcher_variables
from tests.testbed.network import SUBNET, UNSHAPED, can_make_networks, network


def enter(namespaces, rank):
    with open(f"/run/netns/{namespaces[rank]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


@pytest.mark.skipif(not can_make_networks(), reason="needs root and iproute2")
@pytest.mark.parametrize(
    ("first_nodes_name", "interface"), [(f"{SUBNET}.1", ""), ("127.0.1.1", ""), (f"{SUBNET}.1", "lo")]
)
def test_two_nodes_whose_names_mean_loopback(images, tmp_path, first_nodes_name, interface):
    def variables(rank, ranks, port):
        address = f"{SUBNET}.1" if rank else first_nodes_name
        return launcher_variables(rank, ranks, port) | {"MASTER_ADDR": address, "GLOO_SOCKET_IFNAME": interface}

    with network(2, UNSHAPED) as namespaces:
        job = start(images, tmp_path, "--iters", 2, ranks=2, variables=variables, prepare=partial(enter, namespaces))
        if interface:
            assert "set GLOO_SOCKET_IFNAME" in only_error(job)
        else:
            assert "Finished" in job.succeed()


def test_an_interface_that_does_not_exist_is_named(images, tmp_path):
    def variables(*place):
        return launcher_variables(*place) | {"GLOO_SOCKET_IFNAME": "eth99"}

    message = only_error(start(images, tmp_path, ranks=2, variables=variables))
    assert "eth99" in message and "GLOO_SOCKET_IFNAME" in message


def say_when_meeting(_rank):
    import torch.distributed as dist

    rendezvous = dist.rendezvous
    dist.rendezvous = lambda *given, **named: print("meeting", flush=True) or rendezvous(*given, **named)


@pytest.mark.parametrize("present", [[0], [1], [0, 1]])
def test_ranks_that_wait_for_another_obey_sigterm(images, tmp_path, present):
    port = free_port()
    job = Job(
        "train_imagenet.py",
        imagenet_flags(images, tmp_path),
        len(present),
        variables=lambda rank, *_: launcher_variables(present[rank], 3, port),
        prepare=say_when_meeting,
    )
    assert job.wait_until(lambda: job.output.count("meeting") == len(present))
    for rank in range(len(present)):
        job.send(signal.SIGTERM, rank)
        time.sleep(0.7)  # so that rank 0 takes the store away while rank 1 still waits
    job.stopped_by(signal.SIGTERM, timeout=30)
    assert "Traceback" not in job.output and ("Stopped by SIGTERM" in job.output) == (0 in present)


def test_the_peer_timeout_is_nccls_and_never_shortens_gloos():
    assert collective_timeout("nccl", 60) == timedelta(seconds=65)
    assert [collective_timeout("gloo", seconds).total_seconds() for seconds in (60, 7200)] == [1800, 7205]


def print_timeouts():
    import torch
    import torch.distributed as dist

    from common.base.launchers import detect_launch
    from common.base.rendezvous import join_world

    with join_world(detect_launch(), torch.device("cpu"), peer_timeout=7200) as world:
        print(*(group._get_backend(world.device).options._timeout for group in (dist.group.WORLD, world.control)))


def test_the_peer_timeout_reaches_the_process_groups():
    assert Job(print_timeouts, [], 2).succeed().count("2:00:05") == 4
