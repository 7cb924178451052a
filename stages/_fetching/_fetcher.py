"""Calling a reader. Loaders over the same one, such as those of a split, share its fetcher."""

import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol

import numpy as np
import trio

from ...pipeline._internal import Contexts, Host, Knob, clue, give_up_on, hosted
from ...store._internal import Amplification
from .._data._columns import Indices
from .._data._reader import Reader, chunks_of, is_decoded_whole, name_of
from .._data._rows import (
    Rows,
    checked_rows,
    has_read,
    needs_entering,
    read_batch,
    read_sample,
    reads_async,
    reads_batches,
    whole_samples,
)
from .._data._turn import is_thread_safe, turn
from .._data._unreadable import blame, loop_remedy
from ._asyncio import OnAsyncio, needs_asyncio
from ._lanes import AsyncioLanes, Lanes, Request, TaskLanes, ThreadLanes
from ._persistence import ONCE, Call, InTurn, Persistence, name_samples, on_thread

#: How many calls are made at once, and with what time-out and retries.
_Manner = tuple[Knob, Persistence]


def one_at_a_time(reader: Any) -> bool:
    return not (isinstance(reader, Reader) or is_thread_safe(reader) or reads_async(reader))


def is_plainly_called(reader: Any) -> bool:
    """Whether `read_here` will do, since there is nothing to enter, await or count."""
    entered = isinstance(reader, AbstractContextManager | AbstractAsyncContextManager)
    return has_read(reader) and not (entered or reads_async(reader)) and chunks_of(reader) is None


def read_here(reader: Any, indices: Indices, *, alone: bool) -> Rows:
    """What the reader raises has a note that names the sample, as from a `Fetcher`."""
    try:
        with turn(reader) if alone else nullcontext():
            return read_batch(reader, indices)
    except Exception as error:
        name_culprit(reader, indices, error, partial(_in_turn, reader, partial(read_batch, reader)))
        raise


def name_culprit(reader: Any, indices: Indices, error: Exception, read: Callable[[Indices], object]) -> None:
    """Note on `error` the first of `indices` that fails in the same way alone, found by halving."""
    if len(indices) == 1:
        _name_sample(reader, error, int(indices[0]))
    for half in np.array_split(indices, 2) if len(indices) > 1 else ():
        try:
            read(half)
        except Exception as own:
            if isinstance(own, type(error)):
                name_culprit(reader, half, error, read)
                return


def _name_sample(reader: Any, error: BaseException, index: int) -> None:
    place = reader.locate(index) if isinstance(reader, Reader) else None
    blame(error, index, place or type(reader).__name__)


class Fetches(Protocol):
    """An open reader, in this process or in others."""

    async def fetch(self, calls: list[Indices], knob: Knob, persistence: Persistence) -> list[Rows]: ...


#: Holds a leaf of a loader's reader open.
Attach = Callable[[Any], AbstractAsyncContextManager[Fetches]]


def attached(reader: Any) -> AbstractAsyncContextManager[Fetches]:
    return hosted(Fetcher(reader))


class Fetcher(Host):
    def __init__(self, reader: Any) -> None:
        self._asyncio = OnAsyncio(reader) if needs_asyncio(reader, awaits=reads_async(reader)) else None
        awaited, plain = Contexts.of(reader)
        if plain is not None and not isinstance(reader, Reader):
            plain = _EnteredInTurn(plain) if needs_entering(reader) else None
        super().__init__(
            reader,
            "read",
            1 if one_at_a_time(reader) else math.inf,  # the lanes keep the count of threads
            awaits=reads_async(reader) and self._asyncio is None,
            contexts=Contexts(self._asyncio or awaited, plain),
        )
        self._lanes: dict[_Manner, Lanes | AsyncioLanes] = {}
        self._amplification = Amplification(name_of(reader))

    @cached_property
    def _chunk_bounds(self) -> Indices | None:
        chunks = chunks_of(self.owner) if is_decoded_whole(self.owner) else None
        return None if chunks is None else np.append(chunks, len(self.owner))

    def _explain(self, error: BaseException) -> None:
        error.add_note(f"while opening or closing the reader {type(self.owner).__name__}{loop_remedy(error)}")

    async def fetch(self, calls: list[Indices], knob: Knob, persistence: Persistence) -> list[Rows]:
        """The rows for each array of indices. What the reader raises has a note that names the sample.

        All fetches with the same `knob` together make as many calls at once as it says.
        """
        if (bounds := self._chunk_bounds) is not None:
            for indices in calls:
                ends = np.unique(bounds.searchsorted(indices, side="right"))
                self._amplification.add(read=int((bounds[ends] - bounds[ends - 1]).sum()), used=len(indices))
        fetch = self._by_batch if reads_batches(self.owner) else self._by_sample
        return await self.call(fetch, calls, (knob, persistence))

    async def _by_sample(self, calls: list[Indices], manner: _Manner) -> list[Rows]:
        request = await self._call_with_each(np.concatenate(calls).tolist(), manner)
        if request.failure is not None:
            index, error = request.failure
            _name_sample(self.owner, error, index)
            raise error
        samples = iter(request.results)
        return [whole_samples(list(islice(samples, len(indices)))) for indices in calls]

    async def _by_batch(self, calls: list[Indices], manner: _Manner) -> list[Rows]:
        request = await self._call_with_each(calls, manner)
        if request.failure is not None:
            indices, error = request.failure
            if not isinstance(error, Exception) and len(indices) > 1:
                raise error  # a signal's doing, perhaps, which must not wait for further calls
            if (index := await self._find_culprit(indices, type(error), manner)) is not None:
                _name_sample(self.owner, error, index)
            raise error
        return request.results

    async def _call_with_each(self, arguments: list[Any], manner: _Manner) -> Request:
        if manner not in self._lanes:
            self._lanes[manner] = self._new_lanes(*manner)
        request = Request(arguments)
        try:
            with clue(partial(self._describe, request)):
                await self._lanes[manner].serve(request)
        except trio.Cancelled:
            give_up_on(self.owner)  # its thread lives on if another loader has the reader open
            raise
        return request

    def _describe(self, request: Request) -> str:
        under_way = request.under_way()
        return f"{name_of(self.owner)} is reading {name_samples(np.hstack(under_way))}" if under_way else ""

    def _new_lanes(self, knob: Knob, persistence: Persistence) -> Lanes | AsyncioLanes:
        reader, name = self.owner, name_of(self.owner)
        if not reads_async(reader):
            return self._plain_lanes(knob, persistence)
        # The sample's own coroutine is awaited directly: at this rate, each frame counts.
        call = self._await_batch if reads_batches(reader) else reader.__getitem__
        if self._asyncio is not None:
            call = call if persistence == ONCE else partial(persistence.repeat_on_asyncio, call, name)
            return AsyncioLanes(call, knob, self.nursery, self._asyncio.loop)
        if persistence != ONCE:
            call = partial(persistence.repeat, partial(persistence.attempt, call, name), name)
        return TaskLanes(call, knob, self.nursery)

    def _plain_lanes(self, knob: Knob, persistence: Persistence) -> Lanes:
        reader, name, alone = self.owner, name_of(self.owner), one_at_a_time(self.owner)
        call = partial(read_batch if reads_batches(reader) else read_sample, reader)
        if persistence == ONCE:
            return ThreadLanes(
                partial(_in_turn, reader, call) if alone else call, knob, self.nursery, self.threads
            )
        run = partial(on_thread, self.threads, knob)
        attempt: Call = partial(persistence.attempt, partial(run, call), name)
        if alone:
            attempt = InTurn(reader, call, run, self.nursery, persistence).attempt
        return TaskLanes(partial(persistence.repeat, attempt, name), knob, self.nursery)

    async def _await_batch(self, indices: Indices) -> Rows:
        return checked_rows(self.owner, await self.owner.read(indices.copy()), len(indices))

    async def _find_culprit(self, indices: Indices, kind: type[BaseException], manner: _Manner) -> int | None:
        """The first of `indices` that fails in the same way alone, found by halving."""
        knob, persistence = manner
        if persistence.timeout and issubclass(kind, TimeoutError) and len(indices) > 1:
            return None  # each halving would take a whole time-out
        while len(indices) > 1:
            for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
                failure = (
                    await self._call_with_each([half], (knob, replace(persistence, retries=0)))
                ).failure
                if failure is not None and isinstance(failure[1], kind):
                    indices = half
                    break
            else:
                return None
        return int(indices[0])


def _in_turn(reader: Any, call: Callable[[Any], Any], argument: Any) -> Any:
    with turn(reader):
        return call(argument)


class _EnteredInTurn:
    """Opening a file may use the same library as another reader's call."""

    def __init__(self, reader: AbstractContextManager[Any]) -> None:
        self._reader = reader

    def __enter__(self) -> None:
        with turn(self._reader):
            self._reader.__enter__()

    def __exit__(self, *error: Any) -> None:
        with turn(self._reader):
            self._reader.__exit__(*error)
