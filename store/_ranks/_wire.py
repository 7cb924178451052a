"""Python values as MPI messages: one pickle, and then its large arrays from where they lie."""

import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...pipeline._buffers import allocate
from ._collectives import pieces

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_HEAD, _BODY = 0, 1
#: An array of this many bytes is not copied into the pickle.
_LARGE = 2**16


def send(comm: "Intracomm", rank: int, value: object) -> list["Request"]:
    """Start sending. The requests keep their buffers alive, which must not change until they finish."""
    bodies: list[NDArray[np.uint8]] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _LARGE:
            return True
        bodies.append(np.frombuffer(raw, np.uint8))
        return False

    pickled = pickle.dumps(value, protocol=5, buffer_callback=in_band)
    head = pickle.dumps((pickled, [len(body) for body in bodies]))
    requests = [comm.Isend(head, rank, _HEAD)]
    return requests + [comm.Isend(piece, rank, _BODY) for body in bodies for piece in pieces(body)]


@dataclass
class Arrival:
    """A value on its way in."""

    source: int
    head: bytearray
    requests: list["Request"]
    bodies: list[NDArray[np.uint8]] | None = None
    pickled: bytes = b""

    def value(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.bodies)


class Inbox:
    """Receives what `send` sent, without ever waiting."""

    def __init__(self, comm: "Intracomm") -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._comm = comm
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
            if arrival.bodies is None:
                if arrival.source not in behind and arrival.requests[0].Test():
                    self._ask_for_bodies(arrival)
                else:
                    behind.add(arrival.source)
            done = arrival.bodies is not None and self._mpi.Request.Testall(arrival.requests)
            (whole if done else unfinished).append(arrival)
        self.under_way = unfinished
        return whole

    def _ask_for_bodies(self, arrival: Arrival) -> None:
        arrival.pickled, sizes = pickle.loads(arrival.head)
        arrival.bodies = [allocate((size,), np.dtype(np.uint8)) for size in sizes]
        arrival.requests = [
            self._comm.Irecv(piece, arrival.source, _BODY)
            for body in arrival.bodies
            for piece in pieces(body)
        ]
