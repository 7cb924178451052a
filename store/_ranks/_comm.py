"""All that ranks need from each other. MPI and gloo each provide it, and nothing above knows which."""

import logging
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

_log = logging.getLogger("headrace.ranks")

Bytes: TypeAlias = NDArray[np.uint8]
#: Tells whether an operation has finished, and may be what moves it on. It keeps the buffers alive.
Done: TypeAlias = Callable[[], bool]

#: Counts are 32-bit, so larger arrays go in pieces of this many bytes.
LARGEST_MESSAGE = 2**30
#: A wait for another rank is logged after this long, and whenever it has doubled.
WARN_AFTER_SECONDS = 60.0
_LONGEST_SLEEP = 0.005


class RankLost(RuntimeError):
    """From a `Done`: a connection has broken, so the operation will never finish."""


class Comm(ABC):
    """Some ranks of a job. No operation waits, and none meets those of another `Comm`.

    All its ranks start sums and broadcasts in the same order. Between two ranks, notes keep their order, and
    so do arrays.
    """

    rank: int
    size: int
    #: Its ranks' numbers in the job.
    members: Sequence[int]

    @abstractmethod
    def part(self, name: str, places: Sequence[int]) -> "Comm":
        """All ranks call this together, with a new name, each with the ranks of its own part in order."""

    def dup(self, name: str) -> "Comm":
        return self.part(name, range(self.size))

    @abstractmethod
    def start_sum(self, array: NDArray[Any]) -> Done: ...

    @abstractmethod
    def start_broadcast(self, array: NDArray[Any], root: int) -> Done: ...

    @abstractmethod
    def start_send(self, arrays: Sequence[Bytes], rank: int) -> Done: ...

    @abstractmethod
    def start_receive(self, arrays: Sequence[Bytes], rank: int) -> Done: ...

    @abstractmethod
    def start_note(self, note: bytes, rank: int) -> Done:
        """Send what the other rank need not expect."""

    @abstractmethod
    def notes(self) -> list[tuple[int, bytearray]]:
        """Those that have come since the last call, each after its sender."""

    def expect_operations(self) -> None:  # noqa: B027
        """Let other ranks begin a sum or broadcast that this one may never join."""

    def advance(self) -> None:  # noqa: B027
        """Move transfers on, if they do not move by themselves."""


class Engine(ABC):
    """The connections of a whole job."""

    everyone: Comm
    #: When a connection broke. Only an engine that outlives that sets it.
    lost_at: float | None = None

    @abstractmethod
    def neighbours(self) -> dict[int, frozenset[int]]:
        """The ranks on this host, each with the cores that it may use. The first call is a meeting."""

    @property
    def address(self) -> str | None:
        """Where the other ranks can reach this host, if the engine knows."""
        return None

    def open(self, before_close: Callable[[], None]) -> None:  # noqa: B027
        """All ranks call this together before any sends to another. The script may end the engine itself."""

    def close(self, *, failed: bool) -> None:  # noqa: B027
        """This rank is exiting: after all have stopped talking, or else it has `failed`."""

    @abstractmethod
    def _end_all(self, status: int) -> None: ...

    def abort(self, status: int, reason: str | None = None) -> NoReturn:
        """End every rank now. Any thread may call this."""
        end_alone(status, reason, self._end_all)


def end_alone(status: int, reason: str | None, first: Callable[[int], None] = lambda _: None) -> NoReturn:
    """End this process now, whatever its threads are doing."""
    if reason is not None:
        _log.error("%s", reason)
    flush_output()
    # A launcher that ends the job drops the output that it has not forwarded yet.
    time.sleep(0.3)
    with suppress(Exception):
        first(status)
    os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def pieces(*arrays: NDArray[Any]) -> list[NDArray[Any]]:
    """Flat views that cover contiguous arrays, each small enough for one message."""
    found = []
    for array in arrays:
        if not array.flags.c_contiguous:
            raise ValueError("only a contiguous array can be sent in place")
        flat, step = array.reshape(-1), LARGEST_MESSAGE // array.itemsize
        found += [flat[start : start + step] for start in range(0, flat.size, step)]
    return found


def poll_until(
    done: Done, eager_seconds: float = 0, while_asleep: Callable[[float], None] = lambda _: None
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
