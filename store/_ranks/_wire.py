"""Python values as MPI messages: one pickle, its large arrays, and any bytes that have a place waiting."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ...pipeline._internal import allocate
from ._collectives import Bytes, pieces

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_HEAD, _BODY = 0, 1
#: An array of this many bytes is sent from where it lies, and not copied into the pickle.
_LARGE = 2**16


def send(
    comm: "Intracomm", rank: int, ticket: int, value: object, direct: Sequence[Bytes]
) -> list["Request"]:
    """Start sending `value`, and `direct` to the places that the receiver keeps for `ticket`.

    The requests keep their buffers alive, which must not change until they finish.
    """
    bodies: list[Bytes] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _LARGE:
            return True
        bodies.append(np.frombuffer(raw, np.uint8))
        return False

    pickled = pickle.dumps(value, protocol=5, buffer_callback=in_band)
    head = pickle.dumps((ticket, pickled, list(map(len, bodies)), list(map(len, direct))))
    rest = (comm.Isend(piece, rank, _BODY) for body in (*bodies, *direct) for piece in pieces(body))
    return [comm.Isend(head, rank, _HEAD), *rest]


@dataclass
class Arrival:
    """A value on its way in."""

    source: int
    head: bytearray
    requests: list["Request"]
    #: None until the head has been read.
    ticket: int | None = None
    pickled: bytes = b""
    bodies: list[Bytes] = field(default_factory=list)

    def value(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.bodies)


class Inbox:
    """Receives what `send` sent, without ever waiting. `places` gives those that are kept for a ticket."""

    def __init__(self, comm: "Intracomm", places: Callable[[int], Sequence[Bytes] | None]) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._comm = comm
        self._places = places
        self.under_way: list[Arrival] = []

    def poll(self) -> list[Arrival]:
        """The values that have come whole since the last call."""
        status = self._mpi.Status()
        while message := self._comm.Improbe(tag=_HEAD, status=status):
            head = bytearray(status.Get_count())
            self.under_way.append(Arrival(status.source, head, [message.Irecv(head)]))
        # A sender's bodies come in the order of its heads, so they must be asked for in that order.
        behind: set[int] = set()
        whole: list[Arrival] = []
        unfinished: list[Arrival] = []
        for arrival in self.under_way:
            if arrival.ticket is None:
                if arrival.source not in behind and arrival.requests[0].Test():
                    self._ask_for_bodies(arrival)
                else:
                    behind.add(arrival.source)
            done = arrival.ticket is not None and self._mpi.Request.Testall(arrival.requests)
            (whole if done else unfinished).append(arrival)
        self.under_way = unfinished
        return whole

    def _ask_for_bodies(self, arrival: Arrival) -> None:
        ticket, arrival.pickled, sizes, direct_sizes = pickle.loads(arrival.head)
        arrival.ticket, arrival.bodies = ticket, _blank(sizes)
        direct = (self._places(ticket) or _blank(direct_sizes)) if direct_sizes else ()
        arrival.requests = [
            self._comm.Irecv(piece, arrival.source, _BODY)
            for body in (*arrival.bodies, *direct)
            for piece in pieces(body)
        ]


def _blank(sizes: Sequence[int]) -> list[Bytes]:
    return [allocate((size,), np.dtype(np.uint8)) for size in sizes]
