"""The ranks that train together, as the trainer uses them. For one process, nothing here communicates."""

import io
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ...store import Ranks
from ...store._internal import Pending, group_of

T = TypeVar("T")

logger = logging.getLogger("headrace.trainer")

#: How many batches a rank may be ahead of the slowest in a validation, and so how late a signal is seen.
_POLL_LAG = 3


class Team:
    """All ranks call these methods in the same order, and never while an exception unwinds."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.group = group_of(ranks)
        self.leads = ranks.rank == 0
        self.several = ranks.size > 1
        #: Finishes the sum of metrics that is under way. That may take further collectives, so every rank
        #: calls it before it starts any other, and a rank that reads its metrics calls it sooner.
        self.unsettled: Callable[[], None] | None = None

    def log(self, level: int, message: str, *values: object) -> None:
        """Say once what all the ranks have found."""
        if self.leads:
            logger.log(level, message, *values, stacklevel=2)

    def settle(self) -> None:
        finish, self.unsettled = self.unsettled, None
        if finish is not None:
            finish()

    def start_sum(self, array: NDArray[Any], doing: str) -> Pending:
        self.settle()
        return self.group.training.start_sum(array, doing)

    def vote(self, flags: Sequence[bool], doing: str) -> Sequence[bool]:
        """For each flag, whether any rank has raised it. Cheap enough for every step."""
        if not self.several:
            return flags
        counts = np.array(flags, np.int32)
        self.start_sum(counts, doing).wait()
        return [count > 0 for count in counts.tolist()]

    def anyone(self, flag: bool, doing: str) -> bool:
        return self.vote([flag], doing)[0]

    def confer(self, flags: Sequence[bool], doing: str) -> Sequence[bool]:
        """A vote between phases, which also finds a rank that is doing something else."""
        return [any(votes) for votes in zip(*self.meet(doing, flags), strict=True)]

    def meet(self, doing: str, value: T) -> list[T]:
        self.settle()
        return self.group.meetings.meet(doing, value)

    def agree(self, doing: str, facts: dict[str, Any]) -> None:
        self.settle()
        self.group.meetings.agree(doing, facts)

    def by_leader(self, doing: str, action: Callable[[], T]) -> T:
        """What `action` returns on rank 0. If it refuses, or the disk does, all ranks raise its error."""
        answer: Any = None
        failure = None
        try:
            if self.leads:
                answer = action()
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            failure = error
        leaders: tuple[T, Exception | None] = self.meet(doing, (answer, failure))[0]
        if leaders[1] is not None:
            raise failure or leaders[1]
        return leaders[0]

    def copy_from_leader(self, tensor: torch.Tensor, doing: str) -> None:
        """Overwrite a tensor, whose shape and type all ranks agree on, with rank 0's."""
        host = tensor.detach().to("cpu").resolve_conj().contiguous()
        self._broadcast(host.reshape(-1).view(torch.uint8).numpy(), doing)
        if not self.leads and host.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(host)

    def from_leader(self, value: T, doing: str) -> T:
        """Rank 0's value. On the other ranks, its tensors arrive on the CPU."""
        file = io.BytesIO()
        if self.leads:
            torch.save(value, file)
        length = np.array([file.tell()], np.int64)
        self._broadcast(length, doing)
        packed = np.frombuffer(file.getbuffer(), np.uint8) if self.leads else np.empty(length[0], np.uint8)
        self._broadcast(packed, doing)
        if not self.leads:
            value = torch.load(io.BytesIO(packed.data), map_location="cpu", weights_only=False)
        return value

    def _broadcast(self, array: NDArray[Any], doing: str) -> None:
        self.settle()
        self.group.training.start_broadcast(array, doing).wait()


class Poll:
    """A vote after each batch whose result is read a few batches later, so that no rank waits for it."""

    def __init__(self, team: Team, doing: str) -> None:
        self._team = team
        self._doing = doing
        self._open: deque[tuple[Pending, NDArray[np.int32]]] = deque()
        self._carried = False

    def cast(self, flag: bool) -> bool:
        """Whether an earlier vote has been carried. All ranks get the same answer."""
        if self._team.several:
            count = np.array([flag], np.int32)
            self._open.append((self._team.group.meetings.start_sum(count, self._doing), count))
            self._count(leaving=_POLL_LAG)
        else:
            self._carried |= flag
        return self._carried

    def result(self) -> bool:
        """Whether any vote has been carried."""
        self._count(leaving=0)
        return self._carried

    def _count(self, *, leaving: int) -> None:
        while len(self._open) > leaving:
            pending, count = self._open.popleft()
            if not pending.test():
                self._team.settle()  # the rank that is behind may be reading its metrics
                pending.wait()
            self._carried |= bool(count[0])
