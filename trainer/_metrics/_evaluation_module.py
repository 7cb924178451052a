"""`Evaluation`: a layer that turns one value per sample into their scaled mean over the global batch."""

import threading
from collections import deque
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.module_tracker import ModuleTracker

from ...pipeline._internal import whole_number
from ...stages._internal import doubles_on_host, widest_float
from ...store import Ranks, world
from ...store._internal import Pending, group_of
from .._checks import checked_scale
from ._values import widened

#: Every finite double is a whole multiple of 2**-_SHIFT, and any sum of them fits in this many 32-bit words.
_SHIFT = 1126
_WORDS = 70
_MODULUS = 1 << 32 * _WORDS

#: MPI writes into a sum's array until it has finished, even if nobody is left to read it.
_under_way: deque[tuple[Pending, NDArray[Any]]] = deque()


class _Local(threading.local):
    #: This rank's samples, while this thread's Evaluations keep to their own rank.
    size: int | None = None


_local = _Local()


class LocalMeans:
    """Within it, an `Evaluation` is the scaled mean of what it is given, and no other rank takes part."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __enter__(self) -> None:
        self._outer, _local.size = _local.size, self._size

    def __exit__(self, *_: object) -> None:
        _local.size = self._outer


class Evaluation(torch.nn.Module):
    """The scaled mean of one value per sample, over the samples of all ranks.

    In a loop of your own, every rank calls it for every batch, also with no samples. It returns this rank's
    part of the mean, so each sample's gradient is `scale / global_size`, to be summed over the ranks.

    In a trainer's step and in an exported model, it returns the scaled mean of the values it is given. The
    trainer weighs the ranks against each other, with the same result.

    Args:
        scale: Multiplies the output, and so the gradient.
        deterministic: Sums in the device's widest type, and makes `value` the same on any number of ranks.
        ranks: The ranks that share each batch in a loop of your own; by default all.
    """

    def __init__(
        self, scale: float = 1.0, *, deterministic: bool = False, ranks: Ranks | None = None
    ) -> None:
        super().__init__()
        self.scale = checked_scale("scale", scale)
        self.deterministic = deterministic
        # A copy of the module shares a function, whereas it could not copy the ranks.
        self._ranks = world if ranks is None else lambda: ranks
        self._mean: _RankMean | None = None
        self._divisor = 1

    def forward(self, values: torch.Tensor, global_size: int | None = None) -> torch.Tensor:
        """With `global_size`, which is `batch.global_size`, this call waits for no other rank."""
        if values.ndim == 0 or any(length != 1 for length in values.shape[1:]):
            raise ValueError(
                f"Evaluation was given shape {tuple(values.shape)}, so the mean is ambiguous. Give it one "
                "value per sample: use reduction='none', and sum or average over the other axes."
            )
        values = values.reshape(-1)
        values = values.to(widest_float(values.device)) if self.deterministic else widened(values)
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return values.mean() * self.scale
        if _local.size is not None:
            self._keep_local(values.shape[0])
        else:
            self._start_sum(values, global_size)
        return values.sum() / self._divisor * self.scale

    def value(self, *, scaled: bool = True) -> float:
        """The last batch's mean over all ranks. It waits for their sum; one rank may read alone."""
        if self._mean is None:
            raise RuntimeError(
                "This Evaluation has not summed a batch in a loop of your own, so it has no value. Under a "
                "Trainer, return its output from step and read context.metrics."
            )
        return self._mean.read() * (self.scale if scaled else 1.0)

    def extra_repr(self) -> str:
        return f"scale={self.scale}" + (", deterministic=True" if self.deterministic else "")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mean": None}  # type: ignore[no-untyped-call]

    def _keep_local(self, size: int) -> None:
        if size != _local.size:
            raise ValueError(
                f"Evaluation was given {size} values for a batch of {_local.size} samples, so ranks and "
                "batches would be weighed wrongly. Give it one per sample, or return Mean(total, weight)."
            )
        self._mean, self._divisor = None, size

    # Unlike torch.compiler.disable, it does not import the compiler until it is called.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _start_sum(self, values: torch.Tensor, global_size: int | None) -> None:
        if ModuleTracker().is_bw:  # activation checkpointing repeats a call that has been summed
            return
        ranks = self._ranks()
        if global_size is None:
            count = np.array([len(values)], np.int64)
            group_of(ranks).meetings.start_sum(count, "counting an Evaluation's samples").wait()
            global_size = int(count[0])
        global_size = whole_number("global_size", global_size, len(values))
        self._divisor = max(global_size, 1)
        self._mean = _RankMean(ranks, values, global_size, exact=self.deterministic)


class _RankMean:
    """The mean of every rank's values, summed in the background. All make it; each may read it alone.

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
        own = doubles_on_host(self._own).numpy()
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
