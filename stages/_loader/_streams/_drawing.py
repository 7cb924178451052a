"""Taking samples and states from a user's iterable, plain or async."""

import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
)
from copy import copy, deepcopy
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import trio

from ....pipeline._internal import (
    EXIT_PATIENCE,
    PATIENCE,
    Threads,
    closed_in_time,
    consumer,
    inline_executor,
    is_cancellation,
)
from ..._data._unreadable import loop_remedy
from ..._fetching._asyncio import OnAsyncio, needs_asyncio
from .._schedule import Position
from ._kinds import has_epochs, state_of
from ._places import Block
from ._surroundings import Surroundings

T = TypeVar("T")

_END = object()


@asynccontextmanager
async def drawing(
    source: Any, turn: AbstractContextManager[Any], surroundings: Surroundings | None
) -> AsyncIterator["Drawer"]:
    """Open the source: on the loop's own thread if it has `surroundings`, and else on a thread of its own.

    Each draw holds `turn`, since a slow one may outlast its loop.
    """
    async with AsyncExitStack() as stack:
        bridge = (
            OnAsyncio(source) if needs_asyncio(source, awaits=isinstance(source, AsyncIterable)) else None
        )
        if bridge or isinstance(source, AbstractAsyncContextManager):
            await stack.enter_async_context(_entered(bridge or source))
        if loop := consumer.get() if surroundings else None:
            inline_executor.set(loop.executor)
        thread = await stack.enter_async_context(Threads("read", 1))
        thread.hurried = True
        if not loop:
            await thread.run(_wait_for, turn)
        if isinstance(source, AbstractContextManager) and not isinstance(source, AbstractAsyncContextManager):
            await thread.enter(source)
        plain = _PlainPass(source, turn, surroundings)
        if loop:
            # Not awaited: the thread of a loop that was forgotten never comes for it.
            stack.callback(loop.executor, plain.let_go)
        else:
            await thread.enter(plain)
        stack.callback(plain.stopped.set)
        yield Drawer(source, plain, loop.call if loop else thread.run, stack, bridge)


def _wait_for(turn: AbstractContextManager[Any]) -> None:
    with turn:
        pass


class Drawer:
    def __init__(
        self,
        source: Any,
        plain: "_PlainPass",
        call: Callable[..., Awaitable[Any]],
        stack: AsyncExitStack,
        bridge: OnAsyncio | None,
    ) -> None:
        self._source, self._plain, self._call, self._stack = source, plain, call, stack
        self._bridge = bridge
        self._awaited: AsyncIterator[Any] | None = None

    async def begin(self, states: list[Any], at: Position) -> Any:
        """Iterate anew, from the state in `states` if there is one. Gives the state that it begins at."""
        state = await self._call(self._plain.begin, states, at)
        if self._bridge and isinstance(self._source, AsyncIterable):
            self._awaited = await self._stack.enter_async_context(self._bridge.iterating(self._source))
        elif isinstance(self._source, AsyncIterable):
            self._awaited = aiter(self._source)
            await self._stack.enter_async_context(closed_in_time(self._awaited, PATIENCE))
        return state

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """On the thread that draws, and with the generators that it draws from."""
        result: T = await self._call(self._plain.call, function, *arguments)
        return result

    async def let_go(self) -> None:
        await self.call(self._plain.let_go)

    async def fill(self, block: Block, count: int, at: Position) -> Any:
        """Bring it to `count` samples, or fewer at the end. Gives the source's state after them."""
        if self._awaited is None:
            return await self._call(self._plain.fill, block, count, at)
        fill = partial(self._fill_awaiting, self._awaited, block, count)
        return await (self._bridge.call(fill) if self._bridge else fill())

    async def _fill_awaiting(self, samples: AsyncIterator[Any], block: Block, count: int) -> Any:
        try:
            while len(block.samples) < count and (sample := await anext(samples, _END)) is not _END:
                block.samples.append(kept(sample))
        except Exception as error:
            if remedy := loop_remedy(error):
                error.add_note(f"while drawing from {type(self._source).__name__}{remedy}")
            raise
        block.whole = True
        return state_of(self._source)


class _PlainPass:
    """The calls that are not awaited."""

    def __init__(
        self, source: Any, turn: AbstractContextManager[Any], surroundings: Surroundings | None
    ) -> None:
        self._source, self._turn, self._surroundings = source, turn, surroundings
        self._surrounded = surroundings.entered if surroundings else nullcontext
        self._samples: Iterator[Any] = iter(())
        self._untouched = True
        self.stopped = threading.Event()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.let_go()

    def let_go(self) -> None:
        """That closes a generator that was made for this pass, and spares one that the user holds."""
        self._samples = iter(())

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._surrounded():
            return function(*arguments)

    def begin(self, states: list[Any], at: Position) -> Any:
        source = self._source
        with self._surrounded():
            if self._surroundings:
                self._surroundings.become_worker(at.epoch)
            # Some sources show a loaded state only once they are iterated over.
            before = states[0] if states else state_of(source)
            # Whichever is the later news comes last: a state from within the epoch, or else the epoch.
            if at.step:
                self._tell_epoch(at)
            for state in states:
                source.load_state_dict(deepcopy(state))
            if not at.step:
                self._tell_epoch(at)
            if not isinstance(source, AsyncIterable):
                self._samples, self._untouched = iter(source), True
        return before

    def _tell_epoch(self, at: Position) -> None:
        if self._surroundings:
            self._surroundings.seed_loop(at)
        if has_epochs(self._source):
            self._source.set_epoch(at.epoch)

    def fill(self, block: Block, count: int, at: Position) -> Any:
        with self._turn, self._surrounded():
            if self._surroundings:
                self._surroundings.seed_block(at)
                if self._untouched:
                    self._untouched, enough = False, len(block.samples) + 1
                    self._draw(block, enough)
                    self._surroundings.seed_after_first_sample(at)
                    count = count if len(block.samples) == enough else 0
            block.whole = self._draw(block, count)
            return state_of(self._source)

    def _draw(self, block: Block, count: int) -> bool:
        """False if it was stopped short. What it has drawn is in the block, even if nobody waits any more."""
        try:
            # A `for` would call `__iter__` again, where some iterators start over.
            while len(block.samples) < count:
                if self.stopped.is_set():
                    return False
                if (sample := next(self._samples, _END)) is _END:
                    break
                block.samples.append(kept(sample))
        except Exception as error:
            block.error = error
            raise
        return True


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


def kept(sample: Any) -> Any:
    """A copy, since a simulation often yields the very arrays that its next step overwrites."""
    if isinstance(sample, np.ndarray):
        return sample.copy()
    if isinstance(sample, torch.Tensor):
        return sample.detach().clone()
    if isinstance(sample, tuple | list):
        items = list(map(kept, sample))
        return type(sample)(*items) if hasattr(sample, "_fields") else type(sample)(items)
    if isinstance(sample, Mapping) and hasattr(sample, "__setitem__"):
        result: Any = copy(sample)
        for key, value in sample.items():
            result[key] = kept(value)
        return result
    return sample
