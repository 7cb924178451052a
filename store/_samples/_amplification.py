"""Counting the samples in the chunks that are decoded, and noticing when far fewer are used."""

import logging
from contextvars import ContextVar
from dataclasses import dataclass

from ...pipeline._internal import current_meter

_log = logging.getLogger("headrace.store")

_HIGH = 4
#: Reading this many samples in vain is not yet worth a warning.
_GRACE = 50_000


@dataclass
class Debt:
    """What was decoded for samples that wait for later steps. It counts as those are taken."""

    decoded: int = 0
    waiting: int = 0

    def settle(self, taken: int) -> int:
        share = self.decoded * taken // max(self.waiting, taken, 1)
        self.decoded, self.waiting = self.decoded - share, max(0, self.waiting - taken)
        return share


#: Set in a task that reads for later steps.
current_debt: ContextVar[Debt | None] = ContextVar("current_debt", default=None)


class Amplification:
    """Of one reader. What is read counts in the statistics of the stage that asked for it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._read = self._used = 0
        self._warned = False

    def add(self, *, read: int, used: int) -> None:
        if (debt := current_debt.get()) is not None:
            debt.decoded += read
            return
        if (meter := current_meter.get()) is not None:
            meter.decoded += read
        self._read += read
        self._used += used
        if not self._warned and self._read > max(_GRACE, _HIGH * self._used):
            self._warned = True
            _log.warning(
                "Read amplification is %.0f so far: chunks of %s with %s samples were decoded to use %s. "
                "Pass store=DataStore(), which reads each chunk once, or order=ByChunk().",
                self._read / self._used,
                self._name,
                f"{self._read:,}",
                f"{self._used:,}",
            )
