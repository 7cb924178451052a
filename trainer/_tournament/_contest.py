"""A tournament's rules and how far it has come, who meets whom, and which scores are better."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._model._model import Model

Scores = dict[str, float]
Mutation = Callable[[Model, np.random.Generator], object]


@dataclass
class Contest:
    """The inside of a `Tournament`."""

    steps: int
    metrics: dict[str, str]
    mutation: Mutation | None
    #: How many rounds the job has played.
    rounds: int = 0
    #: The step of each model's latest round.
    played: dict[str, int] = field(default_factory=dict)
    #: The call of `train` that is under way, and the one that a callback has stopped.
    call: str | None = None
    stopped_in: str | None = None


def draw_partners(players: Sequence[int], seed: int, round_number: int) -> dict[int, int]:
    """Each trainer's partner. Of an odd number, one has none.

    A round robin in a seeded order: independent draws can keep the same pairs together for many rounds.
    """
    seats = len(players) + len(players) % 2
    cycle, turn = divmod(round_number - 1, seats - 1)
    fixed, *moving = np.random.default_rng([seed, cycle]).permutation(seats).tolist()
    order = [fixed, *moving[turn:], *moving[:turn]]
    facing = ((order[place], order[-1 - place]) for place in range(seats // 2))
    pairs = [(players[one], players[other]) for one, other in facing if max(one, other) < len(players)]
    return dict(pairs) | {other: one for one, other in pairs}


def costs(scores: Scores, metrics: Mapping[str, str]) -> list[float]:
    """The scores, such that lower is better and what is not finite is worst."""
    signed = (scores[name] if better == "min" else -scores[name] for name, better in metrics.items())
    return [value if math.isfinite(value) else math.inf for value in signed]


def beats(challenger: Scores, holder: Scores, metrics: Mapping[str, str]) -> bool:
    pairs = zip(costs(challenger, metrics), costs(holder, metrics), strict=True)
    return all(new < old for new, old in pairs)
