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
#: The shares of its time at work above which a loop has no room for more coroutines, and below which it has.
_LOOP_FULL, _LOOP_FREE = 0.92, 0.75
#: More workers must bring this much, and fewer must keep this much.
_WORTH_MORE, _WORTH_FEWER = 1.08, 0.96
#: A change of rate that noise does not explain. A trial with a smaller one gets several windows.
_CLEAR, _WINDOWS = 1.3, 3
#: Calls that take less CPU time than this share of their latency are nearly all waiting.
_WAITING = 0.05
#: Up to here workers are cheap, so their number may quadruple in one step.
_FEW = 64
#: Seconds between searches, and seconds of slack before workers are dropped. Both double, to the longest.
_FIRST_REST, _FIRST_CALM, _LONGEST = 2.0, 1.5, 256.0


class Bounds(NamedTuple):
    most: int
    cores: int
    #: What to call the limit `most`, once it is reached.
    reason: str = "most"
    #: Whether to stop at one worker for each core, unless the calls prove to be nearly all waiting.
    computes: bool = False
    #: Whether the calls are coroutines. Their CPU time is then the time that the loop was at work.
    on_loop: bool = False


class Window(NamedTuple):
    """The calls that ended in a span of time."""

    seconds: float = 0.0
    samples: int = 0
    #: The sums of their latencies, and of their CPU time.
    busy: float = 0.0
    cpu: float = 0.0
    #: Whether the next stage had to wait for a result.
    awaited: bool = False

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


class Trial(NamedTuple):
    """What a number of workers on trial is compared with, and goes back to if it fails."""

    workers: int
    rate: float
    window: Window


@dataclass(frozen=True)
class State:
    workers: int
    #: Why it has no more workers, if that is known. It holds until a trial shows otherwise.
    ceiling: str | None = None
    trial: Trial | None = None
    #: The trial's windows so far or, with no trial, those of the present slack.
    seen: tuple[Window, ...] = ()
    #: The best speed of one worker in this search, which is the speed without queueing.
    fastest: float = 0.0
    #: Whether this search has gained from more workers, so that fewer need no trial.
    climbed: bool = False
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
    if bounds.on_loop and _is_limit(state.workers, window):
        was_full = state.ceiling == "cores" and state.trial is None
        if window.cores > (_LOOP_FREE if was_full else _LOOP_FULL):
            return _keep_the_loop_full(state, window)
        if was_full and state.surprises < _WINDOWS:
            return replace(state, surprises=state.surprises + 1)
    if state.trial is not None:
        return _judge(replace(state, seen=(*state.seen, window)), state.trial, bounds)
    if not _is_limit(state.workers, window):
        return _trim(replace(state, seen=(*state.seen, window), surprises=0))
    state = replace(state, seen=())
    if state.settled:
        surprising = not state.settled / _CLEAR < window.rate(state.workers) < state.settled * _CLEAR
        surprises = state.surprises + 1 if surprising else 0
        # One odd window starts no search even when that is due: any trial would look good beside a stall.
        if surprises <= _WINDOWS and (surprising or state.resting > 0):
            return replace(state, resting=state.resting - window.seconds, surprises=surprises)
    # Workers that were dropped and are missed again are kept longer next time.
    calm = min(2 * state.calm, _LONGEST) if state.trimmed else state.calm
    return _try_more(replace(state, fastest=window.speed, calm=calm, trimmed=False), window, bounds, 2)


def fills_loop(window: Window, bounds: Bounds) -> bool:
    """Whether the calls are coroutines whose loop has little time to spare."""
    return bounds.on_loop and window.cores > _LOOP_FREE


def _is_limit(workers: int, window: Window) -> bool:
    return window.awaited and window.in_use >= _SATURATED * workers


def _keep_the_loop_full(state: State, window: Window) -> State:
    """Spare tasks only queue for the loop, so it takes no trial to keep some, and to drop a great excess."""
    needed = window.rate(state.workers) / max(state.fastest, window.speed, 1e-9)
    workers = math.ceil(2 * needed) if state.workers > 4 * needed else state.workers
    return State(max(1, workers), "cores", fastest=state.fastest, calm=state.calm)


def _trim(state: State) -> State:
    if (seconds := sum(window.seconds for window in state.seen)) < state.calm:
        return state
    # Twice the mean use leaves room for bursts, and keeps well clear of the level at which to grow.
    needed = max(1, math.ceil(2 * sum(window.busy for window in state.seen) / seconds))
    if needed > 0.75 * state.workers:
        return replace(state, seen=())
    # A stage that was far ahead rests for a while, which makes it look less needed than it is.
    return State(max(needed, state.workers // 4), calm=state.calm, rest=state.rest, trimmed=True)


def _judge(state: State, trial: Trial, bounds: Bounds) -> State:
    seen, more, before = state.seen[-1], state.workers > trial.workers, max(trial.rate, 1e-9)
    latest = seen.rate(state.workers) / before
    if not (latest > _CLEAR if more else latest < 1 / _CLEAR):
        if len(state.seen) < _WINDOWS:
            return state
        # The median, so that one stall decides nothing.
        seen = sorted(state.seen, key=lambda window: window.rate(state.workers))[_WINDOWS // 2]
    rate = seen.rate(state.workers)
    gain, best = rate / before, max(rate, before)
    state = replace(state, fastest=max(state.fastest, seen.speed))
    if not more:
        if gain < _WORTH_FEWER:
            return _settle(state, trial.workers, trial.rate)
        # The rate to keep is the best so far, so that small losses cannot add up.
        ceiling = "cores" if seen.cores > _CORES_FULL * bounds.cores else "no gain"
        return _try_fewer(replace(state, ceiling=ceiling), seen, best)
    if gain < _WORTH_MORE:
        if not seen.awaited:  # the demand has dropped meanwhile, so the trial showed nothing
            return _settle(state, trial.workers, trial.rate)
        return _try_fewer(replace(state, workers=trial.workers, ceiling="no gain"), trial.window, best)
    if not _is_limit(state.workers, seen):
        return _settle(state, state.workers, rate, rest=False)
    in_proportion = gain > 0.85 * state.workers / trial.workers
    factor = max(2, min(4, _FEW / state.workers)) if in_proportion else 2
    return _try_more(replace(state, climbed=True, ceiling=None), seen, bounds, factor)


def _try_more(state: State, window: Window, bounds: Bounds, factor: float) -> State:
    workers, rate = state.workers, window.rate(state.workers)
    # As many as the cores carry, if each takes the CPU time that one takes now.
    carried = bounds.cores * window.busy / max(window.cpu, 1e-9)
    if bounds.computes and window.cpu > _WAITING * window.busy:
        carried = min(carried, bounds.cores)
    target = min(round(factor * workers), bounds.most, round(min(carried, bounds.most)))
    if target < 1.2 * workers or window.cores > _CORES_FULL * bounds.cores:
        at_most = bounds.most < 1.2 * workers and window.cores <= _CORES_FULL * bounds.cores
        return _try_fewer(replace(state, ceiling=bounds.reason if at_most else "cores"), window, rate)
    return replace(state, workers=target, trial=Trial(workers, rate, window), seen=())


def _try_fewer(state: State, window: Window, rate: float) -> State:
    workers = state.workers
    knee = math.ceil(1.25 * rate / max(state.fastest, 1e-9))
    if knee > 0.75 * workers:
        knee = workers if state.climbed else workers // 2
    # Each core in use needs a worker, so fewer are not worth trying.
    target = max(knee, math.ceil(0.8 * window.cores), 1)
    if target >= workers:
        return _settle(state, workers, rate)
    return replace(state, workers=target, trial=Trial(workers, rate, window), seen=())


def _settle(state: State, workers: int, rate: float, *, rest: bool = True) -> State:
    if not rest:
        return State(workers, calm=state.calm, rest=state.rest)
    longer = min(2 * state.rest, _LONGEST)
    return State(workers, state.ceiling, settled=rate, resting=state.rest, rest=longer, calm=state.calm)
