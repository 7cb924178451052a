"""The mean of every rank's values, summed in the background."""

from collections import deque
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...store import Ranks
from ...store._internal import Pending, group_of

#: Every finite double is a whole multiple of 2**-_SHIFT, and any sum of them fits in this many 32-bit words.
_SHIFT = 1126
_WORDS = 70
_MODULUS = 1 << 32 * _WORDS

#: MPI writes into a sum's array until it has finished, even if nobody is left to read it.
_under_way: deque[tuple[Pending, NDArray[Any]]] = deque()


class RankMean:
    """All ranks make one together, and each may read it alone.

    With `exact`, the values are added as integers, so neither their order nor their ranks change a bit.
    """

    def __init__(self, ranks: Ranks, values: torch.Tensor, global_size: int, *, exact: bool) -> None:
        self._global_size = global_size
        self._exact = exact
        self._own = values.detach().clone() if exact else values.detach().sum().reshape(1)
        self._own_size = len(values)
        self._sum: tuple[Pending, NDArray[Any]] | None = None
        if ranks.size > 1:  # one rank need not wait for its device until the value is read
            while _under_way and _under_way[0][0].test():
                _under_way.popleft()
            array = self._packed()
            self._sum = group_of(ranks).meetings.start_sum(array, "summing an Evaluation"), array
            _under_way.append(self._sum)

    def read(self) -> float:
        if self._sum is not None:
            self._sum[0].wait()
        size, *total = (self._packed() if self._sum is None else self._sum[1]).tolist()
        if size != self._global_size:
            raise ValueError(
                f"Evaluation was given global_size={self._global_size}, but the ranks had {int(size)} values "
                "in all, so its output and gradient were wrong. Pass batch.global_size, or leave it out."
            )
        if not size:
            return float("nan")
        return _exact_mean(total, size) if self._exact else float(total[0] / size)

    def _packed(self) -> NDArray[Any]:
        own = self._own.to("cpu", torch.float64).numpy()
        if self._exact:
            return np.array([self._own_size, *_as_words(own)], np.int64)
        return np.array([self._own_size, own[0]])


def _as_words(values: NDArray[np.float64]) -> list[int]:
    """How many values are +inf and -inf (NaN counts as both), then the words of the others' exact sum."""
    finite = np.isfinite(values)
    fractions, exponents = np.frexp(values[finite])
    digits = np.ldexp(fractions, 53).astype(np.int64).tolist()
    total = sum(each << shift for each, shift in zip(digits, (exponents + _SHIFT - 53).tolist(), strict=True))
    words = np.frombuffer((total % _MODULUS).to_bytes(4 * _WORDS, "little"), "<u4")
    return [int((values[~finite] != -np.inf).sum()), int((values[~finite] != np.inf).sum()), *words.tolist()]


def _exact_mean(summed: list[int], size: int) -> float:
    above, below, *words = summed
    if above or below:
        return float("nan" if above and below else "inf" if above else "-inf")
    total = sum(word << 32 * place for place, word in enumerate(words))
    signed = (total + _MODULUS // 2) % _MODULUS - _MODULUS // 2
    return float(Fraction(signed, size << _SHIFT))
