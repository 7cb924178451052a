"""Taking samples and states from a user's iterable, plain or async."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from copy import copy, deepcopy
from functools import partial
from itertools import islice
from types import AsyncGeneratorType
from typing import Any

import numpy as np
import torch
import trio
from torch.utils.data import IterableDataset

from ...pipeline._actors import closing_generator
from ...pipeline._threads import PATIENCE, Threads

#: Takes a count. Gives that many samples, or fewer at the end, and the source's state after them.
Draw = Callable[[int], Awaitable[tuple[list[Any], Any]]]
Begin = Callable[[], Awaitable[Draw]]


def is_stream(data: object) -> bool:
    if isinstance(data, IterableDataset):
        return True
    return isinstance(data, Iterable | AsyncIterable) and not hasattr(data, "__len__")


def has_state(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def state_of(source: Any) -> Any:
    return deepcopy(source.state_dict()) if has_state(source) else None


@asynccontextmanager
async def drawing(source: Any, states: list[Any]) -> AsyncIterator[tuple[Begin, Any]]:
    """Open the source, at the state in `states` if there is one. Yields how to begin, and that state."""
    async with AsyncExitStack() as stack:
        if isinstance(source, AbstractAsyncContextManager):
            await stack.enter_async_context(source)
        thread = await stack.enter_async_context(Threads("read", 1))
        thread.hurried = True
        if isinstance(source, AbstractContextManager) and not isinstance(source, AbstractAsyncContextManager):
            await thread.enter(source)
        for state in states:
            await thread.run(source.load_state_dict, deepcopy(state))
        # Some sources show a loaded state only once they are iterated over.
        before = states[0] if states else await thread.run(state_of, source)

        async def begin() -> Draw:
            if isinstance(source, AsyncIterable):
                stack.push_async_callback(_close, iterator := aiter(source))
                return partial(_draw_async, source, iterator)
            await thread.enter(closing_generator(samples := await thread.run(iter, source)))
            return partial(thread.run, _draw_plain, source, samples)

        yield begin, before


def _draw_plain(source: Any, samples: Iterable[Any], count: int) -> tuple[list[Any], Any]:
    return [_kept(sample) for sample in islice(samples, count)], state_of(source)


async def _draw_async(source: Any, iterator: AsyncIterator[Any], count: int) -> tuple[list[Any], Any]:
    samples = []
    async for sample in iterator:
        samples.append(_kept(sample))
        if len(samples) == count:
            break
    return samples, state_of(source)


async def _close(iterator: object) -> None:
    if isinstance(iterator, AsyncGeneratorType):
        with trio.move_on_after(PATIENCE, shield=True):
            await iterator.aclose()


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
