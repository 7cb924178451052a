"""Making this rank's share of a snapshot durable, on the background loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

from ...pipeline._internal import Threads
from . import _format, _names
from ._disk import explained
from ._snapshot import Snapshot
from ._team import Team

#: Enough for one chunk to be checksummed and written while others wait in fsync.
THREADS = 4


@dataclass(frozen=True)
class Write:
    """One save, as this rank carries it out. Each step ends on all ranks before the next begins on any."""

    team: Team
    threads: Threads
    folder: Path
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
        return explained(doing, "Earlier checkpoints are intact.")
