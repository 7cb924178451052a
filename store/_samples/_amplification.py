"""Noticing that far more samples are read than used."""

import logging

from ...pipeline._internal import current_meter

_log = logging.getLogger("headrace.store")

_HIGH = 4


class Amplification:
    """Warns once when, after `grace` samples have been read, several are read for each that is used.

    With `metered`, what is read also counts in the statistics of the stage that asked for it.
    """

    def __init__(self, name: str, grace: int, remedy: str, *, metered: bool = True) -> None:
        self._metered = metered
        self._name = name
        self._grace = grace
        self._remedy = remedy
        self._read = self._used = 0
        self._warned = False

    def add(self, *, read: int = 0, used: int = 0) -> None:
        if self._metered and (meter := current_meter.get()) is not None:
            meter.decoded += read
        self._read += read
        self._used += used
        if not self._warned and self._read > max(self._grace, _HIGH * self._used) and self._used:
            self._warned = True
            _log.warning(
                "Read amplification is %.0f: %s is read in whole chunks, of which little is used. %s",
                self._read / self._used,
                self._name,
                self._remedy,
            )
