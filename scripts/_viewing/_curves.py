"""Each metric over the steps."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from ._folder import Trainer
from ._load import activities, mean
from ._records import UNNAMED

_T = TypeVar("_T")

#: A y of None is a gap: the value was not finite.
Point = tuple[float, float | None]
#: The name of the curve of training's means over each interval, which shows what happens within an epoch.
RECENT = "train, by interval"


def curves(trainer: Trainer) -> dict[tuple[str, str], dict[str, list[Point]]]:
    """By model and metric, and then by mode. The current model and its loss come first."""
    found: defaultdict[tuple[str, str], defaultdict[str, list[Point]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for line in trainer.results:
        for name, value in line.values.items():
            found[line.model, name][line.mode].append((line.step, value))
    for (model, mode), rounds in activities(trainer).items():
        for lines in rounds:
            if mode == "train" and (step := lines[0].step) is not None:
                for name, value in mean((line.values, 1.0) for line in lines).items():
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
