"""Recording what the stages did and when, while a trace is being taken."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._trace_file import COMPUTE, Span, write_trace

logger = logging.getLogger("headrace.pipeline")

#: A trace ends after this many spans, which make a file of about 20 MB.
MOST_SPANS = 200_000
_LONGEST_LABEL = 60

#: Whether a trace is being taken. Read it as `_trace.active`, and call `span` and `turn` only if it is true.
active = False

_lock = threading.RLock()
_recordings: list["Recording"] = []
#: What each thread that consumes results is doing, and since when.
_turns: dict[int, tuple[str, float]] = {}


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record this process's pipelines and loaders, and on leaving write a file that Perfetto opens.

    The file has a lane for each stage, and one for the loop that takes the results. It is also written after
    an error. Only the first 200,000 spans are kept.
    """
    target, recording = Path(path).expanduser().absolute(), Recording(MOST_SPANS)
    if target.is_dir() or not os.access(target.parent, os.W_OK | os.X_OK):
        raise ValueError(f"The trace could not be written to {target}. Name a file in a writable folder.")
    try:
        with recording.running():
            yield
    finally:
        write_trace(target, {"headrace": recording.spans})
        if recording.full:
            logger.warning("%s ends early: a trace holds only the first %d spans.", target, MOST_SPANS)


def span(lane: str, started: float, ended: float, label: str) -> None:
    """Record work that has just ended. The times may be by any clock that counts seconds."""
    now = time.perf_counter()
    _record((lane, now - (ended - started), now, label[:_LONGEST_LABEL]))


def turn(label: str | None) -> str | None:
    """Say what this thread, which consumes results, does from now on. Returns what it did before."""
    now, thread = time.perf_counter(), threading.get_ident()
    before, since = _turns.pop(thread, (None, now))
    if label is not None:
        _turns[thread] = label, now
    if before is not None:
        _record((COMPUTE, since, now, before))
    return before


class Recording:
    """The first spans, up to a limit, of the times that it is running. Once full, it costs nothing."""

    def __init__(self, limit: int) -> None:
        self.spans: list[Span] = []
        self.limit = limit

    @property
    def full(self) -> bool:
        return len(self.spans) >= self.limit

    @contextmanager
    def running(self) -> Iterator[None]:
        with _lock:
            _recordings.append(self)
            _update_active()
        try:
            yield
        finally:
            turn(None)
            with _lock:
                _recordings.remove(self)
                _update_active()


def _record(new: Span) -> None:
    with _lock:
        for recording in _recordings:
            if not recording.full:
                recording.spans.append(new)
            else:
                _update_active()


def _update_active() -> None:
    global active
    active = not all(recording.full for recording in _recordings)
    if not active:
        _turns.clear()
