"""How the ranks find each other, and how all of them end with one message when one fails or goes silent."""

import fcntl
import ipaddress
import logging
import os
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from common.base.distributed import PEER_TIMEOUT, World, collective_timeout
from common.base.errors import RERUN, UserError, first_few
from common.base.hardware import choose_backend
from common.base.launchers import Launch, exit_before_joining
from common.base.signals import BEAT_SECONDS, Stop

log = logging.getLogger(__name__)

JOIN_TIMEOUT = timedelta(minutes=10)
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_GRACE_SECONDS = 2  # ranks that are about to meet do so, and stop together
_SIOCGIFADDR = 0x8915


@contextmanager
def join_world(
    launch: Launch,
    device: torch.device,
    backend: str | None = None,
    peer_timeout: float = PEER_TIMEOUT,
    stop_cause: Callable[[], Stop | None] = lambda: None,
) -> Iterator[World]:
    """Join the other ranks. A `UserError` or a lost peer inside the block ends them all with one message.

    A rank gives up waiting for the others once `stop_cause` returns a `Stop`.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if launch.launcher == "torchrun":
        _exit_if_torchrun_is_gone(launch)
    if launch.size == 1:
        try:
            yield World(device=device)
        except UserError as error:
            log.error(str(error))
            raise SystemExit(1) from None
        return

    store = meet(launch, stop_cause)
    watchdog = Watchdog(store.clone(), launch.rank, launch.size, peer_timeout)
    try:
        world = _connect(store, launch, device, choose_backend(backend, device), peer_timeout)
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


def _exit_if_torchrun_is_gone(launch: Launch) -> None:
    """If it was killed while this rank imported torch, its store is gone and joining would hang."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            socket.create_connection((launch.address, launch.port), timeout=60).close()
        except ConnectionRefusedError:
            raise SystemExit("error: torchrun was killed before training began.") from None
        except OSError:
            return  # joining retries, and explains a failure better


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


class Watchdog:
    """Each rank leaves a heartbeat in the job's store, and watches that of the next rank.

    It works on threads because a rank whose peer is gone may be blocked inside a collective.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._watched = (rank + 1) % size
        # Counted in beats, not read from a clock, so that a job that is suspended as a whole survives.
        self._beats_since_peer = self._beats_since_store = 0
        self._closed = threading.Event()
        self._failing = threading.Lock()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(timeout=5)

    def fail(self, message: str) -> NoReturn:
        """Print `message` unless another rank has printed one, tell the others, and exit."""
        self._failing.acquire()
        handled = threading.Event()

        def announce() -> None:
            with suppress(RuntimeError):
                if self._store.add("failures", 1) == 1:
                    log.error(message)
                    handled.set()
                    self._store.set("failure reported", "")
                else:
                    self._store.wait(["failure reported"])
                    handled.set()
                self._leave()

        # The store may have gone silent along with the rank that hosts it.
        announcer = threading.Thread(target=announce, daemon=True)
        announcer.start()
        announcer.join(timeout=10)
        if not handled.is_set():
            log.error(message)
        self._exit()

    def fail_on_lost_contact(self, error: BaseException) -> NoReturn:
        """Fail after a broken connection, naming the ranks whose hearts have stopped."""
        keys = [f"beat/{rank}" for rank in range(self._size)]
        try:
            before = [self._store.add(key, 0) for key in keys]
            time.sleep(4 * BEAT_SECONDS)
            dead = [rank for rank, key in enumerate(keys) if self._store.add(key, 0) == before[rank]]
        except RuntimeError:
            dead = [0]
        if dead:
            self.fail(f"Lost contact with rank {first_few(dead)}: it was killed or cannot be reached. {RERUN}")
        self.fail(f"Rank {self._rank} lost contact with its peers: {str(error).splitlines()[0]} {RERUN}")

    def _beat(self) -> None:
        last_seen = 0
        with suppress(RuntimeError):  # a store that is gone shows up in `_watch`
            while not self._closed.wait(BEAT_SECONDS):
                self._store.add(f"beat/{self._rank}", 1)
                if self._store.check(["failure reported"]) and self._failing.acquire(blocking=False):
                    self._leave()
                seen = self._store.add(f"beat/{self._watched}", 0)
                self._beats_since_store = 0
                if seen != last_seen:
                    last_seen, self._beats_since_peer = seen, 0

    def _watch(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            self._beats_since_peer += 1
            self._beats_since_store += 1
            if self._beats_since_peer * BEAT_SECONDS > self._timeout:
                store_is_silent = self._beats_since_store > self._beats_since_peer / 2
                culprit = "rank 0, where the ranks meet," if store_is_silent else f"rank {self._watched}"
                self.fail(f"No sign of life from {culprit} for {self._timeout:g} s (--peer-timeout). {RERUN}")

    def _leave(self) -> NoReturn:
        """Exit once the failure is reported. Rank 0 may host the store, so it lets the others hear first."""
        self._closed.set()
        deadline = time.monotonic() + 4 * BEAT_SECONDS
        with suppress(RuntimeError):
            self._store.add("left", 1)
            while self._rank == 0 and self._store.add("left", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.02)
        self._exit()

    @staticmethod
    def _exit() -> NoReturn:
        # An orderly exit could wait for ever on a peer that is gone.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)


def is_lost_contact(error: BaseException) -> bool:
    """gloo reports a broken connection as a plain RuntimeError."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))
