"""Taking samples and states from a user's iterable, plain or async."""

import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from copy import copy, deepcopy
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import trio
from torch.utils.data import IterableDataset

from ....pipeline._internal import (
    EXIT_PATIENCE,
    PATIENCE,
    Threads,
    closed_in_time,
    is_cancellation,
    is_context_manager,
)
from ..._data._unreadable import loop_remedy
from ..._fetching._asyncio import OnAsyncio, needs_asyncio

#: Takes a count. Gives that many samples, or fewer at the end, and the source's state after them.
Draw = Callable[[int], Awaitable[tuple[list[Any], Any]]]
Begin = Callable[[], Awaitable[Draw]]


def is_stream(data: object) -> bool:
    if isinstance(data, IterableDataset):
        return True
    return isinstance(data, Iterable | AsyncIterable) and not hasattr(data, "__len__")


def has_state(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def has_one_place(source: object) -> bool:
    """Whether all loops over it move the same position, or use the same connection."""
    return has_state(source) or isinstance(source, Iterator | AsyncIterator) or is_context_manager(source)


def state_of(source: Any) -> Any:
    return deepcopy(source.state_dict()) if has_state(source) else None


@asynccontextmanager
async def drawing(
    source: Any, states: list[Any], turn: AbstractContextManager[Any]
) -> AsyncIterator[tuple[Begin, Any]]:
    """Open the source, at the state in `states` if there is one. Yields how to begin, and that state.

    Each draw holds `turn`, since a slow one may outlast its loop.
    """
    async with AsyncExitStack() as stack:
        bridge = (
            OnAsyncio(source) if needs_asyncio(source, awaits=isinstance(source, AsyncIterable)) else None
        )
        if bridge or isinstance(source, AbstractAsyncContextManager):
            await stack.enter_async_context(_entered(bridge or source))
        thread = await stack.enter_async_context(Threads("read", 1))
        thread.hurried = True
        await thread.run(_wait_for, turn)
        if isinstance(source, AbstractContextManager) and not isinstance(source, AbstractAsyncContextManager):
            await thread.enter(source)
        for state in states:
            await thread.run(source.load_state_dict, deepcopy(state))
        # Some sources show a loaded state only once they are iterated over.
        before = states[0] if states else await thread.run(state_of, source)

        async def begin() -> Draw:
            if bridge and isinstance(source, AsyncIterable):
                iterator = await stack.enter_async_context(bridge.iterating(source))
                return partial(bridge.call, _draw_async, source, iterator)
            if isinstance(source, AsyncIterable):
                await stack.enter_async_context(closed_in_time(iterator := aiter(source), PATIENCE))
                return partial(_draw_async, source, iterator)
            stack.callback((plain := _PlainPass(source, turn)).stopped.set)
            await thread.enter(plain)
            return partial(thread.run, plain.draw)

        yield begin, before


def _wait_for(turn: AbstractContextManager[Any]) -> None:
    with turn:
        pass


class _PlainPass:
    def __init__(self, source: Any, turn: AbstractContextManager[Any]) -> None:
        self._source, self._turn = source, turn
        self.stopped = threading.Event()

    def __enter__(self) -> None:
        self._samples = iter(self._source)

    def __exit__(self, *error: object) -> None:
        # Letting go closes a generator that was made for this pass, and spares one that the user holds.
        del self._samples

    def draw(self, count: int) -> tuple[list[Any], Any]:
        samples = []
        with self._turn:
            for sample in islice(self._samples, count):
                samples.append(_kept(sample))
                if self.stopped.is_set():
                    break
            return samples, state_of(self._source)


async def _draw_async(source: Any, iterator: AsyncIterator[Any], count: int) -> tuple[list[Any], Any]:
    samples = []
    try:
        async for sample in iterator:
            samples.append(_kept(sample))
            if len(samples) == count:
                break
    except Exception as error:
        if remedy := loop_remedy(error):
            error.add_note(f"while drawing from {type(source).__name__}{remedy}")
        raise
    return samples, state_of(source)


@asynccontextmanager
async def _entered(source: AbstractAsyncContextManager[Any]) -> AsyncIterator[None]:
    """When the loop is left early, the source may still await as it is left, for a limited time."""
    with trio.CancelScope() as scope:
        async with source:
            try:
                yield
            except BaseException as error:
                if isinstance(error, GeneratorExit) or is_cancellation(error):
                    scope.shield, scope.deadline = True, trio.current_time() + EXIT_PATIENCE
                # A nursery in the source would make a failure of the request to close.
                if not isinstance(error, GeneratorExit):
                    raise


def _kept(sample: Any) -> Any:
    """A copy, since a simulation often yields the very arrays that its next step overwrites."""
    if isinstance(sample, np.ndarray):
        return sample.copy()
    if isinstance(sample, torch.Tensor):
        return sample.detach().clone()
    if isinstance(sample, tuple | list):
        items = list(map(_kept, sample))
        return type(sample)(*items) if hasattr(sample, "_fields") else type(sample)(items)
    if isinstance(sample, Mapping) and hasattr(sample, "__setitem__"):
        result: Any = copy(sample)
        for key, value in sample.items():
            result[key] = _kept(value)
        return result
    return sample
