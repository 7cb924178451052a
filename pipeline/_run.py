"""One pass through a pipeline's stages, and the totals over all passes."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import trio

from ._actors import Actor, Source, SourceActor, StageActor
from ._diagnosis import COMPUTE
from ._mailbox import Slot
from ._meters import Meter, Stopwatch
from ._stage import Stage
from ._statistics import StageStatistics, Statistics
from ._threads import PATIENCE, Executor, inline_executor

DEFAULT_MEMORY = 2 * 2**30


class Run:
    """The actors of one pass, under one supervisor.

    A failure stops the stages before it at once. The results ahead of it still come out, and then the
    exception does; if one of those results is slow to come, the exception overtakes it.

    With `lockstep`, an item is drawn from the source only when the consumer asks for a result.
    """

    def __init__(self, wiring: "Wiring", source: Source, clock: Callable[[], float]) -> None:
        self.lockstep = wiring.lockstep
        self.stopwatch = Stopwatch(clock)
        self._demand = trio.Semaphore(0) if self.lockstep else None
        share = wiring.memory // (len(wiring.stages) + 1)
        self._actors: list[Actor] = [
            SourceActor(source, wiring.source_name, share, self.stopwatch, self._demand)
        ]
        for stage in wiring.stages:
            self._actors.append(StageActor(stage, self._actors[-1].outbox, share, self.stopwatch))
        self.compute = Meter(COMPUTE, 1, self.stopwatch)
        self.compute.add_running(+1)
        self.meters = [*(actor.meter for actor in self._actors), self.compute]
        self._failure: BaseException | None = None
        self._failure_delivered = False
        self._error_at_stop: BaseException | None = None
        self._waiting = trio.CancelScope()
        self._stopping = trio.Event()
        self._stopped = trio.Event()
        self.finished = False

    async def supervise(self, executor: Executor | None = None) -> None:
        """Run the actors until `stop` or a cancellation. Plain functions go to `executor` in lockstep."""
        inline_executor.set((executor or _call_now) if self.lockstep else None)
        try:
            async with trio.open_nursery() as nursery:
                for place, actor in enumerate(self._actors):
                    actor.on_failure = partial(self._note_failure, place)
                    nursery.start_soon(actor.act, name=actor.meter.name)
                try:
                    await self._stopping.wait()
                finally:
                    for actor in self._actors:
                        actor.life.stop()
        finally:
            self.stopwatch.pause()
            self._error_at_stop = next((actor.error for actor in self._actors if actor.error), None)
            # Frees the results that nobody took.
            self._actors.clear()
            self.finished = True
            self._stopped.set()

    def _note_failure(self, place: int, error: BaseException) -> None:
        for actor in self._actors[:place]:
            actor.life.stop()
        if self._failure is None:
            self._failure = error
            for actor in self._actors:
                actor.learn_of(error)
            self._waiting.deadline = trio.current_time() + PATIENCE

    def ask(self) -> None:
        """Say that the consumer wants a result."""
        if self._demand is not None:
            self._demand.release()

    async def next_slot(self) -> Slot | None:
        """The next result or failure, or None at the end. Everything has stopped before either of those."""
        if self._stopping.is_set():
            return None
        deadline = math.inf if self._failure is None else trio.current_time() + PATIENCE
        slot: Slot | None = Slot(0)
        with trio.move_on_at(deadline) as self._waiting:
            slot = await self._actors[-1].outbox.receive()
        if slot is not None and not slot.ready:
            slot.error = self._failure
        if slot is None or slot.error is not None:
            self._failure_delivered = slot is not None
            await self.stop()
        return slot

    async def receive(self) -> Any:
        """The next result, for a consumer on the loop. Raises `StopAsyncIteration` at the end."""
        self.ask()
        self.compute.add_running(-1)
        try:
            await trio.lowlevel.checkpoint()
            slot = await self.next_slot()
        finally:
            self.compute.add_running(+1)
        if slot is None:
            raise StopAsyncIteration
        if slot.error is not None:
            raise slot.error
        return slot.item

    async def stop(self) -> None:
        """Stop every actor and wait for it, even when cancelled. That takes a few seconds at most."""
        self._stopping.set()
        with trio.CancelScope(shield=True):
            await self._stopped.wait()

    def raise_error_at_stop(self) -> None:
        """Raise what an actor raised while it was left, unless the consumer has had a failure already."""
        if self._error_at_stop is not None and not self._failure_delivered:
            self._failure_delivered = True
            raise self._error_at_stop


def _call_now(call: Callable[[], None]) -> None:
    call()


class Wiring:
    """The stages of a pipeline, from which runs are made, and the statistics of all those runs."""

    def __init__(
        self,
        source_name: str,
        stages: Sequence[Stage],
        *,
        memory: int,
        remedies: Mapping[str, str],
        lockstep: bool = False,
    ) -> None:
        self.source_name = source_name
        self.stages = stages
        self.memory = memory
        self.lockstep = lockstep
        self._remedies = remedies
        self._lock = threading.RLock()
        self._runs: list[Run] = []
        workers = {source_name: 1, **{stage.name: stage.workers for stage in stages}, COMPUTE: 1}
        self._past = {name: StageStatistics(name, count) for name, count in workers.items()}

    def new_run(self, source: Source, clock: Callable[[], float]) -> Run:
        run = Run(self, source, clock)
        with self._lock:
            ended = [old for old in self._runs if old.finished]
            self._past = self._past_plus(ended)
            self._runs = [*(old for old in self._runs if old not in ended), run]
        return run

    def statistics(self) -> Statistics:
        with self._lock:
            return Statistics(self._past_plus(self._runs), self._remedies)

    def _past_plus(self, runs: Sequence[Run]) -> dict[str, StageStatistics]:
        totals = dict(self._past)
        for run in runs:
            for meter in run.meters:
                totals[meter.name] = meter.read()._plus(totals[meter.name])
        return totals
