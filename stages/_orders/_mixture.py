"""`Mixture`: the parts of a `concat` in set shares, which may change in stages."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import ConcatDataset

from ...pipeline._internal import whole_number
from ...store._internal import grouped
from .._data._columns import Indices
from .._data._permutation import Permutation
from .._data._random import Purpose, derive_key
from .._data._reader import name_of
from .._views._joins import Concat
from ._interleaving import LONGEST_EPOCH, Interleaving
from ._order import At, Order, Policy, fingerprint, one_number_each
from ._timeline import Leg, Stages, Timeline


class Mixture(Policy):
    """An order that interleaves the parts of a `concat`, each in its share of the samples.

    A part gives all its rows, shuffled, before any comes again. It goes on from one epoch into the next.

    Args:
        weights: One number for each part, none negative and not all zero. Or `{first step: weights}`, where
            steps count the loader's batches over all epochs, from 0.
        samples: The samples in an epoch; by default as many as the parts have together.
    """

    def __init__(self, weights: ArrayLike | Mapping[int, ArrayLike], *, samples: int | None = None) -> None:
        given = weights.items() if isinstance(weights, Mapping) else [(0, weights)]
        self._stages = tuple(
            sorted((whole_number("a stage's first step", k, 0), _shares(x)) for k, x in given)
        )
        if not self._stages or self._stages[0][0]:
            raise ValueError("the mixture has no weights for its first steps; give some under the key 0")
        self._samples = None if samples is None else whole_number("samples", samples, 1)

    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order:
        lengths = _lengths_of_parts(reader)
        size = self._samples or len(reader)
        if size > LONGEST_EPOCH:
            raise ValueError(f"an epoch of {size:,} samples is too long to count; pass samples= up to 2**53")
        notes = [_described(step, shares, lengths, size) for step, shares in self._stages]

        def along(timeline: Timeline) -> At:
            return _mixed(timeline, lengths, seed)

        name = (
            f"{size} samples mixed from {len(lengths)} parts of the lengths {fingerprint(np.array(lengths))}"
        )
        at = along(Timeline(size, False, (Leg(0, 0, batch_size),), self._stages))
        return Order(size, name, at, along, self._stages, "\n".join(notes))


def _mixed(timeline: Timeline, lengths: list[int], seed: int) -> At:
    """Each stage is cut from an endless interleaving, so none depends on when the next will begin.

    An epoch goes on from the last sample of the one before, so `drop_last` costs no part any rows.
    """
    firsts, size = np.cumsum([0, *lengths]), timeline.size
    starts = [timeline.samples_before(*timeline.place(step)) for step, _ in timeline.stages]
    stages = [Interleaving(x, size, derive_key(Purpose.MIXTURE, seed)) for _, x in timeline.stages]

    @cache
    def surplus(stage: int) -> Indices:
        """What the interleaving before has given when that stage begins, less what its own has by then."""
        return stages[stage - 1].counts(starts[stage]) - stages[stage].counts(starts[stage])

    def at(epoch: int, positions: Indices) -> Indices:
        parts, draws = np.empty_like(positions), np.empty_like(positions)
        times = timeline.samples_before(epoch, 0) + positions
        begun = starts[: bisect_right(starts, int(times.max(initial=0)))]
        for stage, rows in grouped(np.searchsorted(begun, times, side="right") - 1):
            parts[rows], draws[rows] = stages[stage].at(times[rows])
            draws[rows] += sum(map(surplus, range(1, stage + 1)), np.zeros_like(firsts[1:]))[parts[rows]]
        indices: Indices = firsts[parts]
        for part, rows in grouped(parts):
            passes, within = np.divmod(draws[rows], lengths[part])
            for number, some in grouped(passes):
                shuffle = Permutation(lengths[part], derive_key(Purpose.MIXTURE, seed, part, number))
                indices[rows[some]] += shuffle(within[some])
        return indices

    return at


def resumed_stages(saved: Stages, own: Stages, done: int) -> Stages:
    """The saved stages for the steps that are done, with their last bits, and the loader's own from there."""
    for step in sorted({first for first, _ in saved + own if first < done}):
        then, now = _shares_at(saved, step), _shares_at(own, step)
        if len(then) != len(now) or not np.allclose(then, now, rtol=1e-9, atol=0):
            past = ", ".join(f"{first}: {list(shares)}" for first, shares in saved if first < done)
            raise ValueError(
                f"the state is from another loader: the mixture's shares at step {step} were {list(then)} "
                f"and are now {list(now)}; to change them from here on, pass Mixture({{{past}, {done}: "
                "[...]}). Resuming would repeat some samples and miss others."
            )
    return tuple([x for x in saved if x[0] < done] + [x for x in own if x[0] >= done])


def _shares_at(stages: Stages, step: int) -> tuple[float, ...]:
    return max(stage for stage in stages if stage[0] <= step)[1]


def _shares(weights: ArrayLike) -> tuple[float, ...]:
    values = one_number_each("weights", weights, "part")
    if not values.any():
        raise ValueError("the weights are all zero, so no part could give a sample; give some a weight")
    # Scaled first, exactly, so that the sum cannot overflow.
    values = np.ldexp(values, -math.frexp(values.max())[1])
    return tuple((values / math.fsum(values)).tolist())


def _lengths_of_parts(reader: Any) -> list[int]:
    if isinstance(reader, Concat | ConcatDataset):
        return list(map(len, reader.parts if isinstance(reader, Concat) else reader.datasets))  # type: ignore[arg-type]
    raise TypeError(
        f"Mixture needs to know the parts, and {name_of(reader)} has none. Give the loader concat(first, "
        "second, ...) itself, and split or transform each part before that."
    )


def _described(step: int, shares: tuple[float, ...], lengths: list[int], size: int) -> str:
    """A stage in words, unless it does not fit the parts."""
    if len(shares) != len(lengths):
        raise ValueError(
            f"the mixture has {len(shares)} weights from step {step}, for {len(lengths)} parts. Give one for "
            "each reader that was passed to concat."
        )
    lines = [f"The mixture from step {step:,}, in epochs of {size:,} samples:"]
    for part, (share, length) in enumerate(zip(shares, lengths, strict=True)):
        if share and not length:
            raise ValueError(
                f"part {part} of the mixture has no samples; give it the weight 0, or leave it out"
            )
        passes = f"{share * size / (length or 1):.3g}"
        lines.append(
            f"  part {part}: {100 * share:.4g}%, or {passes} passes an epoch over its {length:,} rows"
        )
    return "\n".join(lines)
