"""An actor's start and stop, around an object that may be a context manager."""

import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any, NamedTuple

import trio

from ._threads import EXIT_PATIENCE, Executor, Threads, exc_info

#: By an object's `id`, the threads that were still in one of its calls when its actor had stopped.
_overdue: weakref.WeakValueDictionary[int, Threads] = weakref.WeakValueDictionary()


class Contexts(NamedTuple):
    """What is entered for an object: on the Trio loop, and then on its first thread."""

    awaited: AbstractAsyncContextManager[Any] | None
    plain: AbstractContextManager[Any] | None

    @classmethod
    def of(cls, owner: object) -> "Contexts":
        if isinstance(owner, AbstractAsyncContextManager):
            return cls(owner, None)
        return cls(None, owner if isinstance(owner, AbstractContextManager) else None)


class Life:
    """Only `stop` ends the body, not a cancellation from outside, so the object can await as it is left.

    A body that ends by itself waits for the object to be left, however long that takes. After `stop`, the
    waits are bounded.
    """

    def __init__(self, owner: object, name: str, threads: float, contexts: Contexts | None = None) -> None:
        self._owner = owner
        self._awaited, self._plain = contexts or Contexts.of(owner)
        self._name = name
        self._limit = threads
        #: What entering an async context manager gave.
        self.entered: Any = None
        #: What the object is told went wrong, when it is left.
        self.failure: BaseException | None = None
        self._threads: Threads | None = None
        self._whole = trio.CancelScope(shield=True)
        self._body = trio.CancelScope()

    async def live(self, body: Callable[[Threads], Awaitable[None]]) -> None:
        self._threads = threads = Threads(self._name, self._limit)
        threads.hurried = self._body.cancel_called
        try:
            with self._whole:
                async with AsyncExitStack() as stack:
                    if self._awaited is not None:
                        self.entered = await self._awaited.__aenter__()
                        stack.push_async_exit(self._leave_async)
                    await stack.enter_async_context(threads)
                    with self._body:
                        await self._enter_plain(threads)
                        await body(threads)
                    threads.failure = self.failure
        finally:
            if threads.still_at_work:
                _overdue[id(self._owner)] = threads

    def leave_on(self, executor: Executor | None) -> None:
        """With no thread of its own, the object is left by `executor`, and not by the one that entered it."""
        if self._threads is not None:
            self._threads.inline = executor

    def stop(self) -> None:
        self._body.cancel()
        self._whole.deadline = min(self._whole.deadline, trio.current_time() + EXIT_PATIENCE)
        if self._threads is not None:
            self._threads.hurried = True

    async def _enter_plain(self, threads: Threads) -> None:
        if self._plain is not None:
            while (earlier := _overdue.get(id(self._owner))) is not None and earlier.still_at_work:
                await trio.sleep(0.05)
            await threads.enter(self._plain)

    async def _leave_async(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        assert self._awaited is not None
        return bool(await self._awaited.__aexit__(*exc_info(error or self.failure)))
