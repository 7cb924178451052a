"""The Trio tasks behind a pipeline's source and stages."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from types import GeneratorType
from typing import Any

import trio

from ._cargo import describe, measure, name_of
from ._host import Host, hosted, is_context_manager
from ._life import Life
from ._mailbox import Mailbox, Slot
from ._measuring import _trace
from ._measuring._meters import Meter, Stopwatch, current_meter
from ._retries import with_retries
from ._stage import OpenedStage, Stage
from ._stalls import STARTING, Stalls
from ._tasks import Overdue, closed_in_time, is_async, plain_nursery, sole_error, within
from ._threads import PATIENCE, Threads
from ._tuning._governor import Governor

Source = Iterable[Any] | AsyncIterable[Any]

_END = object()
#: A source yields this to wait until the run's gate is opened.
GATE = object()


class EndOfItems(Exception):
    """Raised by a stage's work: this item and all later ones are left out, and the pipeline ends."""


class Actor(ABC):
    """A task with an outgoing mailbox. It never raises: a failure goes down the mailbox, in its turn."""

    def __init__(self, life: Life, meter: Meter, outbox: Mailbox) -> None:
        self.life = life
        self.meter = meter
        self.outbox = outbox
        self._governor: Governor | None = None
        self._stalls = Stalls(meter)
        #: Told of each failure at once, ahead of its turn.
        self.on_failure: Callable[[BaseException], None] = lambda error: None
        #: What the actor raised while starting or stopping, as against on an item.
        self.error: BaseException | None = None
        #: The pipeline's first failure, here or elsewhere.
        self.failure: BaseException | None = None

    async def act(self) -> None:
        current_meter.set(self.meter)
        self._stalls.begin(STARTING, trio.current_time(), None)
        try:
            async with self._stalls.watched():
                await self.life.live(self._work)
        except BaseException as error:
            # An object that is told of a failure may raise it again.
            if (own := sole_error(error)) is not self.failure:
                self.error = own
                own.add_note(f"while starting or stopping the stage {self.meter.name!r}")
                self.on_failure(own)
        self.meter.set_starving(True)
        self.outbox.close(self.error)

    @abstractmethod
    async def _work(self, threads: Threads) -> None: ...

    def _send(self, slot: Slot, item: object, number: int, started: float) -> None:
        ended = trio.current_time()
        samples, nbytes = measure(item)
        self.meter.record(ended - started, samples, nbytes)
        if self._governor is not None:
            self._governor.record(ended - started, samples)
        if _trace.active:
            _trace.span(self.meter.name, started, ended, name_of(item) or f"item {number}")
        self.outbox.fill(slot, item, nbytes)

    def _fail(self, slot: Slot, error: BaseException, what: str) -> None:
        error.add_note(f"in the stage {self.meter.name!r}, on {what}")
        self.outbox.fail(slot, error)
        self.on_failure(error)


class SourceActor(Actor):
    """Draws items from an iterable. With `demand`, it draws one for each release of that semaphore."""

    def __init__(
        self,
        source: Source,
        name: str,
        max_bytes: int,
        stopwatch: Stopwatch,
        demand: trio.Semaphore | None,
        gate: trio.Semaphore,
    ) -> None:
        meter = Meter(name, 1, stopwatch)
        super().__init__(Life(None, name, 1), meter, Mailbox(2, max_bytes, meter))
        self._source = source
        self._demand, self._gate = demand, gate

    async def _work(self, threads: Threads) -> None:
        if not isinstance(self._source, AsyncIterable):
            await self._send_all(await self._open_plain(self._source, threads))
            return
        async with closed_in_time(iterator := aiter(self._source), PATIENCE):
            await self._send_all(partial(anext, iterator, _END))

    async def _open_plain(self, source: Iterable[Any], threads: Threads) -> Callable[[], Awaitable[Any]]:
        if type(source) in (list, tuple, range):
            items = iter(source)

            async def draw() -> Any:
                await trio.lowlevel.checkpoint()
                return next(items, _END)

            return draw
        iterator = await threads.run(iter, source)
        await threads.enter(closing_generator(iterator))
        return partial(threads.run, next, iterator, _END)

    async def _send_all(self, draw: Callable[[], Awaitable[Any]]) -> None:
        self._stalls.end(STARTING)
        self.meter.set_starving(at_gate := False)
        for number in count():
            await self.outbox.wait_for_room()
            if self._demand is not None and not at_gate:
                await self._demand.acquire()
            self.meter.add_running(+1)
            started = trio.current_time()
            self._stalls.begin(number, started, None)
            try:
                item = await draw()
            except trio.Cancelled:
                raise
            except BaseException as error:
                self._fail(self.outbox.reserve(), error, f"item {number}")
                return
            finally:
                self._stalls.end(number)
                self.meter.add_running(-1)
            if item is _END:
                return
            if at_gate := item is GATE:
                await self._gate.acquire()
            else:
                self._send(self.outbox.reserve(), item, number, started)
            del item


@contextmanager
def closing_generator(iterator: Iterator[Any]) -> Iterator[None]:
    yield
    if isinstance(iterator, GeneratorType) and not iterator.gi_running:
        iterator.close()


class StageActor(Actor):
    """Calls a stage's work on the items of its inbox, on several at once if it has the workers."""

    def __init__(
        self, stage: Stage, argument: Any, inbox: Mailbox, max_bytes: int, stopwatch: Stopwatch
    ) -> None:
        meter = Meter(stage.name, stage.workers, stopwatch)
        outbox = Mailbox(stage.workers + stage.capacity, max_bytes, meter)
        owner = stage.work(argument) if isinstance(stage, OpenedStage) else None
        tuning = stage._tuning
        threads = tuning.own.most if tuning and tuning.own else stage.workers
        super().__init__(Life(owner, stage.name, threads), meter, outbox)
        if tuning is not None:
            self._governor = Governor(tuning, stage.capacity, meter, outbox, stopwatch)
        self._stage = stage
        self._inbox = inbox
        self._dispatcher = trio.lowlevel.ParkingLot()
        self._dispatching = trio.CancelScope()

    async def _work(self, threads: Threads) -> None:
        stage = self._stage
        work = self.life.entered if isinstance(stage, OpenedStage) else stage.work
        if not is_context_manager(work):
            await self._serve(
                partial(within, stage.timeout, work if is_async(work) else partial(threads.run, work))
            )
            return
        async with hosted(Host(work, stage.name, stage.workers, awaits=is_async(work)), patient=True) as host:
            plain = partial(host.run, work, threads=stage.workers, timeout=stage.timeout)
            try:
                await host.call(trio.lowlevel.checkpoint)
                await self._serve(
                    partial(host.call, partial(within, stage.timeout, work) if is_async(work) else plain)
                )
            finally:
                host.tell(self.failure)

    async def _serve(self, function: Callable[[Any], Awaitable[Any]]) -> None:
        self._function = function
        self._stalls.end(STARTING)
        async with plain_nursery() as nursery:
            with self._dispatching, self._governor.governing() if self._governor else nullcontext():
                await self._dispatch(nursery)
            self.meter.set_starving(True)

    async def _dispatch(self, nursery: trio.Nursery) -> None:
        for number in count():
            while self.meter.running >= self._workers_for(number):
                await self._dispatcher.park()
            if self.outbox.full:
                self.meter.set_starving(False)
                await self.outbox.wait_for_room()
                self.meter.set_starving(True)
            incoming = await self._inbox.receive()
            if incoming is None:
                return
            slot = self.outbox.reserve(incoming.nbytes)
            if incoming.error is not None:
                self.outbox.fail(slot, incoming.error)
                return
            self.meter.add_running(+1)
            nursery.start_soon(self._process, incoming.item, number, slot)
            del incoming, slot

    def _workers_for(self, number: int) -> int:
        if self._governor is not None:
            self._governor.adjust()
        return 1 if number == 1 and self._stage._starts_singly else self.meter.workers

    async def _process(self, item: Any, number: int, slot: Slot) -> None:
        started = trio.current_time()
        self._stalls.begin(number, started, item)
        try:
            self._send(slot, await self._call_with_retries(item, number), number, started)
        except EndOfItems:
            self.outbox.end_at(slot)
            self._dispatching.cancel()
        except trio.Cancelled:
            raise
        except BaseException as error:
            self._fail(slot, error, describe(item, number))
            self._dispatching.cancel()
        finally:
            self._stalls.end(number)
            self.meter.add_running(-1)
            self._dispatcher.unpark()

    async def _call_with_retries(self, item: Any, number: int) -> Any:
        stage = self._stage
        if not stage.retries:
            return await self._call(item)
        call, what = partial(self._call, item), partial(describe, item, number)
        return await with_retries(call, stage.retries, f"the stage {stage.name!r}", what)

    async def _call(self, item: Any) -> Any:
        stage = self._stage
        try:
            result = await self._function(stage._argument(item))
            # A lambda around a coroutine function looks plain until it returns.
            if inspect.iscoroutine(result):
                result = await within(stage.timeout, lambda coroutine: coroutine, result)
        except Overdue:
            late = f"the stage {stage.name!r} did not finish within its timeout of {stage.timeout} s"
            raise TimeoutError(late) from None
        return stage._result(item, result)
