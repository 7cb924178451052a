"""Operations that all ranks of a group take part in, in the same order, from one thread at a time.

None of them blocks inside MPI, where a rank would burn a core and never notice that another has gone.
"""

import os
import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._waits import waiting
from ._roll_call import Circle, Wait

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

T = TypeVar("T")

#: MPI counts are 32-bit, so larger arrays go in pieces of this many bytes.
LARGEST_MESSAGE = 2**30

_EAGER_SECONDS = 0.002
#: A transfer advances only while it is polled, so polling stays eager for as long as a slow one would take.
_SLOW_BYTES_PER_SECOND = 2e8
_LONGEST_SLEEP = 0.005
_WAITING = waiting("ranks")
_ALONE = "For work on one rank only, give its loaders ranks=world().alone."

#: Requests that nobody waits for any more. They keep their buffers alive, which MPI may still use.
_abandoned: list["Request"] = []


def pieces(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Flat views that cover a contiguous array, each small enough for one message."""
    if not array.flags.c_contiguous:
        raise ValueError("only a contiguous array can be sent in place")
    flat, step = array.reshape(-1), LARGEST_MESSAGE // array.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


def poll_until(done: Callable[[], bool], eager_seconds: float, while_asleep: Callable[[float], None]) -> None:
    """Poll eagerly at first and then between sleeps, each time telling `while_asleep` the seconds waited."""
    started = time.monotonic()
    while not done():
        waited = time.monotonic() - started
        if waited < eager_seconds:
            os.sched_yield()
        else:
            while_asleep(waited)
            time.sleep(min(waited / 20, _LONGEST_SLEEP))


class Pending:
    """An operation under way. It advances only while `test` or `wait` is being called."""

    def __init__(
        self, owner: "Collectives", requests: list["Request"], doing: str, nbytes: int, *, ahead: int = 0
    ) -> None:
        self._owner = owner
        self._requests = requests
        self._doing = doing
        self._nbytes = nbytes
        self._number = owner.started + ahead

    def __del__(self, keep: Callable[[Any], None] = _abandoned.extend) -> None:
        keep(self._requests)

    def test(self) -> bool:
        """Whether it has finished."""
        while self._requests and self._requests[-1].Test():
            self._requests.pop()
        return not self._requests

    def wait(self, meanwhile: Callable[[], object] | None = None) -> None:
        """Return once it has finished. Raises `RuntimeError` if a rank has ended without taking part.

        `meanwhile` is for a wait that may rightly be long: it is called now and then.
        """
        eager_seconds = _EAGER_SECONDS + self._nbytes / _SLOW_BYTES_PER_SECOND
        if self.test():
            return
        with _WAITING, self._owner.noting(self._doing, self._number, patient=meanwhile is not None):
            poll_until(self.test, eager_seconds, lambda _: self._check(meanwhile))

    def _check(self, meanwhile: Callable[[], object] | None) -> None:
        owner = self._owner
        if (joined := owner.neighbours_last()) is not None and joined < self._number:
            circle = owner.circle
            other, own = (
                (circle.before, circle.own) if circle else ((owner.rank - 1) % owner.size, owner.rank)
            )
            raise RuntimeError(
                f"rank {other} has ended, so rank {own} would wait for ever "
                f"while {self._doing}. Every rank must make the same loaders and trainer calls. {_ALONE}"
            )
        if meanwhile is not None:
            meanwhile()


class Collectives:
    """One communicator's operations. With no communicator, those of a rank that is alone.

    Each takes `doing`, a phrase such as "summing gradients", for the message if it cannot finish.
    """

    def __init__(self, comm: "Intracomm | None") -> None:
        self.comm = comm
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        #: How many operations this rank has started.
        self.started = 0
        if comm is not None:
            from mpi4py.MPI import IN_PLACE

            self._in_place = IN_PLACE
        self._neighbours_last: int | None = None
        #: Its ranks, as the roll call knows them.
        self.circle: Circle | None = None

    def noting(self, doing: str, number: int, *, patient: bool) -> AbstractContextManager[None]:
        """Goes around a wait, so that the rank that makes it long is named."""
        if self.circle is None:
            return nullcontext()
        return self.circle.roll_call.waiting(Wait(self.circle, doing, number, patient))

    def start_sum(self, array: NDArray[Any], doing: str) -> Pending:
        """Replace `array` by its sum over the ranks. Leave it alone until the result has been waited for."""
        if self.comm is None:
            return Pending(self, [], doing, 0)
        return self._begun(
            [self.comm.Iallreduce(self._in_place, piece) for piece in pieces(array)], doing, array
        )

    def start_broadcast(self, array: NDArray[Any], doing: str, root: int = 0) -> Pending:
        """Replace `array` by the root's."""
        if self.comm is None:
            return Pending(self, [], doing, 0)
        return self._begun([self.comm.Ibcast(x.view(np.uint8), root) for x in pieces(array)], doing, array)

    def meet(self, doing: str, value: T) -> list[T]:
        """Every rank's small picklable `value`. Raises on all ranks unless all are `doing` the same."""
        if self.comm is None:
            return [value]
        own = np.frombuffer(pickle.dumps((doing, value)), np.uint8)
        sizes = np.zeros(self.size, np.int64)
        sizes[self.rank] = len(own)
        self.start_sum(sizes, doing).wait()
        packed = np.empty(sizes.sum(), np.uint8)
        self._begun([self.comm.Iallgatherv(own, [packed, sizes.tolist()])], doing, packed).wait()
        answers = [pickle.loads(part.data) for part in np.split(packed, sizes.cumsum()[:-1])]
        for rank, (other, _) in enumerate(answers):
            if other != answers[0][0]:
                raise RuntimeError(
                    f"rank 0 is {answers[0][0]} while rank {rank} is {other}. Every rank must make the same "
                    f"loaders and trainer calls, in the same order. {_ALONE}"
                )
        return [value for _, value in answers]

    def agree(self, doing: str, facts: dict[str, Any]) -> None:
        """Raise `ValueError` on all ranks, naming the difference, unless all have equal `facts`."""
        everyones = self.meet(doing, facts)
        first = everyones[0]
        for rank, other in enumerate(everyones):
            if other != first:
                differences = "; ".join(
                    f"{key} is {first.get(key)!r} on rank 0 but {other.get(key)!r} on rank {rank}"
                    for key in first | other
                    if first.get(key) != other.get(key)
                )
                raise ValueError(f"the ranks disagree while {doing}: {differences}. Give all ranks the same.")

    def ahead_of_next(self, requests: list["Request"], doing: str, nbytes: int) -> Pending:
        """Messages between some of the ranks, which all will follow with another operation."""
        return Pending(self, requests, doing, nbytes, ahead=1)

    def _begun(self, requests: list["Request"], doing: str, array: NDArray[Any]) -> Pending:
        self.started += 1
        return Pending(self, requests, doing, array.nbytes)

    def leave(self) -> "Request":
        """Tell the next rank how many operations this one joined. If it waits in a later one, it gives up."""
        assert self.comm is not None
        return self.comm.Isend(np.array([self.started], np.int64), (self.rank + 1) % self.size)

    def neighbours_last(self) -> int | None:
        """The last operation that the rank before this one joined, if that rank has ended."""
        assert self.comm is not None
        if self._neighbours_last is None and (message := self.comm.Improbe((self.rank - 1) % self.size)):
            count = np.zeros(1, np.int64)
            message.Recv(count)
            self._neighbours_last = int(count[0])
        return self._neighbours_last
