"""Adding up the ranks' shares of each batch. One rank gathers the reports for each step, and answers all."""

import logging
import math
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import trio

from ....pipeline._internal import PATIENCE, background, gather
from ....store import Ranks
from ..._fetching._services import Service

_log = logging.getLogger("headrace.ranks")

_WARN_AFTER_SECONDS = 60.0


@dataclass
class _Step:
    reports: dict[int, Any] = field(default_factory=dict)
    complete: trio.Event = field(default_factory=trio.Event)


class Tally(Service):
    """All ranks make one together. Loops are numbered, so each rank must begin the same ones."""

    def __init__(self, ranks: Ranks, user: object) -> None:
        self._steps: dict[tuple[float, int], _Step] = {}
        #: The latest loop that each rank has left. It reports nothing more for that one.
        self._left = [-1.0] * ranks.size
        super().__init__(ranks, user, "making a Loader over a stream")

    async def before_exit(self) -> None:
        await self.leave(math.inf)

    async def close(self) -> None:
        for rank in range(self._size):
            await self.answer((rank, math.inf, None, None))

    async def share(self, loop: int, step: int, report: object) -> dict[int, Any]:
        """The reports of all ranks that have not left this loop, by rank. Steps below 0 come first."""
        reports: dict[int, Any] = await background.call(self._tell, step % self._size, loop, step, report)
        return reports

    def of_all(self, reports: Mapping[int, Any]) -> list[Any] | None:
        """In the ranks' order, unless one has left the loop."""
        return [reports[rank] for rank in sorted(reports)] if len(reports) == self._size else None

    async def leave(self, loop: float) -> None:
        everyone = [partial(self._tell, rank, loop, None, None) for rank in range(self._size)]
        # After the rank has ended its part in the job, there is nobody left to tell.
        with trio.move_on_after(PATIENCE, shield=True), suppress(CancelledError, RuntimeError):
            await background.call(gather, everyone)

    async def _tell(self, rank: int, loop: float, step: int | None, report: object) -> Any:
        return await self.ask(rank, (self._rank, loop, step, report))

    async def answer(self, request: tuple[int, float, int | None, Any]) -> dict[int, Any]:
        rank, loop, step, report = request
        if step is None or self._left[rank] >= loop:
            self._left[rank] = max(self._left[rank], loop)
            for key in list(self._steps):
                self._finish_if_complete(key)
            return {}
        gathered = self._steps.setdefault((loop, step), _Step())
        gathered.reports[rank] = report
        self._finish_if_complete((loop, step))
        with trio.move_on_after(_WARN_AFTER_SECONDS):
            await gathered.complete.wait()
        # Only at a loop's start, since later a full queue on another rank is reason enough to wait.
        if not gathered.complete.is_set() and step <= 0 and rank == min(gathered.reports):
            absent = min(set(range(self._size)) - gathered.reports.keys())
            _log.warning(
                "Rank %d has waited a minute for rank %d's stream. All ranks must loop or peek.", rank, absent
            )
        await gathered.complete.wait()
        return gathered.reports

    def _finish_if_complete(self, key: tuple[float, int]) -> None:
        reports = self._steps[key].reports
        if all(rank in reports or left >= key[0] for rank, left in enumerate(self._left)):
            self._steps.pop(key).complete.set()
