"""One pass through a pipeline's stages, and the totals over all passes."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from ._actors import Actor, Source, SourceActor, StageActor
from ._consumer import Consumer, consumer
from ._mailbox import Slot
from ._measuring._compute import ComputeMeter
from ._measuring._meters import Stopwatch
from ._measuring._readings import COMPUTE, Reading, StageStatistics
from ._stage import Stage
from ._statistics import Statistics
from ._threads import PATIENCE, Executor, inline_executor
from ._turn import StandingAside
from ._verdict._advisor import Advisor
from ._verdict._diagnosis import Evidence

DEFAULT_MEMORY = 2 * 2**30
#: So many samples are taken in quick succession, so that a short run gets a verdict too.
_FIRST_PROBES = 60


class Run:
    """The actors of one pass, under one supervisor.

    A failure stops the stages before it at once. The results ahead of it still come out, and then the
    exception does; if one of those results is slow to come, the exception overtakes it.

    With `on_demand`, an item is drawn from the source only when the consumer asks for a result. `argument` is
    what each `OpenedStage` is opened with.
    """

    def __init__(self, wiring: "Wiring", source: Source, clock: Callable[[], float], argument: Any) -> None:
        self.lockstep, self.on_demand = wiring.lockstep, wiring.on_demand
        self.stopwatch = Stopwatch(clock)
        self._demand = trio.Semaphore(0) if self.on_demand else None
        self._gate = trio.Semaphore(0)
        share = wiring.memory // (len(wiring.stages) + 1)
        self._actors: list[Actor] = [
            SourceActor(source, wiring.source_name, share, self.stopwatch, self._demand, self._gate)
        ]
        for stage in wiring.stages:
            self._actors.append(StageActor(stage, argument, self._actors[-1].outbox, share, self.stopwatch))
        self.compute = ComputeMeter(self.stopwatch, [actor.meter for actor in self._actors])
        self._failure: BaseException | None = None
        self._failure_delivered = False
        self._error_at_stop: BaseException | None = None
        self._interrupt: KeyboardInterrupt | None = None
        self._waiting = trio.CancelScope()
        self._stopping = trio.Event()
        self._stopped = trio.Event()
        self.finished = False

    async def supervise(self, executor: Executor | None = None) -> None:
        """Run the actors until `stop` or a cancellation. Plain functions go to `executor` in lockstep."""
        token = trio.lowlevel.current_trio_token()
        executor = executor or (lambda call: token.run_sync_soon(_call_now, call))
        inline_executor.set(executor if self.lockstep else None)
        consumer.set(Consumer(executor, self.compute))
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
            self.finish()
            self._stopped.set()
        if self._interrupt is not None:
            self._failure_delivered = True
            raise self._interrupt

    def finish(self) -> None:
        """Once no actor runs."""
        self.stopwatch.pause()
        self._error_at_stop = next((actor.error for actor in self._actors if actor.error), None)
        # Frees the results that nobody took.
        self._actors.clear()
        self.compute.finish()
        self.finished = True

    def _note_failure(self, place: int, error: BaseException) -> None:
        # On the main thread's loop, Trio raises Ctrl-C in whichever task is running. It must not wait for its
        # turn among results that the consumer may never take.
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            self._interrupt = error
            self._stopping.set()
        for actor in self._actors[:place]:
            actor.life.stop()
        if self._failure is None:
            self._failure = error
            for actor in self._actors:
                actor.failure = error
            self._waiting.deadline = trio.current_time() + PATIENCE

    def ask(self) -> None:
        """Say that the consumer wants a result."""
        if self._demand is not None:
            self._demand.release()

    def open_gate(self) -> None:
        """Let the source go on past one `GATE`."""
        self._gate.release()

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
            with StandingAside():
                slot = await self.next_slot()
        finally:
            self.compute.add_running(+1)
        if slot is None:
            raise self._interrupt or StopAsyncIteration
        if slot.error is not None:
            raise slot.error
        return slot.item

    def stop_soon(self) -> None:
        self._stopping.set()

    async def stop(self) -> None:
        """Stop every actor and wait for it, even when cancelled. That takes a few seconds at most."""
        self.stop_soon()
        with trio.CancelScope(shield=True), StandingAside():
            await self._stopped.wait()

    def raise_error_at_stop(self) -> None:
        """Raise what an actor raised while it was left, unless the consumer has had a failure already."""
        if self._error_at_stop is not None and not self._failure_delivered:
            self._failure_delivered = True
            raise self._error_at_stop


@trio.lowlevel.disable_ki_protection
def _call_now(call: Callable[[], object]) -> None:
    call()


class Wiring:
    """The stages of a pipeline, from which runs are made, and their statistics. Any thread may use it."""

    def __init__(
        self,
        source_name: str,
        stages: Sequence[Stage],
        *,
        memory: int,
        advisor: Callable[[], Advisor] = Advisor,
        lockstep: bool = False,
        on_demand: bool = False,
    ) -> None:
        self.source_name = source_name
        self.stages = stages
        self.memory = memory
        self.lockstep, self.on_demand = lockstep, lockstep or on_demand
        calls = {stage.name: stage._tuning.calls if stage._tuning else stage.workers for stage in stages}
        workers = {source_name: 1, **calls, COMPUTE: 1}
        self._advisor = advisor
        self._lock = threading.RLock()
        self._runs: list[ComputeMeter] = []
        # Of the runs that have ended, and been let go of.
        self._total = self._warm_up = Reading({name: StageStatistics(name, n) for name, n in workers.items()})

    def new_run(self, source: Source, clock: Callable[[], float], argument: Any = None) -> Run:
        run = Run(self, source, clock, argument)
        with self._lock:
            ended = [old for old in self._runs if old.finished]
            self._total, self._warm_up = self._totals_with(ended)
            run.compute.hurry = _FIRST_PROBES - self._total.usage.probes
            self._runs = [*(old for old in self._runs if old not in ended), run.compute]
        return run

    def statistics(self) -> Statistics:
        with self._lock:
            total, warm_up = self._totals_with(self._runs)
        return Statistics(Evidence(total, warm_up, replace(self._advisor(), lockstep=self.lockstep)))

    def _totals_with(self, runs: list[ComputeMeter]) -> tuple[Reading, Reading]:
        total, warm_up = self._total, self._warm_up
        for run in runs:
            first, reading = run.warm_up, run.read_all()
            total, warm_up = reading.plus(total), (first or reading).plus(warm_up)
        return total, warm_up
