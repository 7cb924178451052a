"""The shuffled order, which saved states depend on."""

import itertools
import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import Loader
from headrace.stages._data._random import derive_key, random_words
from headrace.stages._orders._order import shuffled
from support import warm
from support.loading import ByBatch

# These values are part of the stored format. A change to them breaks every saved run.
PINNED = [
    (10, 0, 0, [7, 2, 8, 4, 5, 9]),
    (10, 0, 1, [7, 3, 4, 2, 8, 1]),
    (4_096, 1, 0, [3688, 3367, 3481, 3199, 2550, 1954]),
    (4_097, 1, 0, [1108, 1487, 3541, 3207, 3402, 3358]),
    (60_000, 7, 3, [13873, 41048, 30904, 8497, 14596, 56546]),
    (3_000_000_000, 0, 0, [2758980243, 295849233, 1175238803, 2695823526, 1984016460, 645084100]),
]


@pytest.mark.parametrize(("size", "seed", "epoch", "first"), PINNED)
def test_the_order_is_pinned(size, seed, epoch, first):
    loader = Loader(ByBatch(size), 6, seed=seed)
    loader.set_epoch(epoch)
    assert loader.peek().indices.tolist() == first


def test_the_mixing_function_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert random_words(0, np.arange(1, 4)).tolist() == published
    assert derive_key(0) == published[0]


@given(
    size=st.integers(1, 20) | st.integers(4090, 30000), seed=st.integers(0, 2**70), epoch=st.integers(0, 99)
)
def test_an_epoch_has_each_sample_once(size, seed, epoch):
    order = shuffled(size, seed).at(epoch, np.arange(size))
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(shuffled(size, seed).at(epoch, np.arange(1, size, 3)), order[1::3])


def assert_uniform(counts):
    """A two-sided chi-squared test, at about four standard deviations."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - freedom) < 4 * math.sqrt(2 * freedom)


def test_all_small_permutations_are_equally_likely():
    counts = Counter(tuple(shuffled(5, 0).at(epoch, np.arange(5))) for epoch in range(6000))
    assert_uniform([counts[order] for order in itertools.permutations(range(5))])


@pytest.mark.parametrize("size", [4100, 60_000, 3_000_000_000])
def test_a_position_is_uniform_over_epochs_and_seeds(size):
    draws = np.array([shuffled(size, key % 50).at(key // 50, np.arange(2)) for key in range(2000)])
    tenths = draws * 10 // size
    assert_uniform(np.bincount(tenths[:, 0] * 10 + tenths[:, 1], minlength=100))


@pytest.mark.parametrize("lag", [1, 2, 999, 1000])
def test_neighbours_in_an_epoch_are_unrelated(lag):
    order = shuffled(10**6, 0).at(0, np.arange(50_000))
    assert_uniform(np.bincount(order[:-lag] // 50_000 * 20 + order[lag:] // 50_000, minlength=400))
    assert_uniform(np.bincount((order[lag:] - order[:-lag]) % 1000, minlength=1000))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_three_billion_samples_take_little_memory():
    program = """
import resource
from headrace.stages import Loader, split, synthetic
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
batch = next(iter(Loader(split(synthetic(3_000_000_000, (4,)), validation=0.1)["train"], 256)))
print(batch.indices.max(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    highest, kilobytes = map(int, subprocess.check_output([*warm.python(), "-c", program]).split())
    assert highest > 2**31
    assert kilobytes < 100_000
