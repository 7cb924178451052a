"""torch.distributed's gloo as the engine, in groups that the script's own process groups know nothing of.

Nothing is connected before the ranks first meet, and no thread of Python's runs before `open`.
"""

import ctypes
import os
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from ._comm import Bytes, Comm, Done, Engine, RankLost, pieces
from ._mesh import Mesh, as_tensor
from ._rendezvous import Roster

#: Ranks wait for each other without limit. This much still fits in 31 bits of milliseconds.
PATIENCE = timedelta(days=24)


class Gloo(Engine):
    def __init__(self, rank: int, size: int, assemble: Callable[[], Roster]) -> None:
        self.everyone = _GlooComm(self, "", range(size), rank)
        self._assemble = assemble
        self.mesh: Mesh | None = None

    @cached_property
    def _roster(self) -> Roster:
        return self._assemble()

    def neighbours(self) -> dict[int, frozenset[int]]:
        return self._roster.neighbours

    @property
    def address(self) -> str:
        return self._roster.address

    def new_group(self, name: str, rank: int, size: int, *, lazily: bool) -> Any:
        """With `lazily`, this waits for nobody, and only ranks that come to talk are connected."""
        torchs: Any = distributed
        kind, interface = torchs.ProcessGroupGloo, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        where = {"interface": interface} if interface else {"hostname": self.address}
        options = kind._Options()
        options._devices = [kind.create_device(**where, lazy_init=lazily)]
        options._timeout, options._threads = PATIENCE, 1
        # A connection to the store serves one wait at a time.
        group = kind(torchs.PrefixStore(name, self._roster.store.clone()), rank, size, options)
        # Freeing it would wait for operations that other ranks may never join.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        return group

    def open(self, before_close: Callable[[], None]) -> None:
        rank, size = self.everyone.rank, self.everyone.size
        self.mesh = Mesh(self.new_group("mesh", rank, size, lazily=False), self)

    def close(self, *, failed: bool) -> None:
        assert self.mesh is not None
        self.mesh.close()

    def _end_all(self, status: int) -> None:
        if self.mesh is not None:
            self.mesh.end_all(status)


class _GlooComm(Comm):
    def __init__(self, engine: Gloo, name: str, members: Sequence[int], rank: int) -> None:
        self._engine, self._name = engine, name
        self.rank, self.size, self.members = rank, len(members), members
        self._channel = zlib.crc32(name.encode())
        self._places = {member: place for place, member in enumerate(members)}

    def part(self, name: str, places: Sequence[int]) -> Comm:
        members = [self.members[place] for place in places]
        return _GlooComm(self._engine, f"{self._name}/{name}-{members[0]}", members, places.index(self.rank))

    @cached_property
    def _group(self) -> Any:
        return self._engine.new_group(self._name, self.rank, self.size, lazily=True)

    def expect_operations(self) -> None:
        self._group  # noqa: B018  # which makes its address known

    @property
    def _mesh(self) -> Mesh:
        assert self._engine.mesh is not None
        return self._engine.mesh

    def start_sum(self, array: NDArray[Any]) -> Done:
        return _Works([self._group.allreduce([torch.from_numpy(piece)]) for piece in pieces(array)])

    def start_broadcast(self, array: NDArray[Any], root: int) -> Done:
        return _Works([self._group.broadcast(as_tensor(x.view(np.uint8)), root) for x in pieces(array)])

    def start_send(self, arrays: Sequence[Bytes], rank: int) -> Done:
        return self._mesh.send(self._channel, pieces(*arrays), self.members[rank])

    def start_receive(self, arrays: Sequence[Bytes], rank: int) -> Done:
        return self._mesh.receive(self._channel, pieces(*arrays), self.members[rank])

    def start_note(self, note: bytes, rank: int) -> Done:
        return self._mesh.send_note(self._channel, note, self.members[rank])

    def notes(self) -> list[tuple[int, bytearray]]:
        return [(self._places[member], note) for member, note in self._mesh.take_notes(self._channel)]


class _Works(list[Any]):
    def __call__(self) -> bool:
        while self and self[-1].is_completed():
            try:
                self[-1].wait()
            except RuntimeError as error:
                raise RankLost(str(error)) from None
            self.pop()
        return not self
