"""The groups that one `split` made, as they talk to each other. With one process, nothing is sent."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ._collectives import Collectives, Pending, pieces
from ._wire import Bytes

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

T = TypeVar("T")

_SWAP, _ALARM = 0, 1


class Peers:
    """Unless a method says otherwise, all ranks of all groups call it together, on the caller's thread."""

    def __init__(self, comm: "Intracomm | None", groups: int) -> None:
        self.everyone = Collectives(comm and comm.Dup())
        self._letters = comm and comm.Dup()
        self._group_size = self.everyone.size // groups
        self._alarms_sent: list[Request] = []
        self._alarms_heard = 0
        #: Kept, since MPI may still write to it after a rank has given up waiting.
        self._zero = np.zeros(1, np.int32)

    def meet(self, doing: str, value: T) -> list[T]:
        """The small `value` of each group's first rank."""
        own = None if self.everyone.rank % self._group_size else value
        return self.everyone.meet(doing, own)[:: self._group_size]  # type: ignore[return-value]

    def assemble(self, doing: str, meanwhile: Callable[[], object]) -> None:
        """Return once all have come. That may rightly take hours."""
        self.everyone.start_sum(self._zero, doing).wait(meanwhile)

    def swap(self, group: int, outgoing: Sequence[Bytes], incoming: Sequence[Bytes], doing: str) -> None:
        """Send bytes to the rank at this one's place in `group`, and receive its. Only those two call this.

        Both go on to a call that all make, so a rank that has ended instead is noticed.
        """
        letters = self._letters
        assert letters is not None
        other = group * self._group_size + letters.rank % self._group_size
        requests = [letters.Irecv(piece, other, _SWAP) for array in incoming for piece in pieces(array)]
        requests += [letters.Isend(piece, other, _SWAP) for array in outgoing for piece in pieces(array)]
        nbytes = sum(array.nbytes for array in (*outgoing, *incoming))
        self.everyone.ahead_of_next(requests, doing, nbytes).wait(lambda: None)

    def alarm(self, number: int | None) -> int | None:
        """Pass a number, if there is one, to each group's first rank; or else give one that has come.

        Any rank may call this alone. It never waits, and sends only once until `clear_alarms`.
        """
        if self._letters is None:
            return number
        if number is None:
            return self._hear()
        if not self._alarms_sent:
            firsts = range(0, self._letters.size, self._group_size)
            self._alarms_sent = [self._letters.Isend(np.array([number]), first, _ALARM) for first in firsts]
        return number

    def clear_alarms(self, doing: str) -> None:
        """Take in the alarms that are still under way, so that none is mistaken for a new one."""
        sent = sum(self.everyone.meet(doing, bool(self._alarms_sent)))
        while self.everyone.rank % self._group_size == 0 and self._alarms_heard < sent:
            self._hear()
        Pending(self.everyone, self._alarms_sent, doing, 0).wait()
        self._alarms_sent, self._alarms_heard = [], 0

    def _hear(self) -> int | None:
        assert self._letters is not None
        if not (message := self._letters.Improbe(tag=_ALARM)):
            return None
        number = np.zeros(1, int)
        message.Recv(number)
        self._alarms_heard += 1
        return int(number[0])
