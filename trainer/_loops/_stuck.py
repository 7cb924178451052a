"""Taking batches in a way that lets a signal end the pass although a reader is stuck."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from ...stages._internal import Delivery, Form
from .._team._signals import Signals


def until_stuck(
    deliveries: Iterator[Delivery], signals: Signals, steps: int | None
) -> Iterator[tuple[Delivery, bool]]:
    """Each batch of an evaluation, and whether it is real.

    After giving up, the rest are empty. So this rank takes part in the others' sums until all have stopped.
    """
    for step in count():
        delivery, gave_up = signals.next_unless_stuck(deliveries)
        if gave_up:
            for missed in count(step) if steps is None else range(step, steps):
                yield Delivery(None, np.empty(0, np.int64), 0, missed, 0, Form.MAPPING, [], [], {}), False
        if delivery is None:
            return
        yield delivery, True
