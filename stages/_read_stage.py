"""The stage that fills parcels from the reader."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from ..pipeline._tasks import gather
from ._fetcher import Fetcher, attached
from ._pace import Pace
from ._parcel import Parcel
from ._view import leaves, plan_reads
from ._workers import Workers


class Reading:
    """One run's hold on the reader."""

    def __init__(self, reader: Any, fetchers: dict[int, Fetcher], pace: Pace) -> None:
        self._reader = reader
        self._fetchers = fetchers
        self._pace = pace

    async def __call__(self, parcel: Parcel) -> Parcel:
        started = time.perf_counter()
        plan = plan_reads(self._reader, parcel.indices)
        answers = await gather([partial(self._fetchers[id(leaf)].fetch, rows) for leaf, rows in plan.reads])
        parcel.columns, parcel.form = plan.assemble(iter(answers))
        seconds = time.perf_counter() - started
        self._pace.observe("read", len(parcel.global_sizes), seconds, parcel.measure()[1])
        return parcel


@asynccontextmanager
async def reading(reader: Any, workers: Workers, pace: Pace) -> AsyncIterator[Reading]:
    async with AsyncExitStack() as stack:
        fetchers = {
            id(leaf): await stack.enter_async_context(attached(leaf, workers.calls(leaf)))
            for leaf in leaves(reader)
        }
        yield Reading(reader, fetchers, pace)
