"""Latencies counted in fixed buckets, so that they take constant memory and two counts can be subtracted."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

_SHORTEST = 1e-6
_PER_DOUBLING = 8
#: From a microsecond to over an hour. A bucket's middle is within 5% of all that it counts.
BUCKETS = 32 * _PER_DOUBLING
_ENDS = [_SHORTEST * 2 ** (number / _PER_DOUBLING) for number in range(1, BUCKETS)]


def bucket_of(seconds: float) -> int:
    return bisect_left(_ENDS, seconds)


def percentile(counts: Sequence[int], share: float) -> float | None:
    """The seconds within which that share of the items finished, or None if there were none."""
    if not (total := sum(counts)):
        return None
    bucket = bisect_left(list(accumulate(counts)), share * total)
    return _SHORTEST * math.pow(2, (bucket + 0.5) / _PER_DOUBLING)
