"""How ranks without MPI find each other: through a store of the launcher's, which they use only for that."""

import hashlib
import ipaddress
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import distributed

from ._comm import WARN_AFTER_SECONDS
from ._host import usable_cores

_log = logging.getLogger("headrace.ranks")

LOOPBACK = "127.0.0.1"
#: Where launchers number their nodes, of which one machine may play several.
_NODES = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")
#: The stores that this process serves. Other ranks may need them until it ends.
_served: list[Any] = []


class Roster(NamedTuple):
    #: A new store that only these ranks know.
    store: Any
    #: Where the others reach this rank: on loopback, if all are on one machine.
    address: str
    neighbours: dict[int, frozenset[int]]


class _Card(NamedTuple):
    """What a rank says of itself. Its token tells it from a card that an earlier attempt has left."""

    token: str
    machine: str
    node: str
    address: str
    cores: list[int]


def assemble(board: Any, rank: int, size: int, towards: str) -> Roster:
    """Wait for all ranks at the store `board`. They can all reach the host `towards`."""
    node = next(filter(None, map(os.environ.get, _NODES)), "")
    own = _Card(secrets.token_hex(8), _machine(), node, _address_towards(towards), sorted(usable_cores()))
    digest, cards = _exchange(board, rank, size, own)
    address, others = own.address, [card.address for card in cards if card.machine != own.machine]
    if not others:
        address = LOOPBACK
    elif _is_loopback(address):  # as its own name often is on Debian
        address = _address_towards(next((x for x in others if not _is_loopback(x)), socket.gethostname()))
    if rank == 0:
        board.set(f"{digest}/store", json.dumps([address, serve_store(address).port]))
    store = connect_to_store(*json.loads(board.get(f"{digest}/store")))
    # Once all have come over, rank 0 may let go of a board that it serves.
    store.add("arrived", 1)
    _wait(lambda: rank or store.add("arrived", 0) == size, None, rank)
    here = {number: frozenset(x.cores) for number, x in enumerate(cards) if x[1:3] == own[1:3]}
    return Roster(store, address, here)


def _exchange(board: Any, rank: int, size: int, own: _Card) -> tuple[str, list[_Card]]:
    """Every rank's card, and their digest. Each rank signs what it sees, until all have signed the same."""
    keys, signed = [f"card/{number}" for number in range(size)], [""]
    texts: list[bytes] = []
    board.set(keys[rank], json.dumps(own))

    def all_have_signed() -> bool:
        if not board.check(keys):
            return False
        texts[:] = board.multi_get(keys)
        signed.append(digest := hashlib.sha256(b"".join(texts)).hexdigest())
        return bool(board.add(digest, digest not in signed[:-1]) == size)

    def late() -> str:
        return next((f"rank {n}" for n, key in enumerate(keys) if not board.check([key])), "other ranks")

    _wait(all_have_signed, late if rank < 2 else None, rank)
    return signed[-1], [_Card(*json.loads(text)) for text in texts]


def _wait(done: Callable[[], object], late: Callable[[], str] | None, rank: int) -> None:
    started, limit = time.monotonic(), WARN_AFTER_SECONDS
    while not done():
        if (waited := time.monotonic() - started) > limit and late:
            limit *= 2
            _log.warning(
                "Rank %d has waited %.0f s for %s to make a first loader or trainer. Every rank must make "
                "the same ones. For work on one rank only, give its loaders ranks=world().alone.",
                *(rank, waited, late()),
            )
        time.sleep(min(0.002 + waited / 10, 0.5))


def launchers_store(host: str, port: int, rank: int, *, serves: bool, nearby: bool) -> Any:
    """The store at that address. One that this rank `serves` is shared with the script's process group."""
    if serves:
        try:
            return _new_store(LOOPBACK if nearby else None, port)
        except (OSError, RuntimeError) as error:
            raise RuntimeError(
                f"rank 0 cannot listen on port {port} ({error}), so the ranks cannot find each other. Set "
                "MASTER_PORT to a free port."
            ) from None

    def answers() -> bool:
        try:
            socket.create_connection((host, port), 10).close()
        except socket.gaierror:
            raise RuntimeError(
                f"rank {rank} knows no host {host!r}, so it cannot find rank 0. Set MASTER_ADDR to the "
                "address of that rank's host."
            ) from None
        except OSError:
            return False
        return True

    _wait(answers, (lambda: f"rank 0, at {host}:{port},") if rank == 1 else None, rank)
    return connect_to_store(host, port)


def serve_store(address: str | None) -> Any:
    """A new store on a free port, until this process ends. With no address it listens on all."""
    _served.append(store := _new_store(address, 0))
    return store


def _new_store(address: str | None, port: int) -> Any:
    torchs: Any = distributed
    if address is None:
        return torchs.TCPStore(LOOPBACK, port, None, True, wait_for_workers=False, multi_tenant=True)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port, descriptor = listener.getsockname()[1], listener.detach()
    return torchs.TCPStore(address, port, None, True, wait_for_workers=False, master_listen_fd=descriptor)


def connect_to_store(host: str, port: int) -> Any:
    return distributed.TCPStore(host, port)  # type: ignore[attr-defined]


def _machine() -> str:
    """Alike for processes that share a loopback interface."""
    name = socket.gethostname()
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        name += f"{boot}{Path('/proc/self/ns/net').readlink()}"
    return name


def _address_towards(host: str) -> str:
    """This machine's address on the way to that host. No packet is sent."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return LOOPBACK


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
