"""How the ranks find each other: the job's store, and the network interface for gloo."""

import fcntl
import ipaddress
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from common.base.launchers import Launch, exit_before_joining

log = logging.getLogger(__name__)

JOIN_TIMEOUT = timedelta(minutes=10)
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_GRACE_SECONDS = 2  # ranks that are about to meet do so, and stop together
_SIOCGIFADDR = 0x8915


def meet(launch: Launch, stop_cause: Callable[[], str | None]) -> dist.Store:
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
    while not wait([meeting], timeout=0.1).done:
        if (cause := stop_cause()) and not wait([meeting], timeout=_GRACE_SECONDS).done:
            log.info(f"Stopped by {cause} while waiting for the other ranks at {url}.")
            os._exit(0)
    try:
        return meeting.result()
    except (dist.DistError, TimeoutError) as error:
        exit_before_joining(
            f"The {launch.size} ranks could not meet at {url}: {str(error).splitlines()[0]}\n"
            "Check that all of them started and can reach that host, or set another MASTER_PORT."
        )


def exit_if_torchrun_is_gone(launch: Launch) -> None:
    """If it was killed while this rank imported torch, its store is gone and joining would hang."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            socket.create_connection((launch.address, launch.port), timeout=60).close()
        except ConnectionRefusedError:
            raise SystemExit("error: torchrun was killed before training began.") from None
        except OSError:
            return  # joining retries, and explains a failure better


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
