"""Python values as messages: a note with a pickle, its large arrays, and bytes that have a place ready."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import allocate
from ._comm import Bytes, Comm, Done

#: An array of this many bytes is sent from where it lies, and not copied into the pickle.
_LARGE = 2**16


def send(comm: Comm, rank: int, ticket: int, value: object, direct: Sequence[Bytes]) -> list[Done]:
    """Start sending `value`, and `direct` to the places that the receiver keeps for `ticket`.

    The buffers must not change until that is done.
    """
    bodies: list[Bytes] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _LARGE:
            return True
        bodies.append(np.frombuffer(raw, np.uint8))
        return False

    pickled = pickle.dumps(value, protocol=5, buffer_callback=in_band)
    head = pickle.dumps((ticket, pickled, list(map(len, bodies)), list(map(len, direct))))
    sending = [comm.start_note(head, rank)]
    return [*sending, comm.start_send([*bodies, *direct], rank)] if bodies or direct else sending


class Arrival(NamedTuple):
    """A value on its way in."""

    source: int
    ticket: int
    pickled: bytes
    bodies: list[Bytes]
    done: Done | None

    def value(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.bodies)


class Inbox:
    """Receives what `send` sent, without ever waiting. `places` gives those that are kept for a ticket."""

    def __init__(self, comm: Comm, places: Callable[[int], Sequence[Bytes] | None]) -> None:
        self._comm = comm
        self._places = places
        self.under_way: list[Arrival] = []

    def poll(self) -> list[Arrival]:
        """The values that have come whole since the last call."""
        self.under_way += [self._ask_for_bodies(*note) for note in self._comm.notes()]
        whole: list[Arrival] = []
        unfinished: list[Arrival] = []
        for arrival in self.under_way:
            (whole if arrival.done is None or arrival.done() else unfinished).append(arrival)
        self.under_way = unfinished
        return whole

    def _ask_for_bodies(self, source: int, head: bytearray) -> Arrival:
        ticket, pickled, sizes, direct_sizes = pickle.loads(head)
        bodies = _blank(sizes)
        direct = (self._places(ticket) or _blank(direct_sizes)) if direct_sizes else ()
        done = self._comm.start_receive([*bodies, *direct], source) if bodies or direct else None
        return Arrival(source, ticket, pickled, bodies, done)


def _blank(sizes: Sequence[int]) -> list[Bytes]:
    return [allocate((size,), np.dtype(np.uint8)) for size in sizes]
