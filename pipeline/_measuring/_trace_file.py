"""Writing spans in Chrome's JSON trace format."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

#: The lane of the loop that takes the results.
COMPUTE = "compute"

#: A lane, a start and an end in seconds, and a label.
Span = tuple[str, float, float, str]
#: A start and an end in whole microseconds, so that no rounding makes neighbours overlap, and a label.
_Slice = tuple[int, int, str]


def write_trace(path: Path, processes: Mapping[str, Sequence[Span]]) -> None:
    """Replace `path` by a trace with a group of lanes for each name. All spans are by one clock."""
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
