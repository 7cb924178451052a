"""A source and its stages, to be iterated plainly or inside Trio."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from ._cargo import measure
from ._checks import byte_count
from ._handoff import Handoff, Witness
from ._measuring._readings import COMPUTE
from ._run import DEFAULT_MEMORY, Run, Wiring
from ._stage import Stage, as_stages
from ._statistics import Statistics
from ._tasks import plain_nursery

_SOURCE = "source"


class Pipeline:
    """Passes the items of `source` through `stages`, all at work at once, and yields the results in order.

    Each loop goes through `source` anew. Leaving it early stops every stage. When a stage raises, the loop
    gets the results before that item and then the exception itself, with a note that names stage and item.

    Args:
        source: An iterable, plain or async. A plain one is read on a thread of its own.
        stages: Each a `Stage`, or a callable to be one with the default settings.
        memory: The bytes that results in flight may take, shared evenly among the source and the stages.
            Each may hold one item however large it is.
    """

    def __init__(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        *stages: Stage | Callable[[Any], Any],
        memory: int = DEFAULT_MEMORY,
    ) -> None:
        if not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"a pipeline's source must be an iterable, plain or async, not {source!r}")
        self._source = source
        self._wiring = Wiring(
            _SOURCE,
            as_stages(stages, taken=(_SOURCE, COMPUTE)),
            memory=byte_count("memory", memory),
        )

    def __iter__(self) -> Iterator[Any]:
        run = self._wiring.new_run(self._source, time.perf_counter)
        results, witness = Handoff(run), Witness()
        try:
            for item in results:
                run.compute.count(*measure(item))
                yield item
        finally:
            results.cancel()
            if not witness.collected:
                results.close()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[AsyncIterator[Any]]:
        """Run on the caller's Trio loop: `async with pipeline.open() as results: async for item in results`.

        Leaving the block, also by cancellation, stops the stages and waits until they have been left.
        """
        run = self._wiring.new_run(self._source, trio.lowlevel.current_clock().current_time)
        async with plain_nursery() as nursery:
            nursery.start_soon(run.supervise)
            yield _Results(run)
            await run.stop()
        run.raise_error_at_stop()

    def statistics(self) -> Statistics:
        """A snapshot of every stage's throughput over all loops so far, with the stage that limits it."""
        return self._wiring.statistics()


class _Results:
    def __init__(self, run: Run) -> None:
        self._run = run

    def __aiter__(self) -> "_Results":
        return self

    async def __anext__(self) -> Any:
        item = await self._run.receive()
        self._run.compute.count(*measure(item))
        return item
