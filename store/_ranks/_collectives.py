"""Operations that all ranks of a group take part in, in the same order, from one thread at a time.

None of them blocks inside MPI, where a rank would burn a core and never notice that another has gone.
"""

import os
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._waits import waiting
from ._roll_call import RollCall, Wait

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

T = TypeVar("T")
Bytes: TypeAlias = NDArray[np.uint8]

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


def poll_until(
    done: Callable[[], bool], eager_seconds: float = 0, while_asleep: Callable[[float], None] = lambda _: None
) -> None:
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
        if (circle := self._owner.circle) is not None and circle.is_deserted(self._number):
            raise RuntimeError(
                f"rank {circle.before} has ended, so rank {circle.own} would wait for ever "
                f"while {self._doing}. Every rank must make the same loaders and trainer calls. {_ALONE}"
            )
        if meanwhile is not None:
            meanwhile()


class Collectives:
    """One communicator's operations. With no communicator, those of a rank that is alone.

    Each takes `doing`, a phrase such as "summing gradients", for the message if it cannot finish.
    """

    def __init__(self, comm: "Intracomm | None", roll_call: RollCall | None = None) -> None:
        self.comm = comm
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        #: How many operations this rank has started.
        self.started = 0
        if comm is not None:
            from mpi4py.MPI import IN_PLACE

            self._in_place = IN_PLACE
        #: Its ranks, as the roll call knows them.
        self.circle = roll_call.enrol(comm, lambda: self.started) if comm and roll_call else None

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


class Peers:
    """The groups that one `split` made, as they talk to each other. With one process, nothing is sent.

    Unless a method says otherwise, all ranks of all groups call it together, on the caller's thread.
    """

    def __init__(self, comm: "Intracomm | None", groups: int, roll_call: RollCall | None) -> None:
        self.everyone = Collectives(comm and comm.Dup(), roll_call)
        self._letters = comm and comm.Dup()
        self._group_size = self.everyone.size // groups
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
        requests = [letters.Irecv(piece, other) for array in incoming for piece in pieces(array)]
        requests += [letters.Isend(piece, other) for array in outgoing for piece in pieces(array)]
        nbytes = sum(array.nbytes for array in (*outgoing, *incoming))
        self.everyone.ahead_of_next(requests, doing, nbytes).wait(lambda: None)
