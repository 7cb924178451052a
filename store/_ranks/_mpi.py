"""MPI as the engine. Importing this loads and starts the library, so one process alone never does."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ._binding import binding_was_asked_for, unbind
from ._comm import Bytes, Comm, Done, Engine, pieces
from ._host import usable_cores

_NOTE, _ARRAY = 0, 1
#: A call into MPI moves a transfer on by one step only, so a poll makes several.
_STEPS_PER_POLL = 32
_MPICH_FILES = "/dev/shm/mpich_"


def start() -> "Mpi | None":
    """None if MPI sees no other rank."""
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    if MPI.COMM_WORLD.size == 1:
        return None
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RuntimeError(
            "MPI was started without MPI_THREAD_MULTIPLE, which exchanging samples while training needs. "
            "Use a library that has it, and leave mpi4py.rc.thread_level at 'multiple'."
        )
    return Mpi()


def vendor() -> str:
    return MPI.get_vendor()[0]


class Mpi(Engine):
    def __init__(self) -> None:
        world = MPI.COMM_WORLD
        # mpi4py's first such call holds the GIL while it waits. In a script, this rank would stop serving.
        keeps_binding = world.allreduce(binding_was_asked_for())
        self.everyone = _MpiComm(world.Dup(), range(world.size))
        host = world.Split_type(MPI.COMM_TYPE_SHARED, world.rank)
        if not keeps_binding:
            unbind(frozenset().union(*host.allgather(usable_cores())))
        self._neighbours = dict(host.allgather((world.rank, usable_cores())))
        _unlink_mpich_files(host)
        host.Free()

    def neighbours(self) -> dict[int, frozenset[int]]:
        return self._neighbours

    def open(self, before_close: Callable[[], None]) -> None:
        # If the script calls MPI.Finalize, that deletes COMM_SELF's attributes while all of MPI still works.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: before_close()), True)

    def close(self, *, failed: bool) -> None:
        if failed:  # MPI's own end would wait for the others
            self.abort(1)

    def _end_all(self, status: int) -> None:
        # The reason has been given, and the library would add a line of its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        MPI.COMM_WORLD.Abort(status)


def _unlink_mpich_files(host: MPI.Comm) -> None:
    """MPICH removes its shared memory only when it is finalized, so each killed job would leave some.

    A file that all the host's ranks have mapped needs no name, and without one it goes with the last of them.
    """
    mapped: set[str] = set()
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        mapped = {line.split(maxsplit=5)[-1] for line in lines if _MPICH_FILES in line}
    for file in mapped.intersection(*host.allgather(mapped)):
        with suppress(OSError):  # another rank was first
            Path(file).unlink()


class _MpiComm(Comm):
    def __init__(self, comm: MPI.Comm, members: Sequence[int]) -> None:
        self._comm, self.rank, self.size, self.members = comm, comm.rank, comm.size, members
        self._coming: list[tuple[int, bytearray, MPI.Request]] = []

    def part(self, name: str, places: Sequence[int]) -> Comm:
        """This blocks, so the ranks must just have met."""
        comm = self._comm.Dup() if len(places) == self.size else self._comm.Split(places[0], self.rank)
        return _MpiComm(comm, [self.members[place] for place in places])

    def start_sum(self, array: NDArray[Any]) -> Done:
        return _all([self._comm.Iallreduce(MPI.IN_PLACE, piece) for piece in pieces(array)])

    def start_broadcast(self, array: NDArray[Any], root: int) -> Done:
        return _all([self._comm.Ibcast(piece.view(np.uint8), root) for piece in pieces(array)])

    def start_send(self, arrays: Sequence[Bytes], rank: int) -> Done:
        return _all([self._comm.Isend(piece, rank, _ARRAY) for piece in pieces(*arrays)])

    def start_receive(self, arrays: Sequence[Bytes], rank: int) -> Done:
        return _all([self._comm.Irecv(piece, rank, _ARRAY) for piece in pieces(*arrays)])

    def start_note(self, note: bytes, rank: int) -> Done:
        return self._comm.Isend(note, rank, _NOTE).Test

    def notes(self) -> list[tuple[int, bytearray]]:
        status = MPI.Status()
        probe = partial(self._comm.Improbe, tag=_NOTE, status=status)
        # The first probe may only fetch what has arrived, for the second to find.
        while message := probe() or probe():
            note = bytearray(status.Get_count())
            self._coming.append((status.source, note, message.Irecv(note)))
        coming, self._coming, whole = self._coming, [], []
        for source, note, request in coming:
            if all(source != behind for behind, *_ in self._coming) and request.Test():
                whole.append((source, note))
            else:
                self._coming.append((source, note, request))
        if self._coming:
            self.advance()
        return whole

    def advance(self) -> None:
        for _ in range(_STEPS_PER_POLL):
            self._comm.Iprobe()


def _all(requests: list[MPI.Request]) -> Done:
    return partial(MPI.Request.Testall, requests)
