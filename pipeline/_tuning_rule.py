"""How many calls a stage should make at once: a pure function of what was measured.

By Little's law, calls under way = their rate x their latency. So a stage whose workers are all in use, and
whose results are waited for, is tried with more, as far as its cores go; the rate says whether that helped.
Where it did not, the rate times the best latency seen gives the knee. Workers that stay unused are dropped.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

#: The share of workers in use above which their number may be the limit.
_SATURATED = 0.7
#: The share of its cores above which a stage has no use for more workers.
_CORES_FULL = 0.8
#: More workers must bring this much, and fewer must keep this much.
_WORTH_MORE, _WORTH_FEWER = 1.08, 0.96
#: A change of rate that noise does not explain. A trial with a smaller one gets several windows.
_CLEAR, _WINDOWS = 1.3, 3
#: Up to here workers are cheap, so their number may quadruple in one step.
_FEW = 64
#: Seconds between searches, and seconds of slack before workers are dropped. Both double, to the longest.
_FIRST_REST, _FIRST_CALM, _LONGEST = 8.0, 1.5, 256.0


class Bounds(NamedTuple):
    most: int
    cores: int
    #: What to call the limit `most`, once it is reached.
    reason: str | None = None


class Window(NamedTuple):
    """The calls that ended in a span of time."""

    seconds: float = 0.0
    samples: int = 0
    #: The sums of their latencies, and of their CPU time.
    busy: float = 0.0
    cpu: float = 0.0
    #: Whether the next stage had to wait for a result.
    awaited: bool = False
    #: How many windows were added up to this one.
    parts: int = 1

    @property
    def in_use(self) -> float:
        return self.busy / self.seconds

    @property
    def cores(self) -> float:
        return self.cpu / self.seconds

    @property
    def speed(self) -> float:
        """Samples per second of one worker."""
        return self.samples / max(self.busy, 1e-9)

    def rate(self, workers: int) -> float:
        # Long calls that began before the window would otherwise count as more than all the workers.
        return self.speed * min(workers, self.in_use)

    def plus(self, other: "Window") -> "Window":
        return Window(
            self.seconds + other.seconds,
            self.samples + other.samples,
            self.busy + other.busy,
            self.cpu + other.cpu,
            self.awaited or other.awaited,
            self.parts + other.parts,
        )


_NOTHING = Window(parts=0)


class Trial(NamedTuple):
    """What a number of workers on trial is compared with, and goes back to if it fails."""

    workers: int
    rate: float
    window: Window


@dataclass(frozen=True)
class State:
    workers: int
    #: Why more workers would not help, if that is known.
    ceiling: str | None = None
    trial: Trial | None = None
    #: The trial's windows so far or, with no trial, those of the present slack.
    seen: Window = _NOTHING
    #: The best speed of one worker in this search, which is the speed without queueing.
    fastest: float = 0.0
    #: The rate at which the latest search ended, and how many windows in a row were far from it.
    settled: float = 0.0
    surprises: int = 0
    #: The seconds left until the next search, and the length of the rest after that one.
    resting: float = 0.0
    rest: float = _FIRST_REST
    calm: float = _FIRST_CALM
    #: Whether the latest change dropped unused workers.
    trimmed: bool = False


def decide(state: State, window: Window, bounds: Bounds) -> State:
    """The state after one more window, which was measured with `state.workers`."""
    if state.trial is not None:
        return _judge(replace(state, seen=state.seen.plus(window)), state.trial, bounds)
    if not _is_limit(state.workers, window):
        return _trim(replace(state, seen=state.seen.plus(window), surprises=0))
    state = replace(state, seen=_NOTHING)
    if state.resting > 0:
        surprising = not state.settled / _CLEAR < window.rate(state.workers) < state.settled * _CLEAR
        surprises = state.surprises + 1 if surprising else 0
        if surprises <= _WINDOWS:
            return replace(state, resting=state.resting - window.seconds, surprises=surprises)
    # Workers that were dropped and are missed again are kept longer next time.
    calm = min(2 * state.calm, _LONGEST) if state.trimmed else state.calm
    return _try_more(replace(state, fastest=window.speed, calm=calm, trimmed=False), window, bounds, 2)


def _is_limit(workers: int, window: Window) -> bool:
    return window.awaited and window.in_use >= _SATURATED * workers


def _trim(state: State) -> State:
    if state.seen.seconds < state.calm:
        return state
    # Twice the mean use leaves room for bursts, and keeps well clear of the level at which to grow.
    needed = max(1, math.ceil(2 * state.seen.in_use))
    if needed > 0.75 * state.workers:
        return replace(state, seen=_NOTHING)
    return State(needed, calm=state.calm, rest=state.rest, trimmed=True)


def _judge(state: State, trial: Trial, bounds: Bounds) -> State:
    seen = state.seen
    rate, more = seen.rate(state.workers), state.workers > trial.workers
    gain = rate / max(trial.rate, 1e-9)
    if seen.parts < _WINDOWS and not (gain > _CLEAR if more else gain < 1 / _CLEAR):
        return state
    state = replace(state, fastest=max(state.fastest, seen.speed))
    if not more:
        if gain < _WORTH_FEWER:
            return _settle(state, trial.workers, trial.rate)
        # The rate to keep stays that of the first step down, so that small losses cannot add up.
        return _try_fewer(replace(state, ceiling=state.ceiling or "no gain"), seen, trial.rate)
    if gain < _WORTH_MORE:
        if not _is_limit(state.workers, seen) and gain < _WORTH_FEWER:
            return _settle(state, trial.workers, trial.rate, rest=False)  # the demand has dropped meanwhile
        return _try_fewer(replace(state, workers=trial.workers, ceiling="no gain"), trial.window, trial.rate)
    if not _is_limit(state.workers, seen):
        return _settle(state, state.workers, rate, rest=False)
    in_proportion = gain > 0.85 * state.workers / trial.workers
    return _try_more(state, seen, bounds, max(2, min(4, _FEW / state.workers)) if in_proportion else 2)


def _try_more(state: State, window: Window, bounds: Bounds, factor: float) -> State:
    workers, rate = state.workers, window.rate(state.workers)
    # As many as the cores carry, if each takes the CPU time that one takes now.
    carried = bounds.cores * window.busy / max(window.cpu, 1e-9)
    target = min(round(factor * workers), bounds.most, round(min(carried, bounds.most)))
    if target < 1.2 * workers or window.cores > _CORES_FULL * bounds.cores:
        at_most = bounds.most < 1.2 * workers and window.cores <= _CORES_FULL * bounds.cores
        return _try_fewer(replace(state, ceiling=bounds.reason if at_most else "cores"), window, rate)
    return replace(state, workers=target, ceiling=None, trial=Trial(workers, rate, window), seen=_NOTHING)


def _try_fewer(state: State, window: Window, rate: float) -> State:
    workers = state.workers
    knee = math.ceil(1.25 * rate / max(state.fastest, 1e-9))
    # Each core in use needs a worker, so fewer are not worth trying.
    target = max(knee if knee <= 0.75 * workers else workers // 2, math.ceil(0.8 * window.cores), 1)
    if target >= workers:
        return _settle(state, workers, rate)
    return replace(state, workers=target, trial=Trial(workers, rate, window), seen=_NOTHING)


def _settle(state: State, workers: int, rate: float, *, rest: bool = True) -> State:
    if not rest:
        return State(workers, calm=state.calm, rest=state.rest)
    longer = min(2 * state.rest, _LONGEST)
    return State(workers, state.ceiling, settled=rate, resting=state.rest, rest=longer, calm=state.calm)
