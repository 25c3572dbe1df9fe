"""How the ranks find each other: the job's store, and the network interface for gloo."""

import fcntl
import ipaddress
import logging
import os
import socket
import struct
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from common.base.distributed import JOIN_TIMEOUT, World, collective_timeout
from common.base.errors import UserError
from common.base.launchers import Launch, exit_before_joining
from common.base.signals import Stop
from common.base.watchdog import Watchdog, is_lost_contact

log = logging.getLogger(__name__)

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_GRACE_SECONDS = 2  # ranks that are about to meet do so, and stop together
_SIOCGIFADDR = 0x8915


@contextmanager
def join_ranks(
    launch: Launch, device: torch.device, backend: str, peer_timeout: float, stop_cause: Callable[[], Stop | None]
) -> Iterator[World]:
    """`join_world`, for more than one rank."""
    store = meet(launch, stop_cause)
    watchdog = Watchdog(store.clone(), launch.rank, launch.size, peer_timeout)
    try:
        world = _connect(store, launch, device, backend, peer_timeout)
        yield world
        world.barrier()
        watchdog.close()
        world.barrier()  # no watchdog is left to miss the store when rank 0 exits
    except UserError as error:
        watchdog.fail(str(error))
    except Exception as error:
        if is_lost_contact(error):
            watchdog.fail_on_lost_contact(error)
        watchdog.fail(f"Rank {launch.rank} crashed.\n{traceback.format_exc()}")
    dist.destroy_process_group()


def _connect(store: dist.Store, launch: Launch, device: torch.device, backend: str, peer_timeout: float) -> World:
    choose_gloo_interface(store, launch)
    timeout = collective_timeout(backend, peer_timeout)
    try:
        dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timeout)
        return World(launch.rank, launch.size, device, peer_timeout=peer_timeout).with_own_channel()
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        interface = os.environ.get(INTERFACE_VARIABLE, "that of its host name")
        raise UserError(
            f"The ranks have met, but rank {launch.rank} cannot connect to the others over the network interface "
            f"{interface}: {str(error).splitlines()[0]}\nOn each node, set {INTERFACE_VARIABLE} to an interface "
            "that the other nodes can reach. `ip address` lists them."
        ) from error


def meet(launch: Launch, stop_cause: Callable[[], Stop | None]) -> dist.Store:
    """Wait for all ranks, and return their store. Ends the process if `stop_cause` names one meanwhile."""
    if launch.address is None:
        exit_before_joining("The ranks do not know where to meet. Set MASTER_ADDR to the host of rank 0.")
    url = f"tcp://{f'[{launch.address}]' if ':' in launch.address else launch.address}:{launch.port}"
    meeting: Future[dist.Store] = Future()

    def connect() -> None:
        try:
            store, _, _ = next(dist.rendezvous(url, launch.rank, launch.size, timeout=JOIN_TIMEOUT))
            meeting.set_result(dist.PrefixStore(f"attempt{_agree_on_attempt(store, launch)}", store))
        except BaseException as error:
            meeting.set_exception(error)

    # On a thread, because Python runs no signal handler while the main one waits inside torch.
    threading.Thread(target=connect, daemon=True).start()
    while not (wait([meeting], timeout=0.1).done or stop_cause()):
        pass
    # A meeting fails when rank 0 obeys the same signal first, and takes the store with it.
    if (cause := stop_cause()) and (not wait([meeting], timeout=_GRACE_SECONDS).done or meeting.exception()):
        log.info(f"Stopped by {cause.cause} while waiting for the other ranks at {url}.")
        os._exit(cause.status)
    try:
        return meeting.result()
    except (dist.DistError, TimeoutError) as error:
        exit_before_joining(
            f"The {launch.size} ranks could not meet at {url}: {str(error).splitlines()[0]}\n"
            "Check that all of them started and can reach that host, or set another MASTER_PORT."
        )


def choose_gloo_interface(store: dist.Store, launch: Launch) -> None:
    """Have gloo use the interface that leads to rank 0. It would go by the host's name, which may mean loopback."""
    own = _address_towards(launch.address or "")
    store.set(f"address/{launch.rank}", own)
    if os.environ.get(INTERFACE_VARIABLE):
        return
    if _is_loopback(own):  # then this is rank 0's node, which needs the interface that leads to the others
        others = (address.decode() for address in store.multi_get([f"address/{rank}" for rank in range(launch.size)]))
        own = next((_address_towards(other) for other in others if other and not _is_loopback(other)), own)
    if interface := _interfaces_by_address().get(own):
        os.environ[INTERFACE_VARIABLE] = interface


def _address_towards(host: str) -> str:
    """This node's own address on the route to `host`, or nothing. Connecting a UDP socket sends no packet."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return probe.getsockname()[0]
    return ""


def _is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback


def _interfaces_by_address() -> dict[str, str]:
    interfaces = {}
    for _, name in socket.if_nameindex():
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
            interfaces[socket.inet_ntoa(answer[20:24])] = name
    with suppress(OSError):
        for digits, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            interfaces[str(ipaddress.IPv6Address(int(digits, 16)))] = name
    return interfaces


def _agree_on_attempt(store: dist.Store, launch: Launch) -> int:
    """A number that no earlier attempt of this job has used. Returns once all ranks have it.

    torchrun keeps its store across restarts, with the addresses of dead ranks in it, and its own
    restart count can differ between nodes. So each rank draws a new ticket, and rank 0 answers that.
    """
    if launch.rank > 0:
        ticket = store.add(f"ticket/{launch.rank}", 1)
        attempt = int(store.get(f"answer/{launch.rank}/{ticket}"))
        store.add(f"joined/{attempt}", 1)
        store.wait([f"complete/{attempt}"])
        return attempt
    attempt = store.add("attempts", 1)
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    while store.add(f"joined/{attempt}", 0) < launch.size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("some ranks never arrived")
        for rank in range(1, launch.size):
            store.set(f"answer/{rank}/{store.add(f'ticket/{rank}', 0)}", str(attempt))
        time.sleep(0.02)
    store.set(f"complete/{attempt}", "")
    return attempt
