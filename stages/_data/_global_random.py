"""Seeding the global generators of `random`, NumPy and torch, which only a worker process may do."""

import random
from collections.abc import Sequence

import numpy as np
import torch

from ._columns import Indices
from ._random import Purpose, Words, derive_key, random_words

#: Who draws. A transform goes by its place in the list.
READER, STORE, WINDOW_ROWS, COLLATE = -1, -2, -3, -4


def keys_of(seed: int, epoch: int, who: int, counters: Indices) -> Words:
    """A key for each position or index."""
    return random_words(derive_key(Purpose.GLOBALS, seed, epoch, who), counters)


def seeds_of(keys: Words) -> list[list[int]]:
    """Three seeds for each key. All three generators are Mersenne Twisters, so one seed would tie them."""
    seeds: list[list[int]] = (random_words(keys[:, None], np.arange(1, 4)) >> np.uint64(32)).tolist()
    return seeds


def seed_globals(seeds: Sequence[int]) -> None:
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    # `torch.manual_seed` also visits every kind of accelerator, which takes far longer than many a sample.
    torch.default_generator.manual_seed(seeds[2])
