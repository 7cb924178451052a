"""Recording what the stages did and when, while a trace is being taken, and writing that for Perfetto."""

import heapq
import json
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ._readings import COMPUTE

logger = logging.getLogger("headrace.pipeline")

#: A trace ends after this many spans, which make a file of about 20 MB.
MOST_SPANS = 200_000
_LONGEST_LABEL = 60

#: A lane, a start and an end in seconds, and a label.
Span = tuple[str, float, float, str]
#: A start and an end in whole microseconds, so that no rounding makes neighbours overlap, and a label.
_Slice = tuple[int, int, str]

#: Whether a trace is being taken. Read it as `_trace.active`, and call `span` and `turn` only if it is true.
active = False

_lock = threading.RLock()
_recordings: list["Recording"] = []
#: What each thread that consumes results is doing, and since when.
_turns: dict[int, tuple[str, float]] = {}


def trace(path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Record this process's pipelines and loaders, and on leaving write a file that Perfetto opens.

    The file has a lane for each stage, and one for the loop that takes the results. It is also written after
    an error. Only the first 200,000 spans are kept.
    """
    return traced(Path(path).expanduser().absolute(), MOST_SPANS)


@contextmanager
def traced(target: Path, limit: int) -> Iterator[None]:
    recording = Recording(limit)
    if target.is_dir() or not os.access(target.parent, os.W_OK | os.X_OK):
        raise ValueError(f"The trace could not be written to {target}. Name a file in a writable folder.")
    try:
        with recording.running():
            yield
    finally:
        write_trace(target, {"headrace": recording.spans})
        if recording.full:
            logger.warning("%s ends early: a trace holds only the first %d spans.", target, limit)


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


def write_trace(path: Path, processes: Mapping[str, Sequence[Span]]) -> None:
    """Write Chrome's JSON trace format, with a group of lanes for each name. All spans are by one clock."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(json.dumps({"traceEvents": list(_events(processes))}, separators=(",", ":")))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, a checkpoint needs the room


def _events(processes: Mapping[str, Sequence[Span]]) -> Iterator[dict[str, Any]]:
    origin = min((span[1] for spans in processes.values() for span in spans), default=0.0)
    # Perfetto sorts by these numbers, and takes equal ones for one thread even in different processes.
    numbers = count(1)
    for process, spans in processes.items():
        pid = next(numbers)
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
        for lane, slices in _lanes(spans, origin):
            for track in _tracks(slices):
                place = {"pid": pid, "tid": next(numbers)}
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": lane}}
                for start, end, label in track:
                    yield {"ph": "X", "name": label, **place, "ts": start, "dur": end - start}


def _lanes(spans: Sequence[Span], origin: float) -> list[tuple[str, list[_Slice]]]:
    """Compute, and then the others in the order that they first finished something."""
    lanes = defaultdict(list)
    for lane, started, ended, label in spans:
        lanes[lane].append((round((started - origin) * 1e6), round((ended - origin) * 1e6), label))
    return sorted(lanes.items(), key=lambda item: item[0] != COMPUTE)


def _tracks(slices: list[_Slice]) -> list[list[_Slice]]:
    """The fewest tracks on which no slices overlap: viewers hide those that do."""
    tracks: list[list[_Slice]] = []
    free: list[int] = []
    taken: list[tuple[int, int]] = []
    for each in sorted(slices):
        while taken and taken[0][0] <= each[0]:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        number = heapq.heappop(free)
        tracks[number].append(each)
        heapq.heappush(taken, (each[1], number))
    return tracks
