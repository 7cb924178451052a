"""`headrace train --trainers N`: each trainer's ranks and share of the data, and their tournament."""

import argparse

import numpy as np

from headrace.stages import split, subset
from headrace.store import Ranks, world
from headrace.trainer import Model, Tournament

from .._reading import Reader

_TOURNAMENT_FRACTION = 0.1
_ROUND_STEPS = 100


def own_ranks(options: argparse.Namespace) -> Ranks:
    if options.trainers > 1:
        return world().split(options.trainers)
    if options.round_steps is not None:
        raise ValueError("--round-steps is for a tournament, so it would have no effect. Add --trainers N.")
    return world()


def own_parts(parts: dict[str, Reader], ranks: Ranks) -> dict[str, Reader]:
    """`parts`, with the training data dealt out, less what all trainers score models on."""
    if ranks.groups == 1:
        return parts
    count = len(parts["train"])
    held_out = int(_TOURNAMENT_FRACTION * count)
    if not held_out or count - held_out < ranks.groups:
        raise ValueError(
            f"{count:,} training samples are too few to share among {ranks.groups} trainers after a tenth is "
            "held out for their tournament. Use fewer --trainers, or more data."
        )
    pieces = split(parts["train"], tournament=_TOURNAMENT_FRACTION)
    share = subset(pieces["train"], indices=range(ranks.group, len(pieces["train"]), ranks.groups))
    return parts | {"train": share, "tournament": pieces["tournament"]}


def new_tournament(options: argparse.Namespace) -> Tournament | None:
    if options.trainers == 1:
        return None
    return Tournament(steps=options.round_steps or _ROUND_STEPS, mutate=_vary_rate)


def _vary_rate(model: Model, rng: np.random.Generator) -> None:
    assert model.optimizer is not None
    factor = float(rng.choice([0.8, 1.25]))
    for group in model.optimizer.param_groups:
        group["lr"] *= factor
