"""Timing loaders of one process in short alternating turns.

Stopping a process between its turns, as `_process` does, would show its tuning and its verdict a stall in
each turn. Here a turn is a loop of its own, and a loader whose loop was left does nothing.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.stages import Loader

Step = Callable[[Any], object]


def run(loader: Loader, step: Step, seconds: float) -> list[float]:
    """The seconds from the first batch to the end of each step, in a new loop."""
    ends: list[float] = []
    while not ends or ends[-1] - ends[0] < seconds:
        for batch in loader:
            step(batch)
            ends.append(time.perf_counter())
            if ends[-1] - ends[0] >= seconds:
                break
    return [end - ends[0] for end in ends]


def speed(loader: Loader, step: Step, seconds: float) -> float:
    """The batches per second in a turn's second half. In the first, threads start and queues fill."""
    ends = run(loader, step, seconds)
    ends = ends[max(0, int(np.searchsorted(ends, seconds / 2)) - 1) :]
    # Batches arrive in groups, so a count would depend on where the turn ends, and a slope does not.
    moments = np.linspace(ends[0], ends[-1], 200)
    return float(np.polyfit(moments, np.searchsorted(ends, moments), 1)[0])


def take_turns(loaders: Sequence[Loader], step: Step, rounds: int, seconds: float) -> list[list[float]]:
    """Each loader's speed in each round."""
    speeds: list[list[float]] = [[] for _ in loaders]
    for number in range(rounds):
        for loader, own in list(zip(loaders, speeds, strict=True))[:: -1 if number % 2 else 1]:
            own.append(speed(loader, step, seconds))
    return speeds


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, str]:
    """The median of the rounds' ratios, in which the machine's drift cancels, and their middle half."""
    low, middle, high = np.percentile(np.divide(ours, theirs), [25, 50, 75])
    return float(middle), f"{low:.2f} to {high:.2f}"
