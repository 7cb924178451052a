"""Samples that a loop drew and did not hand out, of a stream that has no state and can be iterated anew.

If it starts over they will come again, and if it goes on they must be kept. Its next samples tell which.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._schedule import Position
from ._habits import Habits
from ._prints import Prints, are_same


@dataclass
class Beginning:
    """How a pass began."""

    at: Position
    #: Tells whether drawing has used something up since.
    uses_up: Callable[[], bool]
    prints: Prints = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to another stream's objects."""
        return vars(self) | {"uses_up": partial(bool, self.uses_up())}


def goes_on(source: object, before: Beginning, now: Prints) -> bool:
    """`now` is what a new pass gives with the same seeds. Where that differs, only one cause may show."""
    if not (now and before.prints):  # it has run dry, or the loop was left before its first block was full
        return before.uses_up() or not now
    if are_same([before.prints, now]):
        return False
    if (uses_up := before.uses_up()) != Habits(source).shuffles:
        return uses_up
    raise ValueError(
        f"a loop was left while samples of {type(source).__name__} had been drawn and not handed out, and "
        "now it begins with others. If it starts over, keeping those would repeat them: give it a method "
        "set_epoch(epoch), which need do nothing. If it goes on, dropping them would lose them: pass "
        "iter(stream), or give it state_dict and load_state_dict."
    )
