"""A run without actors, for stages that would all be called on the consumer's thread in any case."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ._cargo import describe, measure, name_of
from ._measuring import _trace
from ._run import Run


class InPlace:
    """Stands for a `Handoff`. Each result is made when it is asked for, by one of `works` for each stage."""

    ready = False

    def __init__(self, run: Run, items: Iterator[Any], works: Sequence[Callable[[Any], Any]]) -> None:
        self.run, self._number = run, -1
        self._works = [lambda _: next(items), *works]

    @property
    def alive(self) -> bool:
        return not self.run.finished

    def __next__(self) -> Any:
        if self.run.finished:
            raise StopIteration
        compute, item = self.run.compute, None
        self._number += 1
        compute.add_running(-1)
        ended, cpu = time.perf_counter(), time.thread_time()
        try:
            for meter, work in zip(compute.stages, self._works, strict=True):
                meter.add_running(+1)
                try:
                    item = work(item)
                finally:
                    meter.add_running(-1)
                started, ended, before, cpu = ended, time.perf_counter(), cpu, time.thread_time()
                meter.record(ended - started, *measure(item))
                meter.add_cpu(cpu - before)
                if _trace.active:
                    _trace.span(meter.name, started, ended, name_of(item) or f"item {self._number}")
        except BaseException as error:
            self.cancel()
            place = f"in the stage {meter.name!r}, on {describe(item, self._number)}"
            if isinstance(error, StopIteration) and meter is not compute.stages[0]:
                raise RuntimeError(f"StopIteration was raised {place}") from error
            error.add_note(place)
            raise
        finally:
            compute.add_running(+1)
        return item

    def cancel(self) -> None:
        self.run.finish()

    abandon = close = cancel

    def open_gate(self) -> None:
        """It has none."""
