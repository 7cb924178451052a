"""Operations that all ranks of a group take part in, in the same order, from one thread at a time.

None of them blocks inside the engine, where a rank might burn a core and never notice that another has gone.
"""

import logging
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._waits import waiting
from ._comm import WARN_AFTER_SECONDS, Bytes, Comm, Done, RankLost, poll_until
from ._roll_call import Circle, RollCall, Wait

T = TypeVar("T")

_log = logging.getLogger("headrace.ranks")

_EAGER_SECONDS = 0.002
#: A transfer may advance only while it is polled, so polling is eager for as long as a slow one would take.
_SLOW_BYTES_PER_SECOND = 2e8
_WAITING = waiting("ranks")
_ALONE = "For work on one rank only, give its loaders ranks=world().alone."
_THE_SAME = f"Every rank must make the same loaders and trainer calls. {_ALONE}"

#: Operations that nobody waits for any more. They keep their buffers alive, which may still be written to.
_abandoned: list[Done] = []


class Pending:
    """An operation under way. It may advance only while `test` or `wait` is being called."""

    def __init__(
        self, owner: "Collectives", parts: list[Done], doing: str, nbytes: int, *, ahead: bool = False
    ) -> None:
        self._owner = owner
        self._parts = parts
        self._doing = doing
        self._nbytes = nbytes
        self._number = owner.started + ahead
        self._warn_after = WARN_AFTER_SECONDS

    def __del__(self, keep: Callable[[Any], None] = _abandoned.extend) -> None:
        keep(self._parts)

    def test(self) -> bool:
        """Whether it has finished."""
        try:
            while self._parts and self._parts[-1]():
                self._parts.pop()
        except RankLost as error:
            raise RankLost(
                f"another rank has gone while rank {self._owner.rank} was {self._doing}. If that one has "
                f"failed or been killed, the first error says why. If not: {_THE_SAME}"
            ) from error
        return not self._parts

    def wait(self, meanwhile: Callable[[], object] | None = None) -> None:
        """Return once it has finished. Raises `RuntimeError` if a rank has ended without taking part.

        `meanwhile` is for a wait that may rightly be long: it is called now and then.
        """
        eager_seconds = _EAGER_SECONDS + self._nbytes / _SLOW_BYTES_PER_SECOND
        if self.test():
            return
        with _WAITING, self._owner.noting(self._doing, self._number, patient=meanwhile is not None):
            poll_until(self.test, eager_seconds, partial(self._check, meanwhile))

    def _check(self, meanwhile: Callable[[], object] | None, waited: float) -> None:
        circle, rank = self._owner.circle, self._owner.rank
        if circle is None and rank < 2 and waited > self._warn_after:  # no roll call can name the late rank
            self._warn_after *= 2
            _log.warning("Rank %d has waited %.0f s while %s. %s", rank, waited, self._doing, _THE_SAME)
        deserted = circle is not None and circle.is_deserted(self._number)
        if meanwhile is not None:  # which may learn that a signal was the reason
            meanwhile()
        if circle and deserted:
            raise RuntimeError(
                f"rank {circle.before} has ended, so rank {circle.own} would wait for ever "
                f"while {self._doing}. {_THE_SAME}"
            )


class Collectives:
    """One communicator's operations. With no communicator, those of a rank that is alone.

    Each takes `doing`, a phrase such as "summing gradients", for the message if it cannot finish.
    """

    def __init__(self, comm: Comm | None, roll_call: RollCall | None = None) -> None:
        self.comm = comm
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        #: How many operations this rank has started.
        self.started = 0
        #: Its ranks, as the roll call knows them.
        self.circle: Circle | None = None
        self.enrol(roll_call)

    def enrol(self, roll_call: RollCall | None) -> None:
        if self.comm and roll_call:
            self.comm.expect_operations()
            self.circle = roll_call.enrol(self.comm, lambda: self.started)

    def noting(self, doing: str, number: int, *, patient: bool) -> AbstractContextManager[None]:
        """Goes around a wait, so that the rank that makes it long is named."""
        if self.circle is None:
            return nullcontext()
        return self.circle.roll_call.waiting(Wait(self.circle, doing, number, patient))

    def start_sum(self, array: NDArray[Any], doing: str) -> Pending:
        """Replace `array` by its sum over the ranks. Leave it alone until the result has been waited for."""
        return self._begun([self.comm.start_sum(array)] if self.comm else [], doing, array)

    def start_broadcast(self, array: NDArray[Any], doing: str, root: int = 0) -> Pending:
        """Replace `array` by the root's."""
        return self._begun([self.comm.start_broadcast(array, root)] if self.comm else [], doing, array)

    def start_transfers(
        self,
        outgoing: Sequence[tuple[int, Bytes]],
        incoming: Sequence[tuple[int, Bytes]],
        doing: str,
        *,
        ahead: bool = False,
    ) -> Pending:
        """Arrays to and from the ranks before them. With `ahead`, all ranks go on to another operation."""
        assert self.comm is not None
        parts = [self.comm.start_receive([array], rank) for rank, array in incoming]
        parts += [self.comm.start_send([array], rank) for rank, array in outgoing]
        return Pending(self, parts, doing, sum(x.nbytes for _, x in (*outgoing, *incoming)), ahead=ahead)

    def meet(self, doing: str, value: T, meanwhile: Callable[[], object] | None = None) -> list[T]:
        """Every rank's small picklable `value`. Raises on all ranks unless all are `doing` the same."""
        if self.comm is None:
            return [value]
        own = np.frombuffer(pickle.dumps((doing, value)), np.uint8)
        sizes = np.zeros(self.size, np.int64)
        sizes[self.rank] = len(own)
        self.start_sum(sizes, doing).wait(meanwhile)
        # Each rank fills its own part of zeros, so the sum has all the parts.
        packed = np.zeros(sizes.sum(), np.uint8)
        packed[sizes[: self.rank].sum() :][: len(own)] = own
        self.start_sum(packed, doing).wait()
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

    def _begun(self, parts: list[Done], doing: str, array: NDArray[Any]) -> Pending:
        self.started += 1
        return Pending(self, parts, doing, array.nbytes)


class Peers:
    """The groups that one `split` made, as they talk to each other. With one process, nothing is sent.

    Unless a method says otherwise, all ranks of all groups call it together, on the caller's thread.
    """

    def __init__(self, comm: Comm | None, groups: int, roll_call: RollCall | None) -> None:
        self.everyone = Collectives(comm, roll_call)
        self._group_size = self.everyone.size // groups
        #: Kept, since the engine may still write to it after a rank has given up waiting.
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
        other = group * self._group_size + self.everyone.rank % self._group_size
        sends, receives = ([(other, array) for array in arrays] for arrays in (outgoing, incoming))
        self.everyone.start_transfers(sends, receives, doing, ahead=True).wait(lambda: None)
