"""A trainer's stages, ranks and metrics over time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

from headrace.pipeline import Interval

from ._folder import Trainer
from ._records import UNNAMED

_T = TypeVar("_T")

#: A y of None is a gap: the value was not finite.
Point = tuple[float, float | None]
#: The name of the curve of training's means over each interval, which shows what happens within an epoch.
RECENT = "train, by interval"


@dataclass(frozen=True)
class Stretch:
    """Some time of one model and mode. A *round* is one interval: a line for each rank that the log kept."""

    rounds: list[list[Interval]]

    @cached_property
    def seconds(self) -> float:
        return sum(map(_length, self.rounds))

    @cached_property
    def total(self) -> Interval:
        return Interval.total([line for lines in self.rounds for line in lines])

    @cached_property
    def ranks(self) -> dict[int, Interval]:
        """Each rank's total."""
        own = defaultdict(list)
        for lines in self.rounds:
            for line in lines:
                own[line.rank].append(line)
        return {rank: Interval.total(own[rank]) for rank in sorted(own)}

    def since(self, time: float) -> "Stretch":
        """The rounds from then on, or all if there are none."""
        return Stretch([lines for lines in self.rounds if lines[-1].time >= time] or self.rounds)

    def last(self, seconds: float) -> "Stretch":
        """The fewest latest rounds that cover so many seconds."""
        covered, count = 0.0, 0
        while count < len(self.rounds) and covered < seconds:
            count += 1
            covered += _length(self.rounds[-count])
        return Stretch(self.rounds[-count:])

    def periods(self, most: int) -> list["Stretch"]:
        """At most so many consecutive parts that last about equally long."""
        parts, start = defaultdict(list), 0.0
        for lines in self.rounds:
            middle = start + _length(lines) / 2
            parts[min(most - 1, int(middle / (self.seconds or 1.0) * most))].append(lines)
            start += _length(lines)
        return [Stretch(rounds) for rounds in parts.values()]

    def telling(self) -> tuple["Stretch", str]:
        """The lines that best show the stages, and whose they are: a mean hides what ails a straggler."""
        rank = self.total.straggler
        if own := [[line] for lines in self.rounds for line in lines if line.rank == rank]:
            return Stretch(own), f", rank {rank}"
        return self, ", mean per rank" * any(len(lines) > 1 for lines in self.rounds)

    def slowest(self, among: Iterable[int], count: int) -> list[int]:
        """All those ranks in order if they fit; else the straggler, then those that wait least for others."""

        def slack(rank: int) -> tuple[bool, float, float]:
            waits = self.ranks[rank].waits
            for_ranks = 1.0 if waits["ranks"] is None else waits["ranks"]
            return rank != self.total.straggler, for_ranks, -(waits["data"] or 0.0)

        ranks = list(among)
        return ranks if len(ranks) <= count else sorted(ranks, key=slack)[:count]


def _length(lines: list[Interval]) -> float:
    return max(line.seconds for line in lines)


def activities(trainer: Trainer) -> dict[tuple[str, str], Stretch]:
    """By model and mode, the latest first. Of training and the mode that limits it, if there is any."""
    found: dict[tuple[str, str], list[dict[int, Interval]]] = {}
    for line in trainer.intervals:
        rounds = found[line.model, line.mode] = found.pop((line.model, line.mode), [])
        if not rounds or line.rank in rounds[-1]:
            rounds.append({})
        rounds[-1][line.rank] = line
    limiting = trainer.status and trainer.status.verdict["during"]
    keys = [key for key in found if key[1] == "train"] or list(found)
    keys += [key for key in found if key[1] == limiting and key not in keys]
    return {key: Stretch([list(lines.values()) for lines in found[key]]) for key in reversed(keys)}


def curves(trainer: Trainer) -> dict[tuple[str, str], dict[str, list[Point]]]:
    """By model and metric, and then by mode. The current model and its loss come first."""
    found: defaultdict[tuple[str, str], defaultdict[str, list[Point]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for line in trainer.results:
        for name, value in line.values.items():
            found[line.model, name][line.mode].append((line.step, value))
    for (model, mode), stretch in activities(trainer).items():
        # Values are over all ranks already, so any line that has them will do.
        for interval in (max(lines, key=lambda line: len(line.values)) for lines in stretch.rounds):
            if mode == "train" and (step := interval.step) is not None:
                for name, value in interval.values.items():
                    points = found[model, name][RECENT]
                    # A resumed job takes again the steps since its checkpoint.
                    while points and points[-1][0] >= step:
                        points.pop()
                    points.append((step, value))
    current = trainer.status and trainer.status.model
    order = sorted(found, key=lambda key: (key[0] != current, key[0], key[1] != "loss"))
    return {key: dict(found[key]) for key in order}


def title(model: str, name: str) -> str:
    return name if model == UNNAMED else f"{model}: {name}"


def runs_of(items: Sequence[_T], most: int) -> list[Sequence[_T]]:
    """The items in at most so many consecutive runs of about equal length."""
    count = min(most, len(items))
    edges = [len(items) * i // count for i in range(count + 1)] if items else []
    return [items[start:stop] for start, stop in pairwise(edges)]


def thinned(points: list[Point], most: int) -> list[Point]:
    """At most so many of the points, keeping the ends, the spikes and the gaps."""
    if len(points) <= most:
        return points
    kept = {0, len(points) - 1}
    for run in runs_of(range(len(points)), (most - 2) // 3):
        known = [(y, i) for i in run if (y := points[i][1]) is not None]
        kept.update([min(known)[1], max(known)[1]] if known else [])
        kept.update([i for i in run if points[i][1] is None][:1])
    return [points[i] for i in sorted(kept)]
