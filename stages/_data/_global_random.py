"""Keys for the generators that the user's code draws from."""

from collections.abc import Callable

from ._columns import Indices
from ._random import Purpose, Words, derive_key, random_words

#: Seeds all those generators from the first of some keys.
Seeder = Callable[[Words], None]

#: Who draws. A transform goes by its place in the list.
READER, STORE, WINDOW_ROWS, COLLATE = -1, -2, -3, -4


def keys_of(seed: int, epoch: int, who: int, counters: Indices) -> Words:
    """A key for each position or index."""
    return random_words(derive_key(Purpose.GLOBALS, seed, epoch, who), counters)
