"""The steps of a save or a load, which all ranks take together.

A step that fails on one rank fails on all, so none is left waiting.
"""

import pickle
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import trio

from ...pipeline._internal import Threads
from .._ranks._collectives import Collectives
from . import _format, _names
from ._snapshot import Snapshot

T = TypeVar("T")

#: Enough for one chunk to be checksummed and written while others wait in fsync.
THREADS = 4


class Team:
    """The ranks, busy `doing` one thing. Its calls wait for the others, so none belongs on the Trio loop."""

    def __init__(self, collectives: Collectives, doing: str) -> None:
        self.rank, self.size = collectives.rank, collectives.size
        self._collectives = collectives
        self._doing = doing

    def own(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on every rank, and give this rank's result once all have theirs."""
        try:
            result = function(*args)
        except Exception as error:
            self.gather(None, error)
            raise
        self.gather(None)
        return result

    def first(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on rank 0, and give its result, of any size, to all."""
        if self.size == 1:
            return function(*args)
        pickled = self.own(lambda: pickle.dumps(function(*args)) if self.rank == 0 else b"")
        message = np.empty(self.gather(len(pickled))[0], np.uint8)
        message[: len(pickled)] = np.frombuffer(pickled, np.uint8)
        self._collectives.start_broadcast(message, self._doing).wait()
        result: T = pickle.loads(message.data)
        return result

    def gather(self, value: T, failure: Exception | None = None) -> list[T]:
        """Every rank's `value`. If any has a `failure`, all raise that of the lowest such rank."""
        if failure is not None and self.size == 1:
            raise failure
        named = None if failure is None else _naming(self.rank, failure)
        answers = self._collectives.meet(self._doing, (value, named))
        for _, error in answers:
            if error is not None:
                raise error from failure
        return [value for value, _ in answers]


def _naming(rank: int, error: Exception) -> Exception:
    """A copy of `error` that names its rank, and that any rank can unpickle."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"on rank {rank}, {error.strerror}", error.filename)
    if type(error) in (ValueError, TypeError, RuntimeError):
        return type(error)(f"on rank {rank}, {error}")
    return RuntimeError(f"on rank {rank}, {type(error).__name__}: {error}")


@dataclass(frozen=True)
class Write:
    """One save, as this rank carries it out on the background loop.

    Each step ends on all ranks before the next begins on any. If it is cancelled, it leaves what a kill
    would, for the next save to clear.
    """

    team: Team
    threads: Threads
    folder: Path
    keep: int | None
    step: int
    #: The same on all ranks, and different for every save.
    save_id: str
    parts: dict[str, Snapshot]

    @property
    def group(self) -> Path:
        return _names.partial_path(self.folder, self.step)

    async def on_each_rank(self, function: Callable[..., object], *args: Any) -> None:
        def explaining() -> None:
            with self._explaining():
                function(*args)

        await self.threads.run(self.team.own, explaining)

    async def on_rank_0(self, function: Callable[..., object], *args: Any) -> None:
        await self.on_each_rank(function if self.team.rank == 0 else lambda *_: None, *args)

    async def fill_group(self, begin: Callable[["Write"], None], finish: Callable[["Write"], None]) -> None:
        """Write every rank's chunks, between its `begin` and its `finish`."""
        failure = None
        try:
            with self._explaining():
                await self.threads.run(begin, self)
                await self._write_chunks()
                await self.threads.run(finish, self)
        except Exception as error:
            failure = error
        await self.threads.run(self.team.gather, None, failure)

    async def clear_group(self) -> None:
        await self.threads.run(lambda: shutil.rmtree(self.group, ignore_errors=True))

    def finish_part(self, name: str) -> None:
        _format.write_metadata(self.group / name, self.parts[name].document)
        _format.sync_folder(self.group / name)

    async def _write_chunks(self) -> None:
        chunks = (
            (_format.chunk_path(self.group / name, index), chunk)
            for name, part in self.parts.items()
            for index, chunk in part.chunks.items()
        )
        failures: list[Exception] = []

        async def work() -> None:
            # A failure cancels nothing: the other threads must be done before the group is cleared.
            while not failures and (chunk := next(chunks, None)):
                try:
                    await self.threads.run(_format.write_chunk, *chunk)
                except Exception as error:
                    failures.append(error)

        async with trio.open_nursery() as nursery:
            for _ in range(THREADS):
                nursery.start_soon(work)
        if failures:
            raise failures[0]

    def _explaining(self) -> AbstractContextManager[None]:
        doing = f"saving the checkpoint of step {self.step} in {self.folder}"
        return _format.explained(doing, "Earlier checkpoints are intact.")
